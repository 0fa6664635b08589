#include "ffi/handler.h"
#include "ops/norm/backward.h"
#include "ops/norm/norm.h"

namespace jaxkern {
namespace {

NormShape ShapeOf(Buffer x) { return {BatchSize(x, 2), Dim(x, -2), Dim(x, -1)}; }

NormOptions<double> OptionsFor(int64_t width, double eps, double weight_offset, double out_scale,
                               bool center, int64_t round_to) {
  return {double(width),
          1.0 / width,
          eps,
          weight_offset,
          out_scale,
          center,
          static_cast<DType>(round_to)};
}

// The dtype of the first buffer that is present, or else of the last.
DType FirstType(Buffer first, auto... others) {
  if constexpr (sizeof...(others) > 0) {
    if (!Data(first)) return FirstType(others...);
  }
  return TypeOf(first);
}

NormParams DescribeNorm(Buffer x, Buffer residual, Buffer weight, Buffer bias, Output y, Output sum,
                        Output statistics, double x_scale, double residual_scale, double eps,
                        double weight_offset, double out_scale, bool center, int64_t round_to) {
  const NormShape shape = ShapeOf(x);
  const DType sum_type = FirstType(residual, x);
  return {
      .summands = {Data(x), Data(residual), TypeOf(x), sum_type, x_scale, residual_scale},
      .weight = Share<char>(weight, 1, shape.rows),
      .bias = Share<char>(bias, 1, shape.rows),
      .parameter_type = FirstType(weight, bias, x),
      .y = Data(*y),
      .y_type = TypeOf(*y),
      .sum = Data(*sum),
      .statistics = Data(*statistics),
      .shape = shape,
      .options = OptionsFor(shape.width, eps, weight_offset, out_scale, center, round_to),
  };
}

JAXKERN_HANDLER(norm, DescribeNorm, "x_scale", "residual_scale", "eps", "weight_offset",
                "out_scale", "center", "round_to");

// With no gradients to sum, the workspace is empty, but its leading axes still count the parts.
ParameterGradients DescribeGradients(Buffer weight, Buffer dweight, Buffer dbias,
                                     Buffer workspace) {
  const bool are_wanted = Data(dweight) || Data(dbias);
  const int64_t groups = are_wanted ? BatchSize(workspace, 3) : BatchSize(weight, 1);
  return {
      .weight = Data(dweight),
      .bias = Data(dbias),
      .type = FirstType(dweight, dbias, workspace),
      .groups = groups,
      .parts = BatchSize(workspace, 2) / groups,
      .workspace = Data(workspace),
  };
}

NormBackwardParams DescribeBackward(Buffer sum, Buffer statistics, Buffer weight, Buffer dy,
                                    Buffer dsum, Output dx, Output dresidual, Output dweight,
                                    Output dbias, Output workspace, double x_scale,
                                    double residual_scale, double eps, double weight_offset,
                                    double out_scale, bool center, int64_t round_to,
                                    int64_t group_rows) {
  const NormShape shape = ShapeOf(sum);
  // The padding of an uneven shard would be summed. Python steers those to the reference.
  if (group_rows > 0 && shape.rows != group_rows * BatchSize(*workspace, 3)) {
    throw std::invalid_argument("a norm's gradient needs batch axes that are sharded evenly");
  }
  return {
      .sum = Data(sum),
      .statistics = Data(statistics),
      .weight = Share<char>(weight, 1, shape.rows),
      .dy = Data(dy),
      .dsum = Data(dsum),
      .dx = Data(*dx),
      .dresidual = Data(*dresidual),
      .sum_type = TypeOf(sum),
      .weight_type = FirstType(weight, sum),
      .y_type = TypeOf(dy),
      .x_type = TypeOf(*dx),
      .x_scale = x_scale,
      .residual_scale = residual_scale,
      .gradients = DescribeGradients(weight, *dweight, *dbias, *workspace),
      .shape = shape,
      .options = OptionsFor(shape.width, eps, weight_offset, out_scale, center, round_to),
  };
}

JAXKERN_HANDLER(norm_backward, DescribeBackward, "x_scale", "residual_scale", "eps",
                "weight_offset", "out_scale", "center", "round_to", "group_rows");

}  // namespace
}  // namespace jaxkern
