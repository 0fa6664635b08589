// The pipelined forward pass. In each step a cluster sums kRows rows, sums the squares of the rows
// before them, and writes the rows before those. The sums cross the cluster during the writing.
#include "ops/norm/cuda/forward.cuh"
#include "ops/norm/cuda/pipeline.cuh"

namespace jaxkern {
namespace pipeline {
namespace {

template <typename T, int kRows>
class ForwardWorker {
  static constexpr int kStages = kForwardPipeline.steps * kRows;
  static constexpr int kLag = 2 * kRows;  // from the row that is summed to the row that is written
  static constexpr int kAhead = kStages - kLag;
  using Rows = StagedRows<T, kForwardPipeline.arrays, kStages>;

 public:
  __device__ ForwardWorker(const NormParams& params, const NormOptions<float>& options,
                           char* shared)
      : params_(params),
        options_(options),
        rows_({static_cast<const T*>(params.summands.x)}, &shared),
        reducer_(shared) {}

  __device__ __forceinline__ void Normalise(const Run& run) {
    const Slice slice = run.OwnSlice();
#pragma unroll 1
    for (int index = 0; index < kAhead; ++index) rows_.Start(run, slice, index);
    Step next = {}, summed = {}, squared = {};
    ForEachOfStep<kRows>([&](int i) { rows_.LoadRemainders(run, slice, i, next[i].remainders); });
    LoadAffine(run, slice);

#pragma unroll 1
    for (int first = 0; first < run.count + kLag; first += kRows) {
      const Step written = squared;
      squared = summed, summed = next;

      // The sums of this step's rows, and the squares of the last step's.
      typename Reducer<kRows>::Values sums = {}, last_sums = {};
      ForEachOfStep<kRows>([&](int i) {
        const int index = first + i;
        rows_.LoadRemainders(run, slice, index + kRows, next[i].remainders);
        if (index >= run.count) return;
        rows_.Wait(index);
        if (options_.center) sums[2 * i] = Sum(slice, index, summed[i]);
      });
      if (first > 0) last_sums = reducer_.Receive();
      ForEachOfStep<kRows>([&](int i) {
        const int index = first - kRows + i;
        squared[i].mean = options_.Mean(last_sums[2 * i]);
        if (run.Has(index)) sums[2 * i + 1] = SumOfSquares(slice, index, squared[i]);
      });
      if (first < run.count + kRows) reducer_.Send(sums);
      ForEachOfStep<kRows>([&](int i) {
        const int index = first - kLag + i;
        rows_.Prefetch(run, slice, index + kStages);
        if (run.Has(index)) Write(run, slice, index, written[i], last_sums[2 * i + 1]);
        rows_.Start(run, slice, index + kStages);
      });
    }
  }

 private:
  // What a thread holds of a row in registers.
  struct Row {
    Rows::Remainders remainders;
    float mean;
  };
  using Step = Pack<Row, kRows>;

  __device__ __forceinline__ void LoadAffine(const Run& run, const Slice& slice) {
    gains_ = LoadParameters(params_.weight.For(run.first_row), params_.parameter_type, slice, 1);
    shifts_ = LoadParameters(params_.bias.For(run.first_row), params_.parameter_type, slice, 0);
    ForEachPack<true, kPacks>(
        [&]<int M>(int, Pack<float, M>& gains, Pack<float, M>& shifts) {
#pragma unroll
          for (int i = 0; i < M; ++i) {
            gains[i] = options_.out_scale * (gains[i] + options_.weight_offset);
            shifts[i] *= options_.out_scale;
          }
        },
        gains_, shifts_);
  }

  // Calls body(values, k, gains, shifts) on this thread's packs of a row.
  __device__ __forceinline__ void ForEach(const Slice& slice, int index, const Row& row,
                                          const auto& body) const {
    ForEachOwnPack(
        slice,
        [&]<int M>(int k, const Pack<float, M>& gains, const Pack<float, M>& shifts) {
          body(rows_.template Read<M>(index, 0, k, row.remainders), k, gains, shifts);
        },
        gains_, shifts_);
  }

  __device__ __forceinline__ float Sum(const Slice& slice, int index, const Row& row) const {
    float sum = 0;
    ForEach(slice, index, row, [&](const auto& values, auto&&...) { sum += PairwiseSum(values); });
    return sum;
  }

  __device__ __forceinline__ float SumOfSquares(const Slice& slice, int index,
                                                const Row& row) const {
    float sums[2] = {};
    ForEach(slice, index, row, [&]<int M>(const Pack<float, M>& values, auto&&...) {
#pragma unroll
      for (int i = 0; i < M; ++i) sums[i % 2] += (values[i] - row.mean) * (values[i] - row.mean);
    });
    return sums[0] + sums[1];
  }

  __device__ __forceinline__ void Write(const Run& run, const Slice& slice, int index,
                                        const Row& row, float sum_of_squares) const {
    const Statistics<float> statistics{row.mean, options_.InverseDeviation(sum_of_squares)};
    const auto store = PackWriter(static_cast<T*>(params_.y) + run.Offset(index), slice);
    ForEach(slice, index, row,
            [&]<int M>(Pack<float, M> values, int k, const auto& gains, const auto& shifts) {
#pragma unroll
              for (int i = 0; i < M; ++i) {
                values[i] = statistics.Normalise(values[i]) * gains[i] + shifts[i];
              }
              store(k, values);
            });
    if (params_.statistics && blockIdx.x == 0 && threadIdx.x == 0) {
      static_cast<Statistics<float>*>(params_.statistics)[run.Row(index)] = statistics;
    }
  }

  const NormParams& params_;
  const NormOptions<float>& options_;
  Rows rows_;
  Reducer<kRows> reducer_;
  Fragment gains_, shifts_;
};

template <typename T, int kRows>
__global__ void __launch_bounds__(kMaxThreads<kRows>)
    Normalise(const __grid_constant__ Schedule schedule, const __grid_constant__ NormParams params,
              const __grid_constant__ NormOptions<float> options) {
  if constexpr (kHasClusters) {
    extern __shared__ __align__(16) char shared[];
    ForwardWorker<T, kRows> worker(params, options, shared);
    schedule.ForEachRun([&](const Run& run) { worker.Normalise(run); });
  }
}

}  // namespace
}  // namespace pipeline

bool TryLaunchPipeline(Stream stream, const NormParams& params) {
  const Summands& in = params.summands;
  if (SizeOf(in.x_type) != 2 || params.y_type != in.x_type || in.residual || params.sum ||
      in.x_scale != 1 || SizeOf(params.options.round_to) == 2) {
    return false;
  }
  if (!PrefersForwardPipeline(GroupRows(params), params.shape.width)) return false;
  const int64_t rows = params.shape.rows;
  const auto launch = [&]<typename T>(T) {
    return pipeline::TryLaunch(pipeline::Normalise<T, 1>, pipeline::Normalise<T, 2>,
                               kForwardPipeline, stream, params.shape, rows / GroupRows(params),
                               rows, params, params.options.As<float>());
  };
  return in.x_type == DType::kF16 ? launch(Half{}) : launch(BFloat16{});
}

}  // namespace jaxkern
