// Small operations on packs that the norm kernels share.
#pragma once

#include "common/pack.cuh"
#include "norm/norm.h"

namespace jaxkern {

template <typename A>
__device__ __forceinline__ A LoadAny(const void* data, DType dtype, int64_t at) {
  A value;
  VisitBeside<A>(dtype, [&]<typename T>(T) { value = Load(static_cast<const T*>(data) + at); });
  return value;
}

// Widens anew each time, where the compiler would keep the first result in twice the registers.
template <typename T, int N>
__device__ __forceinline__ Pack<Arithmetic<T>, N> WidenAfresh(const Pack<T, N>& pack) {
  if constexpr (sizeof(T) == 2) {
    auto words = BitCast<Pack<uint32_t, N / 2>>(pack);
#pragma unroll
    for (int i = 0; i < N / 2; ++i) asm volatile("" : "+r"(words[i]));
    return Widen(BitCast<Pack<T, N>>(words));
  } else {
    return pack;
  }
}

template <typename A, int N>
__device__ __forceinline__ void RoundTo(DType dtype, Pack<A, N>& values) {
  if (SizeOf(dtype) >= sizeof(A)) return;
  Pack<float, N> floats;
#pragma unroll
  for (int i = 0; i < N; ++i) floats[i] = values[i];
  if (dtype == DType::kBF16) floats = Widen(Narrow<BFloat16>(floats));
  if (dtype == DType::kF16) floats = Widen(Narrow<Half>(floats));
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = floats[i];
}

}  // namespace jaxkern
