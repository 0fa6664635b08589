// Merging partials across threads, always in the same order.
#pragma once

#include <array>

#include "cuda/warp.cuh"

namespace jaxkern::group_norm {

// The logarithm of the smallest power of two that covers `count`, up to a warp.
JAXKERN_HD int TeamBits(int count) {
  return (count > 1) + (count > 2) + (count > 4) + (count > 8) + (count > 16);
}

// Merges each of the lanes `first`, 2 * `first`, ... places up into this one, as far as `span`.
template <typename Partial, size_t N>
__device__ __forceinline__ void MergeLanes(std::array<Partial, N>& partials, int first, int span) {
#pragma unroll 1
  for (int distance = first; distance < span; distance *= 2) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      auto words = BitCast<std::array<uint32_t, sizeof(Partial) / 4>>(partials[i]);
#pragma unroll
      for (uint32_t& word : words) word = __shfl_down_sync(kFullWarp, word, distance);
      const Partial merged = partials[i].Merge(BitCast<Partial>(words));
      if (Lane() + distance < kWarpSize) partials[i] = merged;
    }
  }
}

// The first of every `team` neighbours gets their total. `team` is a power of two.
template <typename Partial>
__device__ __forceinline__ Partial MergeTeam(const Partial& partial, int team) {
  std::array<Partial, 1> alone{partial};
  MergeLanes(alone, 1, team);
  return alone[0];
}

// Merges partials[first], partials[first + stride], ... up to `end`.
template <typename Partial>
__device__ __forceinline__ Partial MergeEvery(const Partial* partials, int first, int stride,
                                              int end) {
  Partial total{};
#pragma unroll 4
  for (int i = first; i < end; i += stride) total = total.Merge(partials[i]);
  return total;
}

// Divides `count` partials into runs of `length`, and calls finish(run, total) for each. A team of
// threads takes a run, and a warp leaves the loop as one.
template <typename Partial, typename F>
__device__ __forceinline__ void MergeRuns(const Partial* partials, int count, int length,
                                          const F& finish) {
  const int bits = TeamBits(length), team = 1 << bits, member = threadIdx.x & (team - 1);
#pragma unroll 1
  for (int first = Warp() * kWarpSize >> bits; first * length < count;
       first += blockDim.x >> bits) {
    const int run = first + (Lane() >> bits), begin = run * length,
              end = min(begin + length, count);
    const Partial total = MergeTeam(MergeEvery(partials, begin + member, team, end), team);
    if (member == 0 && begin < end) finish(run, total);
  }
}

}  // namespace jaxkern::group_norm
