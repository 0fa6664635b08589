// The forward pass with threads along the inner axis. A tile is read once for each pass, and all
// but the first find it in cache. Rows too long for registers come here too, as tiles of one
// column.
#include "norm/columns.cuh"
#include "norm/forward.cuh"

namespace jaxkern {
namespace {

constexpr int kLoadsInFlight = 4;

template <typename A>
__device__ __forceinline__ A LoadAny(const void* data, DType dtype, int64_t at) {
  A value;
  VisitBeside<A>(dtype, [&]<typename T>(T) { value = Load(static_cast<const T*>(data) + at); });
  return value;
}

template <typename X, typename S, int N>
__global__ void __launch_bounds__(kMaxTileThreads, 2)
    NormaliseColumns(const __grid_constant__ NormParams params, const TypedSummands<X, S> in,
                     const NormOptions<Arithmetic<S>> options, const int64_t tiles_per_row) {
  using A = Arithmetic<S>;
  extern __shared__ __align__(16) char shared[];
  const int64_t width = params.shape.width, inner = params.shape.inner;

#pragma unroll 1
  for (int64_t tile = blockIdx.x; tile < params.shape.rows * tiles_per_row; tile += gridDim.x) {
    const int64_t row = tile / tiles_per_row;
    const int64_t column = ((tile - row * tiles_per_row) * blockDim.x + threadIdx.x) * N;
    const int64_t lines = column < inner ? width : 0;
    const int64_t start = row * width * inner + column;

    const auto for_each_line = [&]<int kBatch>(const auto& body) {
#pragma unroll 1
      for (int64_t first = threadIdx.y; first < lines; first += kBatch * blockDim.y) {
        Pack<X, N> xs[kBatch] = {};
        Pack<S, N> residuals[kBatch] = {};
#pragma unroll
        for (int k = 0; k < kBatch; ++k) {
          const int64_t line = first + k * blockDim.y, at = start + line * inner;
          if (line < lines) xs[k] = LoadPack<N>(in.x + at);
          if (line < lines && in.residual) residuals[k] = LoadPack<N>(in.residual + at);
        }
#pragma unroll
        for (int k = 0; k < kBatch; ++k) {
          const int64_t line = first + k * blockDim.y;
          if (line >= lines) break;
          if constexpr (std::is_same_v<X, S>) {
            if (in.residual || in.x_scale != 1) xs[k] = in.Sum(xs[k], residuals[k]);
            body(line, xs[k]);
          } else {
            body(line, in.Sum(xs[k], residuals[k]));
          }
        }
      }
    };
    const auto sum_of = [&](const auto& term) {
      Pack<A, N> totals = Splat<A, N>(0);
      for_each_line.template operator()<kLoadsInFlight>([&](int64_t, const Pack<S, N>& sums) {
        const Pack<A, N> values = Widen(sums);
#pragma unroll
        for (int i = 0; i < N; ++i) totals[i] += term(values[i], i);
      });
      return ColumnSum(totals, shared);
    };

    A means[N] = {}, inverses[N];
    if (options.center) {
      const Pack<A, N> totals = sum_of([](A value, int) { return value; });
#pragma unroll
      for (int i = 0; i < N; ++i) means[i] = options.Mean(totals[i]);
    }
    const Pack<A, N> squares =
        sum_of([&](A value, int i) { return (value - means[i]) * (value - means[i]); });
#pragma unroll
    for (int i = 0; i < N; ++i) inverses[i] = options.InverseDeviation(squares[i]);

    const char *weight = params.weight.For(row), *bias = params.bias.For(row);
    for_each_line.template operator()<1>([&](int64_t line, const Pack<S, N>& sums) {
      const int64_t at = start + line * inner;
      const A w = weight ? LoadAny<A>(weight, params.parameter_type, line) : 1;
      const A b = bias ? LoadAny<A>(bias, params.parameter_type, line) : 0;
      if (params.sum) StorePack(static_cast<S*>(params.sum) + at, sums);
      Pack<A, N> values = Widen(sums);
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = (values[i] - means[i]) * inverses[i];
      VisitRounding<A>(options.round_to, [&](const auto& round) { round(values); });
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = options.Affine(values[i], w, b);
      VisitBeside<A>(params.y_type, [&]<typename Y>(Y) {
        StorePack(static_cast<Y*>(params.y) + at, Narrow<Y>(values));
      });
    });
  }
}

}  // namespace

void LaunchColumns(Stream stream, const NormParams& params) {
  const Summands& in = params.summands;
  VisitSummands(in, [&]<typename X, typename S>(X, S) {
    using A = Arithmetic<S>;
    constexpr int N = kPackSize<S>;
    const bool packed =
        params.shape.inner % N == 0 && Aligned(16, in.x, in.residual, params.y, params.sum);
    const int pack_size = packed ? N : 1;
    const TilePlan plan = TilePlan::For(params.shape, pack_size);
    const Grid grid{GridX(params.shape.rows * plan.tiles_per_row), dim3(plan.lanes, plan.lines),
                    plan.SumBytes(pack_size * sizeof(A))};
    Launch(packed ? NormaliseColumns<X, S, N> : NormaliseColumns<X, S, 1>, grid, stream, params,
           TypedSummands<X, S>(in), params.options.As<A>(), plan.tiles_per_row);
  });
}

}  // namespace jaxkern
