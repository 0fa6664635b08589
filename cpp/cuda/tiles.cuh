// One thread's part of a tile, as tile_plan.h describes it.
#pragma once

#include "cuda/staging.cuh"
#include "cuda/tile_plan.h"

namespace jaxkern {

// The thread has N columns of every blockDim.y-th line.
template <int N>
struct Tile {
  int64_t row;
  int64_t column;
  int64_t start;   // the element at which the thread's first line starts
  int64_t stride;  // from there to its next line
  int64_t steps;   // in which this thread has a line

  // Tile `index` of an array whose `shape` has a `width` and an `inner`.
  __device__ Tile(const auto& shape, const TilePlan& plan, int64_t index)
      : row(index / plan.tiles_per_row),
        column(((index - row * plan.tiles_per_row) * blockDim.x + threadIdx.x) * N),
        start((row * shape.width + threadIdx.y) * shape.inner + column),
        stride(blockDim.y * shape.inner),
        steps(column < shape.inner ? plan.steps - (Line(plan.steps - 1) >= shape.width) : 0) {}

  __device__ static int64_t Line(int64_t step) { return step * blockDim.y + threadIdx.y; }
  __device__ int64_t At(int64_t step) const { return start + step * stride; }

  // Goes down the tile, as many steps at a time as shared memory holds. For each such chunk it
  // calls stage(first step, count), unless an earlier pass has left the whole tile staged, and then
  // body(first step, count, the largest count of any thread).
  template <typename Stage, typename Body>
  __device__ __forceinline__ void Pass(const TilePlan& plan, bool is_first, const Stage& stage,
                                       const Body& body) const {
#pragma unroll 1
    for (int64_t first = 0; first < plan.steps; first += plan.staged_steps) {
      const int most = min(plan.steps - first, int64_t{plan.staged_steps});
      const int count = max(min(steps - first, int64_t{most}), int64_t{0});
      if (is_first || plan.steps > plan.staged_steps) stage(first, count);
      body(first, count, most);
    }
  }

  // Starts to copy `count` steps of an array.
  template <typename T>
  __device__ __forceinline__ void CopyAsync(const StagingBuffer<T, N>& buffer, const T* array,
                                            int64_t first, int count) const {
    const T* from = array + At(first);
#pragma unroll 4
    for (int k = 0; k < count; ++k, from += stride) buffer.CopyAsync(k, from);
  }
};

}  // namespace jaxkern
