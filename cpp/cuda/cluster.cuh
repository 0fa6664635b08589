// Messages between the blocks of a cluster, through each other's shared memory (Hopper and later).
#pragma once

#include "cuda/pack.cuh"

namespace jaxkern {

// Whether the code being compiled has clusters. The host learns it from ResidentBlocks.
#if __CUDA_ARCH__ >= 900
constexpr bool kHasClusters = true;
#define JAXKERN_CLUSTER_ASM(...) asm volatile(__VA_ARGS__)
#else
constexpr bool kHasClusters = false;
#define JAXKERN_CLUSTER_ASM(...) __trap()
#endif

// A barrier over the whole cluster. It waits for earlier stores and empties the L1 cache.
__device__ __forceinline__ void ClusterSync() {
  JAXKERN_CLUSTER_ASM("barrier.cluster.arrive; barrier.cluster.wait;" :: : "memory");
}

// Counts the bytes that arrive in this block's shared memory, in rounds. It lives there too.
// Unlike ClusterSync, waiting on it disturbs neither global stores nor the cache.
class Mbarrier {
 public:
  // One thread opens it. A ClusterSync must follow before any block sends.
  __device__ void Open() {
    JAXKERN_CLUSTER_ASM("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(Address(this)) : "memory");
  }

  // One thread says how many bytes complete the round.
  __device__ void Expect(unsigned bytes) {
    JAXKERN_CLUSTER_ASM(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(Address(this)),
        "r"(bytes) : "memory");
  }

  // Writes `value` at `slot`'s place in block `rank`, and counts it in that block's mbarrier.
  template <typename T>
  __device__ void Send(unsigned rank, T* slot, const T& value) {
    [[maybe_unused]] const auto words = BitCast<Pack<uint32_t, sizeof(T) / 4>>(value);
#pragma unroll
    for (int i = 0; i < sizeof(T) / 4; ++i) {
      JAXKERN_CLUSTER_ASM(
          "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
              Remote(slot, rank) + 4 * i),
          "r"(words[i]), "r"(Remote(this, rank)) : "memory");
    }
  }

  // Has the copy engine bring `bytes` from global memory, and counts them. Both addresses and the
  // size are multiples of 16.
  __device__ void Fetch(void* to, const void* from, unsigned bytes) {
    JAXKERN_CLUSTER_ASM(
        "fence.proxy.async.shared::cta;"
        "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
            Address(to)),
        "l"(__cvta_generic_to_global(from)), "r"(bytes), "r"(Address(this)) : "memory");
  }

  // Returns when round `round`, counted from 0, is complete.
  __device__ void Wait(unsigned round) {
    for (unsigned complete = 0; !complete;) {
      JAXKERN_CLUSTER_ASM(
          "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, "
          "0, p; }" : "=r"(complete) : "r"(Address(this)),
          "r"(round & 1) : "memory");
    }
  }

 private:
  __device__ static unsigned Address(const void* local) { return __cvta_generic_to_shared(local); }

  __device__ static unsigned Remote(const void* local, unsigned rank) {
    unsigned address = Address(local);
    JAXKERN_CLUSTER_ASM("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
    return address;
  }

  uint64_t barrier_;
};

}  // namespace jaxkern
