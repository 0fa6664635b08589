// Reductions within a thread and within a warp. Those in reduce.cuh are made of these.
//
// CUB's would leave the result in lane 0 alone, and add floats in another order, which would change
// seeded tokens.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/pack.cuh"

namespace jaxkern {

// In a block whose x axis is whole warps.
__device__ __forceinline__ int Lane() { return threadIdx.x % kWarpSize; }
__device__ __forceinline__ int Warp() { return threadIdx.x / kWarpSize; }

struct Plus {
  template <typename T>
  __device__ __forceinline__ T operator()(T a, T b) const {
    return a + b;
  }
};

template <typename T, int N>
__device__ __forceinline__ T SequentialSum(const Pack<T, N>& pack) {
  T sum = 0;
#pragma unroll
  for (int i = 0; i < N; ++i) sum += pack[i];
  return sum;
}

// N is a power of two.
template <typename T, int N>
__device__ __forceinline__ T PairwiseSum(const Pack<T, N>& pack) {
  if constexpr (N == 1) {
    return pack[0];
  } else {
    Pack<T, N / 2> pairs;
#pragma unroll
    for (int i = 0; i < N / 2; ++i) pairs[i] = pack[i] + pack[i + N / 2];
    return PairwiseSum(pairs);
  }
}

// For a number, or a struct of whole 32-bit words.
template <typename T>
__device__ __forceinline__ T ShuffleXor(const T& value, int distance) {
  if constexpr (std::is_arithmetic_v<T>) {
    return __shfl_xor_sync(kFullWarp, value, distance);
  } else {
    auto words = BitCast<Pack<uint32_t, sizeof(T) / 4>>(value);
#pragma unroll
    for (int i = 0; i < sizeof(T) / 4; ++i) words[i] = ShuffleXor(words[i], distance);
    return BitCast<T>(words);
  }
}

// A butterfly over each group of kLanes neighbours, all of which get its result. kLanes is a power
// of two, and `op` is commutative. The whole warp calls it.
template <int kLanes = kWarpSize, typename T, typename Op>
__device__ __forceinline__ T WarpReduce(T value, const Op& op) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    value = op(value, ShuffleXor(value, distance));
  }
  return value;
}

// The same for each element of a pack, over groups whose size is known only at run time.
template <typename T, int N, typename Op>
__device__ Pack<T, N> WarpReduceEach(Pack<T, N> values, const Op& op, int lanes) {
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const T other = ShuffleXor(values[i], distance);
      if (distance < lanes) values[i] = op(values[i], other);
    }
  }
  return values;
}

// The same over every `stride`-th lane of a group. It loops, and so skips the steps not needed.
template <typename T, int N, typename Op>
__device__ __forceinline__ Pack<T, N> WarpReduceStrided(Pack<T, N> values, const Op& op, int stride,
                                                        auto lanes) {
  for (int distance = stride; distance < lanes; distance *= 2) {
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = op(values[i], ShuffleXor(values[i], distance));
  }
  return values;
}

// From Ampere on, one instruction reduces 32-bit integers. A sum of uint64_t takes two of those,
// and must be below 2^59.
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
    return WarpReduce(value, Plus{});
  }
}

__device__ __forceinline__ uint32_t WarpMax(uint32_t value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(kFullWarp, value);
#else
  return WarpReduce(value, [](uint32_t a, uint32_t b) { return max(a, b); });
#endif
}

__device__ __forceinline__ uint64_t WarpMax(uint64_t value) {
  const uint32_t own_high = value >> 32, own_low = value, high = WarpMax(own_high);
  return uint64_t{high} << 32 | WarpMax(own_high == high ? own_low : 0);
}

template <typename T>
__device__ __forceinline__ T WarpInclusiveSum(T value) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const T below = __shfl_up_sync(kFullWarp, value, distance);
    if (Lane() >= distance) value += below;
  }
  return value;
}

}  // namespace jaxkern
