// The backward pass for contiguous rows. A block, or a cluster, stays for a run of rows.
#include <numeric>

#include "ops/norm/cuda/backward_row.cuh"

namespace jaxkern {
namespace {

constexpr int kMaxThreads = 512;

// It does not admit the next kernel early, which was 3 µs slower once it fills the device.
template <typename S, typename Y>
__global__ void __launch_bounds__(kMaxThreads)
    DifferentiateRows(const __grid_constant__ TypedBackward<S, Y> in,
                      const __grid_constant__ Schedule schedule, const int width) {
  extern __shared__ __align__(16) char shared[];
  RowWorker<S, Y> worker(in, schedule, width, shared);
  const unsigned index = blockIdx.x >> schedule.log_cluster;
  const unsigned group = index / schedule.parts, part = index % schedule.parts;
  const int period = 1 << schedule.log_period;

  int64_t begin = part * schedule.run, end = period == 1 ? in.group_rows : begin + schedule.run;
  bool adds = false;
#pragma unroll 1
  for (int phase = 0; phase < period; ++phase) {
    const int64_t phase_rows = (in.group_rows - phase + period - 1) >> schedule.log_period;
    const int64_t first = max(begin, int64_t{0}), count = min(end, phase_rows) - first;
    if (count > 0) {
      worker.Run(group * in.group_rows + phase + first * period, count,
                 in.PartSums(group, part, width), adds);
      adds = true;
    }
    begin -= phase_rows, end -= phase_rows;
  }
}

struct Footprint {
  RowPlan plan;
  int packs;
  int stages;  // 0 if the row does not fit
};

// Spreads a row of `packs` over more threads until two stages of it fit, or no wider.
template <typename S, typename Y>
Footprint FitOnChip(int64_t packs, int staged_bytes) {
  constexpr int kLanesToACacheLine = 8;
  const size_t room = SharedBytesPerBlock();
  Footprint fit{};
  for (int limit = std::clamp<int64_t>(CeilDiv(packs, kLanesToACacheLine), 1, kMaxPacks<S, Y>);
       limit > 0 && fit.stages < 2; --limit) {
    const RowPlan plan = RowPlan::Covering(CeilDiv(packs, limit), kMaxThreads, kMaxThreads);
    if (plan.parts > kMaxCluster) break;
    fit = {plan, static_cast<int>(CeilDiv(packs, plan.lanes * plan.parts)), 2};
    while (fit.stages > 0 &&
           RowWorker<S, Y>::SharedBytes(plan, fit.packs, fit.stages, staged_bytes) > room) {
      --fit.stages;
    }
  }
  return fit;
}

struct Feed {
  int stages;
  int burst_rows;
};

// The limits here were measured on an H100.
template <typename S, typename Y>
Feed FeedInBursts(const TypedBackward<S, Y>& in, const Footprint& fit, int64_t width, bool ragged) {
  const auto [lanes, rows, parts] = fit.plan;
  if (ragged) return {fit.stages, 1};  // the rows of a phase are not neighbours
  // One large stage keeps memory busy, and a second lets some blocks run far ahead of the rest.
  const bool is_large = parts <= 2 && rows * width / parts * (sizeof(S) + sizeof(Y)) >= 48 << 10;
  const int stages = is_large ? 1 : fit.stages;
  if (lanes > kWarpSize) return {stages, rows};
  // No barrier holds these warps together. With a dsum they do best asking for their own rows, and
  // without one such short bursts lose.
  if (in.dsum) return {stages, kWarpSize / lanes};
  return {stages, is_large ? rows : 0};
}

template <typename S, typename Y>
int64_t TryLaunch(Stream stream, const NormBackwardParams& params) {
  constexpr int N = kBackwardPackSize<S, Y>;
  const TypedBackward<S, Y> in(params);
  const int64_t width = params.shape.width;
  const int period = N / std::gcd<int64_t>(width, N);
  const int64_t widest_offset = N - N / period;
  const Footprint fit = FitOnChip<S, Y>(CeilDiv(width + widest_offset, N), in.StagedBytes());
  const RowPlan& plan = fit.plan;
  if (fit.stages == 0 || !in.IsAligned() || in.group_rows > INT32_MAX) return 0;

  const auto kernel = DifferentiateRows<S, Y>;
  const auto [stages, burst_rows] =
      CompiledForHopper(kernel) ? FeedInBursts(in, fit, width, period > 1) : Feed{fit.stages, 0};
  Grid grid{{},
            dim3(plan.lanes, plan.rows),
            RowWorker<S, Y>::SharedBytes(plan, fit.packs, stages, in.StagedBytes()),
            static_cast<unsigned>(plan.parts)};
  const int workers = ResidentBlocks(kernel, grid) / plan.parts;
  if (workers == 0) return 0;
  const int64_t most_parts = PartsPerGroup(params.gradients, workers);
  const int64_t run = period == 1
                          ? plan.rows
                          : std::max(CeilDiv(in.group_rows, most_parts),
                                     std::min<int64_t>(plan.rows, CeilDiv(in.group_rows, period)));
  const int parts = std::min(CeilDiv(in.group_rows, run), most_parts);
  const int64_t blocks = params.gradients.groups * parts * plan.parts;
  grid.blocks = GridX(blocks);
  if (grid.blocks.x != blocks) return 0;

  const Schedule schedule{
      .run = run,
      .stride = period == 1 ? parts * plan.rows : plan.rows,
      .parts = parts,
      .packs = fit.packs,
      .stages = stages,
      .burst_rows = burst_rows,
      .burst_mask = std::bit_ceil<unsigned>(burst_rows) - 1,
      .log_period = std::countr_zero<unsigned>(period),
      .log_cluster = std::countr_zero(grid.cluster),
  };
  Launch(kernel, grid, stream, in, schedule, static_cast<int>(width));
  return parts;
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
