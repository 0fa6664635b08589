// Thread block clusters and their distributed shared memory (Hopper and later).
//
// These use cuda::ptx and not cooperative groups, whose header takes over 3 s to compile.
#pragma once

#include <cuda/ptx>

namespace jaxkern {

// Whether the code being compiled has clusters, mbarriers and TMA. The host asks LimitsFor.
#if __CUDA_ARCH__ >= 900
constexpr bool kHasClusters = true;
#else
constexpr bool kHasClusters = false;
#endif

// A barrier over the whole cluster. It waits for earlier stores and invalidates the L1 cache.
__device__ __forceinline__ void ClusterSync() {
  if constexpr (kHasClusters) {
    cuda::ptx::barrier_cluster_arrive();
    cuda::ptx::barrier_cluster_wait();
  }
}

// A cluster that spans the grid's x axis. With one block it runs no cluster instruction, so the
// same kernel serves a launch without clusters, and a GPU without them.
class Cluster {
 public:
  __device__ int size() const { return kHasClusters ? gridDim.x : 1; }
  __device__ int rank() const { return blockIdx.x; }

  // The two halves of a barrier that orders no memory.
  __device__ void Arrive() const {
    if constexpr (kHasClusters) {
      if (size() > 1) cuda::ptx::barrier_cluster_arrive(cuda::ptx::sem_relaxed);
    }
  }
  __device__ void Wait() const {
    if constexpr (kHasClusters) {
      if (size() > 1) cuda::ptx::barrier_cluster_wait();
    }
  }

  __device__ void Sync() const { size() > 1 ? ClusterSync() : __syncthreads(); }

  // The address of `local` in the shared memory of block `rank`.
  template <typename T>
  __device__ T* Map(T* local, [[maybe_unused]] int rank) const {
    if constexpr (kHasClusters) {
      // cuda::ptx has no mapa, and `__cluster_map_shared_rank` lengthens the f32 sampler.
      if (size() > 1) asm volatile("mapa.u64 %0, %0, %1;" : "+l"(local) : "r"(rank));
    }
    return local;
  }
};

}  // namespace jaxkern
