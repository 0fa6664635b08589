// Shared memory as an extension of each thread's registers. No thread reads another's slots, so
// they need no barrier, and any number of copies into them can be in flight.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/pack.cuh"

namespace jaxkern {

// Ends a batch of this thread's fetches.
__device__ __forceinline__ void CpAsyncCommit() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Returns when all but the last kPending batches have arrived.
template <int kPending = 0>
__device__ __forceinline__ void CpAsyncWait() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
#endif
}

// Has the copy engine bring elements to L2 (Hopper and later). Their address and their size in
// bytes are multiples of 16.
template <typename T>
__device__ __forceinline__ void TmaPrefetchToL2([[maybe_unused]] const T* from,
                                                [[maybe_unused]] unsigned count) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(__cvta_generic_to_global(from)),
               "r"(count * unsigned{sizeof(T)}));
#endif
}

// Each of `owners` has `count` slots, of one pack each.
template <typename T, int N>
class StagingBuffer {
 public:
  // Takes its memory from `*unused`, and moves that on.
  __device__ StagingBuffer(char** unused, int count, int owner = ThreadInBlock(),
                           int owners = ThreadsInBlock())
      : words_(reinterpret_cast<Word*>(*unused) + owner), owners_(owners) {
    *unused += count * owners * sizeof(Pack<T, N>);
  }

  __device__ Pack<T, N> operator[](int slot) const {
    MachineWords<T, N> words;
#pragma unroll
    for (int i = 0; i < kWords; ++i) words[i] = *At(slot, i);
    return BitCast<Pack<T, N>>(words);
  }

  __device__ void Put(int slot, const Pack<T, N>& pack) const {
    const auto words = BitCast<MachineWords<T, N>>(pack);
#pragma unroll
    for (int i = 0; i < kWords; ++i) *At(slot, i) = words[i];
  }

  // Starts to copy a pack from an aligned global address.
  __device__ void Fetch(int slot, const T* from) const {
    static_assert(kWords == 1);
#if __CUDA_ARCH__ >= 800
    if constexpr (sizeof(Word) >= 4) {
      const unsigned to = __cvta_generic_to_shared(At(slot, 0));
      const size_t source = __cvta_generic_to_global(from);
      if constexpr (sizeof(Word) == 16) {  // only this size can go round the L1 cache
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(source) : "memory");
      } else {
        asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(to), "l"(source),
                     "n"(sizeof(Word))
                     : "memory");
      }
      return;
    }
#endif
    Put(slot, LoadPack<N>(from));
  }

  // Copies the start of a pack, at once. `cp.async` can too, but compute-sanitizer then reports
  // the bytes that it leaves.
  __device__ void CopyFirst(int count, int slot, const T* from) const {
#pragma unroll 1
    for (int i = 0; i < count; ++i) reinterpret_cast<T*>(At(slot, 0))[i] = from[i];
  }

 private:
  using Word = MachineWord<sizeof(T) * N>;
  static constexpr int kWords = sizeof(T) * N / sizeof(Word);

  __device__ Word* At(int slot, int word) const {
    return words_ + (slot * kWords + word) * owners_;
  }

  Word* words_;
  int owners_;
};

}  // namespace jaxkern
