// A block's search of the vocabulary, for `min_tokens`, which masks no row's only token.
#pragma once

#include "cuda/warp.cuh"
#include "ops/guide/matcher.h"

namespace jaxkern::guide {

// Whether some token that is not a stop token is allowed. The whole block calls it. It is rare,
// and inlined it would take registers from the usual path.
inline __device__ __noinline__ bool AllowsSomeToken(const Operands& in, int64_t row,
                                                    Frame* scratch) {
  const Matcher matcher(in, row, scratch);
  __shared__ Span spans[kBuckets];
  __shared__ uint32_t span_count, found;
  const TokenIndex& tokens = matcher.tokens();
  const Plain plain = matcher.JudgePlain();
  if (threadIdx.x == 0) span_count = found = 0;
  __syncthreads();

  bool own = false;
  for (uint32_t word = threadIdx.x; word < tokens.sizes.mask_words && !own; word += blockDim.x) {
    own = matcher.PrecomputedWord(word, plain) != 0;
  }
  if (__syncthreads_or(own)) return true;
  for (uint32_t index = threadIdx.x; index < matcher.SpecialCount(); index += blockDim.x) {
    own |= matcher.AllowsSpecial(index);
  }
  for (uint32_t bucket = threadIdx.x; bucket < kBuckets; bucket += blockDim.x) {
    const Span span = tokens.Bucket(bucket);
    if (span.begin < span.end && matcher.MustWalk(bucket, plain)) {
      spans[atomicAdd(&span_count, 1)] = span;
    }
  }
  if (__syncthreads_or(own)) return true;

  // The threads stride over the buckets as if they lay end to end. Each looks at `found` only now
  // and then, since an atomic costs as much as a short token.
  constexpr uint32_t kTokensBetweenChecks = 4;
  uint32_t at = threadIdx.x;
  for (uint32_t span = 0, walked = 1; !own; at += blockDim.x, ++walked) {
    for (; span < span_count && at >= spans[span].end - spans[span].begin; ++span) {
      at -= spans[span].end - spans[span].begin;
    }
    if (span == span_count || (walked % kTokensBetweenChecks == 0 && atomicOr(&found, 0))) break;
    own = matcher.Allows(tokens.Entry(spans[span].begin + at));
  }
  if (own) atomicOr(&found, 1);
  return __syncthreads_or(own);
}

}  // namespace jaxkern::guide
