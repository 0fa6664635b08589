// Sums and choices over a warp or a block, in a fixed order. Every thread makes the same calls, and
// a block is whole warps along x.
#pragma once

#include <concepts>

#include "cuda/launch.cuh"

namespace jaxkern {

__device__ __forceinline__ int Lane() { return threadIdx.x % kWarpSize; }
__device__ __forceinline__ int Warp() { return threadIdx.x / kWarpSize; }

// A sum of uint64_t must be below 2^59.
template <typename T>
__device__ __forceinline__ T WarpSum(T value) {
  if constexpr (std::is_same_v<T, uint64_t>) {
    constexpr int kLowBits = 27;
    return (T{WarpSum<uint32_t>(value >> kLowBits)} << kLowBits) +
           WarpSum<uint32_t>(value % (1 << kLowBits));
#if __CUDA_ARCH__ >= 800
  } else if constexpr (std::is_integral_v<T>) {
    return __reduce_add_sync(kFullWarp, value);
#endif
  } else {
#pragma unroll
    for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
      value += __shfl_xor_sync(kFullWarp, value, distance);
    }
    return value;
  }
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

__device__ __forceinline__ uint64_t WarpMax(uint64_t value) {
  const uint32_t own_high = value >> 32, own_low = value, high = WarpMax(own_high);
  return uint64_t{high} << 32 | WarpMax(own_high == high ? own_low : 0);
}

template <typename T>
struct Prefix {
  T before;  // the sum over the earlier threads
  T total;
};

// Each call is one barrier. A kernel makes all of them through one BlockReducer.
class BlockReducer {
 public:
  template <std::unsigned_integral T>
  __device__ T Max(T value) {
    return WarpMax(Exchange(WarpMax(value)));
  }

  __device__ uint32_t Min(uint32_t value) { return ~Max(~value); }

  template <typename T>
  __device__ T Sum(T value) {
    return WarpSum(Exchange(WarpSum(value)));
  }

  template <std::integral T>
  __device__ Prefix<T> Scan(T value) {
    const T of_warp = Exchange(WarpSum(value));
    T through = value;
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const T below = __shfl_up_sync(kFullWarp, through, distance);
      if (Lane() >= distance) through += below;
    }
    return {WarpSum(Lane() < Warp() ? of_warp : 0) + through - value, WarpSum(of_warp)};
  }

  // The value of the one thread that `owns` it.
  template <typename T>
  __device__ T Broadcast(T value, bool owns) {
    T* slot = NextSlots<T>();
    if (owns) *slot = value;
    __syncthreads();
    return *slot;
  }

 private:
  // Lane i gets the value of warp i, or zero if there is none.
  template <typename T>
  __device__ T Exchange(T value) {
    T* slots = NextSlots<T>();
    if (Lane() == 0) slots[Warp()] = value;
    __syncthreads();
    return Lane() * kWarpSize < blockDim.x ? slots[Lane()] : 0;
  }

  // Two sets take turns, so one barrier is enough.
  template <typename T>
  __device__ T* NextSlots() {
    static_assert(sizeof(T) <= sizeof(uint64_t));
    return static_cast<T*>(Slots(turn_ ^= 1));
  }

  __device__ static void* Slots(int turn) {
    __shared__ uint64_t slots[2][kWarpSize];
    return slots[turn];
  }

  int turn_ = 0;
};

}  // namespace jaxkern
