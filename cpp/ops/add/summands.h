// The scaled sum of two arrays, which the residual add and the fused norms share.
#pragma once

#include "ffi/dtype.h"

namespace jaxkern {

// `residual` has the sum's dtype. `x` has it too, or is a 16-bit float beside an f32 residual.
struct Summands {
  const void* x;
  const void* residual;  // may be null
  DType x_type;
  DType sum_type;
  double x_scale;
  double residual_scale;
};

template <typename A>
JAXKERN_HD A ScaledSum(A x, A x_scale, A residual, A residual_scale) {
  return x * x_scale + residual * residual_scale;
}

// Calls visit(X{}, Sum{}) with the element types of `x` and of the sum.
template <typename F>
auto VisitSummands(const Summands& summands, F&& visit) {
  return VisitFloat(summands.x_type, [&]<typename X>(X x) {
    if (summands.sum_type == summands.x_type) return visit(x, x);
    if constexpr (sizeof(X) == 2) {
      if (summands.sum_type == DType::kF32) return visit(x, float{});
    }
    throw std::invalid_argument("no kernel for this pair of dtypes");
  });
}

}  // namespace jaxkern
