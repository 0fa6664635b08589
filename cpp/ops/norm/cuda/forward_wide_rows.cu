// The forward pass for rows that take a cluster to hold. Clusters are persistent, and TMA brings
// the next row to shared memory while the threads work on the present one.
#include "cuda/row_loader.cuh"
#include "ops/norm/cuda/forward_row.cuh"

namespace jaxkern {
namespace {

template <typename X, typename S, typename P, bool kRagged>
__global__ void __launch_bounds__(WideRowsPlan::kMaxThreads)
    NormaliseInClusters(const RowArguments<X, S, P> args, const int log_cluster) {
  if constexpr (kHasClusters) {
    constexpr int N = kPackSize<X>, kPacks = WideRowsPlan::Packs(sizeof(X), sizeof(S));
    constexpr int kAhead = kRagged ? 0 : 32 / sizeof(Pack<P, N>);
    using Slice = RowSlice<N, kPacks, kRagged, true>;
    extern __shared__ __align__(16) char shared[];
    __shared__ Mbarrier mbarriers[WideRowsPlan::kMaxThreads / kWarpSize];
    char* unused = shared;
    TmaRowLoader<X, N, kPacks> x(args.in.x, &unused);
    TmaRowLoader<S, N, kPacks> residual(args.in.residual, &unused);
    Mbarrier& mbarrier = mbarriers[Warp()];
    const bool leads_warp = Lane() == 0;
    unsigned lane = (blockIdx.x & ((1 << log_cluster) - 1)) * blockDim.x + threadIdx.x;
    const auto start_loading = [&](unsigned row) {
      const Slice slice = args.template SliceOf<Slice>(row, lane);
      __syncwarp();  // every lane has taken the last row
      if (leads_warp) mbarrier.ArriveAndExpect(x.Bytes(slice) + residual.Bytes(slice));
      x.Start(slice, mbarrier);
      residual.Start(slice, mbarrier);
    };

    const unsigned first_row = blockIdx.x >> log_cluster, stride = gridDim.x >> log_cluster;
    if (leads_warp) mbarrier.Init();
    start_loading(first_row);
    RowReducer<Arithmetic<S>, 1, true> reducer(unused, 1 << log_cluster);
#pragma unroll 1
    for (unsigned row = first_row, phase = 0; row < args.group_rows; row += stride, ++phase) {
      // Without this, the compiler hoists all that follows from `lane` out of the loop, and spills.
      asm volatile("" : "+r"(lane));
      const Slice slice = args.template SliceOf<Slice>(row, lane);
      mbarrier.Wait(phase);
      auto xs = x.Take(slice);
      auto residuals = residual.Take(slice);
      start_loading(row + stride);
      const auto statistics = NormaliseRow<kAhead>(args, slice, xs, residuals, reducer);
      if (args.statistics && lane == 0) args.statistics[args.Row(row)] = statistics;
    }
  }
}

template <typename X, typename S, typename P>
bool TryLaunch(Stream stream, const NormParams& params) {
  const auto kernel = params.shape.width % kPackSize<X> != 0 ? NormaliseInClusters<X, S, P, true>
                                                             : NormaliseInClusters<X, S, P, false>;
  const auto plan = PlanWideRows(LimitsFor(kernel), RowsOf(params));
  if (!plan) return false;

  const RowArguments<X, S, P> arguments(params);
  Grid grid{.threads = dim3(plan->block.lanes),
            .shared_bytes = static_cast<size_t>(plan->shared_bytes),
            .cluster = static_cast<unsigned>(plan->block.cluster)};
  const int64_t clusters =
      std::min<int64_t>(arguments.group_rows, ResidentBlocks(kernel, grid) / grid.cluster);
  if (clusters == 0) return false;
  grid.blocks = dim3(clusters * grid.cluster, params.shape.rows / arguments.group_rows);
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
