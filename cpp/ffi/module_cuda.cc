#include "ffi/module.h"

NB_MODULE(_cuda, module) {
  jaxkern::ExportHandlers(module);
  module.attr("architectures") = JAXKERN_CUDA_ARCHITECTURES;  // separated by commas
  module.attr("nvcc_version") = JAXKERN_NVCC_VERSION;
}
