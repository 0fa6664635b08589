// The forward pass for contiguous rows: each is read once and stays in registers. At Hopper's
// memory speed there is time for about 40 instructions an element, so options are branches over a
// thread's whole share, and packs that it does not have are zeros that go through the arithmetic.
#include "norm/forward.cuh"
#include "norm/row_sum.cuh"
#include "norm/rows.cuh"

namespace jaxkern {
namespace {

constexpr int kMaxThreads = 1024;

// P is the type of the weight and of the bias. Rows that share an entry of them form a group.
template <typename X, typename S, typename P>
struct RowArguments {
  TypedSummands<X, S> in;
  const P* weight;
  const P* bias;
  void* y;
  S* sum;
  unsigned group_rows;
  int width;
  int weight_stride;
  int bias_stride;
  int log_parts;
  DType y_type;
  NormOptions<Arithmetic<S>> options;
};

// The columns of one row that one thread holds: kPacks packs, and in a ragged row a loose element.
template <int N, int kPacks, bool kRagged>
struct Share {
  int first_column;
  int packs_left;  // in the row, from this thread's first on
  int loose_column;
  bool has_loose;

  __device__ Share(int first_pack, int64_t start, int width) {
    const RowCut<N, kRagged> cut(start, width);
    first_column = cut.head + first_pack * N;
    packs_left = cut.packs - first_pack;
    loose_column = cut.LooseColumn(first_pack);
    has_loose = kRagged && loose_column < width;
  }

  __device__ bool Has(int k) const { return k * static_cast<int>(blockDim.x) < packs_left; }
  __device__ int Column(int k) const { return first_column + k * blockDim.x * N; }
};

template <typename T, int N, int kPacks>
struct Held {
  Pack<T, N> packs[kPacks];
  Pack<T, 1> loose;
};

// Calls body(pack of each argument...) on the packs, and on the loose element of a ragged row.
template <bool kRagged, int kPacks, typename F, typename... Helds>
__device__ __forceinline__ void ForEachPack(const F& body, Helds&... helds) {
#pragma unroll
  for (int k = 0; k < kPacks; ++k) body(k, helds.packs[k]...);
  if constexpr (kRagged) body(kPacks, helds.loose...);
}

template <typename X, typename S, typename P, int kPacks, bool kRagged, bool kClustered>
__device__ __forceinline__ void NormaliseRow(const RowArguments<X, S, P>& args, unsigned group_row,
                                             int first_pack, unsigned row_stride,
                                             RowSum<Arithmetic<S>, 1, kClustered>& row_sum) {
  using A = Arithmetic<S>;
  constexpr int N = kPackSize<S>;
  const TypedSummands<X, S>& in = args.in;
  const NormOptions<A>& options = args.options;
  const int64_t start = (uint64_t{blockIdx.y} * args.group_rows + group_row) * args.width;
  const Share<N, kPacks, kRagged> share(first_pack, start,
                                        group_row < args.group_rows ? args.width : 0);
  const auto has = [&](int k) { return k < kPacks ? share.Has(k) : share.has_loose; };
  const auto column = [&](int k) { return k < kPacks ? share.Column(k) : share.loose_column; };
  const auto each = [](const auto& body, auto&... helds) {
    ForEachPack<kRagged, kPacks>(body, helds...);
  };

  Held<X, N, kPacks> xs = {};
  Held<S, N, kPacks> residuals = {};
  const auto load = [&]<typename T>(const T* from, Held<T, N, kPacks>& held) {
    each(
        [&]<int M>(int k, Pack<T, M>& pack) {
          if (has(k)) pack = LoadPack<M>(from + column(k));
        },
        held);
    if (kClustered && group_row + row_stride < args.group_rows) {
      // Keeps memory busy while this block waits for the others.
      const T* next = from + int64_t{row_stride} * args.width;
      each([&](int k) {
        if (has(k)) PrefetchToL2(next + column(k));
      });
    }
  };
  load(in.x + start, xs);
  if (in.residual) load(in.residual + start, residuals);

  Held<P, N, kPacks> weights, biases;
  const auto load_parameters = [&]<int M>(int k, Pack<P, M>& w, Pack<P, M>& b) {
    const auto load_one = [&](const P* from, int stride, A absent) {
      if (!from || !has(k)) return Splat<P, M>(Narrow<P>(absent));
      from += int64_t{stride} * blockIdx.y + column(k);
      if constexpr (kRagged && M > 1) return LoadUnaligned<M>(from);
      return LoadPack<M>(from);
    };
    w = load_one(args.weight, args.weight_stride, 1);
    b = load_one(args.bias, args.bias_stride, 0);
  };
  // Small shares are for a few rows, whose time is all latency.
  constexpr bool kLoadsEarly = kPacks <= 2;
  if constexpr (kLoadsEarly) each(load_parameters, weights, biases);

  Held<A, N, kPacks> values;
  if (in.residual || in.x_scale != 1 || args.sum) {
    each(
        [&](int k, auto& value, auto& x, auto& residual) {
          const auto sum = in.Sum(x, residual);
          if (args.sum && has(k)) StorePack(args.sum + start + column(k), sum);
          value = Widen(sum);
        },
        values, xs, residuals);
  } else {
    each([](int, auto& value, auto& x) { value = Widen(x); }, values, xs);
  }

  const auto sum_over_row = [&](const auto& add) {
    A totals[2] = {};
    each(
        [&]<int M>(int, Pack<A, M>& pack) {
#pragma unroll
          for (int i = 0; i < M; ++i) totals[i % 2] = add(totals[i % 2], pack[i]);
        },
        values);
    return row_sum({totals[0] + totals[1]})[0];
  };
  if (options.center) {
    const A mean = options.Mean(sum_over_row([](A total, A value) { return total + value; }));
    each(
        [&]<int M>(int k, Pack<A, M>& pack) {
          const A shift = has(k) ? mean : 0;
#pragma unroll
          for (int i = 0; i < M; ++i) pack[i] -= shift;
        },
        values);
  }
  const A inverse = options.InverseDeviation(
      sum_over_row([](A total, A value) { return total + value * value; }));

  each(
      [&]<int M>(int, Pack<A, M>& pack) {
#pragma unroll
        for (int i = 0; i < M; ++i) pack[i] *= inverse;
      },
      values);
  VisitRounding<A>(options.round_to,
                   [&](const auto& round) { each([&](int, auto& pack) { round(pack); }, values); });
  each(
      [&]<int M>(int k, Pack<A, M>& pack, Pack<P, M>& weight, Pack<P, M>& bias) {
        if constexpr (!kLoadsEarly) load_parameters(k, weight, bias);
        const Pack<A, M> w = Widen(weight), b = Widen(bias);
#pragma unroll
        for (int i = 0; i < M; ++i) pack[i] = options.Affine(pack[i], w[i], b[i]);
        VisitBeside<A>(args.y_type, [&]<typename Y>(Y) {
          if (has(k)) StorePack(static_cast<Y*>(args.y) + start + column(k), Narrow<Y>(pack));
        });
      },
      values, weights, biases);
}

template <typename X, typename S, typename P, int kPacks, bool kRagged>
__global__ void __launch_bounds__(kMaxThreads) NormaliseInBlocks(const RowArguments<X, S, P> args) {
  extern __shared__ __align__(16) char shared[];
  RowSum<Arithmetic<S>, 1, false> row_sum(shared, 1);
  AdmitNextKernel();
  AwaitPreviousKernel();
  NormaliseRow<X, S, P, kPacks, kRagged>(args, blockIdx.x * blockDim.y + threadIdx.y, threadIdx.x,
                                         0, row_sum);
}

// A cluster stays to take further rows, and so keeps its part of the weights in the L1 cache.
template <typename X, typename S, typename P, int kPacks>
__global__ void __launch_bounds__(kMaxThreads)
    NormaliseInClusters(const RowArguments<X, S, P> args) {
  if constexpr (kHasClusters) {
    extern __shared__ __align__(16) char shared[];
    const int parts = 1 << args.log_parts;
    RowSum<Arithmetic<S>, 1, true> row_sum(shared, parts);
    const int first_pack = (blockIdx.x & (parts - 1)) * kPacks * blockDim.x + threadIdx.x;
    const unsigned stride = gridDim.x >> args.log_parts;
#pragma unroll 1
    for (unsigned row = blockIdx.x >> args.log_parts; row < args.group_rows; row += stride) {
      NormaliseRow<X, S, P, kPacks, false>(args, row, first_pack, stride, row_sum);
    }
  }
}

// How many packs a thread holds. A small job wants many threads, and a large one few instructions.
int PacksToHold(int64_t packs, int64_t packs_per_multiprocessor) {
  if (packs > kMaxThreads) return 4;
  if (packs < 4 || packs_per_multiprocessor <= kMaxThreads / 2) return 1;
  if (packs <= kWarpSize / 2 || packs_per_multiprocessor <= kMaxThreads) return 2;
  const auto slots = [&](int held) {
    return held * RowPlan::Covering(CeilDiv(packs, held), 1, kMaxThreads).lanes;
  };
  return slots(3) < slots(4) ? 3 : 4;
}

template <typename X, typename S, typename P>
bool TryLaunch(Stream stream, const NormParams& params) {
  using A = Arithmetic<S>;
  constexpr int N = kPackSize<S>;
  const auto [rows, width, inner] = params.shape;
  const int64_t group_rows =
      std::min(params.weight.elements_per_entry, params.bias.elements_per_entry);
  const auto follows_groups = [&](const Shared<char>& parameter) {
    return parameter.entry_size == 0 || parameter.elements_per_entry == group_rows;
  };
  if (!follows_groups(params.weight) || !follows_groups(params.bias)) return false;

  const bool ragged = width % N != 0;
  const int64_t packs = width / N;
  const int64_t packs_per_multiprocessor = rows * packs / MultiprocessorCount();
  const int held = ragged ? 4 : PacksToHold(packs, packs_per_multiprocessor);
  const int64_t needed = std::max<int64_t>(CeilDiv(packs, held), ragged ? kWarpSize : 1);
  const RowPlan plan = RowPlan::Covering(needed, 128, kMaxThreads);
  if (plan.parts > (ragged ? 1 : kMaxCluster)) return false;

  constexpr void (*kInBlocks[])(RowArguments<X, S, P>) = {
      NormaliseInBlocks<X, S, P, 1, false>, NormaliseInBlocks<X, S, P, 2, false>,
      NormaliseInBlocks<X, S, P, 3, false>, NormaliseInBlocks<X, S, P, 4, false>};
  const auto kernel = plan.parts > 1 ? NormaliseInClusters<X, S, P, 4>
                      : ragged       ? NormaliseInBlocks<X, S, P, 4, true>
                                     : kInBlocks[held - 1];
  Grid grid{
      {}, dim3(plan.lanes, plan.rows), plan.SumBytes(sizeof(A)), static_cast<unsigned>(plan.parts)};
  grid.starts_early = plan.parts == 1 && packs_per_multiprocessor <= kMaxThreads;
  int64_t blocks = CeilDiv(group_rows, plan.rows) * plan.parts;
  if (plan.parts > 1) {
    const int resident = ResidentBlocks(kernel, grid);
    // With a residual, clusters that leave after a row measure quicker than ones that stay.
    if (resident == 0 || !params.summands.residual) blocks = std::min<int64_t>(blocks, resident);
  }
  grid.blocks = dim3(GridX(blocks), GridY(rows / group_rows));
  if (grid.blocks.x != blocks || grid.blocks.y != rows / group_rows || group_rows > INT32_MAX)
    return false;

  const RowArguments<X, S, P> arguments{
      .in = TypedSummands<X, S>(params.summands),
      .weight = reinterpret_cast<const P*>(params.weight.data),
      .bias = reinterpret_cast<const P*>(params.bias.data),
      .y = params.y,
      .sum = static_cast<S*>(params.sum),
      .group_rows = static_cast<unsigned>(group_rows),
      .width = static_cast<int>(width),
      .weight_stride = static_cast<int>(params.weight.entry_size / sizeof(P)),
      .bias_stride = static_cast<int>(params.bias.entry_size / sizeof(P)),
      .log_parts = std::countr_zero(grid.cluster),
      .y_type = params.y_type,
      .options = params.options.As<A>(),
  };
  Launch(kernel, grid, stream, arguments);
  return true;
}

}  // namespace

bool TryLaunchRows(Stream stream, const NormParams& params) {
  const Summands& in = params.summands;
  const bool aligned =
      Aligned(16, in.x, in.residual, params.weight.data, params.bias.data, params.y, params.sum);
  if (params.shape.inner != 1 || !aligned) return false;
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
