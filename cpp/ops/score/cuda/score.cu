#include "cuda/reduce.cuh"
#include "ops/score/cuda/row.cuh"

namespace jaxkern {
namespace {

using Reducer = RowReducer<float, 4, kHasClusters>;

// Calls body(row, lane, lanes) on this thread's rows, and perhaps on one past the last, so that
// all of a block's threads make the same calls. `blocks_per_row` blocks in a row share one.
template <typename F>
__device__ __forceinline__ void ForEachRow(int64_t rows, unsigned blocks_per_row, const F& body) {
  const int lane = blockIdx.x % blocks_per_row * blockDim.x + threadIdx.x;
  const int64_t stride = int64_t{gridDim.x / blocks_per_row} * blockDim.y;
  for (int64_t first = int64_t{blockIdx.x / blocks_per_row} * blockDim.y; first < rows;
       first += stride) {
    body(first + threadIdx.y, lane, blocks_per_row * blockDim.x);
  }
}

// Every thread of the row gets them. A loss has no temperature, and gets a moment of 0.
template <bool kForLoss, typename T, bool kPlain>
__device__ __forceinline__ RowStatistics ReduceRow(const Logits& logits, int64_t row, int lane,
                                                   const LogitRow<T, kPlain>& reader,
                                                   Reducer& reducer) {
  const bool is_read = row < logits.rows && logits.tokens[row] != kSkippedToken;
  const float scale = is_read && !kForLoss ? logits.Scale(row) : 1;
  // It passes through the reduction, and so is read before any thread writes over it.
  const float chosen = is_read && lane == 0 ? logits.Chosen<T>(row) : 0;
  ThreadSums own = is_read ? reader.Sum(scale) : ThreadSums{};
  const auto larger = [](float a, float b) { return fmaxf(a, b); };
  const float largest = reducer.Reduce(Splat<float, 4>(own.largest), larger, -FLT_MAX)[0];
  // In an f32 sum of few terms, rescaling would be the largest error. Such a row is still in L1.
  if (sizeof(T) == 4 && is_read && reader.IsShort()) {
    own = reader.Sum(scale, {.largest = largest});
  } else {
    own.ShiftTo(largest, scale);
  }
  const auto totals =
      reducer.Sum({own.sums.exps, kForLoss ? 0 : own.sums.moment, own.sums.shifted, chosen});
  const SoftmaxSums<float> sums{totals[0], totals[1], totals[2]};
  return is_read ? RowStatistics::Of(largest, sums, totals[3]) : RowStatistics::Skipped();
}

template <typename T, bool kPlain>
__global__ void __launch_bounds__(ScorePlan::kMaxThreads, 2)
    SumLogits(const __grid_constant__ StatisticsParams params, const int cluster) {
  extern __shared__ __align__(16) char shared[];
  const Logits& logits = params.logits;
  Reducer reducer(shared, cluster);
  ForEachRow(logits.rows, cluster, [&](int64_t row, int lane, int lanes) {
    const LogitRow<T, kPlain> reader(logits, row, lane, lanes);
    const RowStatistics statistics = ReduceRow<false>(logits, row, lane, reader, reducer);
    if (row < logits.rows && lane == 0) params.Write(row, statistics);
  });
}

template <typename T, bool kPlain>
__global__ void __launch_bounds__(ScorePlan::kMaxThreads, 2)
    CrossEntropyGradient(const __grid_constant__ CrossEntropyParams params, const int cluster,
                         const int cached_packs) {
  extern __shared__ __align__(16) char shared[];
  const Logits& logits = params.statistics.logits;
  auto* const cache = reinterpret_cast<typename LogitRow<T, kPlain>::Raw*>(shared);
  Reducer reducer(cache + cached_packs * ThreadsInBlock(), cluster);
  ForEachRow(logits.rows, cluster, [&](int64_t row, int lane, int lanes) {
    const LogitRow<T, kPlain> reader(logits, row, lane, lanes, cache + ThreadInBlock(),
                                     cached_packs);
    const RowStatistics statistics = ReduceRow<true>(logits, row, lane, reader, reducer);
    if (row >= logits.rows) return;
    if (lane == 0) params.statistics.Write(row, statistics);
    reader.WriteGradient(params.GradientOf(row, statistics), params.dlogits);
  });
}

template <typename T, bool kPlain>
__global__ void __launch_bounds__(ScorePlan::kMaxThreads, 2)
    ScoreGradient(const __grid_constant__ GradientParams params, const int blocks_per_row) {
  ForEachRow(params.logits.rows, blocks_per_row, [&](int64_t row, int lane, int lanes) {
    if (row >= params.logits.rows) return;
    LogitRow<T, kPlain>(params.logits, row, lane, lanes)
        .WriteGradient(params.GradientOf(row), params.dlogits);
  });
}

Grid GridOf(const RowPlan& block, int64_t rows, int blocks_per_row) {
  const int64_t most_groups = GridX(INT64_MAX) / blocks_per_row;
  return {.blocks = dim3(std::min(CeilDiv(rows, block.rows), most_groups) * blocks_per_row),
          .threads = dim3(block.lanes, block.rows),
          .cluster = static_cast<unsigned>(block.cluster)};
}

Grid GridOf(const ScorePlan& plan, int64_t rows) {
  Grid grid = GridOf(plan.block, rows, plan.block.cluster);
  grid.shared_bytes = plan.shared_bytes;
  return grid;
}

template <typename Kernel>
ScorePlan PlanFor(Kernel kernel, const Logits& logits, bool keeps_row) {
  const int64_t row_bytes = int64_t{logits.vocabulary} * SizeOf(logits.dtype);
  return PlanScores(LimitsFor(kernel), logits.rows, row_bytes, keeps_row);
}

template <typename F>
void VisitVariant(const Logits& logits, const F& visit) {
  VisitUpToF32(logits.dtype, [&]<typename T>(T) {
    const bool is_plain = !logits.bias.data && !logits.soft_cap.IsOn() && !logits.mask.words;
    is_plain ? visit.template operator()<T, true>() : visit.template operator()<T, false>();
  });
}

// XLA aligns its buffers, and the slices of them that it passes, to far more than a pack.
void CheckAligned(const Logits& logits, const void* dlogits) {
  if (!Aligned(ScorePlan::kPackBytes, logits.data, dlogits)) {
    throw std::invalid_argument("the logits are not aligned");
  }
}

}  // namespace

void LaunchOnCuda(Stream stream, const StatisticsParams& params) {
  VisitVariant(params.logits, [&]<typename T, bool kPlain>() {
    const ScorePlan plan = PlanFor(SumLogits<T, kPlain>, params.logits, false);
    Launch(SumLogits<T, kPlain>, GridOf(plan, params.logits.rows), stream, params,
           plan.block.cluster);
  });
}

void LaunchOnCuda(Stream stream, const CrossEntropyParams& params) {
  const Logits& logits = params.statistics.logits;
  CheckAligned(logits, params.dlogits);
  VisitVariant(logits, [&]<typename T, bool kPlain>() {
    if constexpr (std::is_same_v<T, Half>) {
      throw std::invalid_argument("an f16 gradient needs the loss's scale, which is not known yet");
    } else {
      const ScorePlan plan = PlanFor(CrossEntropyGradient<T, kPlain>, logits, true);
      Launch(CrossEntropyGradient<T, kPlain>, GridOf(plan, logits.rows), stream, params,
             plan.block.cluster, plan.cached_packs);
    }
  });
}

void LaunchOnCuda(Stream stream, const GradientParams& params) {
  CheckAligned(params.logits, params.dlogits);
  VisitVariant(params.logits, [&]<typename T, bool kPlain>() {
    constexpr int kThreads = 256, kPacksPerThread = 8;
    const int64_t lanes = CeilDiv(params.logits.vocabulary, kPackSize<T> * kPacksPerThread);
    const RowPlan block = RowPlan::Covering(std::min<int64_t>(lanes, kThreads), kThreads, kThreads);
    const int blocks_per_row = CeilDiv(lanes, kThreads);
    Launch(ScoreGradient<T, kPlain>, GridOf(block, params.logits.rows, blocks_per_row), stream,
           params, blocks_per_row);
  });
}

}  // namespace jaxkern
