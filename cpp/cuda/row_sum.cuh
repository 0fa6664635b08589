#pragma once

#include "cuda/cluster.cuh"
#include "cuda/reduce.cuh"

namespace jaxkern {

// Sums K values over the threads of a row, in a fixed order. Every thread of the block, and of the
// cluster, makes the same calls. `shared` has RowPlan::SumBytes.
template <typename A, int K, bool kMayCluster>
class RowSum {
 public:
  using Values = Pack<A, K>;

  __device__ RowSum(void* shared, int parts)
      : shared_(static_cast<Values*>(shared)), parts_(parts) {
    if (IsClustered()) {
      if (threadIdx.x < 2) Mbarriers()[threadIdx.x].Open();
      ClusterSync();
    }
  }

  __device__ Values operator()(Values values) {
    if (!IsClustered() && blockDim.x < kWarpSize) return SumInWarp(values, blockDim.x);
    values = SumInWarp(values, kWarpSize);
    if (!IsClustered() && blockDim.x == kWarpSize) return values;

    // Two sets of slots take turns, so that one wait a call is enough.
    const unsigned turn = calls_ % 2, round = calls_ / 2;
    ++calls_;
    const int count = blockDim.x / kWarpSize * parts_;
    Values* slots = shared_ + (2 * threadIdx.y + turn) * count;
    if (IsClustered()) {
      values = ShareInCluster(values, slots, count, Mbarriers()[turn], round);
    } else {
      values = ShareInBlock(values, slots, count);
    }
    return SumInWarp(values, kWarpSize);
  }

 private:
  __device__ bool IsClustered() const { return kMayCluster && parts_ > 1; }

  __device__ static Mbarrier* Mbarriers() {
    __shared__ Mbarrier mbarriers[2];
    return mbarriers;
  }

  __device__ static Values SumInWarp(Values values, int lanes) {
#pragma unroll
    for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
#pragma unroll
      for (int k = 0; k < K; ++k) {
        const A other = __shfl_xor_sync(kFullWarp, values[k], distance);
        if (distance < lanes) values[k] += other;
      }
    }
    return values;
  }

  // These two share out the warps' sums among the lanes of each warp.
  __device__ static Values ShareInBlock(const Values& sum, Values* slots, int count) {
    const int lane = Lane();
    if (lane == 0) slots[Warp()] = sum;
    __syncthreads();
    return lane < count ? slots[lane] : Splat<A, K>(0);
  }

  __device__ Values ShareInCluster(const Values& sum, Values* slots, int count, Mbarrier& mbarrier,
                                   unsigned round) const {
    const int lane = Lane();
    const int warp = ((blockIdx.x & (parts_ - 1)) * blockDim.x + threadIdx.x) / kWarpSize;
    if (threadIdx.x == 0) mbarrier.Expect(count * sizeof(Values));
    if (lane < parts_) mbarrier.Send(lane, slots + warp, sum);
    mbarrier.Wait(round);
    Values share = Splat<A, K>(0);
#pragma unroll 1
    for (int slot = lane; slot < count; slot += kWarpSize) {
#pragma unroll
      for (int k = 0; k < K; ++k) share[k] += slots[slot][k];
    }
    return share;
  }

  Values* shared_;
  int parts_;  // a power of two
  unsigned calls_ = 0;
};

}  // namespace jaxkern
