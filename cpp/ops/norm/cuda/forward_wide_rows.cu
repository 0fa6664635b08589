// The forward pass for rows that take a cluster to hold. The cluster stays for further rows, which
// the copy engine brings to shared memory while the threads work on the present one.
#include "cuda/reduce.cuh"
#include "ops/norm/cuda/forward_row.cuh"

namespace jaxkern {
namespace {

constexpr int kMaxThreads = 512;

// A thread's values take at most 64 of its 128 registers.
template <typename X, typename S>
constexpr int kHeldPacks = 8 * sizeof(X) / sizeof(S);

// One array's next row, on its way to a warp.
template <typename T, int N, int kPacks>
class NextRow {
 public:
  __device__ NextRow(const T* array, char** unused)
      : array_(array), run_(reinterpret_cast<T*>(*unused) + Warp() * kRun) {
    if (array) *unused += blockDim.x * kPacks * sizeof(Pack<T, N>);
  }

  __device__ unsigned Bytes(const auto& share) const {
    return array_ ? share.RunPacks() * sizeof(Pack<T, N>) : 0;
  }

  __device__ void Fetch(const auto& share, Mbarrier& mbarrier) {
    if (Lane() == 0 && Bytes(share) > 0) {
      mbarrier.Fetch(run_, share.InArray(array_, 0), Bytes(share));
    }
    if (array_ && share.Has(kPacks)) loose_ = LoadPack<1>(share.InArray(array_, kPacks));
  }

  __device__ Held<T, N, kPacks> Take(const auto& share) const {
    Held<T, N, kPacks> held = {};
    if (!array_) return held;
#pragma unroll
    for (int k = 0; k < kPacks; ++k) {
      if (share.Has(k)) held.packs[k] = LoadPack<N>(run_ + (k * kWarpSize + Lane()) * N);
    }
    if (share.Has(kPacks)) held.loose = loose_;
    return held;
  }

 private:
  static constexpr int kRun = kPacks * kWarpSize * N;

  const T* array_;
  T* run_;
  Pack<T, 1> loose_ = {};
};

template <typename X, typename S, typename P, bool kRagged>
__global__ void __launch_bounds__(kMaxThreads)
    NormaliseInClusters(const RowArguments<X, S, P> args, const int log_parts) {
  if constexpr (kHasClusters) {
    constexpr int N = kPackSize<X>, kPacks = kHeldPacks<X, S>;
    constexpr int kAhead = kRagged ? 0 : 32 / sizeof(Pack<P, N>);
    using RowShare = Share<N, kPacks, kRagged, true>;
    extern __shared__ __align__(16) char shared[];
    __shared__ Mbarrier mbarriers[kMaxThreads / kWarpSize];
    char* unused = shared;
    NextRow<X, N, kPacks> x(args.in.x, &unused);
    NextRow<S, N, kPacks> residual(args.in.residual, &unused);
    Mbarrier& mbarrier = mbarriers[Warp()];
    const bool leads_warp = Lane() == 0;
    unsigned lane = (blockIdx.x & ((1 << log_parts) - 1)) * blockDim.x + threadIdx.x;
    const auto fetch = [&](unsigned row) {
      const RowShare share(args, row, lane);
      __syncwarp();  // every lane has taken the last row
      if (leads_warp) mbarrier.Expect(x.Bytes(share) + residual.Bytes(share));
      x.Fetch(share, mbarrier);
      residual.Fetch(share, mbarrier);
    };

    const unsigned first_row = blockIdx.x >> log_parts, stride = gridDim.x >> log_parts;
    if (leads_warp) mbarrier.Open();
    fetch(first_row);
    RowSum<Arithmetic<S>, 1, true> row_sum(unused, 1 << log_parts);
#pragma unroll 1
    for (unsigned row = first_row, round = 0; row < args.group_rows; row += stride, ++round) {
      asm volatile("" : "+r"(lane));  // what is derived from it would be hoisted, and spill
      const RowShare share(args, row, lane);
      mbarrier.Wait(round);
      auto xs = x.Take(share);
      auto residuals = residual.Take(share);
      fetch(row + stride);
      const auto statistics = NormaliseRow<kAhead>(args, share, xs, residuals, row_sum);
      if (args.statistics && lane == 0) args.statistics[args.Row(row)] = statistics;
    }
  }
}

template <typename X, typename S, typename P>
bool TryLaunch(Stream stream, const NormParams& params) {
  constexpr int N = kPackSize<X>, kPacks = kHeldPacks<X, S>;
  const auto [rows, width, inner] = params.shape;
  const size_t staged_bytes = kPacks * N * (sizeof(X) + (params.summands.residual ? sizeof(S) : 0));
  const auto shared_bytes = [&](const RowPlan& plan) {
    return plan.lanes * staged_bytes + plan.SumBytes(sizeof(Arithmetic<S>));
  };
  const int64_t needed = CeilDiv(width / N, kPacks);
  RowPlan plan = RowPlan::Covering(needed, 1, kMaxThreads);
  if (shared_bytes(plan) > SharedBytesPerBlock())
    plan = RowPlan::Covering(needed, 1, kMaxThreads / 2);
  const auto kernel =
      width % N != 0 ? NormaliseInClusters<X, S, P, true> : NormaliseInClusters<X, S, P, false>;
  if (plan.parts > kMaxCluster || !CompiledForHopper(kernel)) return false;

  const RowArguments<X, S, P> arguments(params);
  Grid grid{{}, dim3(plan.lanes), shared_bytes(plan), static_cast<unsigned>(plan.parts)};
  const int64_t clusters =
      std::min<int64_t>(arguments.group_rows, ResidentBlocks(kernel, grid) / plan.parts);
  if (clusters == 0) return false;
  grid.blocks = dim3(clusters * plan.parts, rows / arguments.group_rows);
  Launch(kernel, grid, stream, arguments, std::countr_zero(grid.cluster));
  return true;
}

}  // namespace

bool TryLaunchWideRows(Stream stream, const NormParams& params) {
  return VisitTypes(params, [&]<typename X, typename S, typename P>(X, S, P) {
    return TryLaunch<X, S, P>(stream, params);
  });
}

}  // namespace jaxkern
