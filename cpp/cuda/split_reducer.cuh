// A sum over a cluster in two calls, between which its threads can do other work.
#pragma once

#include "cuda/mbarrier.cuh"
#include "cuda/warp.cuh"

namespace jaxkern {

// For a cluster of any size from 2 up that spans the grid's x axis, in one-dimensional blocks of at
// most kMaxThreads. Every thread must call Send and Receive in turn. The order of a sum is fixed.
template <typename T, int K, int kMaxThreads>
class SplitReducer {
 public:
  using Values = Pack<T, K>;

  // `shared` has two Values for each warp of the cluster.
  __device__ explicit SplitReducer(void* shared) : shared_(static_cast<Values*>(shared)) {
    if (threadIdx.x == 0) Mbarrier::Init<2>(Mbarriers());
    ClusterSync();
  }

  __device__ __forceinline__ void Send(Values values) {
    values = WarpReduceEach(values, Plus{}, kWarpSize);
    Mbarrier& mbarrier = Mbarriers()[calls_ % 2];
    const int warp = (blockIdx.x * blockDim.x + threadIdx.x) / kWarpSize;
    if (threadIdx.x == 0) mbarrier.ArriveAndExpect(Warps() * sizeof(Values));
    if (Lane() < gridDim.x) mbarrier.StoreToRank(Lane(), Partials() + warp, values);
  }

  __device__ __forceinline__ Values Receive() {
    Mbarriers()[calls_ % 2].Wait(calls_ / 2);
    Values sums = {};
#pragma unroll
    for (int first = 0; first < kMaxCluster * kMaxThreads / kWarpSize; first += kWarpSize) {
      if (first + Lane() < Warps()) AddTo(sums, Partials()[first + Lane()]);
    }
    ++calls_;
    return WarpReduceEach(sums, Plus{}, kWarpSize);
  }

 private:
  __device__ static int Warps() { return gridDim.x * blockDim.x / kWarpSize; }

  // They are double-buffered, because one warp may send again before another has received.
  __device__ Values* Partials() const { return shared_ + calls_ % 2 * Warps(); }

  __device__ static Mbarrier* Mbarriers() {
    __shared__ Mbarrier mbarriers[2];
    return mbarriers;
  }

  Values* shared_;
  unsigned calls_ = 0;
};

}  // namespace jaxkern
