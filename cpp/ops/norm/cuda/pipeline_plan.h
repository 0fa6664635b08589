// The launch plan of forward_pipeline.cu and backward_pipeline.cu.
#pragma once

#include <optional>

#include "cuda/row_plan.h"
#include "ops/norm/cuda/occupancy.h"

namespace jaxkern {

struct PipelinePlan {
  // A thread keeps two floats for each of its columns, which take 80 of its 168 registers.
  static constexpr int kMaxThreads = 384;
  static constexpr int kMaxThreadsForTwoRows = 256;
  static constexpr int kPackSize = 8;
  static constexpr int kPacks = 5;                                     // that a thread holds
  static constexpr int kWarpColumns = kWarpSize * kPacks * kPackSize;  // a warp's chunk of a row

  int lanes;
  int cluster;    // any size from 2 up
  int step_rows;  // 1 or 2
  int64_t shared_bytes;
};

// What a pass keeps in shared memory.
struct PipelineMemory {
  int steps;   // whose rows are staged at once
  int arrays;  // of 16-bit floats
  bool has_gains;

  // Besides those, a warp has an mbarrier for each staged row. For each row of a step, it has two
  // sets of two sums in each block.
  int64_t Bytes(int warps, int cluster, int step_rows) const {
    const int stages = steps * step_rows, column_bytes = 2 * stages * arrays + 4 * has_gains;
    const int sum_bytes = 16 * cluster * step_rows;
    return warps * (PipelinePlan::kWarpColumns * column_bytes + 8 * stages + sum_bytes);
  }
};

constexpr PipelineMemory kForwardPipeline{.steps = 4, .arrays = 1, .has_gains = false};
constexpr PipelineMemory kBackwardPipeline{.steps = 2, .arrays = 2, .has_gains = true};

// These three tell where a pipeline is quicker than the general kernels, as measured on an H100.
// Those do well on aligned rows that nearly fill a cluster whose size is a power of two.
inline bool SuitsPipelines(int64_t width) {
  if (width % PipelinePlan::kPackSize != 0) return width > 16384;
  return width > 32768 && (width <= 122880 || width > 131072);
}

inline bool PrefersBackwardPipeline(int64_t width) {
  const bool is_ragged = width % PipelinePlan::kPackSize != 0;
  return SuitsPipelines(width) && (is_ragged || width <= 40960 || width > 61440);
}

// With few rows, filling the pipeline costs more than it saves.
inline bool PrefersForwardPipeline(int64_t rows, int64_t width) {
  if (!SuitsPipelines(width)) return false;
  if (width <= 40960) return rows * width >= 1 << 24;
  return rows >= (width % PipelinePlan::kPackSize == 0 ? 128 : 32);
}

// The cluster size with which most rows are at work at once, and of equals the one that spreads
// them widest. None if a row does not fit on chip.
inline std::optional<PipelinePlan> PlanPipeline(const DeviceLimits& limits, int64_t width,
                                                const PipelineMemory& memory) {
  constexpr int kMinWarps = 4, kMaxWarps = PipelinePlan::kMaxThreads / kWarpSize;
  // RowSplit leaves the last whole pack to the remainder.
  const int64_t columns = (width / PipelinePlan::kPackSize - 1) * PipelinePlan::kPackSize;
  std::optional<PipelinePlan> best;
  double best_score = 0;
  for (int cluster = 2; cluster <= limits.max_cluster; ++cluster) {
    const int64_t warps = CeilDiv(columns, cluster * PipelinePlan::kWarpColumns);
    if (warps < kMinWarps || warps > kMaxWarps) continue;
    const PipelinePlan plan{int(warps) * kWarpSize, cluster, 1, memory.Bytes(warps, cluster, 1)};
    const int blocks =
        BlocksOnMultiprocessor(limits, plan.lanes, plan.shared_bytes, PipelinePlan::kMaxThreads);
    // A cluster lies within one GPC, which has about as many multiprocessors as the largest
    // cluster.
    const int rows = blocks * limits.max_cluster / cluster;
    const double score = rows * (cluster > kPortableCluster ? 0.9 : 1);
    if (rows > 0 && score >= best_score) best = plan, best_score = score;
  }
  if (!best) return best;

  // A lone block of seven or eight warps has too little work to hide a step's waits. It has shared
  // memory to spare, so each step takes two rows.
  const bool is_alone = 2 * best->lanes > PipelinePlan::kMaxThreads;
  const int64_t bytes = memory.Bytes(best->lanes / kWarpSize, best->cluster, 2);
  if (is_alone && best->lanes <= PipelinePlan::kMaxThreadsForTwoRows &&
      bytes <= limits.DynamicSharedBytes()) {
    best->step_rows = 2, best->shared_bytes = bytes;
  }
  return best;
}

}  // namespace jaxkern
