// A norm's weight and bias, with `out_scale` and `weight_offset` folded into them.
#pragma once

#include "cpu/parameter.h"
#include "ops/norm/norm.h"

namespace jaxkern {

template <typename A>
WidenedParameter<A> WidenWeight(const Shared<char>& weight, DType dtype, int64_t width,
                                const NormOptions<A>& options) {
  return {weight, dtype, width, options.out_scale, weight.data ? options.weight_offset : 1};
}

template <typename A>
WidenedParameter<A> WidenBias(const Shared<char>& bias, DType dtype, int64_t width,
                              const NormOptions<A>& options) {
  return {bias, dtype, width, options.out_scale, 0};
}

}  // namespace jaxkern
