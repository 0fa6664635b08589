// An mbarrier, and the asynchronous copies that complete on one: TMA from global memory, and stores
// to another block of the cluster. Use them only under `if constexpr (kHasClusters)`.
#pragma once

#include "cuda/cluster.cuh"
#include "cuda/pack.cuh"

namespace jaxkern {

// It lives in shared memory. A phase is complete when one thread has arrived and the bytes that it
// announced have been written. Unlike ClusterSync, a wait neither stalls on global stores nor
// invalidates the L1 cache.
class Mbarrier {
 public:
  // By one thread. A ClusterSync must follow before another block stores to this one.
  __device__ void Init() { cuda::ptx::mbarrier_init(&state_, 1); }

  // By one thread, once in each phase.
  __device__ void ArriveAndExpect(unsigned bytes) {
    // cuda::ptx's returns a 64-bit state, for which the backward norm has no registers to spare.
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(Address(this)),
                 "r"(bytes)
                 : "memory");
  }

  // Phases are counted from 0.
  __device__ void Wait(unsigned phase) {
    while (!cuda::ptx::mbarrier_try_wait_parity(&state_, phase & 1)) {
    }
  }

  // Stores `value` at `to` in the shared memory of block `rank`. The bytes count towards that
  // block's copy of this mbarrier.
  template <typename T>
  __device__ void StoreToRank(unsigned rank, T* to, const T& value) {
    const auto words = BitCast<Pack<uint32_t, sizeof(T) / 4>>(value);
#pragma unroll
    for (int i = 0; i < sizeof(T) / 4; ++i) {
      asm volatile(
          "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
              RemoteAddress(to, rank) + 4 * i),
          "r"(words[i]), "r"(RemoteAddress(this, rank))
          : "memory");
    }
  }

  // Copies global memory to this block's shared memory. Both addresses and the size are multiples
  // of 16. With `space_cluster` in place of `space_shared`, sm_120 would call the driver.
  __device__ void TmaLoad(void* to, const void* from, unsigned bytes) {
    cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
    cuda::ptx::cp_async_bulk(cuda::ptx::space_shared, cuda::ptx::space_global, to, from, bytes,
                             &state_);
  }

 private:
  __device__ static unsigned Address(const void* local) { return __cvta_generic_to_shared(local); }

  // cuda::ptx has no mapa, and its st_async takes 64-bit pointers, which cost more instructions.
  __device__ static unsigned RemoteAddress(const void* local, unsigned rank) {
    unsigned address = Address(local);
    asm volatile("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
    return address;
  }

  uint64_t state_;
};

// Has TMA bring `count` elements to L2, and does nothing before Hopper. Their address and their
// size in bytes are multiples of 16.
template <typename T>
__device__ __forceinline__ void TmaPrefetchToL2([[maybe_unused]] const T* from,
                                                [[maybe_unused]] unsigned count) {
  if constexpr (kHasClusters) {
    // cuda::ptx has no prefetch.
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(__cvta_generic_to_global(from)),
                 "r"(count * unsigned{sizeof(T)}));
  }
}

}  // namespace jaxkern
