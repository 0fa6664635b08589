// How a block shares a tile: a few columns of the inner axis, by the whole normalised axis.
#pragma once

#include <bit>

#include "cuda/staging.cuh"
#include "ops/norm/norm.h"

namespace jaxkern {

constexpr int kMaxTileThreads = 512;

// A block is `lanes` packs along the inner axis by `lines` positions of the normalised one, and
// takes `turns` to go down the tile. Shared memory holds `slots` of those turns.
struct TilePlan {
  int lanes;
  int lines;
  int slots;
  int64_t turns;
  int64_t tiles_per_row;
  size_t shared_bytes;

  // A thread stages `staged_bytes` for each element, and sums values of `value_bytes`.
  static TilePlan For(const NormShape& shape, int pack_size, int staged_bytes, int value_bytes) {
    const auto power_of_two = [](int64_t wanted, int64_t low, int64_t high) {
      return static_cast<int>(std::bit_ceil<unsigned>(std::clamp(wanted, low, high)));
    };
    // Three blocks share a multiprocessor, so that some load while others compute.
    const int64_t budget = SharedBytesPerBlock() * 3 / 10;
    const int64_t packs = shape.inner / pack_size, slot_bytes = pack_size * staged_bytes;
    int lanes = power_of_two(packs, 1, pack_size > 1 ? 8 : kWarpSize);
    while (lanes * pack_size > 16 && shape.width * lanes * slot_bytes > budget) lanes /= 2;
    const int lines = power_of_two(shape.width / 8, CeilDiv(64, lanes), kMaxTileThreads / lanes);
    const int threads = lanes * lines;
    const int64_t turns = CeilDiv(shape.width, lines);
    const int slots = std::clamp<int64_t>(budget / (threads * slot_bytes), 1, turns);
    const size_t sum_bytes = (threads / kWarpSize + 1) * lanes * pack_size * value_bytes;
    return {lanes,
            lines,
            slots,
            turns,
            CeilDiv(packs, lanes),
            slots * threads * slot_bytes + sum_bytes};
  }
};

// One thread's part of a tile, which is N columns of every blockDim.y-th line.
template <int N>
struct Tile {
  int64_t row;
  int64_t column;
  int64_t start;   // the element at which the thread's first line starts
  int64_t stride;  // from there to its next
  int64_t turns;   // that have a line for this thread

  __device__ Tile(const NormShape& shape, const TilePlan& plan, int64_t index)
      : row(index / plan.tiles_per_row),
        column(((index - row * plan.tiles_per_row) * blockDim.x + threadIdx.x) * N),
        start((row * shape.width + threadIdx.y) * shape.inner + column),
        stride(blockDim.y * shape.inner),
        turns(column < shape.inner ? plan.turns - (Line(plan.turns - 1) >= shape.width) : 0) {}

  __device__ static int64_t Line(int64_t turn) { return turn * blockDim.y + threadIdx.y; }
  __device__ int64_t At(int64_t turn) const { return start + turn * stride; }

  // Goes down the tile in runs that fit the slots. It calls stage(first turn, count) unless an
  // earlier pass has left the whole tile there, and then body(first turn, count, the most that
  // any thread has).
  template <typename Stage, typename Body>
  __device__ __forceinline__ void Pass(const TilePlan& plan, bool is_first, const Stage& stage,
                                       const Body& body) const {
#pragma unroll 1
    for (int64_t first = 0; first < plan.turns; first += plan.slots) {
      const int most = min(plan.turns - first, int64_t{plan.slots});
      const int count = max(min(turns - first, int64_t{most}), int64_t{0});
      if (is_first || plan.turns > plan.slots) stage(first, count);
      body(first, count, most);
    }
  }

  // Starts to copy `count` turns of an array.
  template <typename T>
  __device__ __forceinline__ void Fetch(const StagingBuffer<T, N>& slots, const T* array,
                                        int64_t first, int count) const {
    const T* from = array + At(first);
#pragma unroll 4
    for (int slot = 0; slot < count; ++slot, from += stride) slots.Fetch(slot, from);
  }
};

// Gives finish(sum) of each value's sum over the block's lines, taken in a fixed order. Every
// thread makes the same calls.
template <typename A, int N, typename F>
__device__ __forceinline__ Pack<A, N> ColumnSum(Pack<A, N> values, void* shared, const F& finish) {
  for (int distance = blockDim.x; distance < kWarpSize; distance *= 2) {
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] += __shfl_xor_sync(kFullWarp, values[i], distance);
  }
  // The results come first, and then each warp's sums.
  Pack<A, N>* const packs = static_cast<Pack<A, N>*>(shared);
  const int thread = ThreadInBlock(), columns = blockDim.x * N;
  if (thread % kWarpSize < blockDim.x) {
    packs[(1 + thread / kWarpSize) * blockDim.x + threadIdx.x] = values;
  }
  __syncthreads();
  if (thread < columns) {
    A* const column = static_cast<A*>(shared) + thread;
    A total = 0;
#pragma unroll 4
    for (int warp = 1; warp <= ThreadsInBlock() / kWarpSize; ++warp)
      total += column[warp * columns];
    *column = finish(total);
  }
  __syncthreads();
  return packs[threadIdx.x];
}

}  // namespace jaxkern
