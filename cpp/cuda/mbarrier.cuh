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

  // The same for an array. If each lane took one, racecheck would report a race at whatever address
  // the other lanes hold in that register.
  template <int kCount>
  __device__ static void Init(Mbarrier* mbarriers) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) mbarriers[i].Init();
  }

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
  // block's copy of this mbarrier. One wide store is quicker than a store for each word.
  template <typename T>
  __device__ void StoreToRank(unsigned rank, T* to, const T& value) {
    static_assert(alignof(T) == sizeof(T));
    StoreAsync(RemoteAddress(to, rank), BitCast<MachineWord<sizeof(T)>>(value),
               RemoteAddress(this, rank));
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

  __device__ static void StoreAsync(unsigned to, uint32_t word, unsigned mbarrier) {
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %2, [%1];" ::"r"(to),
        "r"(mbarrier), "r"(word)
        : "memory");
  }

  __device__ static void StoreAsync(unsigned to, uint2 word, unsigned mbarrier) {
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.b32 [%0], {%2, %3}, [%1];" ::
            "r"(to),
        "r"(mbarrier), "r"(word.x), "r"(word.y)
        : "memory");
  }

  __device__ static void StoreAsync(unsigned to, uint4 word, unsigned mbarrier) {
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 "
        "[%0], {%2, %3, %4, %5}, [%1];" ::"r"(to),
        "r"(mbarrier), "r"(word.x), "r"(word.y), "r"(word.z), "r"(word.w)
        : "memory");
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
