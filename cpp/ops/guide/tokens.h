// A vocabulary's index. jaxkern/_guide/token_index.py builds it and describes the arrays.
#pragma once

#include "ops/bitmask/bitmask.h"
#include "ops/guide/automaton.h"

namespace jaxkern::guide {

constexpr uint32_t kStopMask = 0, kRealMask = 1, kPlainMasks = 2;
constexpr uint32_t kSpaceBuckets = 256;  // and on: a space, then the byte `bucket - kSpaceBuckets`
constexpr uint32_t kByteBuckets = 512;
// Then the tokens that are not plain: those that might go on in a JSON string, and the rest.
constexpr uint32_t kQuotableBucket = kByteBuckets, kUnquotableBucket = kByteBuckets + 1;
constexpr uint32_t kBuckets = kUnquotableBucket + 1;
constexpr uint32_t kHeadBytes = 8;

struct alignas(16) TokenEntry {
  uint32_t token;
  uint32_t length;
  uint64_t head;  // its first bytes, lowest first
};

struct Span {
  uint32_t begin;
  uint32_t end;
};

struct Token {
  uint32_t id;
  bool is_stop;
  bool is_real;  // neither padding nor out of range
  Span text;
};

struct TokenSizes {
  uint32_t tokens;
  uint32_t mask_kinds;
  uint32_t mask_words;
  uint32_t text_bytes;
  uint32_t entries;
};

struct Tokens {
  const uint32_t* masks;
  const uint32_t* offsets;
  const uint8_t* text;
  const uint32_t* buckets;
  const TokenEntry* entries;
  TokenSizes sizes;

  JAXKERN_HD uint32_t MaskWord(uint32_t kind, uint32_t word) const {
    return Load<uint32_t>(masks + uint64_t{Min(kind, sizes.mask_kinds - 1)} * sizes.mask_words +
                          word);
  }

  JAXKERN_HD bool InMask(uint32_t kind, uint32_t token) const {
    return MaskWord(kind, token / kTokensPerWord) >> token % kTokensPerWord & 1;
  }

  JAXKERN_HD Span TextOf(uint32_t token) const {
    return Clamped(offsets + Min(token, sizes.tokens - 1), sizes.text_bytes);
  }

  JAXKERN_HD Token Describe(uint32_t id) const {
    const uint32_t known = Min(id, sizes.tokens - 1);
    const bool is_stop = InMask(kStopMask, known), is_real = InMask(kRealMask, known);
    return {id, is_stop && id == known, is_real && id == known, TextOf(known)};
  }

  JAXKERN_HD Span Bucket(uint32_t bucket) const { return Clamped(buckets + bucket, sizes.entries); }

  // `index` is from a bucket.
  JAXKERN_HD TokenEntry Entry(uint32_t index) const {
    TokenEntry entry = Load<TokenEntry>(entries + index);
    entry.token = Min(entry.token, sizes.tokens - 1);
    return entry;
  }

 private:
  JAXKERN_HD static Span Clamped(const uint32_t* edges, uint32_t size) {
    const uint32_t end = Min(Load<uint32_t>(edges + 1), size);
    return {Min(Load<uint32_t>(edges), end), end};
  }
};

}  // namespace jaxkern::guide
