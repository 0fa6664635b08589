// Steps on packs that the forward and backward kernels share.
#pragma once

#include "cuda/pack.cuh"
#include "ops/norm/norm.h"

namespace jaxkern {

// Calls visit(round) if `dtype` is narrower than A, where round(pack) rounds a pack of A to it.
template <typename A, typename F>
__device__ __forceinline__ void VisitRounding(DType dtype, const F& visit) {
  if (SizeOf(dtype) >= sizeof(A)) return;
  VisitBeside<float>(dtype, [&]<typename T>(T) {
    visit([]<int N>(Pack<A, N>& values) {
      Pack<float, N> floats;
#pragma unroll
      for (int i = 0; i < N; ++i) floats[i] = values[i];
      floats = Widen(Narrow<T>(floats));
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = floats[i];
    });
  });
}

// An element of a weight or a bias, or `absent` if there is none.
template <typename A>
__device__ __forceinline__ A LoadParameter(const void* data, DType dtype, int64_t at, A absent) {
  if (!data) return absent;
  A value;
  VisitBeside<A>(dtype, [&]<typename T>(T) { value = Load(static_cast<const T*>(data) + at); });
  return value;
}

}  // namespace jaxkern
