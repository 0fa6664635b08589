// The forward pass of a contiguous row that is read once and stays in registers. At Hopper's memory
// speed there is time for about 40 instructions an element, so options are branches over a thread's
// whole share, and packs that it does not have are zeros that go through the arithmetic.
#pragma once

#include "cuda/row_sum.cuh"
#include "cuda/rows.cuh"
#include "ops/norm/cuda/forward.cuh"

namespace jaxkern {

// P is the type of the weight and of the bias. A block's group is blockIdx.y.
template <typename X, typename S, typename P>
struct RowArguments {
  TypedSummands<X, S> in;
  const P* weight;
  const P* bias;
  void* y;
  S* sum;
  Statistics<Arithmetic<S>>* statistics;
  unsigned group_rows;
  int width;
  int weight_stride;
  int bias_stride;
  DType y_type;
  NormOptions<Arithmetic<S>> options;

  explicit RowArguments(const NormParams& params)
      : in(params.summands),
        weight(reinterpret_cast<const P*>(params.weight.data)),
        bias(reinterpret_cast<const P*>(params.bias.data)),
        y(params.y),
        sum(static_cast<S*>(params.sum)),
        statistics(static_cast<Statistics<Arithmetic<S>>*>(params.statistics)),
        group_rows(GroupRows(params)),
        width(params.shape.width),
        weight_stride(params.weight.entry_size / sizeof(P)),
        bias_stride(params.bias.entry_size / sizeof(P)),
        y_type(params.y_type),
        options(params.options.As<Arithmetic<S>>()) {}

  __device__ uint64_t Row(unsigned group_row) const {
    return uint64_t{blockIdx.y} * group_rows + group_row;
  }
};

// The columns of one row that one thread holds: kPacks packs, and in a ragged row a loose element,
// which counts as pack kPacks. A row past the group's last has none.
// With kInWarps each warp takes one run of the row, so that offsets are constants.
template <int N, int kPacks, bool kRagged, bool kInWarps>
class Share {
 public:
  // `lane` counts the row's threads, through the whole cluster.
  template <typename Arguments>
  __device__ Share(const Arguments& args, unsigned group_row, unsigned lane)
      : start_(args.Row(group_row) * args.width) {
    const int width = group_row < args.group_rows ? args.width : 0;
    const RowCut<N, kRagged> cut(start_, width);
    const int first_pack =
        kInWarps ? lane / kWarpSize * (kPacks * kWarpSize) + lane % kWarpSize : lane;
    first_column_ = cut.head + first_pack * N;
    packs_left_ = cut.packs - first_pack;
    loose_column_ = cut.LooseColumn(lane);
    has_loose_ = kRagged && loose_column_ < width;
  }

  __device__ bool Has(int k) const { return k < kPacks ? k * Stride() < packs_left_ : has_loose_; }

  // How many packs there are from this thread's first to the end of its warp's run.
  __device__ int RunPacks() const { return min(max(packs_left_, 0), kPacks * kWarpSize); }

  // Where pack k is in a weight or a bias, and in an array of rows.
  template <typename T>
  __device__ T* InRow(T* row, int k) const {
    return k < kPacks ? row + first_column_ + k * Stride() * N : row + loose_column_;
  }
  template <typename T>
  __device__ T* InArray(T* array, int k) const {
    return InRow(array + start_, k);
  }

 private:
  __device__ static int Stride() { return kInWarps ? kWarpSize : blockDim.x; }

  int64_t start_;
  int first_column_;
  int packs_left_;  // in the row, from this thread's first on
  int loose_column_;
  bool has_loose_;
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

// `residuals` is zero when there is no residual. The parameters are loaded kAhead packs before
// their use, and the first of them before the sums.
template <int kAhead, typename X, typename S, typename P, int N, int kPacks, bool kRagged,
          bool kInWarps, typename Sum>
__device__ __forceinline__ Statistics<Arithmetic<S>> NormaliseRow(
    const RowArguments<X, S, P>& args, const Share<N, kPacks, kRagged, kInWarps>& share,
    Held<X, N, kPacks>& xs, Held<S, N, kPacks>& residuals, Sum& row_sum) {
  using A = Arithmetic<S>;
  const TypedSummands<X, S>& in = args.in;
  const NormOptions<A>& options = args.options;
  const auto each = [](const auto& body, auto&... helds) {
    ForEachPack<kRagged, kPacks>(body, helds...);
  };

  Held<P, N, kPacks> weights, biases;
  const auto load_parameters = [&]<int M>(int k, Pack<P, M>& w, Pack<P, M>& b) {
    const auto load_one = [&](const P* from, int stride, A absent) {
      if (!from || !share.Has(k)) return Splat<P, M>(Narrow<P>(absent));
      from = share.InRow(from + int64_t{stride} * blockIdx.y, k);
      if constexpr (kRagged && M > 1) return LoadUnaligned<M>(from);
      return LoadPack<M>(from);
    };
    w = load_one(args.weight, args.weight_stride, 1);
    b = load_one(args.bias, args.bias_stride, 0);
  };
  const auto load_pack_parameters = [&](int k) {
    if (k < kPacks) load_parameters(k, weights.packs[k], biases.packs[k]);
    if (kRagged && k == kPacks) load_parameters(k, weights.loose, biases.loose);
  };
  const auto load_first_parameters = [&] {
#pragma unroll
    for (int k = 0; k < kAhead; ++k) load_pack_parameters(k);
  };
  if constexpr (kAhead == kPacks) load_first_parameters();  // there is room beside the summands

  Held<A, N, kPacks> values;
  if (in.residual || in.x_scale != 1 || args.sum) {
    each(
        [&](int k, auto& value, auto& x, auto& residual) {
          const auto sum = in.Sum(x, residual);
          if (args.sum && share.Has(k)) StorePack(share.InArray(args.sum, k), sum);
          value = Widen(sum);
        },
        values, xs, residuals);
  } else {
    each([](int, auto& value, auto& x) { value = Widen(x); }, values, xs);
  }

  if constexpr (kAhead < kPacks) load_first_parameters();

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
  A mean = 0;
  if (options.center) {
    mean = options.Mean(sum_over_row([](A total, A value) { return total + value; }));
    each(
        [&]<int M>(int k, Pack<A, M>& pack) {
          const A shift = share.Has(k) ? mean : 0;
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
        load_pack_parameters(k + kAhead);
        const Pack<A, M> w = Widen(weight), b = Widen(bias);
#pragma unroll
        for (int i = 0; i < M; ++i) pack[i] = options.Affine(pack[i], w[i], b[i]);
        VisitBeside<A>(args.y_type, [&]<typename Y>(Y) {
          if (share.Has(k)) StorePack(share.InArray(static_cast<Y*>(args.y), k), Narrow<Y>(pack));
        });
      },
      values, weights, biases);
  return {mean, inverse};
}

}  // namespace jaxkern
