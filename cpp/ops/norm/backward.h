// The gradients of a norm. With n the normalised sum, and means taken along the width:
//
//   g = dy * out_scale * (weight + weight_offset)
//   ds = (g - n * mean(g * n) - mean(g)) * inverse_deviation + dsum    (RMS norm: no mean(g))
//   dx = x_scale * ds                         dresidual = residual_scale * ds
//   dweight = out_scale * Σ dy * round(n)     dbias = out_scale * Σ dy
#pragma once

#include "ops/norm/norm.h"

namespace jaxkern {

// Consecutive rows form groups of equal size, and each group has its own parameter gradients.
// A kernel divides a group into at most `parts`, and adds their sums in a fixed order.
struct ParameterGradients {
  void* weight;  // [groups, width]; may be null
  void* bias;    // likewise
  DType type;    // of both: any that goes with the arithmetic
  int64_t groups;
  int64_t parts;    // at least 1
  void* workspace;  // [groups, parts, 2, width] in the arithmetic type

  // Whether the call has either gradient. If not, the workspace must not be touched.
  bool AreWanted() const { return weight || bias; }
};

struct NormBackwardParams {
  const void* sum;         // what was normalised
  const void* statistics;  // [rows, inner]
  Shared<char> weight;     // may be absent; a group's rows share one entry
  const void* dy;
  const void* dsum;  // like `sum`; may be null
  void* dx;
  void* dresidual;  // like `sum`; may be null
  DType sum_type;
  DType weight_type;  // any that goes with the arithmetic
  DType y_type;       // the sum's, or f32 and a 16-bit float in either order
  DType x_type;       // the sum's, or a 16-bit float beside f32
  double x_scale;
  double residual_scale;
  ParameterGradients gradients;
  NormShape shape;
  NormOptions<double> options;  // `eps` is already in the statistics
};

void RunOnCpu(const Workers& workers, const NormBackwardParams& params);
void LaunchOnCuda(Stream stream, const NormBackwardParams& params);

}  // namespace jaxkern
