#include "ffi/handler.h"
#include "ops/bitmask/apply.h"

namespace jaxkern {
namespace {

ApplyBitmaskParams DescribeApplyBitmask(Buffer logits, Buffer bitmask, Output masked) {
  return {
      .logits = Data(logits),
      .mask = {Data<uint32_t>(bitmask), Dim(bitmask, -1)},
      .masked = Data(*masked),
      .dtype = TypeOf(logits),
      .rows = BatchSize(logits, 1),
      .vocabulary = Dim(logits, -1),
  };
}

JAXKERN_HANDLER(apply_token_bitmask, DescribeApplyBitmask);

}  // namespace
}  // namespace jaxkern
