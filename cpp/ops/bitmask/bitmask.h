// Token bitmasks: bit t % 32 of word t / 32 allows token t.
#pragma once

#include "ffi/dtype.h"

namespace jaxkern {

constexpr int kTokensPerWord = 32;

// One row's mask. Tokens past its end are masked; with no words at all, none is.
struct TokenMask {
  const uint32_t* words;
  int64_t size;  // 0 with no words

  JAXKERN_HD uint32_t Word(int64_t index) const {
    return index < size ? words[index] : words ? 0 : ~0u;
  }

  // The bits of `token` and of the tokens after it in its word, lowest first.
  JAXKERN_HD uint32_t BitsFrom(uint64_t token) const {
    return Word(token / kTokensPerWord) >> token % kTokensPerWord;
  }

  JAXKERN_HD TokenMask Row(int64_t row) const { return {words + row * size, size}; }
};

}  // namespace jaxkern
