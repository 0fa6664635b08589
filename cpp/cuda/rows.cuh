// How the threads of a block, or of a cluster, share a contiguous row that they hold in registers.
#pragma once

#include <bit>

#include "cuda/launch.cuh"
#include "cuda/pack.cuh"

namespace jaxkern {

constexpr int kMaxCluster = 16;

// A block is `lanes` threads along a row by `rows` rows. A cluster of `parts` blocks shares one
// row.
struct RowPlan {
  int lanes;  // a power of two up to a warp, or whole warps
  int rows;
  int parts;  // a power of two, which may be too large

  // At least `needed` threads a row, in blocks of about `threads` and at most `max_threads`.
  static RowPlan Covering(int64_t needed, int threads, int max_threads) {
    const int parts =
        std::bit_ceil<unsigned>(std::min<int64_t>(CeilDiv(needed, max_threads), 2 * kMaxCluster));
    const unsigned share = std::min<int64_t>(CeilDiv(needed, parts), max_threads);
    const int lanes =
        share <= kWarpSize ? std::bit_ceil(share) : CeilDiv(share, kWarpSize) * kWarpSize;
    return {lanes, parts > 1 ? 1 : std::max(threads / lanes, 1), parts};
  }

  // RowSum's shared memory, for sums of `value_bytes`.
  size_t SumBytes(size_t value_bytes) const {
    return 2 * rows * parts * CeilDiv(lanes, kWarpSize) * value_bytes;
  }
};

// A row as aligned packs of N. When N does not divide the width the rows are ragged: each has a
// few loose elements before and after its packs, fewer than a warp, and a thread takes one.
template <int N, bool kRagged>
struct RowCut {
  int head;  // loose elements before the packs
  int packs;

  // For the row that starts at element `start`. The loose tail is at least a pack long, which
  // keeps LoadUnaligned inside the weights.
  __device__ RowCut(int64_t start, int width)
      : head(kRagged ? min(static_cast<int>(-start & (N - 1)), width) : 0),
        packs(kRagged ? max((width - head) / N - 1, 0) : static_cast<unsigned>(width) / N) {}

  // Past the row's end for the threads that take none.
  __device__ int LooseColumn(int lane) const { return lane < head ? lane : lane + packs * N; }
};

// Loads the aligned words around a pack, up to a pack's length past it, and shifts them into place.
template <int N, typename T>
__device__ __forceinline__ Pack<T, N> LoadUnaligned(const T* from) {
  constexpr int kWords = sizeof(T) * N / 4;
  constexpr int kStep = kWords < 4 ? kWords : 4;
  const unsigned offset = reinterpret_cast<uintptr_t>(from) % (4 * kStep);
  const auto* aligned =
      reinterpret_cast<const uint32_t*>(reinterpret_cast<const char*>(from) - offset);
  uint32_t words[kWords + kStep];
#pragma unroll
  for (int at = 0; at < kWords + kStep; at += kStep) {
    const auto step = LoadPack<kStep>(aligned + at);
#pragma unroll
    for (int i = 0; i < kStep; ++i) words[at + i] = step[i];
  }
#pragma unroll
  for (int shift = kStep / 2; shift > 0; shift /= 2) {
#pragma unroll
    for (int i = 0; i < kWords + shift; ++i)
      words[i] = offset & 4 * shift ? words[i + shift] : words[i];
  }
  Pack<uint32_t, kWords> shifted;
#pragma unroll
  for (int i = 0; i < kWords; ++i) {
    shifted[i] = sizeof(T) == 2 ? __funnelshift_r(words[i], words[i + 1], offset * 8) : words[i];
  }
  return BitCast<Pack<T, N>>(shifted);
}

}  // namespace jaxkern
