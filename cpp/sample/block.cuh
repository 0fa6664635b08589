// Sums and choices over the sampler's block, in a fixed order. Every thread makes the same calls.
#pragma once

#include "common/launch.cuh"
#include "sample/cut.h"

namespace jaxkern {

// One for each token of a segment, and for each bin of a histogram.
constexpr int kSampleThreads = kSegmentSize;
constexpr int kSampleWarps = kSampleThreads / kWarpSize;
static_assert(kSampleThreads == kBins);

__device__ __forceinline__ int Lane() { return threadIdx.x % kWarpSize; }
__device__ __forceinline__ int Warp() { return threadIdx.x / kWarpSize; }

__device__ __forceinline__ float WarpSum(float value) {
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(kFullWarp, value, distance);
  }
  return value;
}

__device__ __forceinline__ uint32_t WarpMax(uint32_t value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(kFullWarp, value);
#else
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    value = max(value, __shfl_xor_sync(kFullWarp, value, distance));
  }
  return value;
#endif
}

template <typename T>
struct Prefix {
  T before;  // the sum over the earlier threads
  T total;
};

class Block {
 public:
  __device__ uint32_t Max(uint32_t value) {
    return WarpMax(Exchange(WarpMax(value))[Lane() % kSampleWarps]);
  }

  __device__ uint32_t Min(uint32_t value) { return ~Max(~value); }

  template <typename T>
  __device__ Prefix<T> Scan(T value) {
    const T through_lane = ScanWarp<kWarpSize>(value);
    const T through_warp = ScanWarp<kSampleWarps>(Exchange(through_lane)[Lane() % kSampleWarps]);
    const T before_warp = __shfl_sync(kFullWarp, through_warp, Warp() - 1);
    const T before_lane = __shfl_up_sync(kFullWarp, through_lane, 1);
    return {(Warp() ? before_warp : 0) + (Lane() ? before_lane : 0),
            __shfl_sync(kFullWarp, through_warp, kSampleWarps - 1)};
  }

  // Thread `owner`'s value.
  template <typename T>
  __device__ T Broadcast(T value, int owner) {
    return Exchange(__shfl_sync(kFullWarp, value, owner))[owner / kWarpSize];
  }

  // The thread whose weight holds `point`. It is never one of no weight.
  template <typename T>
  __device__ int Pick(T weight, T before, T point) {
    return Max(weight > 0 && before <= point ? threadIdx.x : 0);
  }

  // Thread i holds bin kBins - 1 - i.
  __device__ FoundBin FindBin(uint32_t measure, uint32_t target) {
    const Prefix<uint32_t> prefix = Scan(measure);
    if (prefix.total < target) return {-1, 0};
    const int owner = Max(prefix.before < target ? threadIdx.x : 0);
    return {kBins - 1 - owner, Broadcast(prefix.before, owner)};
  }

 private:
  template <int kLanes, typename T>
  __device__ static T ScanWarp(T value) {
#pragma unroll
    for (int distance = 1; distance < kLanes; distance *= 2) {
      const T below = __shfl_up_sync(kFullWarp, value, distance);
      if (Lane() >= distance) value += below;
    }
    return value;
  }

  // The value of each warp's last lane. Two sets of slots take turns, so one barrier is enough.
  template <typename T>
  __device__ const T* Exchange(T value) {
    T* slots = static_cast<T*>(Slots(turn_ ^= 1));
    if (Lane() == kWarpSize - 1) slots[Warp()] = value;
    __syncthreads();
    return slots;
  }

  __device__ static void* Slots(int turn) {
    __shared__ double slots[2][kSampleWarps];
    return slots[turn];
  }

  int turn_ = 0;
};

}  // namespace jaxkern
