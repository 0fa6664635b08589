// A kernel for each step of directions.h. They serve any call, and read the inputs twice.
#pragma once

#include "ops/group_norm/cuda/tile.cuh"

namespace jaxkern::group_norm {

// Tiles are numbered in the order of memory.
template <typename Direction, typename T, int N>
__device__ __forceinline__ auto TileAt(const Direction& direction, const Plan& plan, unsigned index,
                                       int* part) {
  extern __shared__ __align__(16) char shared[];
  const unsigned across = direction.shape.channels_last ? plan.slabs : 1;
  const unsigned stripe = index / across;
  *part = stripe % plan.parts;
  const unsigned slab = stripe / plan.parts * across + index % across;
  return Tile<Direction, T, N, Keeps::kNothing>(direction, plan, slab, *part, shared);
}

template <typename Direction, typename T, int N>
__global__ void __launch_bounds__(kMaxThreads, 2)
    ReduceTiles(const __grid_constant__ Direction direction, const __grid_constant__ Plan plan) {
  LaunchDependents();
  int part;
  auto tile = TileAt<Direction, T, N>(direction, plan, blockIdx.x, &part);
  const auto total = tile.Reduce();
  auto* const partials = static_cast<typename Direction::Partial*>(direction.partials);
  if (tile.IsOwner()) partials[tile.ChannelIndex() * plan.parts + part] = total;
}

// A block takes a group, and a team of its threads takes a channel.
template <typename Direction>
__global__ void __launch_bounds__(kUsualThreads)
    FinishGroups(const __grid_constant__ Direction direction, const int parts) {
  using Partial = typename Direction::Partial;
  __shared__ Partial of_warps[kUsualThreads / kWarpSize];
  LaunchDependents();
  const GroupNormShape& shape = direction.shape;
  const int64_t sample = blockIdx.x / unsigned(shape.groups);
  const int64_t group = blockIdx.x - sample * shape.groups;
  const int bits = TeamBits(parts), team = 1 << bits, member = threadIdx.x & (team - 1);
  GridDependencyWait();
  Partial total{};
#pragma unroll 1
  for (int64_t first = 0; first < shape.group_channels; first += blockDim.x >> bits) {
    const int64_t in_group = first + (threadIdx.x >> bits);
    const bool exists = in_group < shape.group_channels;
    const int64_t channel = group * shape.group_channels + (exists ? in_group : 0);
    const int64_t index = sample * shape.channels + channel;
    const auto loaded = direction.LoadChannel(sample, channel, group);
    const Partial* partials = static_cast<const Partial*>(direction.partials) + index * parts;
    const Partial of_channel = MergeTeam(MergeEvery(partials, member, team, parts), team);
    if (exists && member == 0) {
      total =
          total.Merge(direction.FinishChannel(loaded.Widened(direction), of_channel, index, true));
    }
  }
  total = MergeTeam(total, kWarpSize);
  if (Lane() == 0) of_warps[Warp()] = total;
  __syncthreads();
  if (threadIdx.x == 0) {
    direction.summaries()[blockIdx.x] =
        direction.FinishGroup(MergeEvery(of_warps, 0, 1, blockDim.x / kWarpSize));
  }
}

// It goes backwards, to start on what ReduceTiles left in the L2 cache. Its first loads need not
// wait, since the inputs were complete before ReduceTiles began.
template <typename Direction, typename T, int N>
__global__ void __launch_bounds__(kMaxThreads, 2)
    MapTiles(const __grid_constant__ Direction direction, const __grid_constant__ Plan plan) {
  int part;
  auto tile = TileAt<Direction, T, N>(direction, plan, gridDim.x - 1 - blockIdx.x, &part);
  GridDependencyWait();
  const auto summary = direction.summaries()[tile.OwnedGroupIndex()];
  tile.Map(Direction::CoefficientsOf(tile.OwnedChannel(), summary));
}

template <typename Direction, typename T, int N>
void LaunchTiles(Stream stream, const Direction& direction) {
  const GroupNormShape& shape = direction.shape;
  const Planner planner = PlannerFor<Direction, T, N>(BasicLimits(), direction);
  const auto grid_of = [&](const Plan& plan, bool is_dependent) {
    return Grid{dim3(plan.Tiles(shape)), dim3(plan.threads), plan.shared_bytes, 1, is_dependent};
  };
  const Plan partials = planner.ForPartials(direction.max_parts), results = planner.ForResults();
  const int64_t warps = CeilDiv(shape.group_channels << TeamBits(partials.parts), kWarpSize);
  const Grid groups{
      .blocks = dim3(shape.samples * shape.groups),
      .threads = dim3(std::min<int64_t>(warps * kWarpSize, kUsualThreads)),
      .dependent_launch = true,
  };
  Launch(ReduceTiles<Direction, T, N>, grid_of(partials, false), stream, direction, partials);
  Launch(FinishGroups<Direction>, groups, stream, direction, partials.parts);
  Launch(MapTiles<Direction, T, N>, grid_of(results, true), stream, direction, results);
}

}  // namespace jaxkern::group_norm
