// The pipelined backward pass. A thread's registers hold the parameters' sums, and shared memory
// holds the gains, and the kRows rows of the present step and of the next.
#include "cuda/staging.cuh"
#include "ops/norm/cuda/backward.cuh"
#include "ops/norm/cuda/pipeline.cuh"

namespace jaxkern {
namespace pipeline {
namespace {

template <typename T, int kRows>
class BackwardWorker {
  static constexpr int kStages = kBackwardPipeline.steps * kRows;
  using Rows = StagedRows<T, kBackwardPipeline.arrays, kStages>;

 public:
  __device__ BackwardWorker(const TypedBackward<T, T>& in, char* shared)
      : in_(in),
        rows_({in.sum, in.dy}, &shared),
        gain_memory_(TakeForWarp<float>(&shared, kWarpColumns)),
        reducer_(shared) {}

  // The run's sums for the parameters replace those in the workspace, unless it `accumulates`.
  __device__ __forceinline__ void Differentiate(const Run& run, bool accumulates) {
    const Slice slice = run.OwnSlice();
    Step next = {};
    const auto load_next = [&](int first) {
      ForEachOfStep<kRows>([&](int i) {
        if (run.Has(first + i)) next[i].statistics = in_.statistics[run.Row(first + i)];
        rows_.LoadRemainders(run, slice, first + i, next[i].remainders);
      });
    };
#pragma unroll 1
    for (int index = 0; index < kStages; ++index) rows_.Start(run, slice, index);
    load_next(0);
    LoadGains(run, slice);

    dweights_ = dbiases_ = {};
#pragma unroll 1
    for (int first = 0; first < run.count; first += kRows) {
      const Step step = next;
      load_next(first + kRows);
      Pack<Totals, kRows> totals = {};
      ForEachOfStep<kRows>([&](int i) {
        if (!run.Has(first + i)) return;
        rows_.Wait(first + i);
        totals[i] = Accumulate(slice, first + i, step[i]);
      });
      reducer_.Send(BitCast<typename Reducer<kRows>::Values>(totals));
      rows_.Prefetch(run, slice, first + kStages);
      totals = BitCast<Pack<Totals, kRows>>(reducer_.Receive());
      ForEachOfStep<kRows>([&](int i) {
        if (i > 0) rows_.Prefetch(run, slice, first + i + kStages);
        if (run.Has(first + i)) Write(run, slice, first + i, step[i], totals[i]);
        rows_.Start(run, slice, first + i + kStages);
      });
    }

    if (accumulates) ClusterSync();  // other threads wrote these columns for the last run
    float* const part = in_.PartSums(blockIdx.z, blockIdx.y, run.width);
    if (in_.wants_dweight) StorePartialSums(slice, dweights_, part, accumulates);
    if (in_.wants_dbias) StorePartialSums(slice, dbiases_, part + run.width, accumulates);
  }

 private:
  // What a thread holds of a row in registers.
  struct Row {
    Statistics<float> statistics;
    Rows::Remainders remainders;
  };
  using Step = Pack<Row, kRows>;
  using Totals = Pack<float, 2>;  // a row's sums of g and g * n

  template <int M>
  struct Operands {
    Pack<float, M> sum, dy, gains;
  };

  __device__ StagingBuffer<float, N> Gains() const {
    char* memory = reinterpret_cast<char*>(gain_memory_);
    return {&memory, kPacks, Lane(), kWarpSize};
  }

  __device__ __forceinline__ void LoadGains(const Run& run, const Slice& slice) {
    Fragment weights = LoadParameters(in_.weight.For(run.first_row), in_.weight_type, slice, 1);
#pragma unroll
    for (int k = 0; k < kPacks; ++k) {
#pragma unroll
      for (int i = 0; i < N; ++i) weights.packs[k][i] = in_.Gain(weights.packs[k][i]);
      Gains().Put(k, weights.packs[k]);
    }
    remainder_gain_ = in_.Gain(weights.remainder[0]);
  }

  // Calls body(operands, k, dweight, dbias) on this thread's packs of a row.
  __device__ __forceinline__ void ForEach(const Slice& slice, int index, const Row& row,
                                          const auto& body) {
    ForEachOwnPack(
        slice,
        [&]<int M>(int k, Pack<float, M>& dweight, Pack<float, M>& dbias) {
          Operands<M> operands{rows_.template Read<M>(index, 0, k, row.remainders),
                               rows_.template Read<M>(index, 1, k, row.remainders),
                               {remainder_gain_}};
          if constexpr (M > 1) operands.gains = Gains()[k];
          body(operands, k, dweight, dbias);
        },
        dweights_, dbiases_);
  }

  // Adds a row to the parameters' sums, and gives this thread's totals.
  __device__ __forceinline__ Totals Accumulate(const Slice& slice, int index, const Row& row) {
    Totals totals = {};
    ForEach(slice, index, row, [&]<int M>(const Operands<M>& of, int, auto& dweight, auto& dbias) {
#pragma unroll
      for (int i = 0; i < M; ++i) {
        const float normalised = row.statistics.Normalise(of.sum[i]), g = of.dy[i] * of.gains[i];
        totals[0] += g;
        totals[1] += g * normalised;
        dweight[i] += of.dy[i] * normalised;
        dbias[i] += of.dy[i];
      }
    });
    return totals;
  }

  // Statistics::SumGradient, with the factors that a row shares multiplied beforehand.
  __device__ __forceinline__ void Write(const Run& run, const Slice& slice, int index,
                                        const Row& row, const Totals& totals) {
    const float mean_of_g = in_.options.center ? in_.options.Mean(totals[0]) : 0;
    const float slope = in_.options.Mean(totals[1]) * row.statistics.inverse_deviation;
    const float scale = in_.x_scale * row.statistics.inverse_deviation;
    const auto store = PackWriter(static_cast<T*>(in_.dx) + run.Offset(index), slice);
    ForEach(slice, index, row, [&]<int M>(const Operands<M>& of, int k, auto&...) {
      Pack<float, M> dx;
#pragma unroll
      for (int i = 0; i < M; ++i) {
        const float deviation = of.sum[i] - row.statistics.mean;
        dx[i] = (of.dy[i] * of.gains[i] - mean_of_g - deviation * slope) * scale;
      }
      store(k, dx);
    });
  }

  // The packs are not aligned in the workspace. So that a warp's stores are contiguous, they pass
  // through the gains' memory.
  __device__ __forceinline__ void StorePartialSums(const Slice& slice, const Fragment& sums,
                                                   float* row, bool accumulates) const {
    const auto store = [&](float* to, float sum) {
      if (accumulates) {
        atomicAdd(to, sum);  // nothing races with it, but it need not wait for a load
      } else {
        *to = sum;
      }
    };
#pragma unroll
    for (int k = 0; k < kPacks; ++k) {
      reinterpret_cast<Pack<float, N>*>(gain_memory_)[k * kWarpSize + Lane()] = sums.packs[k];
    }
    __syncwarp();
    float* const chunk = slice.InRow(row, 0) - Lane() * N;
    const int columns = __shfl_sync(kFullWarp, slice.ChunkPacks(), 0) * N;
#pragma unroll 4
    for (int i = Lane(); i < columns; i += kWarpSize) store(chunk + i, gain_memory_[i]);
    if (slice.Has(kPacks)) store(slice.InRow(row, kPacks), sums.remainder[0]);
    __syncwarp();
  }

  const TypedBackward<T, T>& in_;
  Rows rows_;
  float* const gain_memory_;
  Reducer<kRows> reducer_;
  float remainder_gain_;
  Fragment dweights_, dbiases_;
};

template <typename T, int kRows>
__global__ void __launch_bounds__(kMaxThreads<kRows>)
    Differentiate(const __grid_constant__ Schedule schedule,
                  const __grid_constant__ TypedBackward<T, T> in) {
  if constexpr (kHasClusters) {
    extern __shared__ __align__(16) char shared[];
    BackwardWorker<T, kRows> worker(in, shared);
    bool accumulates = false;
    schedule.ForEachRun([&](const Run& run) {
      worker.Differentiate(run, accumulates);
      accumulates = true;
    });
  }
}

}  // namespace
}  // namespace pipeline

int64_t TryLaunchPipeline(Stream stream, const NormBackwardParams& params) {
  if (params.shape.inner != 1 || SizeOf(params.sum_type) != 2 || params.y_type != params.sum_type ||
      params.dsum || params.dresidual || SizeOf(params.options.round_to) == 2 ||
      !Aligned(16, params.sum, params.dy, params.dx, params.weight.data)) {
    return 0;
  }
  if (!PrefersBackwardPipeline(params.shape.width)) return 0;
  const ParameterGradients& gradients = params.gradients;
  const auto launch = [&]<typename T>(T) {
    return pipeline::TryLaunch(pipeline::Differentiate<T, 1>, pipeline::Differentiate<T, 2>,
                               kBackwardPipeline, stream, params.shape, gradients.groups,
                               PartsPerGroup(gradients, params.shape.rows),
                               TypedBackward<T, T>(params));
  };
  return params.sum_type == DType::kF16 ? launch(Half{}) : launch(BFloat16{});
}

}  // namespace jaxkern
