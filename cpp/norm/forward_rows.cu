// The forward pass for contiguous rows: each is read once and stays in registers.
#include "norm/forward.cuh"
#include "norm/row_sum.cuh"
#include "norm/rows.cuh"

namespace jaxkern {
namespace {

constexpr int kMaxThreads = 1024;

// P is the type of the weight and of the bias. Clusters stay to take further rows, and so keep
// their part of the weights in the L1 cache; a lone block is quicker to replace.
template <typename X, typename S, typename P, int kChunks, bool kRagged, bool kClustered>
__global__ void __launch_bounds__(kMaxThreads)
    NormaliseRows(const __grid_constant__ NormParams params, const TypedSummands<X, S> in,
                  const NormOptions<Arithmetic<S>> options, const int log_cluster) {
  if (kClustered && !kHasClusters) return;
  using A = Arithmetic<S>;
  constexpr int N = kPackSize<S>;
  extern __shared__ __align__(16) char shared[];
  const int log_parts = kClustered ? log_cluster : 0;
  RowSum<A, 1, kClustered> row_sum(shared, 1 << log_parts);

  const int64_t rows = params.shape.rows;
  const int width = params.shape.width;
  const int first_chunk =
      (blockIdx.x & ((1 << log_parts) - 1)) * kChunks * blockDim.x + threadIdx.x;
  const int64_t stride = int64_t{gridDim.x >> log_parts} * blockDim.y;

#pragma unroll 1
  for (int64_t first = int64_t{blockIdx.x >> log_parts} * blockDim.y; first < rows;
       first += stride) {
    const int64_t row = first + threadIdx.y, start = row * width;
    const auto for_each_chunk = [&](const auto& body) {
#pragma unroll
      for (int c = 0; c < kChunks; ++c) {
        const auto chunk =
            Chunk<N, kRagged>::Of(first_chunk + c * blockDim.x, start, row < rows ? width : 0);
        if (chunk.Exists()) body(c, chunk);
      }
    };

    Pack<X, N> xs[kChunks] = {};
    Pack<S, N> sums[kChunks] = {};
    const int64_t readable = rows * width - start;
    for_each_chunk([&](int c, auto chunk) {
      xs[c] = chunk.Load(in.x + start, readable);
      if (in.residual) sums[c] = chunk.Load(in.residual + start, readable);
    });
    if (kClustered &&
        row + stride < rows) {  // keeps memory busy while this block waits at its barriers
      for_each_chunk([&](int, auto chunk) {
        const int64_t next = start + stride * width + chunk.column;
        PrefetchToL2(in.x + next);
        if (in.residual) PrefetchToL2(in.residual + next);
      });
    }

    auto weights = Splat<P, N>(Narrow<P>(1)), biases = Splat<P, N>({});
    const P *weight, *bias;
    const auto find_parameters = [&] {
      weight = reinterpret_cast<const P*>(params.weight.For(row));
      bias = reinterpret_cast<const P*>(params.bias.For(row));
    };
    const auto load_parameters = [&](int, auto chunk) {
      if (weight) weights = chunk.LoadParameter(weight);
      if (bias) biases = chunk.LoadParameter(bias);
    };
    // One chunk a thread is the plan for a few rows, whose time is all latency.
    if constexpr (kChunks == 1) {
      find_parameters();
      for_each_chunk(load_parameters);
    }

    for_each_chunk([&](int c, auto chunk) {
      sums[c] = in.Sum(xs[c], sums[c]);
      if (params.sum) chunk.Store(static_cast<S*>(params.sum) + start, sums[c]);
    });

    const auto sum_of = [&](const auto& term) {
      A total = 0;
      for_each_chunk([&](int c, auto chunk) {
        Pack<A, N> terms = WidenAfresh(sums[c]);
#pragma unroll
        for (int i = 0; i < N; ++i) terms[i] = term(terms[i]);
        chunk.ClearOverhang(terms);
#pragma unroll
        for (int i = 0; i < N / 2; ++i) total += terms[i] + terms[i + N / 2];
      });
      return row_sum({total})[0];
    };
    const A mean = options.center ? sum_of([](A value) { return value; }) / width : 0;
    const A squares = sum_of([&](A value) { return (value - mean) * (value - mean); });
    const NormStatistics<A> statistics{mean, options.InverseDeviation(squares, width)};
    if (params.statistics && first_chunk == 0 && row < rows) {
      static_cast<NormStatistics<A>*>(params.statistics)[row] = statistics;
    }

    if constexpr (kChunks > 1) find_parameters();
    for_each_chunk([&](int c, auto chunk) {
      if constexpr (kChunks > 1) load_parameters(c, chunk);
      Pack<A, N> values = WidenAfresh(sums[c]);
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = statistics.Normalise(values[i]);
      RoundTo(options.round_to, values);
      const Pack<A, N> w = Widen(weights), b = Widen(biases);
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = options.Affine(values[i], w[i], b[i]);
      chunk.StoreAny(params.y, params.y_type, start, values);
    });
    if (!kClustered) break;
  }
}

RowPlan ChoosePlan(int64_t rows, int64_t packs, bool ragged) {
  const bool few = rows * packs <= int64_t{MultiprocessorCount()} * kMaxThreads;
  int chunks = ragged ? 4 : few && packs <= kMaxThreads ? 1 : packs <= 2 * kWarpSize ? 2 : 4;
  return RowPlan::Covering(packs, chunks, 128, kMaxThreads);
}

template <typename X, typename S, typename P>
bool TryLaunch(Stream stream, const NormParams& params) {
  using A = Arithmetic<S>;
  constexpr int N = kPackSize<S>;
  const NormShape& shape = params.shape;
  const bool ragged = shape.width % N != 0 || !Aligned(16, params.weight.data, params.bias.data);
  const int64_t packs = CeilDiv(shape.width + (ragged ? N - 1 : 0), N);
  const RowPlan plan = ChoosePlan(shape.rows, packs, ragged);
  if (plan.parts > kMaxCluster) return false;

  const auto kernel = plan.parts > 1               ? ragged ? NormaliseRows<X, S, P, 4, true, true>
                                                            : NormaliseRows<X, S, P, 4, false, true>
                      : ragged && plan.chunks == 2 ? NormaliseRows<X, S, P, 2, true, false>
                      : ragged                     ? NormaliseRows<X, S, P, 4, true, false>
                      : plan.chunks == 1           ? NormaliseRows<X, S, P, 1, false, false>
                      : plan.chunks == 2           ? NormaliseRows<X, S, P, 2, false, false>
                                                   : NormaliseRows<X, S, P, 4, false, false>;
  Grid grid{
      {}, dim3(plan.lanes, plan.rows), plan.SumBytes(sizeof(A)), static_cast<unsigned>(plan.parts)};
  int64_t blocks = CeilDiv(shape.rows, plan.rows) * plan.parts;
  if (plan.parts > 1)
    blocks = std::min<int64_t>(blocks, ResidentBlocks(kernel, grid));
  grid.blocks = GridX(blocks);
  if (grid.blocks.x != blocks) return false;
  Launch(kernel, grid, stream, params, TypedSummands<X, S>(params.summands), params.options.As<A>(),
         std::countr_zero(grid.cluster));
  return true;
}

}  // namespace

bool TryLaunchRows(Stream stream, const NormParams& params) {
  const Summands& in = params.summands;
  if (params.shape.inner != 1 || !Aligned(16, in.x, in.residual, params.y, params.sum))
    return false;
  bool launched = false;
  VisitSummands(in, [&]<typename X, typename S>(X, S) {
    launched = params.parameter_type == in.x_type ? TryLaunch<X, S, X>(stream, params)
                                                  : TryLaunch<X, S, Arithmetic<S>>(stream, params);
  });
  return launched;
}

void LaunchOnCuda(Stream stream, const NormParams& params) {
  if (!TryLaunchRows(stream, params)) LaunchColumns(stream, params);
}

}  // namespace jaxkern
