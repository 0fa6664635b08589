// Layer and RMS norm of [rows, width, inner] along `width`, after an optional residual add.
#pragma once

#include <cmath>

#include "ffi/backend.h"
#include "ops/add/summands.h"

namespace jaxkern {

using NormShape = RowShape;

template <typename A>
struct NormOptions {
  A width;
  A inverse_width;
  A eps;
  A weight_offset;
  A out_scale;
  bool center;
  DType round_to;  // applied to the normalised value; A's own dtype leaves it alone

  template <typename B>
  NormOptions<B> As() const {
    return {B(width), B(inverse_width), B(eps), B(weight_offset), B(out_scale), center, round_to};
  }

  // Quicker than a division. The correction makes the mean of equal values exact.
  JAXKERN_HD A Mean(A sum) const {
    const A estimate = sum * inverse_width;
    return estimate + std::fma(-estimate, width, sum) * inverse_width;
  }

  JAXKERN_HD A InverseDeviation(A sum_of_squares) const {
#ifdef __CUDA_ARCH__
    return rsqrt(sum_of_squares * inverse_width + eps);
#else
    return 1 / std::sqrt(sum_of_squares * inverse_width + eps);
#endif
  }

  JAXKERN_HD A Affine(A normalised, A weight, A bias) const {
    return out_scale * (normalised * (weight + weight_offset) + bias);
  }
};

// What the forward pass saves of each normalised vector. An RMS norm's mean is zero.
template <typename A>
struct alignas(2 * sizeof(A)) Statistics {
  A mean;
  A inverse_deviation;

  JAXKERN_HD A Normalise(A value) const { return (value - mean) * inverse_deviation; }

  // One element of ds, in the terms of backward.h. `projection` is mean(g * n).
  JAXKERN_HD A SumGradient(A g, A normalised, A mean_of_g, A projection) const {
    return (g - mean_of_g - normalised * projection) * inverse_deviation;
  }
};

struct NormParams {
  Summands summands;
  Shared<char> weight;   // [groups of rows, width]; may be absent
  Shared<char> bias;     // likewise
  DType parameter_type;  // of both: that of `x` or of the arithmetic
  void* y;
  DType y_type;
  void* sum;         // may be null
  void* statistics;  // [rows, inner]; may be null
  NormShape shape;
  NormOptions<double> options;
};

void RunOnCpu(const Workers& workers, const NormParams& params);
void LaunchOnCuda(Stream stream, const NormParams& params);

}  // namespace jaxkern
