#include "common/cpu.h"

#include <vector>

#include "guide/guide.h"

namespace jaxkern::guide {
namespace {

// What one slice or one token costs, in ParallelFor's unit of bytes touched.
constexpr int64_t kSliceCost = 32 << 10;
constexpr int64_t kAdvanceCost = 2 * sizeof(Row);

std::vector<uint32_t> BucketsToWalk(const RowGuide& guide) {
  if (!guide.Walks()) return {};
  if (guide.InOpenText()) return {kNotPlainBucket};
  std::vector<uint32_t> buckets;
  for (uint32_t bucket = 0; bucket < kNotPlainBucket; ++bucket) {
    if (guide.MayAllow(bucket)) buckets.push_back(bucket);
  }
  return buckets;
}

void MaskSlices(const BitmaskParams& params, int64_t row, uint32_t first, uint32_t stop) {
  Frame scratch[kMaxDepth];
  const RowGuide guide(params.in, row, scratch);
  const Tokens& tokens = guide.tokens();
  uint32_t* mask = params.bitmask + row * tokens.sizes.mask_words;
  const Span words{first * kSliceWords, Min(stop * kSliceWords, tokens.sizes.mask_words)};
  for (uint32_t word = words.begin; word < words.end; ++word) mask[word] = guide.SettledWord(word);

  const auto allow = [&](uint32_t token) {
    const uint32_t word = token / kTokensPerWord;
    if (word >= words.begin && word < words.end) mask[word] |= 1u << token % kTokensPerWord;
  };
  for (const uint32_t bucket : BucketsToWalk(guide)) {
    for (uint32_t slice = first; slice < stop; ++slice) {
      const Span span = tokens.Bucket(slice, bucket);
      for (uint32_t at = span.begin; at < span.end; ++at) {
        const auto entry = Load<TokenEntry>(tokens.entries + at);
        if (guide.Allows(entry)) allow(entry.token);
      }
    }
  }
  for (uint32_t index = 0; guide.Walks() && index < guide.SpecialCount(); ++index) {
    if (guide.AllowsSpecial(index)) allow(guide.Special(index));
  }
}

}  // namespace

void RunOnCpu(const Workers& workers, const BitmaskParams& params) {
  const int64_t slices = params.in.sizes.slices;
  ParallelFor(workers, params.in.row_count * slices, kSliceCost, [&](int64_t begin, int64_t end) {
    ForEachRowPiece(begin, end, slices, [&](int64_t row, int64_t first, int64_t stop) {
      MaskSlices(params, row, first, stop);
    });
  });
}

void RunOnCpu(const Workers& workers, const AdvanceParams& params) {
  ParallelFor(workers, params.in.row_count, kAdvanceCost, [&](int64_t begin, int64_t end) {
    Frame scratch[kMaxDepth];
    for (int64_t row = begin; row < end; ++row) {
      params.advanced[row] = params.in.rows[row];
      RowGuide(params.in, row, scratch).Advance(params.tokens[row], params.advanced[row]);
    }
  });
}

}  // namespace jaxkern::guide
