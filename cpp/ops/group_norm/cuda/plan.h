// How group norm's kernels divide an array. A block takes a tile: a slab of one sample's channels,
// by a part of its positions. A thread stays on the same channels, and steps along the positions.
#pragma once

#include <algorithm>
#include <bit>
#include <numeric>
#include <optional>
#include <ranges>

#include "cuda/limits.h"
#include "ops/group_norm/group_norm.h"

namespace jaxkern::group_norm {

constexpr int kMaxThreads = 384;  // two such blocks leave a thread 80 registers
constexpr int kUsualThreads = 256;
constexpr int kGridThreads = 512;  // in the cooperative kernel's one block on each multiprocessor
constexpr int kPacksInFlight = 8;  // for each thread, in the kernels that read a tile only once

// What a kernel's template arguments mean for its plan.
struct Footprint {
  int pack_size;
  int element_bytes;
  int inputs;  // x, and perhaps dy
  int value_bytes;
  int partial_bytes;
};

struct Plan {
  int threads;
  int channels;        // of a slab; at most `threads`
  int lines;           // threads that share a channel; with channels first, a power of two
  int rows;            // partials of a channel that are left once each warp has merged its own
  int64_t slabs;       // of a sample
  int64_t length;      // of a channel: in positions, or with channels first in packs
  int parts;           // of that length
  int steps;           // that a thread takes through a part
  int staged_steps;    // that shared memory holds
  int64_t step_bytes;  // from a thread's pack to its next
  size_t shared_bytes;
  int slabs_at_once;  // in a round of the cooperative kernel

  int64_t Tiles(const GroupNormShape& shape) const { return shape.samples * slabs * parts; }
};

class Planner {
 public:
  Planner(const DeviceLimits& limits, const GroupNormShape& shape, const Footprint& footprint)
      : limits_(limits),
        shape_(shape),
        footprint_(footprint),
        length_(shape.channels_last ? shape.positions : shape.positions / footprint.pack_size) {}

  // For the kernel whose clusters hold whole groups in shared memory, with a block for each part.
  // There is none if they do not fit, or if reading the inputs twice is quicker.
  std::optional<Plan> InClusters() const {
    const int64_t channels = SlabOfWholeGroups();
    if (channels > MostChannels()) return std::nullopt;

    // Three blocks share a multiprocessor, so that some load while others compute.
    const size_t budget =
        limits_.shared_bytes_per_multiprocessor / 3 - limits_.reserved_bytes_per_block;
    Plan plan = Cluster(channels, 1);
    const auto leaves_idle = [&] {
      return 2 * plan.Tiles(shape_) <= limits_.multiprocessors && plan.steps > 5;
    };
    const int most_parts = std::min(limits_.max_cluster, kPortableCluster);
    while (plan.parts < most_parts && (plan.shared_bytes > budget || leaves_idle())) {
      plan = Cluster(channels, 2 * plan.parts);
    }
    if (plan.shared_bytes > budget) return std::nullopt;

    // A small array gains by having one launch. Others lose if a cluster's blocks exchange many
    // totals, or if slabs share the memory's sectors.
    const int64_t elements = shape_.samples * shape_.positions * shape_.channels;
    if (plan.parts == 1 || elements <= 8192 * limits_.multiprocessors) return plan;
    const bool shares_sectors = shape_.channels_last && plan.slabs > 1 &&
                                channels * footprint_.element_bytes % kSectorBytes != 0;
    if (shares_sectors || channels * plan.parts > 256) return std::nullopt;
    return plan;
  }

  // For the cooperative kernel, which takes a few slabs of whole groups in each round. There is
  // none if reading the inputs twice is as quick.
  std::optional<Plan> InGrid(int64_t max_parts) const {
    const Footprint& f = footprint_;
    const int64_t channels = SlabOfWholeLines();
    const int64_t most_parts = max_parts / 2;  // half of the workspace is for the groups' partials
    if (!limits_.has_tma || channels > MostChannels() || most_parts == 0) return std::nullopt;

    // L2 alone holds a small array. Of a very large slab, too little would stay on the chip.
    const int64_t channel_bytes = shape_.positions * f.element_bytes * f.inputs;
    const int64_t all_shared_bytes = limits_.multiprocessors * limits_.shared_bytes_per_block;
    if (shape_.samples * shape_.channels * channel_bytes < all_shared_bytes) return std::nullopt;
    if (2 * channels * channel_bytes > 5 * all_shared_bytes) return std::nullopt;

    Plan plan = Block(channels, length_, kGridThreads);
    Stage(plan, 0, plan.rows + 1);
    const int room = (limits_.shared_bytes_per_block - int64_t(plan.shared_bytes)) /
                     (plan.threads * f.pack_size * f.element_bytes * f.inputs);
    if (room < kPacksInFlight / f.inputs) return std::nullopt;

    const int64_t slabs = shape_.samples * plan.slabs;
    const auto parts = [&](int at_once) {
      return std::min<int64_t>(limits_.multiprocessors / at_once, most_parts);
    };
    // In steps, as fitted on an H100. One that is read again costs a third more, and as much again
    // once L2 is likely to have lost it. The barrier takes about as long as eight packs.
    const auto time = [&](int at_once) {
      const int64_t steps = CeilDiv(length_, plan.lines * parts(at_once));
      const auto past = [&](int held) { return std::max<int64_t>(steps - held, 0) / 3.0; };
      return CeilDiv(slabs, at_once) * (steps + past(room) + past(room * 3 / 2) + 8 / f.inputs);
    };
    const int most_at_once = std::min<int64_t>(slabs, limits_.multiprocessors);
    plan.slabs_at_once = std::ranges::min(std::views::iota(1, most_at_once + 1), {}, time);
    Divide(plan, parts(plan.slabs_at_once));
    if (4 * plan.slabs_at_once * plan.parts < 3 * limits_.multiprocessors) return std::nullopt;
    Stage(plan, room, plan.rows + 1);
    return plan;
  }

  // For the kernel that leaves each tile's partials in the workspace. Two blocks on each
  // multiprocessor keep the memory busy, and leave room for the next kernels to start early.
  Plan ForPartials(int64_t max_parts) const {
    Plan plan = Streaming();
    const int64_t steps = CeilDiv(length_, plan.lines);
    const int64_t filling = 2 * limits_.multiprocessors / (shape_.samples * plan.slabs);
    const int64_t parts = std::clamp(filling, CeilDiv(steps, 64), CeilDiv(steps, 2));
    Divide(plan, std::min(parts, max_parts));
    Stage(plan, kPacksInFlight / footprint_.inputs, plan.rows);
    return plan;
  }

  // For the kernel that maps each element to its result.
  Plan ForResults() const {
    Plan plan = Streaming();
    const int64_t steps = CeilDiv(length_, plan.lines);
    const int64_t filling =
        CeilDiv(shape_.samples * plan.slabs * steps, 3 * limits_.multiprocessors);
    Divide(plan, CeilDiv(steps, filling >= 32 ? 16 : std::clamp<int64_t>(filling, 2, 8)));
    Stage(plan, kPacksInFlight / footprint_.inputs, 0);
    return plan;
  }

 private:
  static constexpr int kSectorBytes = 32;
  static constexpr int kLineBytes = 128;

  // With channels last a warp spans the slab. With channels first two threads share each channel.
  int MostChannels() const {
    return shape_.channels_last ? kWarpSize * footprint_.pack_size : kUsualThreads / 2;
  }

  // The fewest channels that fill memory transactions, and that give a block enough work.
  int64_t SlabOfWholeGroups() const {
    const auto is_narrow = [&](int64_t channels) {
      const int64_t bytes = channels * footprint_.element_bytes;
      const int64_t slabs = shape_.samples * CeilDiv(shape_.channels, channels);
      return (shape_.channels_last && bytes < 2 * kSectorBytes) ||
             (bytes * shape_.positions < (16 << 10) && slabs > 4 * limits_.multiprocessors);
    };
    const int64_t widest = std::min<int64_t>(MostChannels(), shape_.channels);
    int64_t channels =
        std::lcm(shape_.group_channels, shape_.channels_last ? footprint_.pack_size : 1);
    while (2 * channels <= widest && is_narrow(channels)) channels *= 2;
    return channels;
  }

  // The fewest channels, in whole groups, that fill a cache line. Narrower slabs waste bandwidth,
  // because the rest of each line is read in another round.
  int64_t SlabOfWholeLines() const {
    if (!shape_.channels_last) return shape_.group_channels;
    const auto is_narrow = [&](int64_t channels) {
      const int64_t bytes = channels * footprint_.element_bytes;
      return bytes < kLineBytes || (bytes % kSectorBytes != 0 && 2 * channels <= MostChannels());
    };
    int64_t channels = std::lcm(shape_.group_channels, footprint_.pack_size);
    while (channels < shape_.channels && is_narrow(channels)) channels *= 2;
    return std::min(channels, shape_.channels);
  }

  // A thread's fixed work is that of several steps. So where blocks are many, they are made small
  // enough for each thread to have a long run.
  Plan Cluster(int channels, int parts) const {
    const auto with = [&](int threads) {
      Plan plan = Block(channels, CeilDiv(length_, parts), threads);
      plan.parts = parts;
      plan.steps = std::min<int64_t>(CeilDiv(length_, plan.lines * parts), INT32_MAX);
      Stage(plan, plan.steps, plan.rows + 1 + parts);
      return plan;
    };
    const Plan usual = with(kUsualThreads);
    if (usual.Tiles(shape_) <= limits_.multiprocessors) {
      return shape_.channels_last ? usual : with(kMaxThreads);
    }
    return usual.steps < 16 / footprint_.inputs ? with(kUsualThreads / 2) : usual;
  }

  // The block for `channels` by `length`. It exceeds `threads` only if the channels need that.
  Plan Block(int channels, int64_t length, int threads) const {
    Plan plan{};
    plan.channels = channels;
    plan.slabs = CeilDiv(shape_.channels, channels);
    plan.length = length_;
    const auto whole_warps = [](int count) { return CeilDiv(count, kWarpSize) * kWarpSize; };
    if (shape_.channels_last) {
      const int lanes = channels / footprint_.pack_size;
      plan.threads =
          whole_warps(std::max<int>(std::min<int64_t>(lanes * length, threads), channels));
      plan.lines = plan.threads / lanes;
      plan.rows = plan.threads / kWarpSize;
    } else {
      plan.lines =
          std::bit_floor<unsigned>(std::min<int64_t>(length, std::max(threads / channels, 2)));
      plan.threads = whole_warps(channels * plan.lines);
      plan.rows = CeilDiv(plan.lines, kWarpSize);
    }
    const int64_t line = shape_.channels_last ? shape_.channels : footprint_.pack_size;
    plan.step_bytes = plan.lines * line * footprint_.element_bytes;
    return plan;
  }

  // A block whose slab need not hold whole groups.
  Plan Streaming() const {
    if (!shape_.channels_last) {
      const int lines =
          std::bit_floor<unsigned>(std::clamp<int64_t>(length_ / 16, 4, kUsualThreads));
      return Block(std::min<int64_t>(kUsualThreads / lines, shape_.channels), length_,
                   kUsualThreads);
    }
    // Slabs are nearly equal, and an even number of packs, which is whole sectors.
    const int64_t packs = shape_.channels / footprint_.pack_size;
    const int64_t slabs = CeilDiv(packs, footprint_.pack_size > 1 ? 16 : kWarpSize);
    const int lanes = std::min(packs, 2 * CeilDiv(packs, 2 * slabs));
    return Block(lanes * footprint_.pack_size, length_, kUsualThreads);
  }

  // Into at most so many parts, none of them empty.
  void Divide(Plan& plan, int64_t parts) const {
    plan.steps = CeilDiv(length_, plan.lines * parts);
    plan.parts = CeilDiv(length_, int64_t{plan.lines} * plan.steps);
  }

  // Beside the tile, a channel has two values of summary, five coefficients and some partials.
  void Stage(Plan& plan, int steps, int partials) const {
    const Footprint& f = footprint_;
    plan.staged_steps = std::min(steps, plan.steps);
    plan.shared_bytes =
        size_t{1} * plan.staged_steps * plan.threads * f.pack_size * f.element_bytes * f.inputs +
        plan.channels * (7 * f.value_bytes + partials * f.partial_bytes);
  }

  DeviceLimits limits_;
  GroupNormShape shape_;
  Footprint footprint_;
  int64_t length_;
};

}  // namespace jaxkern::group_norm
