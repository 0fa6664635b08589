// How the threads of the score kernels divide the rows of logits.
#pragma once

#include "cuda/row_plan.h"

namespace jaxkern {

struct ScorePlan {
  static constexpr int kMaxThreads = 512;
  static constexpr int kPacksInFlight = 4;  // loads that a thread issues before it uses the first
  static constexpr int kPackBytes = 16;

  RowPlan block;
  int cached_packs;  // that each thread keeps in shared memory for the gradient
  int64_t shared_bytes;
};

// One block a row, unless there are too few rows to fill the GPU. A kernel that `keeps_row`, to
// read it twice, spreads it over a cluster so that several blocks fit on a multiprocessor and one
// loads while another stores. What shared memory cannot hold is read again, mostly from L2,
// which for up to a third of the row costs less than a larger cluster.
inline ScorePlan PlanScores(const DeviceLimits& limits, int64_t rows, int64_t row_bytes,
                            bool keeps_row) {
  constexpr int kBlocksPerMultiprocessor = 4;
  const int64_t room = limits.shared_bytes_per_multiprocessor / kBlocksPerMultiprocessor -
                       limits.reserved_bytes_per_block - 256;
  const int threads = keeps_row ? 256 : ScorePlan::kMaxThreads;
  const int64_t packs = CeilDiv(row_bytes, ScorePlan::kPackBytes);
  const int64_t most_lanes = CeilDiv(packs, ScorePlan::kPacksInFlight);

  int cluster = 1;
  while (cluster < std::min(limits.max_cluster, kPortableCluster) &&
         2 * cluster * threads <= most_lanes &&
         (rows * cluster < kBlocksPerMultiprocessor * limits.multiprocessors ||
          (keeps_row && row_bytes > cluster * room * 3 / 2))) {
    cluster *= 2;
  }
  const RowPlan block =
      RowPlan::Covering(std::min<int64_t>(most_lanes, cluster * threads), 256, threads);

  const int64_t reducer_bytes = block.ReducerBytes(4 * sizeof(float));
  const int64_t layer_bytes = block.lanes * block.rows * ScorePlan::kPackBytes;
  const int cached_packs = keeps_row ? std::min(CeilDiv(packs, block.lanes * block.cluster),
                                                (room - reducer_bytes) / layer_bytes)
                                     : 0;
  return {block, cached_packs, reducer_bytes + cached_packs * layer_bytes};
}

}  // namespace jaxkern
