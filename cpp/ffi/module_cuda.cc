#include "cuda/device.h"
#include "ffi/module.h"

NB_MODULE(_cuda, module) {
  jaxkern::ExportHandlers(module);
  module.def("driver_version", jaxkern::DriverVersion);
  module.def("lowest_compute_capability", jaxkern::LowestComputeCapability);
}
