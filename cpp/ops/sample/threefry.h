// JAX's default generator (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3"). Running
// it in the sampler saves the launches that would split a key and draw from it.
#pragma once

#include "ffi/dtype.h"

namespace jaxkern {

struct ThreefryKey {
  uint32_t first;
  uint32_t second;

  // jax.random.fold_in.
  JAXKERN_HD ThreefryKey FoldIn(uint32_t data) const {
    constexpr int kRotations[8] = {13, 15, 26, 6, 17, 29, 16, 24};
    const uint32_t schedule[3] = {first, second, first ^ second ^ 0x1bd11bda};
    uint32_t a = first, b = second + data;
    for (int block = 1; block <= 5; ++block) {
      for (int round = 0; round < 4; ++round) {
        const int by = kRotations[(block - 1) % 2 * 4 + round];
        a += b;
        b = (b << by | b >> (32 - by)) ^ a;
      }
      a += schedule[block % 3];
      b += schedule[(block + 1) % 3] + block;
    }
    return {a, b};
  }
};

}  // namespace jaxkern
