// How the threads of a block, or of a cluster, share a contiguous row that they hold in registers.
#pragma once

#include <bit>

#include "common/launch.cuh"
#include "norm/norm.h"
#include "norm/pack_ops.cuh"

namespace jaxkern {

constexpr int kMaxCluster = 16;

// A block is `lanes` threads along a row by `rows` rows. A cluster of `parts` blocks shares one
// row.
struct RowPlan {
  int chunks;  // packs that a thread holds
  int lanes;   // a power of two up to a warp, or whole warps
  int rows;
  int parts;

  // The fewest threads that cover `packs`, in blocks of about `threads` and at most `max_threads`.
  static RowPlan Covering(int64_t packs, int chunks, int threads, int max_threads) {
    const int64_t needed = CeilDiv(packs, chunks);
    const int64_t parts = std::min<int64_t>(CeilDiv(needed, max_threads), 2 * kMaxCluster);
    const unsigned cluster = std::bit_ceil<unsigned>(parts);
    const unsigned share = std::min<int64_t>(CeilDiv(needed, cluster), max_threads);
    const int lanes =
        share <= kWarpSize ? std::bit_ceil(share) : CeilDiv(share, kWarpSize) * kWarpSize;
    return {chunks, lanes, cluster > 1 ? 1 : std::max(threads / lanes, 1),
            static_cast<int>(cluster)};
  }

  // RowSum's shared memory, for sums of `value_bytes`.
  size_t SumBytes(size_t value_bytes) const {
    return 2 * rows * parts * CeilDiv(lanes, kWarpSize) * value_bytes;
  }
};

// The N columns of a row that a thread moves at once. Chunks are aligned in memory, so when the
// width is not a multiple of N the rows are ragged: a row's first and last chunk overhang it.
template <int N, bool kRagged>
struct Chunk {
  int column;  // negative in the overhang
  int width;   // 0 for a row past the last

  // Chunk `index` of the row that starts at element `start`.
  __device__ static Chunk Of(int index, int64_t start, int width) {
    return {index * N - (kRagged && width > 0 ? static_cast<int>(start & (N - 1)) : 0), width};
  }

  __device__ bool Exists() const { return column < width; }
  __device__ bool IsWhole() const { return !kRagged || (column >= 0 && column + N <= width); }
  __device__ bool Holds(int i) const { return column + i >= 0 && column + i < width; }

  template <typename A>
  __device__ void ClearOverhang(Pack<A, N>& values) const {
    if (IsWhole()) return;
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = Holds(i) ? values[i] : 0;
  }

  // `readable` elements lie between the row's start and the buffer's end.
  template <typename T>
  __device__ Pack<T, N> Load(const T* row, int64_t readable) const {
    return !kRagged || column + N <= readable ? LoadPack<N>(row + column) : Gather(row);
  }

  template <typename T>
  __device__ void Store(T* row, const Pack<T, N>& pack) const {
    if (IsWhole()) return StorePack(row + column, pack);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (Holds(i)) row[column + i] = pack[i];
    }
  }

  template <typename A>
  __device__ void StoreAny(void* data, DType dtype, int64_t start, const Pack<A, N>& values) const {
    VisitBeside<A>(dtype,
                   [&]<typename T>(T) { Store(static_cast<T*>(data) + start, Narrow<T>(values)); });
  }

  // The same columns of a weight or a bias, which is not aligned with a ragged row.
  template <typename T>
  __device__ Pack<T, N> LoadParameter(const T* values) const {
    if (!kRagged) return LoadPack<N>(values + column);
    return column >= 8 && column + 16 <= width ? LoadUnaligned(values + column) : Gather(values);
  }

 private:
  template <typename T>
  __device__ Pack<T, N> Gather(const T* row) const {
    Pack<T, N> pack;
#pragma unroll
    for (int i = 0; i < N; ++i) pack[i] = Holds(i) ? row[column + i] : T{};
    return pack;
  }

  // Loads the aligned words around the pack and shifts them into place.
  template <typename T>
  __device__ static Pack<T, N> LoadUnaligned(const T* from) {
    constexpr int kWords = sizeof(T) * N / 4;
    constexpr int kLoaded = (kWords + 3) / 4 * 4 + 4;
    const unsigned offset = reinterpret_cast<uintptr_t>(from) % 16;
    auto words = LoadPack<kLoaded>(
        reinterpret_cast<const uint32_t*>(reinterpret_cast<const char*>(from) - offset));
#pragma unroll
    for (int i = 0; i + 2 < kLoaded; ++i) words[i] = offset & 8 ? words[i + 2] : words[i];
#pragma unroll
    for (int i = 0; i + 1 < kLoaded; ++i) words[i] = offset & 4 ? words[i + 1] : words[i];
    Pack<uint32_t, kWords> shifted;
#pragma unroll
    for (int i = 0; i < kWords; ++i)
      shifted[i] = __funnelshift_r(words[i], words[i + 1], offset * 8);
    return BitCast<Pack<T, N>>(shifted);
  }
};

__device__ __forceinline__ void PrefetchToL2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

}  // namespace jaxkern
