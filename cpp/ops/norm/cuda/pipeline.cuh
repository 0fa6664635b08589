// What the two pipelined kernels share. They serve wide rows of 16-bit floats, with the usual
// options. A cluster cannot use every multiprocessor, so such rows are bound by instructions and by
// waits: these kernels take no branch on an option, and TMA keeps several rows in shared memory.
//
// The grid is a cluster, by the parts of a group of rows, by the groups.
#pragma once

#include <numeric>

#include "cuda/rows.cuh"
#include "cuda/split_reducer.cuh"
#include "ops/norm/cuda/pipeline_plan.h"
#include "ops/norm/norm.h"

namespace jaxkern::pipeline {

constexpr int N = PipelinePlan::kPackSize, kPacks = PipelinePlan::kPacks;
constexpr int kWarpColumns = PipelinePlan::kWarpColumns;

using Slice = RowSlice<N, kPacks, true, true>;
using Fragment = RowFragment<float, N, kPacks>;

// A kernel is compiled for the number of rows in each of its steps.
template <int kRows>
constexpr int kMaxThreads =
    kRows == 1 ? PipelinePlan::kMaxThreads : PipelinePlan::kMaxThreadsForTwoRows;

// For two sums of each row.
template <int kRows>
using Reducer = SplitReducer<float, 2 * kRows, kMaxThreads<kRows>>;

// Rows that start at the same offset in a pack, so that a thread keeps its columns through them.
struct Run {
  int64_t first_row;
  int stride;  // in rows
  int count;
  int width;

  __device__ bool Has(int index) const { return static_cast<unsigned>(index) < count; }

  __device__ int64_t Row(int index) const { return first_row + index * stride; }

  // In elements, from the first row.
  __device__ int64_t Offset(int index) const { return index * (int64_t{stride} * width); }

  // This thread's, of the first row.
  __device__ Slice OwnSlice() const {
    return Slice(first_row * width, width, blockIdx.x * blockDim.x + threadIdx.x);
  }
};

class Schedule {
 public:
  Schedule(int64_t width, int64_t group_rows)
      : width_(width), group_rows_(group_rows), period_(N / std::gcd<int64_t>(width, N)) {}

  // Calls visit(run) on an even share of the group's rows. Aligned rows interleave, which suits
  // memory best. Ragged rows are taken in the order of their residues modulo the period.
  __device__ __forceinline__ void ForEachRun(const auto& visit) const {
    const int part = blockIdx.y, parts = gridDim.y;
    const int share = group_rows_ / parts, extra = group_rows_ % parts;
    int skipped = part * share + min(part, extra), left = share + (part < extra);
#pragma unroll 1
    for (int residue = 0; left > 0; ++residue) {
      const int rows = (group_rows_ - residue - 1) / period_ + 1, count = min(left, rows - skipped);
      if (count > 0) {
        const int first = period_ == 1 ? part : residue + skipped * period_;
        const int stride = period_ == 1 ? parts : period_;
        visit(Run{int64_t{blockIdx.z} * group_rows_ + first, stride, count, width_});
        left -= count;
      }
      skipped = max(skipped - rows, 0);
    }
  }

 private:
  int width_;
  int group_rows_;
  int period_;  // after how many rows a row again starts at the same offset in a pack
};

// Calls body(i) for each row of a step, unrolled so that what the rows hold stays in registers.
template <int kRows>
__device__ __forceinline__ void ForEachOfStep(const auto& body) {
#pragma unroll
  for (int i = 0; i < kRows; ++i) body(i);
}

// Calls body(k, pack k of each fragment...) on what the slice has. Nearly all warps have every
// pack, and so take no branch between them.
__device__ __forceinline__ void ForEachOwnPack(const Slice& slice, const auto& body,
                                               auto&... fragments) {
  const auto if_owned = [&](int k, auto&... packs) {
    if (slice.Has(k)) body(k, packs...);
  };
  if (slice.Has(kPacks - 1)) {
    ForEachPack<false, kPacks>(body, fragments...);
  } else {
    ForEachPack<false, kPacks - 1>(if_owned, fragments...);
  }
  if_owned(kPacks, fragments.remainder...);
}

// Gives store(k, values), which writes pack k of the slice, in an array of rows.
template <typename T>
__device__ __forceinline__ auto PackWriter(T* array, const Slice& slice) {
  T* first = slice.InArray(array, 0);
  asm volatile("" : "+l"(first));  // or the compiler works out each pack's address from the start
  return [=, &slice]<int M>(int k, const Pack<float, M>& values) {
    StorePack(M == 1 ? slice.InArray(array, k) : first + k * kWarpSize * N, Narrow<T>(values));
  };
}

// A slice of a weight or a bias, or `absent` if there is none. Packs that the slice does not have
// hold other columns, so that no branch comes between the loads.
__device__ __forceinline__ Fragment LoadParameters(const char* row, DType dtype, const Slice& slice,
                                                   float absent) {
  Fragment values;
  ForEachPack<true, kPacks>(
      [&]<int M>(int, Pack<float, M>& pack) { pack = Splat<float, M>(absent); }, values);
  if (!row) return values;
  VisitBeside<float>(dtype, [&]<typename P>(P) {
    const P* const typed = reinterpret_cast<const P*>(row);
    ForEachPack<true, kPacks>(
        [&]<int M>(int k, Pack<float, M>& pack) {
          const P* const from = slice.Has(k) ? slice.InRow(typed, k) : typed;
          if constexpr (M == 1) {
            pack[0] = Load(from);
          } else {
            pack = Widen(LoadUnaligned<M>(from));
          }
        },
        values);
  });
  return values;
}

// Takes `count` elements for each warp from `*unused`, and gives this warp's.
template <typename T>
__device__ __forceinline__ T* TakeForWarp(char** unused, int count) {
  T* const own = reinterpret_cast<T*>(*unused) + Warp() * count;
  *unused += blockDim.x / kWarpSize * count * sizeof(T);
  return own;
}

// A warp's chunks of kStages rows of each of kArrays, which TMA loads. Remainder elements are too
// short for TMA, so a thread holds those in registers.
template <typename T, int kArrays, int kStages>
class StagedRows {
 public:
  // A word each. The compiler would join two halves at once, and so wait for their loads.
  using Remainders = Pack<uint32_t, kArrays>;

  // A barrier must follow.
  __device__ StagedRows(const Pack<const T*, kArrays>& arrays, char** unused)
      : arrays_(arrays),
        chunks_(TakeForWarp<T>(unused, kStages * kArrays * kWarpColumns)),
        mbarriers_(TakeForWarp<Mbarrier>(unused, kStages)) {
    if (Lane() == 0) Mbarrier::Init<kStages>(mbarriers_);
  }

  // Starts to load a row of the run, unless it is past the last. Each that starts needs a Wait.
  __device__ __forceinline__ void Start(const Run& run, const Slice& slice, int index) const {
    __syncwarp();  // every lane is done with the row that was in this stage
    if (Lane() != 0 || index >= run.count) return;
    Mbarrier& mbarrier = mbarriers_[StageOf(index)];
    const unsigned bytes = slice.ChunkPacks() * sizeof(Pack<T, N>);
    mbarrier.ArriveAndExpect(kArrays * bytes);
    if (bytes == 0) return;
#pragma unroll
    for (int array = 0; array < kArrays; ++array) {
      mbarrier.TmaLoad(Chunk(index, array), slice.InArray(arrays_[array] + run.Offset(index), 0),
                       bytes);
    }
  }

  // Brings the block's share of a row to L2, shortly before Start. Memory serves one long request a
  // few percent faster than the warps' short ones.
  __device__ __forceinline__ void Prefetch(const Run& run, const Slice& slice, int index) const {
    if (threadIdx.x != 0 || index >= run.count || !slice.Has(0)) return;
    const int count = slice.PacksWithin(blockDim.x * kPacks) * N;
#pragma unroll
    for (int array = 0; array < kArrays; ++array) {
      TmaPrefetchToL2(slice.InArray(arrays_[array] + run.Offset(index), 0), count);
    }
  }

  __device__ __forceinline__ void LoadRemainders(const Run& run, const Slice& slice, int index,
                                                 Remainders& remainders) const {
    if (index >= run.count || !slice.Has(kPacks)) return;
#pragma unroll
    for (int array = 0; array < kArrays; ++array) {
      remainders[array] = slice.InArray(arrays_[array] + run.Offset(index), kPacks)->bits;
    }
  }

  __device__ __forceinline__ void Wait(int index) {
    mbarriers_[StageOf(index)].Wait(phases_ >> StageOf(index));
    phases_ ^= 1 << StageOf(index);
  }

  // Pack k of this thread's slice, which has M elements.
  template <int M>
  __device__ __forceinline__ Pack<float, M> Read(int index, int array, int k,
                                                 const Remainders& remainders) const {
    if constexpr (M == 1) {
      return {Widen(T{static_cast<uint16_t>(remainders[array])})};
    } else {
      return Widen(LoadPack<N>(Chunk(index, array) + (k * kWarpSize + Lane()) * N));
    }
  }

 private:
  static_assert(kStages % 2 == 0, "the mbarriers keep what follows them aligned to 16 bytes");

  __device__ static unsigned StageOf(unsigned index) { return index % kStages; }

  __device__ T* Chunk(int index, int array) const {
    return chunks_ + (StageOf(index) * kArrays + array) * kWarpColumns;
  }

  const Pack<const T*, kArrays> arrays_;
  T* const chunks_;
  Mbarrier* const mbarriers_;
  unsigned phases_ = 0;  // a bit for each stage
};

// Launches kernel(schedule, arguments...) with at most `most_parts` clusters for each group. It
// returns their number, or 0, with nothing launched, if the device cannot run it. The two kernels
// differ in the rows of a step.
template <typename Kernel>
int64_t TryLaunch(Kernel one_row, Kernel two_rows, const PipelineMemory& memory, Stream stream,
                  const NormShape& shape, int64_t groups, int64_t most_parts,
                  const auto&... arguments) {
  const int64_t group_rows = shape.rows / groups;
  if (group_rows > INT32_MAX / 2 || groups != GridY(groups)) return 0;
  const auto plan = PlanPipeline(LimitsFor(one_row), shape.width, memory);
  if (!plan) return 0;
  const Kernel kernel = plan->step_rows == 1 ? one_row : two_rows;
  Grid grid{.threads = dim3(plan->lanes),
            .shared_bytes = static_cast<size_t>(plan->shared_bytes),
            .cluster = static_cast<unsigned>(plan->cluster)};
  const int64_t clusters = ResidentBlocks(kernel, grid) / plan->cluster;
  if (clusters == 0) return 0;
  const int64_t parts = std::clamp<int64_t>(clusters / groups, 1, std::min(most_parts, group_rows));
  grid.blocks = dim3(plan->cluster, parts, groups);
  Launch(kernel, grid, stream, Schedule(shape.width, group_rows), arguments...);
  return parts;
}

}  // namespace jaxkern::pipeline
