// A block's histogram. Atomic adds to one address are serialised, which would make a row of nearly
// equal logits 32 times slower. So each bin has several copies, and a lane adds to its own.
#pragma once

#include "ops/sample/cuda/segment.cuh"

namespace jaxkern {

// It lives in shared memory, which must be zeroed first. Thread i looks after bin kBins - 1 - i.
class alignas(16) Histogram {
 public:
  static_assert(kSampleThreads == kBins);

  static constexpr int kCopies = 8;
  using Copies = MachineWords<uint32_t, kCopies>;  // of one bin

  __device__ static uint32_t OwnBin() { return kBins - 1 - threadIdx.x; }

  // Any bin past the last is a spare one: adding to that is quicker than a branch.
  __device__ __forceinline__ void Add(uint32_t bin, uint32_t amount) {
    atomicAdd(&bins_[umin(bin, kBins + Lane() / kCopies)][Lane() % kCopies], amount);
  }

  // The sum in this thread's bin, once all threads have added. It clears the bin.
  __device__ uint32_t Take() {
    __syncthreads();
    const Copies copies = OwnCopies();
    OwnCopies() = {};
    return SequentialSum(BitCast<Pack<uint32_t, kCopies>>(copies));
  }

  // `sum` is that of this thread's bin.
  __device__ static FoundBin Find(BlockReducer& block, uint32_t sum, uint32_t target) {
    const auto [above, total] = block.Scan(sum);
    if (total < target) return {-1, 0};
    return block.Broadcast(FoundBin{static_cast<int>(OwnBin()), above}, target - 1 - above < sum);
  }

 private:
  __device__ Copies& OwnCopies() { return reinterpret_cast<Copies&>(bins_[OwnBin()]); }

  Pack<uint32_t, kCopies> bins_[kBins + kWarpSize / kCopies];
};

}  // namespace jaxkern
