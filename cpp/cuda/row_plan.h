// The shape of a block, or of a cluster, that works on contiguous rows.
#pragma once

#include <algorithm>
#include <bit>

#include "cuda/limits.h"
#include "ffi/dtype.h"

namespace jaxkern {

// A block is `lanes` threads along a row by `rows` rows. If `cluster` is more than 1, that many
// blocks share a single row.
struct RowPlan {
  int lanes;  // a power of two up to a warp, or whole warps
  int rows;
  int cluster;  // a power of two, which the caller must check against DeviceLimits::max_cluster

  // At least `needed` threads a row, in blocks of about `threads` and at most `max_threads`.
  static RowPlan Covering(int64_t needed, int threads, int max_threads) {
    const int cluster =
        std::bit_ceil<unsigned>(std::min<int64_t>(CeilDiv(needed, max_threads), 2 * kMaxCluster));
    const unsigned share = std::min<int64_t>(CeilDiv(needed, cluster), max_threads);
    const int lanes =
        share <= kWarpSize ? std::bit_ceil(share) : CeilDiv(share, kWarpSize) * kWarpSize;
    return {lanes, cluster > 1 ? 1 : std::max(threads / lanes, 1), cluster};
  }

  // The shared memory that a RowReducer needs for values of `value_bytes`.
  int64_t ReducerBytes(int64_t value_bytes) const {
    return 2 * rows * cluster * CeilDiv(lanes, kWarpSize) * value_bytes;
  }
};

}  // namespace jaxkern
