#pragma once

#include "cuda/cluster.cuh"

namespace jaxkern {

// The blocks that share a row: the grid's x axis. With one, it needs no cluster instruction.
class RowTeam {
 public:
  static constexpr int kMaxSize = 8;

  __device__ int size() const { return kHasClusters ? gridDim.x : 1; }
  __device__ int rank() const { return blockIdx.x; }

  // The two halves of a barrier that orders no memory.
  __device__ void Arrive() const {
    if (size() > 1) JAXKERN_CLUSTER_ASM("barrier.cluster.arrive.relaxed;");
  }
  __device__ void Wait() const {
    if (size() > 1) JAXKERN_CLUSTER_ASM("barrier.cluster.wait;" :: : "memory");
  }

  __device__ void Sync() const { size() > 1 ? ClusterSync() : __syncthreads(); }

  // The same place in the shared memory of block `rank`.
  template <typename T>
  __device__ T* In(int rank, T* local) const {
    if (size() > 1) JAXKERN_CLUSTER_ASM("mapa.u64 %0, %0, %1;" : "+l"(local) : "r"(rank));
    return local;
  }

  // Of what each block has at this place.
  __device__ uint32_t Sum(const uint32_t* local) const {
    uint32_t sum = 0;
#pragma unroll
    for (int rank = 0; rank < kMaxSize; ++rank) {
      if (rank < size()) sum += *In(rank, local);
    }
    return sum;
  }
};

}  // namespace jaxkern
