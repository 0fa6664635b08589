#include "cuda/device.h"

#include "cuda/launch.cuh"

namespace jaxkern {

int DriverVersion() {
  int version = 0;
  JAXKERN_CHECK(cudaDriverGetVersion(&version));
  return version;
}

int LowestComputeCapability() {
  int devices = 0;
  if (cudaGetDeviceCount(&devices) != cudaSuccess) return 0;
  int lowest = 0;
  for (int device = 0; device < devices; ++device) {
    const int capability = 10 * DeviceAttribute(cudaDevAttrComputeCapabilityMajor, device) +
                           DeviceAttribute(cudaDevAttrComputeCapabilityMinor, device);
    lowest = device == 0 ? capability : std::min(lowest, capability);
  }
  return lowest;
}

}  // namespace jaxkern
