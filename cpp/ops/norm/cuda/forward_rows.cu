// The forward pass for rows that one block can hold.
#include "ops/norm/cuda/forward_row.cuh"

namespace jaxkern {
namespace {

constexpr int kMaxThreads = 1024;

template <typename X, typename S, typename P, int kPacks, bool kRagged>
__global__ void __launch_bounds__(kMaxThreads) NormaliseInBlocks(const RowArguments<X, S, P> args) {
  constexpr int N = kPackSize<S>;
  extern __shared__ __align__(16) char shared[];
  RowSum<Arithmetic<S>, 1, false> row_sum(shared, 1);
  const unsigned row = blockIdx.x * blockDim.y + threadIdx.y;
  const Share<N, kPacks, kRagged, kRagged> share(args, row, threadIdx.x);

  Held<X, N, kPacks> xs = {};
  Held<S, N, kPacks> residuals = {};
  const auto load = [&]<typename T>(const T* from, Held<T, N, kPacks>& held) {
    ForEachPack<kRagged, kPacks>(
        [&]<int M>(int k, Pack<T, M>& pack) {
          if (share.Has(k)) pack = LoadPack<M>(share.InArray(from, k));
        },
        held);
  };
  load(args.in.x, xs);
  if (args.in.residual) load(args.in.residual, residuals);
  // Small shares are for small jobs, whose time is all latency.
  constexpr int kAhead = kPacks <= 2 ? kPacks : 0;
  const auto statistics = NormaliseRow<kAhead>(args, share, xs, residuals, row_sum);
  if (args.statistics && threadIdx.x == 0 && row < args.group_rows) {
    args.statistics[args.Row(row)] = statistics;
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
  constexpr int N = kPackSize<S>;
  const auto [rows, width, inner] = params.shape;
  const bool ragged = width % N != 0;
  const int64_t packs = width / N;
  const int64_t packs_per_multiprocessor = rows * packs / MultiprocessorCount();
  const int held = ragged ? 4 : PacksToHold(packs, packs_per_multiprocessor);
  const int64_t needed = std::max<int64_t>(CeilDiv(packs, held), ragged ? kWarpSize : 1);
  if (needed > kMaxThreads) return false;

  constexpr void (*kAligned[])(RowArguments<X, S, P>) = {
      NormaliseInBlocks<X, S, P, 1, false>, NormaliseInBlocks<X, S, P, 2, false>,
      NormaliseInBlocks<X, S, P, 3, false>, NormaliseInBlocks<X, S, P, 4, false>};
  const RowPlan plan = RowPlan::Covering(needed, 128, kMaxThreads);
  const RowArguments<X, S, P> arguments(params);
  const Grid grid{
      .blocks = dim3(CeilDiv(arguments.group_rows, plan.rows), rows / arguments.group_rows),
      .threads = dim3(plan.lanes, plan.rows),
      .shared_bytes = plan.SumBytes(sizeof(Arithmetic<S>)),
  };
  Launch(ragged ? NormaliseInBlocks<X, S, P, 4, true> : kAligned[held - 1], grid, stream,
         arguments);
  return true;
}

}  // namespace

bool TryLaunchRows(Stream stream, const NormParams& params) {
  return VisitTypes(params, [&]<typename X, typename S, typename P>(X, S, P) {
    return TryLaunch<X, S, P>(stream, params);
  });
}

}  // namespace jaxkern
