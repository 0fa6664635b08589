// Facts about this machine's GPUs. Neither call creates a CUDA context.
#pragma once

namespace jaxkern {

// The newest CUDA that the driver runs, as 1000 * major + 10 * minor; 0 with no driver.
int DriverVersion();

// As 10 * major + minor; 0 with no usable GPU.
int LowestComputeCapability();

}  // namespace jaxkern
