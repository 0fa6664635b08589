// The forward pass for the few rows of a decoding step. Its time is the latency of one block, so
// it serves only the usual options and spends no instruction on the others.
#include "cuda/reduce.cuh"
#include "ops/norm/cuda/forward.cuh"

namespace jaxkern {
namespace {

template <typename X, typename S, typename P>
struct FewRows {
  const X* x;
  const S* residual;
  const P* weight;
  const P* bias;
  X* y;
  S* sum;
  unsigned width;
  NormOptions<float> options;
  Statistics<float>* statistics;
};

template <int N>
__device__ __forceinline__ float SumOfSquares(const Pack<float, N>& values) {
  float totals[2] = {};
#pragma unroll
  for (int i = 0; i < N; ++i) totals[i % 2] += values[i] * values[i];
  return totals[0] + totals[1];
}

template <typename X, typename S, int N>
__device__ __forceinline__ Pack<S, N> Add(const Pack<X, N>& xs, const Pack<S, N>& residuals) {
  if constexpr (sizeof(S) == 2) {
    using Pair = std::conditional_t<std::is_same_v<S, Half>, __half2, __nv_bfloat162>;
    auto sums = BitCast<Pack<uint32_t, N / 2>>(xs);
    const auto others = BitCast<Pack<uint32_t, N / 2>>(residuals);
#pragma unroll
    for (int i = 0; i < N / 2; ++i) {
      sums[i] = BitCast<uint32_t>(__hadd2(BitCast<Pair>(sums[i]), BitCast<Pair>(others[i])));
    }
    return BitCast<Pack<S, N>>(sums);
  } else {
    Pack<S, N> sums = residuals;
    AddTo(sums, xs);
    return sums;
  }
}

template <typename X, typename S, typename P, int kPacks, int kWarps, bool kCenter>
__global__ void __launch_bounds__(kWarps* kWarpSize, 1)
    NormaliseFewRows(const FewRows<X, S, P> args) {
  constexpr int N = kPackSize<X>;
  constexpr unsigned kSpan = kWarps * kWarpSize * N;
  using Values = Pack<float, N>;
  __shared__ Pack<float, kWarps> warp_sums[2];
  const NormOptions<float>& options = args.options;
  const unsigned start = blockIdx.x * args.width;
  // Threads past the row's end repeat its last pack, which needs no branch, but add nothing.
  const auto has = [&](int k) { return threadIdx.x * N + k * kSpan < args.width; };
  const auto column = [&](int k) { return min(threadIdx.x * N + k * kSpan, args.width - N); };

  Pack<X, N> xs[kPacks];
  Pack<S, N> sums[kPacks] = {};
  Pack<P, N> weights[kPacks], biases[kPacks] = {};
#pragma unroll
  for (int k = 0; k < kPacks; ++k) xs[k] = LoadPack<N>(args.x + (start + column(k)));
#pragma unroll
  for (int k = 0; k < kPacks; ++k) {
    if (args.residual) sums[k] = LoadPack<N>(args.residual + (start + column(k)));
  }
#pragma unroll
  for (int k = 0; k < kPacks; ++k) {
    weights[k] = LoadPack<N>(args.weight + column(k));
    if (kCenter && args.bias) biases[k] = LoadPack<N>(args.bias + column(k));
  }

  Values values[kPacks];
#pragma unroll
  for (int k = 0; k < kPacks; ++k) {
    sums[k] = Add(xs[k], sums[k]);
    if (args.sum) StorePack(args.sum + (start + column(k)), sums[k]);
    values[k] = Widen(sums[k]);
  }
  const auto sum_over_row = [&](const auto& of_pack, Pack<float, kWarps>& shared) {
    Pack<float, kPacks> totals;
#pragma unroll
    for (int k = 0; k < kPacks; ++k) {
      const float total = of_pack(values[k]);
      totals[k] = has(k) ? total : 0;
    }
    return BlockSum(PairwiseSum(totals), shared);
  };
  const auto for_each_value = [&](const auto& change) {
#pragma unroll
    for (int k = 0; k < kPacks; ++k) {
#pragma unroll
      for (int i = 0; i < N; ++i) change(values[k][i]);
    }
  };

  float mean = 0;
  if constexpr (kCenter) {
    mean = options.Mean(
        sum_over_row([](const Values& pack) { return PairwiseSum(pack); }, warp_sums[0]));
    for_each_value([&](float& value) { value -= mean; });
  }
  const float inverse = options.InverseDeviation(sum_over_row(SumOfSquares<N>, warp_sums[1]));
  for_each_value([&](float& value) { value *= inverse; });
  if (options.round_to != DType::kF32) {
#pragma unroll
    for (int k = 0; k < kPacks; ++k) values[k] = Widen(Narrow<X>(values[k]));
  }
#pragma unroll
  for (int k = 0; k < kPacks; ++k) {
    const Values weight = Widen(weights[k]), bias = Widen(biases[k]);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float gain = weight[i] + options.weight_offset;
      values[k][i] = kCenter ? values[k][i] * gain + bias[i] : values[k][i] * gain;
    }
    StorePack(args.y + (start + column(k)), Narrow<X>(values[k]));
  }
  if (args.statistics && threadIdx.x == 0) args.statistics[blockIdx.x] = {mean, inverse};
}

template <typename X, typename S, typename P, bool kCenter>
bool TryLaunch(Stream stream, const NormParams& params, FewRowsPlan plan) {
  const FewRows<X, S, P> arguments{
      .x = static_cast<const X*>(params.summands.x),
      .residual = static_cast<const S*>(params.summands.residual),
      .weight = reinterpret_cast<const P*>(params.weight.data),
      .bias = reinterpret_cast<const P*>(params.bias.data),
      .y = static_cast<X*>(params.y),
      .sum = static_cast<S*>(params.sum),
      .width = static_cast<unsigned>(params.shape.width),
      .options = params.options.As<float>(),
      .statistics = static_cast<Statistics<float>*>(params.statistics),
  };
  const auto launch = [&]<int kPacks, int kWarps>() {
    if (plan != FewRowsPlan{kPacks, kWarps}) return false;
    Launch(NormaliseFewRows<X, S, P, kPacks, kWarps, kCenter>,
           {.blocks = GridX(params.shape.rows), .threads = kWarps * kWarpSize}, stream, arguments);
    return true;
  };
  return launch.template operator()<1, 4>() || launch.template operator()<1, 8>() ||
         launch.template operator()<2, 8>() || launch.template operator()<4, 8>();
}

}  // namespace

bool TryLaunchFewRows(Stream stream, const NormParams& params) {
  const Summands& in = params.summands;
  const NormOptions<double>& options = params.options;
  const bool is_usual = in.x_scale == 1 && (!in.residual || in.residual_scale == 1) &&
                        options.out_scale == 1 && params.y_type == in.x_type &&
                        (options.round_to == in.x_type || options.round_to == DType::kF32) &&
                        params.weight.data && (options.center || !params.bias.data) &&
                        params.weight.entry_size == 0 && params.bias.entry_size == 0;
  const auto plan = is_usual ? PlanFewRows(BasicLimits(), RowsOf(params)) : std::nullopt;
  if (!plan) return false;
  bool launched = false;
  VisitTypes(params, [&]<typename X, typename S, typename P>(X, S, P) {
    if constexpr (!std::is_same_v<S, double>) {
      launched = options.center ? TryLaunch<X, S, P, true>(stream, params, *plan)
                                : TryLaunch<X, S, P, false>(stream, params, *plan);
    }
  });
  return launched;
}

}  // namespace jaxkern
