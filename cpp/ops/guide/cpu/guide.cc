#include "cpu/workers.h"

#include "ops/guide/matcher.h"

namespace jaxkern::guide {
namespace {

// What a row costs, in ParallelFor's unit of bytes touched.
constexpr int64_t kMaskCostPerToken = 2;
constexpr int64_t kAdvanceCost = 2 * sizeof(Row);

// Whether some token that is not a stop token is allowed.
bool AllowsSomeToken(const Matcher& matcher) {
  const TokenIndex& tokens = matcher.tokens();
  const Plain plain = matcher.JudgePlain();
  for (uint32_t word = 0; word < tokens.sizes.mask_words; ++word) {
    if (matcher.PrecomputedWord(word, plain)) return true;
  }
  for (uint32_t bucket = 0; bucket < kBuckets; ++bucket) {
    if (!matcher.MustWalk(bucket, plain)) continue;
    const Span span = tokens.Bucket(bucket);
    for (uint32_t index = span.begin; index < span.end; ++index) {
      if (matcher.Allows(tokens.Entry(index))) return true;
    }
  }
  for (uint32_t index = 0; index < matcher.SpecialCount(); ++index) {
    if (matcher.AllowsSpecial(index)) return true;
  }
  return false;
}

void MaskRow(const BitmaskParams& params, int64_t row) {
  Frame scratch[kMaxDepth];
  const Matcher matcher(params.in, row, scratch);
  const TokenIndex& tokens = matcher.tokens();
  const Plain plain = matcher.JudgePlain();
  const uint32_t width = tokens.sizes.mask_words;
  uint32_t* mask = params.bitmask + row * width;
  const bool is_held = matcher.OwesTokens() && AllowsSomeToken(matcher);
  for (uint32_t word = 0; word < width; ++word) {
    mask[word] = matcher.PrecomputedWord(word, plain) | (is_held ? 0 : matcher.StopWord(word));
  }

  const auto allow = [&](uint32_t id) { mask[id / kTokensPerWord] |= 1u << id % kTokensPerWord; };
  for (uint32_t bucket = 0; bucket < kBuckets; ++bucket) {
    if (!matcher.MustWalk(bucket, plain)) continue;
    const Span span = tokens.Bucket(bucket);
    for (uint32_t index = span.begin; index < span.end; ++index) {
      const TokenEntry entry = tokens.Entry(index);
      if (matcher.Allows(entry)) {
        allow(entry.token);
      } else if (plain.AllowsTooMany()) {
        mask[entry.token / kTokensPerWord] &= ~(1u << entry.token % kTokensPerWord);
      }
    }
  }
  for (uint32_t index = 0; index < matcher.SpecialCount(); ++index) {
    if (matcher.AllowsSpecial(index)) allow(matcher.Special(index));
  }
}

}  // namespace

void RunOnCpu(const Workers& workers, const BitmaskParams& params) {
  const int64_t row_cost = kMaskCostPerToken * params.in.sizes.tokens;
  ParallelFor(workers, params.in.row_count, row_cost, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) MaskRow(params, row);
  });
}

void RunOnCpu(const Workers& workers, const AdvanceParams& params) {
  ParallelFor(workers, params.in.row_count, kAdvanceCost, [&](int64_t begin, int64_t end) {
    Frame scratch[kMaxDepth];
    for (int64_t row = begin; row < end; ++row) {
      if (params.advanced != params.in.rows) params.advanced[row] = params.in.rows[row];
      const Matcher matcher(params.in, row, scratch);
      const Token token = matcher.tokens().Lookup(params.tokens[row]);
      const bool is_held = token.is_stop && matcher.OwesTokens() && AllowsSomeToken(matcher);
      matcher.Advance(token, is_held, params.advanced[row]);
    }
  });
}

}  // namespace jaxkern::guide
