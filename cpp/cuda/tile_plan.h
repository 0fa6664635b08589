// The shape of a block that reduces [rows, width, inner] along `width`. It works on a tile: a few
// columns of the inner axis, by all `width` lines.
#pragma once

#include <algorithm>
#include <bit>

#include "cuda/limits.h"
#include "ffi/dtype.h"

namespace jaxkern {

constexpr int kMaxTileThreads = 512;

// A block is `lanes` packs along the inner axis by `lines` lines, so it goes down a tile in `steps`
// steps. Shared memory holds `staged_steps` of them.
struct TilePlan {
  int lanes;
  int lines;
  int staged_steps;
  int64_t steps;
  int64_t tiles_per_row;
  size_t shared_bytes;  // for staging, and then for ColumnSum

  // A thread stages `staged_bytes` for each element, and sums values of `value_bytes`.
  static TilePlan For(const DeviceLimits& limits, int64_t width, int64_t inner, int pack_size,
                      int staged_bytes, int value_bytes) {
    const auto power_of_two = [](int64_t wanted, int64_t low, int64_t high) {
      return static_cast<int>(std::bit_ceil<unsigned>(std::clamp(wanted, low, high)));
    };
    // Three blocks share a multiprocessor, so that some load while others compute.
    const int64_t budget = limits.DynamicSharedBytes() * 3 / 10;
    const int64_t packs = inner / pack_size, pack_bytes = pack_size * staged_bytes;
    int lanes = power_of_two(packs, 1, pack_size > 1 ? 8 : kWarpSize);
    while (lanes * pack_size > 16 && width * lanes * pack_bytes > budget) lanes /= 2;
    const int lines = power_of_two(width / 8, CeilDiv(64, lanes), kMaxTileThreads / lanes);
    const int threads = lanes * lines;
    const int64_t steps = CeilDiv(width, lines);
    const int staged_steps = std::clamp<int64_t>(budget / (threads * pack_bytes), 1, steps);
    const size_t sum_bytes = (threads / kWarpSize + 1) * lanes * pack_size * value_bytes;
    return {
        .lanes = lanes,
        .lines = lines,
        .staged_steps = staged_steps,
        .steps = steps,
        .tiles_per_row = CeilDiv(packs, lanes),
        .shared_bytes = staged_steps * threads * pack_bytes + sum_bytes,
    };
  }
};

}  // namespace jaxkern
