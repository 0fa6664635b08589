// How the threads of a block, or of a cluster, hold a contiguous row in their registers.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/pack.cuh"

namespace jaxkern {

// A row as aligned packs of N. Rows are ragged when N does not divide their width. Each then has a
// few remainder elements before and after its packs, fewer than a warp, and a thread takes one.
template <int N, bool kRagged>
struct RowSplit {
  int head;  // remainder elements before the packs
  int packs;

  // For the row that starts at element `start`. At least a pack's length is left after the packs,
  // so that LoadUnaligned stays inside an array as long as the row, such as a weight.
  __device__ RowSplit(int64_t start, int width)
      : head(kRagged ? min(static_cast<int>(-start & (N - 1)), width) : 0),
        packs(kRagged ? max((width - head) / N - 1, 0) : static_cast<unsigned>(width) / N) {}

  // Past the row's end for the threads that take none.
  __device__ int RemainderColumn(int lane) const { return lane < head ? lane : lane + packs * N; }
};

// The columns of one row that one thread holds: kPacks packs, and in a ragged row a remainder
// element, which counts as pack kPacks. Packs are striped over the block. With kWarpStriped they
// are striped over each warp, which then has one contiguous chunk, at constant offsets.
template <int N, int kPacks, bool kRagged, bool kWarpStriped>
class RowSlice {
 public:
  // The row starts at element `start`, and `lane` counts its threads through the whole cluster.
  // A `width` of 0 gives an empty slice, for a row past the last.
  __device__ RowSlice(int64_t start, int width, unsigned lane) : start_(start) {
    const RowSplit<N, kRagged> split(start_, width);
    const int first_pack =
        kWarpStriped ? lane / kWarpSize * (kPacks * kWarpSize) + lane % kWarpSize : lane;
    first_column_ = split.head + first_pack * N;
    packs_left_ = split.packs - first_pack;
    remainder_column_ = split.RemainderColumn(lane);
    has_remainder_ = kRagged && remainder_column_ < width;
  }

  __device__ bool Has(int k) const {
    return k < kPacks ? k * Stride() < packs_left_ : has_remainder_;
  }

  // How many of the `count` packs from this thread's first on are in the row.
  __device__ int PacksWithin(int count) const { return min(max(packs_left_, 0), count); }

  // In a warp's first lane, how many packs the warp's chunk has.
  __device__ int ChunkPacks() const { return PacksWithin(kPacks * kWarpSize); }

  // Where pack k is in a single row, such as a weight, and in an array of rows.
  template <typename T>
  __device__ T* InRow(T* row, int k) const {
    return k < kPacks ? row + first_column_ + k * Stride() * N : row + remainder_column_;
  }
  template <typename T>
  __device__ T* InArray(T* array, int k) const {
    return InRow(array + start_, k);
  }

 private:
  __device__ static int Stride() { return kWarpStriped ? kWarpSize : blockDim.x; }

  int64_t start_;
  int first_column_;
  int packs_left_;  // in the row, from this thread's first on
  int remainder_column_;
  bool has_remainder_;
};

// The values of a RowSlice, in registers.
template <typename T, int N, int kPacks>
struct RowFragment {
  Pack<T, N> packs[kPacks];
  Pack<T, 1> remainder;
};

// Calls body(k, pack k of each fragment...) on the packs, and on the remainder of a ragged row.
template <bool kRagged, int kPacks, typename F, typename... Fragments>
__device__ __forceinline__ void ForEachPack(const F& body, Fragments&... fragments) {
#pragma unroll
  for (int k = 0; k < kPacks; ++k) body(k, fragments.packs[k]...);
  if constexpr (kRagged) body(kPacks, fragments.remainder...);
}

// Packs that the slice does not have are left as they are.
template <typename T, int N, int kPacks, bool kRagged, bool kWarpStriped>
__device__ __forceinline__ void LoadFragment(
    const T* array, const RowSlice<N, kPacks, kRagged, kWarpStriped>& slice,
    RowFragment<T, N, kPacks>& fragment) {
  ForEachPack<kRagged, kPacks>(
      [&]<int M>(int k, Pack<T, M>& pack) {
        if (slice.Has(k)) pack = LoadPack<M>(slice.InArray(array, k));
      },
      fragment);
}

}  // namespace jaxkern
