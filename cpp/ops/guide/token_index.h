// A vocabulary's index. jaxkern/_guide/token_index.py builds it and describes the arrays.
#pragma once

#include "ops/bitmask/bitmask.h"
#include "ops/guide/automaton.h"

namespace jaxkern::guide {

// Rows of `masks`: the stop tokens, all but the padding, those of kNotInStringBucket, and then the
// plain tokens by length.
constexpr uint32_t kStopMask = 0, kVocabularyMask = 1, kNotInStringMask = 2, kPlainMasks = 3;
// Bucket b holds the tokens that start with byte b, and kSpaceBuckets + b those that start with a
// space and then b.
constexpr uint32_t kSpaceBuckets = 256;
constexpr uint32_t kByteBuckets = 512;
// Tokens that are not plain are listed again, by whether they might be valid inside a JSON
// string.
constexpr uint32_t kInStringBucket = kByteBuckets, kNotInStringBucket = kByteBuckets + 1;
constexpr uint32_t kBuckets = kNotInStringBucket + 1;
constexpr uint32_t kPrefixBytes = 8;

// Whether a plain token may hold this byte as a character: see charset.NOT_PLAIN.
JAXKERN_HD bool IsPlainAscii(uint32_t byte) {
  return ' ' <= byte && byte <= '~' && byte != '"' && byte != '\\' && byte != '>' && byte != ']' &&
         byte != '`';
}

struct alignas(16) TokenEntry {
  uint32_t token;
  uint32_t length;
  uint64_t prefix;  // its first bytes, little-endian
};

struct Span {
  uint32_t begin;
  uint32_t end;
};

struct Token {
  uint32_t id;
  bool is_stop;
  bool in_vocabulary;  // neither padding nor out of range
  Span text;
};

struct TokenSizes {
  uint32_t tokens;
  uint32_t mask_count;
  uint32_t mask_words;
  uint32_t text_bytes;
  uint32_t entries;
};

struct TokenIndex {
  const uint32_t* masks;
  const uint32_t* offsets;
  const uint8_t* text;
  const uint32_t* buckets;
  const TokenEntry* entries;
  TokenSizes sizes;

  JAXKERN_HD uint32_t MaskWord(uint32_t kind, uint32_t word) const {
    return Load<uint32_t>(masks + uint64_t{Min(kind, sizes.mask_count - 1)} * sizes.mask_words +
                          word);
  }

  JAXKERN_HD bool InMask(uint32_t kind, uint32_t token) const {
    return MaskWord(kind, token / kTokensPerWord) >> token % kTokensPerWord & 1;
  }

  JAXKERN_HD bool IsPlain(uint32_t token) const { return InMask(sizes.mask_count - 1, token); }

  JAXKERN_HD Span TextOf(uint32_t token) const {
    return Clamped(offsets + Min(token, sizes.tokens - 1), sizes.text_bytes);
  }

  JAXKERN_HD uint8_t Byte(uint32_t offset) const { return text[Min(offset, sizes.text_bytes - 1)]; }

  JAXKERN_HD Token Lookup(uint32_t id) const {
    const uint32_t known = Min(id, sizes.tokens - 1);
    const bool is_stop = InMask(kStopMask, known), in_vocabulary = InMask(kVocabularyMask, known);
    return {id, is_stop && id == known, in_vocabulary && id == known, TextOf(known)};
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
