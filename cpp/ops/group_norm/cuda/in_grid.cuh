// One cooperative kernel for groups that are too large for a cluster. It takes a few slabs at a
// time, and keeps what it can of them in the shared memory of the whole GPU and in L2.
#pragma once

#include <cooperative_groups.h>

#include "cuda/cluster.cuh"
#include "ops/group_norm/cuda/tile.cuh"

namespace jaxkern::group_norm {

// The grid is [slabs, parts], and takes so many slabs in each round. Its blocks exchange their
// groups' partials through the workspace, which holds those after the channels'.
template <typename Direction, typename T, int N>
__global__ void __launch_bounds__(kGridThreads, 1)
    GroupsInGrid(const __grid_constant__ Direction direction, const __grid_constant__ Plan plan) {
  using Partial = typename Direction::Partial;
  if (!kHasClusters) return;  // it is planned only for Hopper and later
  extern __shared__ __align__(16) char shared[];
  const auto grid = cooperative_groups::this_grid();
  const GroupNormShape& shape = direction.shape;
  const unsigned slabs = shape.samples * plan.slabs, part = blockIdx.y;
  const int size = shape.group_channels;
  Partial* const of_channels = static_cast<Partial*>(direction.partials);
  Partial* const of_groups = of_channels + shape.samples * shape.channels * plan.parts;

#pragma unroll 1
  for (unsigned slab = blockIdx.x; slab - blockIdx.x < slabs; slab += gridDim.x) {
    if (slab >= slabs) {  // the last round is short
      grid.sync();
      break;
    }
    Tile<Direction, T, N, Keeps::kWhatFits> tile(direction, plan, slab, part, shared);
    __syncthreads();  // every thread has read the last round's coefficients
    const Partial total = tile.Reduce();
    const auto channel = tile.OwnedChannel();
    if (tile.IsOwner()) {
      if (Direction::kIsBackward) of_channels[tile.ChannelIndex() * plan.parts + part] = total;
      tile.spare_rows()[tile.owned()] = direction.FinishChannel(channel, total, 0, false);
    }
    __syncthreads();
    const int groups = tile.channels() / size;
    Partial* const of_parts = of_groups + tile.FirstGroupIndex() * plan.parts;
    MergeRuns(tile.spare_rows(), tile.channels(), size, [&](int group, const Partial& merged) {
      of_parts[group * plan.parts + part] = merged;
    });

    // The prefetch keeps the memory busy while the blocks wait for each other.
    auto arrival = grid.barrier_arrive();
    if (slab + gridDim.x < slabs) tile.Prefetch(slab + gridDim.x);
    grid.barrier_wait(std::move(arrival));

    MergeRuns(of_parts, groups * plan.parts, plan.parts, [&](int group, const Partial& merged) {
      const auto summary = tile.summaries()[group * size] = direction.FinishGroup(merged);
      if (part == 0) direction.summaries()[tile.FirstGroupIndex() + group] = summary;
    });
    __syncthreads();
    tile.Map(Direction::CoefficientsOf(channel, tile.summaries()[tile.OwnedGroupBegin()]));
  }

  // The parameters' gradients. Each block takes its share of all the samples' channels.
  if constexpr (Direction::kIsBackward) {
    const int count = shape.samples * shape.channels, each = CeilDiv(count, grid.num_blocks());
    const int first = min(int(grid.block_rank()) * each, count);
    MergeRuns(of_channels + int64_t{first} * plan.parts, min(each, count - first) * plan.parts,
              plan.parts, [&](int run, const Partial& merged) {
                const int index = first + run, sample = index / int(shape.channels);
                const int channel = index - sample * int(shape.channels);
                const auto loaded = direction.LoadChannel(sample, channel, channel / size);
                direction.FinishChannel(loaded.Widened(direction), merged, index, true);
              });
  }
}

template <typename Direction, typename T, int N>
bool TryLaunchGrid(Stream stream, const Direction& direction) {
  const auto kernel = GroupsInGrid<Direction, T, N>;
  const auto plan =
      PlannerFor<Direction, T, N>(LimitsFor(kernel), direction).InGrid(direction.max_parts);
  if (!plan) return false;
  const Grid grid{
      .blocks = dim3(plan->slabs_at_once, plan->parts),
      .threads = dim3(plan->threads),
      .shared_bytes = plan->shared_bytes,
      .cooperative = true,
  };
  if (ResidentBlocks(kernel, grid) < plan->slabs_at_once * plan->parts) return false;
  Launch(kernel, grid, stream, direction, *plan);
  return true;
}

}  // namespace jaxkern::group_norm
