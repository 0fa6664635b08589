// Shared memory that extends each thread's registers, filled by cp.async. A thread reads only its
// own packs, so it needs no barrier: `__pipeline_commit` and `__pipeline_wait_prior` are enough.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "cuda/launch.cuh"
#include "cuda/pack.cuh"

namespace jaxkern {

// `count` packs for each of `owners` threads, interleaved so that a warp has no bank conflict.
template <typename T, int N>
class StagingBuffer {
 public:
  // Takes its memory from `*unused`, and moves that pointer past it.
  __device__ StagingBuffer(char** unused, int count, int owner = ThreadInBlock(),
                           int owners = ThreadsInBlock())
      : words_(reinterpret_cast<Word*>(*unused) + owner), owners_(owners) {
    *unused += count * owners * sizeof(Pack<T, N>);
  }

  __device__ Pack<T, N> operator[](int index) const {
    MachineWords<T, N> words;
#pragma unroll
    for (int i = 0; i < kWords; ++i) words[i] = *At(index, i);
    return BitCast<Pack<T, N>>(words);
  }

  __device__ void Put(int index, const Pack<T, N>& pack) const {
    const auto words = BitCast<MachineWords<T, N>>(pack);
#pragma unroll
    for (int i = 0; i < kWords; ++i) *At(index, i) = words[i];
  }

  // Starts to copy a pack from an aligned global address. Before Ampere, and for a pack too small
  // for cp.async, the copy is synchronous.
  __device__ void CopyAsync(int index, const T* from) const {
    static_assert(kWords == 1);
#if __CUDA_ARCH__ >= 800
    // `__pipeline_memcpy_async` changes the register allocation of the tuned kernels.
    if constexpr (sizeof(Word) >= 4) {
      const unsigned to = __cvta_generic_to_shared(At(index, 0));
      const size_t source = __cvta_generic_to_global(from);
      if constexpr (sizeof(Word) == 16) {  // only this size can bypass the L1 cache
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(source) : "memory");
      } else {
        asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(to), "l"(source),
                     "n"(sizeof(Word))
                     : "memory");
      }
      return;
    }
#endif
    Put(index, LoadPack<N>(from));
  }

  // The same for a pack of 16 bytes that is not read from L2 again, so L2 evicts it first.
  __device__ void CopyAsyncEvictFirst(int index, const T* from) const {
    static_assert(sizeof(Word) == 16 && kWords == 1);
#if __CUDA_ARCH__ >= 800
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    const unsigned to = __cvta_generic_to_shared(At(index, 0));
    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(to),
                 "l"(__cvta_generic_to_global(from)), "l"(policy)
                 : "memory");
#else
    CopyAsync(index, from);
#endif
  }

  // Copies the first `count` elements of a pack, synchronously. cp.async can copy part of a pack
  // too, but compute-sanitizer then reports a read of the rest.
  __device__ void CopyFirst(int count, int index, const T* from) const {
#pragma unroll 1
    for (int i = 0; i < count; ++i) reinterpret_cast<T*>(At(index, 0))[i] = from[i];
  }

 private:
  using Word = MachineWord<sizeof(T) * N>;
  static constexpr int kWords = sizeof(T) * N / sizeof(Word);

  __device__ Word* At(int index, int word) const {
    return words_ + (index * kWords + word) * owners_;
  }

  Word* words_;
  int owners_;
};

// For data that is about to be read, but is not worth staging.
__device__ __forceinline__ void PrefetchToL2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));  // cuda::ptx has no prefetch
}

}  // namespace jaxkern
