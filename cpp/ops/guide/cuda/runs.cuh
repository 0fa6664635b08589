// A block's list of the runs of tokens that one row must walk.
#pragma once

#include "cuda/reduce.cuh"
#include "ops/guide/matcher.h"

namespace jaxkern::guide {

static_assert(kRunTokens == kWarpSize);
constexpr uint32_t kListThreads = kByteBuckets;

// The last index whose prefix sum is at most `item`. kSize is a power of two.
template <uint32_t kSize>
__device__ uint32_t IndexOfItem(const uint32_t (&items_before)[kSize], uint32_t item) {
  uint32_t index = 0;
#pragma unroll
  for (uint32_t step = kSize / 2; step > 0; step /= 2) {
    if (items_before[index + step] <= item) index += step;
  }
  return index;
}

// Writes up to `max_runs` of them, and returns how many. The whole block calls it: each thread
// tries one bucket, and then they share out the runs of those that pass.
__device__ __forceinline__ uint32_t ListRuns(const Matcher& matcher, Plain plain, Run* runs,
                                             uint32_t max_runs) {
  __shared__ uint32_t runs_before[kListThreads];
  __shared__ Span spans[kListThreads];
  // The first buckets hold no plain token, so their threads are free when the last are needed.
  const bool takes_last = plain.verdict != Plain::kWalked && threadIdx.x < kBuckets - kByteBuckets;
  const uint32_t bucket = threadIdx.x + (takes_last ? kByteBuckets : 0);
  const Span own = matcher.tokens().Bucket(bucket);
  const uint32_t own_runs = (own.end - own.begin + kRunTokens - 1) / kRunTokens;
  const auto [before, total] = BlockReducer().Scan(matcher.MustWalk(bucket, plain) ? own_runs : 0);
  runs_before[threadIdx.x] = before;
  spans[threadIdx.x] = own;
  __syncthreads();

  const uint32_t count = Min(total, max_runs);
#pragma unroll 1
  for (uint32_t index = threadIdx.x; index < count; index += kListThreads) {
    const uint32_t thread = IndexOfItem(runs_before, index);
    const Span span = spans[thread];
    const uint32_t begin = span.begin + (index - runs_before[thread]) * kRunTokens;
    runs[index] = {Min(span.end - begin, kRunTokens) - 1, plain.AllowsTooMany(), begin};
  }
  return count;
}

}  // namespace jaxkern::guide
