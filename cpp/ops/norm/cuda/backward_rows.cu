// The backward pass for contiguous rows, by persistent blocks or clusters.
#include "ops/norm/cuda/backward_row.cuh"

namespace jaxkern {
namespace {

// It does not call LaunchDependents, which was 3 µs slower once this kernel fills the device.
template <typename S, typename Y>
__global__ void __launch_bounds__(BackwardRowsPlan::kMaxThreads)
    DifferentiateRows(const __grid_constant__ TypedBackward<S, Y> in,
                      const __grid_constant__ RowSchedule schedule, const int width) {
  extern __shared__ __align__(16) char shared[];
  RowWorker<S, Y> worker(in, schedule, width, shared);
  const unsigned index = blockIdx.x >> schedule.log_cluster;
  const unsigned group = index / schedule.parts, part = index % schedule.parts;
  const int period = 1 << schedule.log_period;

  int64_t begin = part * schedule.run, end = period == 1 ? in.group_rows : begin + schedule.run;
  bool accumulates = false;
#pragma unroll 1
  for (int residue = 0; residue < period; ++residue) {
    const int64_t residue_rows = (in.group_rows - residue + period - 1) >> schedule.log_period;
    const int64_t first = max(begin, int64_t{0}), count = min(end, residue_rows) - first;
    if (count > 0) {
      worker.Run(group * in.group_rows + residue + first * period, count,
                 in.PartSums(group, part, width), accumulates);
      accumulates = true;
    }
    begin -= residue_rows, end -= residue_rows;
  }
}

template <typename S, typename Y>
int64_t TryLaunch(Stream stream, const NormBackwardParams& params) {
  const TypedBackward<S, Y> in(params);
  if (!in.IsAligned() || in.group_rows > INT32_MAX) return 0;
  const auto kernel = DifferentiateRows<S, Y>;
  const BackwardRows call{params.shape.width, sizeof(S), sizeof(Y), in.dsum != nullptr};
  DeviceLimits limits = LimitsFor(kernel);
  while (const auto plan = PlanBackwardRows(limits, call)) {
    const auto [lanes, rows, cluster] = plan->block;
    Grid grid{.threads = dim3(lanes, rows),
              .shared_bytes = static_cast<size_t>(plan->shared_bytes),
              .cluster = static_cast<unsigned>(cluster)};
    const int workers = ResidentBlocks(kernel, grid) / cluster;
    if (workers == 0) {
      limits.max_cluster = cluster / 2;  // this GPU cannot run a cluster so large
      continue;
    }
    const auto schedule = RowSchedule::For(*plan, call.Period(), in.group_rows,
                                           PartsPerGroup(params.gradients, workers));
    const int64_t blocks = params.gradients.groups * schedule.parts * cluster;
    grid.blocks = GridX(blocks);
    if (grid.blocks.x != blocks) return 0;
    Launch(kernel, grid, stream, in, schedule, static_cast<int>(call.width));
    return schedule.parts;
  }
  return 0;
}

}  // namespace

int64_t TryLaunchRows(Stream stream, const NormBackwardParams& params) {
  int64_t parts = 0;
  if (params.shape.inner == 1) {
    VisitSumAndDy(params,
                  [&]<typename S, typename Y>(S, Y) { parts = TryLaunch<S, Y>(stream, params); });
  }
  return parts;
}

}  // namespace jaxkern
