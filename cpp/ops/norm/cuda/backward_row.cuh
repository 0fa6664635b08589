// A block's work on contiguous rows in the backward pass. Its registers hold the parameters' sums,
// and shared memory the weights and the next rows.
//
// Rows are read as aligned packs. When the width is ragged, a row's first and last packs reach
// into its neighbours, and its offset in them repeats every `period` rows. Rows are taken phase by
// phase, so that a thread keeps its columns.
#pragma once

#include "cuda/row_sum.cuh"
#include "cuda/rows.cuh"
#include "cuda/staging.cuh"
#include "ops/norm/cuda/backward.cuh"

namespace jaxkern {

// A thread's sums take 64 of its 128 registers.
template <typename S, typename Y>
constexpr int kMaxPacks = 128 / sizeof(Arithmetic<S>) / kBackwardPackSize<S, Y>;

// With one phase, the parts take turns along the rows, which suits memory best. With more, each
// takes `run` rows, counted through the first phase, then the second, so that it meets few phases.
struct Schedule {
  int64_t run;
  int stride;  // from a thread's row to its next, in rows of the phase
  int parts;
  int packs;            // that a thread holds
  int stages;           // rows that a thread has in shared memory: 1 or 2
  int burst_rows;       // neighbours that one thread asks L2 for at once; may be 0
  unsigned burst_mask;  // that thread has none of these bits in threadIdx.y
  int log_period;
  int log_cluster;
};

// Stores the elements of a pack from `first` up to `last`, either of which may lie outside it.
template <typename T, int N>
__device__ __forceinline__ void StoreRange(T* to, const Pack<T, N>& pack, int first, int last) {
  if (first <= 0 && last >= N) return StorePack(to, pack);
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (first <= i && i < last) to[i] = pack[i];
  }
}

template <typename S, typename Y>
class RowWorker {
  using A = Arithmetic<S>;
  static constexpr int N = kBackwardPackSize<S, Y>;
  static constexpr int kPacks = kMaxPacks<S, Y>;
  using Values = Pack<A, N>;

 public:
  // Of the dynamic shared memory, in the constructor's order.
  static size_t SharedBytes(const RowPlan& plan, int packs, int stages, int staged_bytes) {
    return packs * N * plan.lanes * (sizeof(A) + stages * plan.rows * staged_bytes) +
           plan.SumBytes(2 * sizeof(A));
  }

  __device__ RowWorker(const TypedBackward<S, Y>& in, const Schedule& schedule, int width,
                       char* shared)
      : in_(in),
        schedule_(schedule),
        width_(width),
        gains_(&shared, schedule.packs, threadIdx.x, blockDim.x),
        staging_(shared),
        sums_(&shared, schedule.stages * schedule.packs),
        dys_(&shared, schedule.stages * schedule.packs),
        dsums_(&shared, in.dsum ? schedule.stages * schedule.packs : 0),
        row_sum_(shared, 1 << schedule.log_cluster) {}

  // Takes its share of `count` rows of one phase, from `first_row` on. Their sums replace those at
  // `part_sums`, or with `adds` join them.
  __device__ __forceinline__ void Run(int64_t first_row, int count, A* part_sums, bool adds) {
    const int rank = blockIdx.x & ((1 << schedule_.log_cluster) - 1);
    const int block_column = rank * schedule_.packs * Span() - (first_row * width_ & (N - 1));
    column_ = block_column + threadIdx.x * N;
    __syncthreads();  // the previous phase is done with shared memory

    const int stride = schedule_.stride;
    const int row_step = stride << schedule_.log_period;
    const int64_t step = int64_t{row_step} * width_;
    const int64_t row = first_row + (threadIdx.y << schedule_.log_period);
    int64_t at = row * width_ + column_;
    const Statistics<A>* statistics = in_.statistics + row;
    const auto is_live = [&](int ahead) { return ahead * stride + int(threadIdx.y) < count; };

    Statistics<A> next = is_live(0) ? *statistics : Statistics<A>{};
#pragma unroll 1
    for (int stage = 0; stage < schedule_.stages; ++stage) {
      if (is_live(stage)) FetchRow(stage, at + stage * step);
      CpAsyncCommit();
    }
    LoadGains(in_.weight.For(first_row));

    Values dweights[kPacks] = {}, dbiases[kPacks] = {};
#pragma unroll 1
    for (int stage = 0; count > 0; count -= stride, at += step) {
      const Statistics<A> current = next;
      statistics += row_step;
      if (is_live(1)) next = *statistics;
      schedule_.stages == 2 ? CpAsyncWait<1>() : CpAsyncWait<0>();

      Pack<A, 2> totals = {};
#pragma unroll
      for (int k = 0; k < kPacks; ++k) {
        if (is_live(0) && Has(k)) Accumulate(stage, k, current, totals, dweights[k], dbiases[k]);
      }
      totals = row_sum_(totals);
      const A mean = in_.options.center ? in_.options.Mean(totals[0]) : 0;
      const A projection = in_.options.Mean(totals[1]);
      const int64_t ahead = at + schedule_.stages * step;
      const bool refills = is_live(schedule_.stages);
      if (refills) Burst(ahead);
      const bool ends_array = ahead + Left(0) + N > in_.size;
#pragma unroll 2
      for (int k = 0; is_live(0) && Has(k); ++k) {
        Differentiate(stage, k, at, current, mean, projection);
        if (refills && !ends_array) Fetch(stage, k, ahead);
      }
      if (refills && ends_array) FetchRow(stage, ahead);
      CpAsyncCommit();
      stage = stage + 1 < schedule_.stages ? stage + 1 : 0;
    }

    if (adds && schedule_.log_cluster > 0) ClusterSync();  // columns change hands between phases
    if (in_.wants_dweight) Flush(dweights, block_column, part_sums, adds);
    if (in_.wants_dbias) Flush(dbiases, block_column, part_sums + width_, adds);
  }

 private:
  __device__ static int Span() { return blockDim.x * N; }  // from one pack of a thread to its next

  // From the start of this thread's k-th pack to the row's end.
  __device__ int Left(int k) const { return width_ - column_ - k * Span(); }
  __device__ bool Has(int k) const { return k < schedule_.packs && Left(k) > 0; }

  __device__ void LoadGains(const char* weights) const {
#pragma unroll 1
    for (int k = threadIdx.y; Has(k); k += blockDim.y) {
      Values gains = Splat<A, N>(1);
      if (weights) {
        VisitBeside<A>(in_.weight_type, [&]<typename T>(T) {
#pragma unroll
          for (int i = 0; i < N; ++i) {
            const int column = min(max(column_ + k * Span() + i, 0), width_ - 1);
            gains[i] = Load(reinterpret_cast<const T*>(weights) + column);
          }
        });
      }
#pragma unroll
      for (int i = 0; i < N; ++i) gains[i] = in_.Gain(gains[i]);
      gains_.Put(k, gains);
    }
    __syncthreads();
  }

  // Calls copy(slots, slot, address) on the k-th pack of each array.
  __device__ __forceinline__ void ForEachArray(int stage, int k, int64_t at,
                                               const auto& copy) const {
    const int slot = stage * schedule_.packs + k;
    at += k * Span();
    copy(sums_, slot, in_.sum + at);
    copy(dys_, slot, in_.dy + at);
    if (in_.dsum) copy(dsums_, slot, in_.dsum + at);
  }

  __device__ __forceinline__ void Fetch(int stage, int k, int64_t at) const {
    ForEachArray(stage, k, at, [](auto& slots, int slot, auto* from) { slots.Fetch(slot, from); });
  }

  // Unlike Fetch, it stops at the end of the arrays.
  __device__ __forceinline__ void FetchRow(int stage, int64_t at) const {
#pragma unroll 1
    for (int k = 0; Has(k); ++k) {
      if (at + k * Span() + N <= in_.size) {
        Fetch(stage, k, at);
      } else {
        ForEachArray(stage, k, at, [&](auto& slots, int slot, auto* from) {
          slots.CopyFirst(Left(k), slot, from);
        });
      }
    }
  }

  // Asks L2 for the rows that are about to be fetched. Memory serves one long request several
  // percent faster than the threads' many short ones.
  __device__ __forceinline__ void Burst(int64_t at) const {
    const int rows = schedule_.burst_rows;
    if (threadIdx.x != 0 || (threadIdx.y & schedule_.burst_mask) != 0 || rows == 0) return;
    constexpr int kWhole = -8;  // eight elements of any type are a multiple of 16 bytes
    at &= kWhole;
    const int wanted = min(Left(0), schedule_.packs * Span()) + (rows - 1) * width_;
    const int count = min(in_.size - at, int64_t{wanted}) & kWhole;
    if (count <= 0) return;
    TmaPrefetchToL2(in_.sum + at, count);
    TmaPrefetchToL2(in_.dy + at, count);
    if (in_.dsum) TmaPrefetchToL2(in_.dsum + at, count);
  }

  __device__ __forceinline__ Values Normalised(int slot, const Statistics<A>& statistics) const {
    Values values = Widen(sums_[slot]);
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = statistics.Normalise(values[i]);
    return values;
  }

  // Adds a pack to the row's sums of g and g * n, and to the parameters' sums.
  __device__ __forceinline__ void Accumulate(int stage, int k, const Statistics<A>& statistics,
                                             Pack<A, 2>& totals, Values& dweight,
                                             Values& dbias) const {
    const int slot = stage * schedule_.packs + k;
    Values normalised = Normalised(slot, statistics), dy = Widen(dys_[slot]);
    const Values gains = gains_[k];
    if ((k == 0 && column_ < 0) || Left(k) < N) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if ((k == 0 && column_ + i < 0) || i >= Left(k)) normalised[i] = dy[i] = 0;
      }
    }
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const A g = dy[i] * gains[i];
      totals[0] += g;
      totals[1] += g * normalised[i];
    }
    VisitRounding<A>(in_.options.round_to, [&](const auto& round) { round(normalised); });
#pragma unroll
    for (int i = 0; i < N; ++i) {
      dweight[i] += dy[i] * normalised[i];
      dbias[i] += dy[i];
    }
  }

  __device__ __forceinline__ void Differentiate(int stage, int k, int64_t at,
                                                const Statistics<A>& statistics, A mean,
                                                A projection) const {
    const int slot = stage * schedule_.packs + k;
    const Values normalised = Normalised(slot, statistics), gains = gains_[k];
    Values ds = Widen(dys_[slot]);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      ds[i] = statistics.SumGradient(ds[i] * gains[i], normalised[i], mean, projection);
    }
    if (in_.dsum) AddTo(ds, dsums_[slot]);
    in_.Emit(at + k * Span(), ds, [&](auto* to, const auto& pack) {
      StoreRange(to, pack, -column_ - k * Span(), Left(k));
    });
  }

  // Adds the sums of the block's rows, which pass through the staging memory.
  __device__ __forceinline__ void Flush(const Values (&sums)[kPacks], int block_column, A* to,
                                        bool adds) const {
    const int columns = schedule_.packs * Span();
    A* const lines = reinterpret_cast<A*>(staging_);
    __syncthreads();
#pragma unroll
    for (int k = 0; k < kPacks; ++k) {
      if (k >= schedule_.packs) break;
      *reinterpret_cast<Values*>(lines + threadIdx.y * columns + k * Span() + threadIdx.x * N) =
          sums[k];
    }
    FoldLines(lines, blockDim.y, columns);
    for (int i = ThreadInBlock(); i < columns; i += ThreadsInBlock()) {
      const int column = block_column + i;
      if (0 <= column && column < width_) to[column] = adds ? to[column] + lines[i] : lines[i];
    }
  }

  const TypedBackward<S, Y>& in_;
  const Schedule& schedule_;
  const int width_;
  const StagingBuffer<A, N> gains_;
  char* const staging_;
  const StagingBuffer<S, N> sums_;
  const StagingBuffer<Y, N> dys_;
  const StagingBuffer<S, N> dsums_;
  RowSum<A, 2, kHasClusters> row_sum_;
  int column_;  // of this thread's first pack; negative if that starts in the row before
};

}  // namespace jaxkern
