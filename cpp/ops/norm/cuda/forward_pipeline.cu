// The pipelined forward pass. In each step a cluster sums one row, sums the squares of the row
// before it, and writes the row before that. Both sums cross the cluster during the writing.
#include "ops/norm/cuda/forward.cuh"
#include "ops/norm/cuda/pipeline.cuh"

namespace jaxkern {
namespace pipeline {
namespace {

template <typename T>
class ForwardWorker {
  static constexpr int kLag = 2;  // steps from a row's sum to its writing
  static constexpr int kAhead = kForwardPipeline.stages - kLag;
  using Rows = StagedRows<T, kForwardPipeline.arrays, kForwardPipeline.stages>;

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
    Row next = {}, summed = {}, squared = {};
    rows_.LoadRemainders(run, slice, 0, next.remainders);
    LoadAffine(run, slice);

#pragma unroll 1
    for (int step = 0; step < run.count + kLag; ++step) {
      const Row written = squared;
      squared = summed, summed = next;
      rows_.LoadRemainders(run, slice, step + 1, next.remainders);

      // The sum of one row, and the squares of the row before it.
      Pack<float, 2> sums = {}, last_sums = {};
      if (step < run.count) {
        rows_.Wait(step);
        if (options_.center) sums[0] = Sum(slice, step, summed);
      }
      if (step > 0) last_sums = reducer_.Receive();
      squared.mean = options_.Mean(last_sums[0]);
      if (step > 0 && step <= run.count) sums[1] = SumOfSquares(slice, step - 1, squared);
      if (step <= run.count) reducer_.Send(sums);
      rows_.Prefetch(run, slice, step + kAhead);
      if (step >= kLag) Write(run, slice, step - kLag, written, last_sums[1]);
      rows_.Start(run, slice, step + kAhead);
    }
  }

 private:
  // What a thread holds of a row in registers.
  struct Row {
    Rows::Remainders remainders;
    float mean;
  };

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
  Reducer reducer_;
  Fragment gains_, shifts_;
};

template <typename T>
__global__ void __launch_bounds__(PipelinePlan::kMaxThreads)
    Normalise(const __grid_constant__ Schedule schedule, const __grid_constant__ NormParams params,
              const __grid_constant__ NormOptions<float> options) {
  if constexpr (kHasClusters) {
    extern __shared__ __align__(16) char shared[];
    ForwardWorker<T> worker(params, options, shared);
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
  const auto kernel =
      in.x_type == DType::kF16 ? pipeline::Normalise<Half> : pipeline::Normalise<BFloat16>;
  const int64_t rows = params.shape.rows;
  return pipeline::TryLaunch(kernel, kForwardPipeline, stream, params.shape,
                             rows / GroupRows(params), rows, params, params.options.As<float>());
}

}  // namespace jaxkern
