// How a block shares a tile: a few columns of the inner axis, by the whole normalised axis.
#pragma once

#include <bit>

#include "common/launch.cuh"
#include "common/pack.cuh"
#include "norm/norm.h"

namespace jaxkern {

constexpr int kMaxTileThreads = 512;

// A block is `lanes` packs along the inner axis by `lines` positions of the normalised one.
struct TilePlan {
  int lanes;
  int lines;
  int64_t tiles_per_row;

  static TilePlan For(const NormShape& shape, int pack_size) {
    const int64_t packs = shape.inner / pack_size;
    const auto power_of_two = [](int64_t wanted, int64_t low, int64_t high) {
      return static_cast<int>(std::bit_ceil<unsigned>(std::clamp(wanted, low, high)));
    };
    const int lanes = power_of_two(packs, 1, pack_size > 1 ? 8 : kWarpSize);
    const int lines = power_of_two(shape.width / 8, CeilDiv(64, lanes), kMaxTileThreads / lanes);
    return {lanes, lines, CeilDiv(packs, lanes)};
  }

  // ColumnSum's shared memory, for sums of `value_bytes`.
  size_t SumBytes(size_t value_bytes) const {
    return lanes * lines / kWarpSize * lanes * value_bytes;
  }
};

// Sums each value over the block's lines, in a fixed order. Every thread makes the same calls.
template <typename A, int N>
__device__ __forceinline__ Pack<A, N> ColumnSum(Pack<A, N> values, void* shared) {
  for (int distance = blockDim.x; distance < kWarpSize; distance *= 2) {
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] += __shfl_xor_sync(kFullWarp, values[i], distance);
  }
  Pack<A, N>* slots = static_cast<Pack<A, N>*>(shared) + threadIdx.x;
  const int thread = threadIdx.y * blockDim.x + threadIdx.x;
  __syncthreads();  // the previous sum has been read
  if (thread % kWarpSize < blockDim.x) slots[thread / kWarpSize * blockDim.x] = values;
  __syncthreads();
  values = Splat<A, N>(0);
  for (int warp = 0; warp < blockDim.x * blockDim.y / kWarpSize; ++warp) {
    const Pack<A, N> partial = slots[warp * blockDim.x];
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] += partial[i];
  }
  return values;
}

}  // namespace jaxkern
