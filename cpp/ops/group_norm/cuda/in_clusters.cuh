// One kernel that reads the inputs once, where a cluster's shared memory holds whole groups.
#pragma once

#include "cuda/cluster.cuh"
#include "ops/group_norm/cuda/tile.cuh"

namespace jaxkern::group_norm {

// The grid is [parts, slabs], with the slabs folded into two axes.
template <typename Direction, typename T, int N>
__global__ void __launch_bounds__(kMaxThreads, 2)
    GroupsInClusters(const __grid_constant__ Direction direction,
                     const __grid_constant__ Plan plan) {
  using Partial = typename Direction::Partial;
  extern __shared__ __align__(16) char shared[];
  const unsigned slab = blockIdx.z * gridDim.y + blockIdx.y;
  if (slab >= direction.shape.samples * plan.slabs) return;
  const Cluster cluster;
  cluster.Arrive();
  Tile<Direction, T, N, Keeps::kAll> tile(direction, plan, slab, cluster.rank(), shared);
  Partial total = tile.Reduce();
  const auto channel = tile.OwnedChannel();

  // Each block sends its totals to all the others, so they all finish every group, and alike.
  Partial *const of_channels = tile.spare_rows(), *const of_blocks = of_channels + plan.channels;
  if (cluster.size() > 1) {
    cluster.Wait();  // a block's shared memory exists only once the block has started
    if (tile.IsOwner()) {
      Partial* const own = of_blocks + cluster.rank() * plan.channels + threadIdx.x;
      for (int rank = 0; rank < cluster.size(); ++rank) *cluster.Map(own, rank) = total;
    }
    cluster.Sync();
    total = MergeEvery(of_blocks, threadIdx.x, plan.channels,
                       tile.IsOwner() ? cluster.size() * plan.channels : 0);
  }
  if (tile.IsOwner()) {
    of_channels[tile.owned()] =
        direction.FinishChannel(channel, total, tile.ChannelIndex(), cluster.rank() == 0);
  }
  __syncthreads();

  const int size = direction.shape.group_channels;
  MergeRuns(of_channels, tile.channels(), size, [&](int group, const Partial& merged) {
    tile.summaries()[group * size] = direction.FinishGroup(merged);
  });
  __syncthreads();
  const auto summary = tile.summaries()[tile.OwnedGroupBegin()];
  if (!Direction::kIsBackward && cluster.rank() == 0 && tile.owned() == tile.OwnedGroupBegin()) {
    direction.summaries()[tile.OwnedGroupIndex()] = summary;
  }
  tile.Map(Direction::CoefficientsOf(channel, summary));
}

template <typename Direction, typename T, int N>
bool TryLaunchClusters(Stream stream, const Direction& direction) {
  const auto kernel = GroupsInClusters<Direction, T, N>;
  const auto plan = PlannerFor<Direction, T, N>(LimitsFor(kernel), direction).InClusters();
  if (!plan) return false;
  const int64_t slabs = direction.shape.samples * plan->slabs;
  const Grid grid{
      .blocks = dim3(plan->parts, GridY(slabs), CeilDiv(slabs, GridY(slabs))),
      .threads = dim3(plan->threads),
      .shared_bytes = plan->shared_bytes,
      .cluster = unsigned(plan->parts),
  };
  if (grid.cluster > 1 && ResidentBlocks(kernel, grid) == 0) return false;
  Launch(kernel, grid, stream, direction, *plan);
  return true;
}

}  // namespace jaxkern::group_norm
