// What the two forward kernels share.
#pragma once

#include "norm/norm.h"
#include "norm/pack_ops.cuh"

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

  // `residuals` is not read when there is no residual.
  template <int N>
  __device__ __forceinline__ Pack<S, N> Sum(const Pack<X, N>& xs,
                                            const Pack<S, N>& residuals) const {
    if constexpr (std::is_same_v<X, S>) {
      if (!residual && x_scale == 1) return xs;
    }
    auto values = Widen(xs);
    if (residual) {
      const auto others = Widen(residuals);
#pragma unroll
      for (int i = 0; i < N; ++i)
        values[i] = ScaledSum(values[i], x_scale, others[i], residual_scale);
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] *= x_scale;
    }
    return Narrow<S>(values);
  }
};

}  // namespace jaxkern
