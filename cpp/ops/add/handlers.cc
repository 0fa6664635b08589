#include "ffi/handler.h"
#include "ops/add/add.h"

namespace jaxkern {
namespace {

AddParams DescribeAdd(Buffer x, Buffer residual, Output sum, double x_scale,
                      double residual_scale) {
  return {
      .summands = {Data(x), Data(residual), TypeOf(x), TypeOf(*sum), x_scale, residual_scale},
      .sum = Data(*sum),
      .size = BatchSize(x, 0),
  };
}

JAXKERN_HANDLER(residual_add, DescribeAdd, "x_scale", "residual_scale");

}  // namespace
}  // namespace jaxkern
