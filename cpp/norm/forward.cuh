// What the two forward kernels share.
#pragma once

#include "common/pack.cuh"
#include "norm/norm.h"

namespace jaxkern {

// False, with nothing launched, if the rows are not contiguous and aligned or do not fit on chip.
bool TryLaunchRows(Stream stream, const NormParams& params);

// Serves any shape, by reading its input once for each pass.
void LaunchColumns(Stream stream, const NormParams& params);

// Summands with their types, and scales that need no conversion on the device.
template <typename X, typename S>
struct TypedSummands {
  const X* x;
  const S* residual;
  Arithmetic<S> x_scale;
  Arithmetic<S> residual_scale;

  explicit TypedSummands(const Summands& in)
      : x(static_cast<const X*>(in.x)),
        residual(static_cast<const S*>(in.residual)),
        x_scale(in.x_scale),
        residual_scale(in.residual_scale) {}

  // `residuals` is zero when there is no residual.
  template <int N>
  __device__ __forceinline__ Pack<S, N> Sum(const Pack<X, N>& xs,
                                            const Pack<S, N>& residuals) const {
    auto values = Widen(xs);
    const auto others = Widen(residuals);
#pragma unroll
    for (int i = 0; i < N; ++i)
      values[i] = ScaledSum(values[i], x_scale, others[i], residual_scale);
    return Narrow<S>(values);
  }
};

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

}  // namespace jaxkern
