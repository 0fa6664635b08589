// The forward pass with threads along the inner axis. A tile is read once if it fits in shared
// memory, and otherwise once for each pass. Rows that the row kernels cannot hold come here too, as
// tiles of one column.
#include "cuda/reduce.cuh"
#include "cuda/tiles.cuh"
#include "ops/norm/cuda/forward.cuh"

namespace jaxkern {
namespace {

template <typename X, typename S, int N>
__global__ void __launch_bounds__(kMaxTileThreads, 2)
    NormaliseColumns(const __grid_constant__ NormParams params, const TypedSummands<X, S> in,
                     const NormOptions<Arithmetic<S>> options, const TilePlan plan) {
  using A = Arithmetic<S>;
  using Values = Pack<A, N>;
  extern __shared__ __align__(16) char shared[];
  char* unused = shared;
  const StagingBuffer<S, N> sums(&unused, plan.staged_steps);
  const StagingBuffer<X, N> xs(&unused, in.residual ? plan.staged_steps : 0);

#pragma unroll 1
  for (int64_t index = blockIdx.x; index < params.shape.rows * plan.tiles_per_row;
       index += gridDim.x) {
    const Tile<N> tile(params.shape, plan, index);
    const auto stage = [&](int64_t first, int count) {
      if (in.residual) tile.CopyAsync(xs, in.x, first, count);
      tile.CopyAsync(sums, in.residual ? in.residual : reinterpret_cast<const S*>(in.x), first,
                     count);
      __pipeline_commit();
      __pipeline_wait_prior(0);
      if (in.residual) {
#pragma unroll 2
        for (int k = 0; k < count; ++k) sums.Put(k, in.Sum(xs[k], sums[k]));
      } else if constexpr (std::is_same_v<X, S>) {
#pragma unroll 1
        for (int k = 0; in.x_scale != 1 && k < count; ++k) {
          sums.Put(k, in.Sum(sums[k], {}));
        }
      }
    };
    const auto sum_of = [&](bool is_first, const auto& term, const auto& finish) {
      Values totals = {};
      tile.Pass(plan, is_first, stage, [&](int64_t, int count, int) {
#pragma unroll 2
        for (int k = 0; k < count; ++k) {
          const Values values = Widen(sums[k]);
#pragma unroll
          for (int i = 0; i < N; ++i) totals[i] += term(values[i], i);
        }
      });
      return ColumnSum(totals, unused, finish);
    };

    Values means = {};
    if (options.center) {
      means = sum_of(
          true, [](A value, int) { return value; }, [&](A sum) { return options.Mean(sum); });
    }
    const Values inverses = sum_of(
        !options.center, [&](A value, int i) { return (value - means[i]) * (value - means[i]); },
        [&](A sum) { return options.InverseDeviation(sum); });
    if (params.statistics && threadIdx.y == 0 && tile.steps > 0) {
      auto* to = static_cast<Statistics<A>*>(params.statistics) + tile.row * params.shape.inner;
#pragma unroll
      for (int i = 0; i < N; ++i) to[tile.column + i] = {means[i], inverses[i]};
    }

    const char *weight = params.weight.For(tile.row), *bias = params.bias.For(tile.row);
    tile.Pass(plan, false, stage, [&](int64_t first, int count, int) {
      int64_t at = tile.At(first), line = tile.Line(first);
#pragma unroll 1
      for (int k = 0; k < count; ++k, at += tile.stride, line += blockDim.y) {
        const A w = LoadParameter<A>(weight, params.parameter_type, line, 1);
        const A b = LoadParameter<A>(bias, params.parameter_type, line, 0);
        const Pack<S, N> sum = sums[k];
        if (params.sum) StorePack(static_cast<S*>(params.sum) + at, sum);
        Values values = Widen(sum);
#pragma unroll
        for (int i = 0; i < N; ++i) values[i] = (values[i] - means[i]) * inverses[i];
        VisitRounding<A>(options.round_to, [&](const auto& round) { round(values); });
#pragma unroll
        for (int i = 0; i < N; ++i) values[i] = options.Affine(values[i], w, b);
        VisitBeside<A>(params.y_type, [&]<typename Y>(Y) {
          StorePack(static_cast<Y*>(params.y) + at, Narrow<Y>(values));
        });
      }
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
    const TilePlan plan =
        TilePlan::For(BasicLimits(), params.shape.width, params.shape.inner, packed ? N : 1,
                      sizeof(S) + (in.residual ? sizeof(X) : 0), sizeof(A));
    const Grid grid{GridX(params.shape.rows * plan.tiles_per_row), dim3(plan.lanes, plan.lines),
                    plan.shared_bytes};
    Launch(packed ? NormaliseColumns<X, S, N> : NormaliseColumns<X, S, 1>, grid, stream, params,
           TypedSummands<X, S>(in), params.options.As<A>(), plan);
  });
}

}  // namespace jaxkern
