// What the forward kernels share.
#pragma once

#include <algorithm>

#include "ops/norm/cuda/arithmetic.cuh"
#include "ops/norm/cuda/forward_plan.h"

namespace jaxkern {

// Rows that share an entry of the weight and of the bias form a group.
inline int64_t GroupRows(const NormParams& params) {
  return std::min(params.weight.elements_per_entry, params.bias.elements_per_entry);
}

inline ForwardRows RowsOf(const NormParams& params) {
  const Summands& in = params.summands;
  const int parameters = (params.weight.data != nullptr) + (params.bias.data != nullptr);
  return {params.shape.rows,   params.shape.width,     SizeOf(in.x_type),
          SizeOf(in.sum_type), in.residual != nullptr, parameters * SizeOf(params.parameter_type)};
}

// These take contiguous rows in aligned buffers. They return false, with nothing launched, for
// a call that they do not serve.
bool TryLaunchPipeline(Stream stream, const NormParams& params);
bool TryLaunchFewRows(Stream stream, const NormParams& params);
bool TryLaunchRows(Stream stream, const NormParams& params);
bool TryLaunchWideRows(Stream stream, const NormParams& params);

// Serves any call.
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

// Calls visit(X{}, S{}, P{}) with the element types of `x`, of the sum and of the parameters.
template <typename F>
auto VisitTypes(const NormParams& params, const F& visit) {
  return VisitSummands(params.summands, [&]<typename X, typename S>(X, S) {
    if (params.parameter_type == params.summands.x_type) return visit(X{}, S{}, X{});
    return visit(X{}, S{}, Arithmetic<S>{});
  });
}

}  // namespace jaxkern
