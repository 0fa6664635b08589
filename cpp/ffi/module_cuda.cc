#include "ffi/module.h"
#include "testing/launches.h"

NB_MODULE(_cuda, module) {
  jaxkern::ExportHandlers(module);
  jaxkern::ExportLaunchRecords(module.def_submodule("launches"));
  module.attr("architectures") = JAXKERN_CUDA_ARCHITECTURES;  // separated by commas
  module.attr("nvcc_version") = JAXKERN_NVCC_VERSION;
}
