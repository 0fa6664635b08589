#pragma once

#include "ffi/backend.h"
#include "ops/add/summands.h"

namespace jaxkern {

struct AddParams {
  Summands summands;
  void* sum;
  int64_t size;
};

void RunOnCpu(const Workers& workers, const AddParams& params);
void LaunchOnCuda(Stream stream, const AddParams& params);

}  // namespace jaxkern
