#include "cpu/workers.h"

#include "ops/guide/matcher.h"

namespace jaxkern::guide {
namespace {

// What a row costs, in ParallelFor's unit of bytes touched.
constexpr int64_t kMaskCostPerToken = 2;
constexpr int64_t kAdvanceCost = 2 * sizeof(Row);

void MaskRow(const BitmaskParams& params, int64_t row) {
  Frame scratch[kMaxDepth];
  const Matcher matcher(params.in, row, scratch);
  const TokenIndex& tokens = matcher.tokens();
  const uint32_t width = tokens.sizes.mask_words;
  uint32_t* mask = params.bitmask + row * width;
  for (uint32_t word = 0; word < width; ++word) mask[word] = matcher.PrecomputedWord(word);

  const auto allow = [&](uint32_t id) { mask[id / kTokensPerWord] |= 1u << id % kTokensPerWord; };
  for (uint32_t bucket = 0; bucket < kBuckets; ++bucket) {
    if (!matcher.MustWalk(bucket)) continue;
    const Span span = tokens.Bucket(bucket);
    for (uint32_t index = span.begin; index < span.end; ++index) {
      const TokenEntry entry = tokens.Entry(index);
      if (matcher.Allows(entry)) allow(entry.token);
    }
  }
  for (uint32_t index = 0; index < matcher.SpecialCount(); ++index) {
    const uint32_t token = matcher.Special(index);
    if (token < tokens.sizes.tokens && matcher.AllowsSpecial(index)) allow(token);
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
      matcher.Advance(matcher.tokens().Lookup(params.tokens[row]), params.advanced[row]);
    }
  });
}

}  // namespace jaxkern::guide
