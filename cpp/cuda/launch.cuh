// Kernel launches: grids, occupancy and programmatic dependent launch.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>
#include <stdexcept>
#include <string>

#include "cuda/launch_log.h"
#include "cuda/limits.h"
#include "ffi/backend.h"

#define JAXKERN_CHECK(call)                                     \
  if (const cudaError_t status = (call); status != cudaSuccess) \
  throw std::runtime_error(std::string(#call " failed: ") + cudaGetErrorString(status))

namespace jaxkern {

constexpr unsigned kFullWarp = 0xffffffff;

inline int CurrentDevice() {
  int device = 0;
  JAXKERN_CHECK(cudaGetDevice(&device));
  return device;
}

inline int DeviceAttribute(cudaDeviceAttr attribute, int device = CurrentDevice()) {
  int value = 0;
  JAXKERN_CHECK(cudaDeviceGetAttribute(&value, attribute, device));
  return value;
}

inline int MultiprocessorCount() { return DeviceAttribute(cudaDevAttrMultiProcessorCount); }

// The limits of the current device, with neither clusters nor TMA. LimitsFor adds those.
inline DeviceLimits BasicLimits() {
  const int device = CurrentDevice();
  const auto get = [&](cudaDeviceAttr attribute) { return DeviceAttribute(attribute, device); };
  return {
      .multiprocessors = get(cudaDevAttrMultiProcessorCount),
      .shared_bytes_per_block = get(cudaDevAttrMaxSharedMemoryPerBlockOptin),
      .shared_bytes_per_multiprocessor = get(cudaDevAttrMaxSharedMemoryPerMultiprocessor),
      .reserved_bytes_per_block = get(cudaDevAttrReservedSharedMemoryPerBlock),
      .max_cluster = 1,
      .has_tma = false,
  };
}

// In a block of one or two dimensions.
__device__ __forceinline__ int ThreadInBlock() { return threadIdx.y * blockDim.x + threadIdx.x; }
__device__ __forceinline__ int ThreadsInBlock() { return blockDim.x * blockDim.y; }

// Grids are capped at CUDA's limits, so kernels loop with the grid's stride.
inline unsigned GridX(int64_t blocks) { return std::clamp<int64_t>(blocks, 1, (1 << 30)); }
inline unsigned GridY(int64_t blocks) { return std::clamp<int64_t>(blocks, 1, 65535); }

template <typename... Pointers>
bool Aligned(size_t bytes, const Pointers*... pointers) {
  return ((reinterpret_cast<uintptr_t>(pointers) % bytes == 0) && ...);
}

struct Grid {
  dim3 blocks;
  dim3 threads;
  size_t shared_bytes = 0;
  unsigned cluster = 1;           // blocks in a cluster, along x
  bool dependent_launch = false;  // the kernel must call GridDependencyWait
  bool cooperative = false;       // all blocks are resident at once, and may wait for each other
};

// With programmatic dependent launch (Hopper and later), a kernel may start before the previous one
// has finished, which hides part of the launch. Until this returns, it must not touch what earlier
// kernels write, nor write what they read. The compiler may move a non-coherent load above the
// wait, so such a kernel must not read those buffers with `__ldg` or through `const __restrict__`.
__device__ __forceinline__ void GridDependencyWait() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
}

// Lets the next kernel start now, if that is a dependent launch. Call it only in a kernel that its
// handler always follows with another: we cannot know that a foreign kernel waits before it reads.
__device__ __forceinline__ void LaunchDependents() {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

template <typename Kernel>
cudaFuncAttributes AttributesOf(Kernel kernel) {
  cudaFuncAttributes attributes;
  JAXKERN_CHECK(cudaFuncGetAttributes(&attributes, kernel));
  return attributes;
}

template <typename Kernel>
bool CompiledForHopper(Kernel kernel) {
  return AttributesOf(kernel).ptxVersion >= 90;
}

// A new GPU has no clusters or TMA either if it runs PTX that was compiled for an old one, so those
// depend on the kernel. `max_cluster` is an upper bound: ResidentBlocks tells if a cluster can run.
template <typename Kernel>
DeviceLimits LimitsFor(Kernel kernel) {
  DeviceLimits limits = BasicLimits();
  if (CompiledForHopper(kernel)) limits.max_cluster = kMaxCluster, limits.has_tma = true;
  return limits;
}

// A Grid in the runtime's terms. It opts the kernel in to what lies past the portable limits.
class LaunchConfig {
 public:
  template <typename Kernel>
  LaunchConfig(Kernel kernel, const Grid& grid, Stream stream = nullptr) {
    if (grid.shared_bytes > 32 << 10) {
      // Always the maximum, so that a launch on another thread cannot lower it under this one.
      const int most = DeviceAttribute(cudaDevAttrMaxSharedMemoryPerBlockOptin) -
                       AttributesOf(kernel).sharedSizeBytes;
      JAXKERN_CHECK(
          cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most));
    }
    if (grid.cluster > kPortableCluster) {
      JAXKERN_CHECK(
          cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1));
    }
    config_ = {grid.blocks, grid.threads, grid.shared_bytes, stream, attributes_, 0};
    if (grid.cluster > 1)
      Add(cudaLaunchAttributeClusterDimension).clusterDim = {grid.cluster, 1, 1};
    if (grid.dependent_launch && CompiledForHopper(kernel)) {
      Add(cudaLaunchAttributeProgrammaticStreamSerialization)
          .programmaticStreamSerializationAllowed = 1;
    }
    if (grid.cooperative) Add(cudaLaunchAttributeCooperative).cooperative = 1;
  }
  LaunchConfig(const LaunchConfig&) = delete;

  const cudaLaunchConfig_t* get() const { return &config_; }

 private:
  cudaLaunchAttributeValue& Add(cudaLaunchAttributeID id) {
    cudaLaunchAttribute& attribute = attributes_[config_.numAttrs++];
    attribute.id = id;
    return attribute.val;
  }

  cudaLaunchAttribute attributes_[3];
  cudaLaunchConfig_t config_;
};

template <typename... Parameters, typename... Arguments>
void Launch(void (*kernel)(Parameters...), const Grid& grid, Stream stream,
            const Arguments&... arguments) {
  JAXKERN_CHECK(cudaLaunchKernelEx(LaunchConfig(kernel, grid, stream).get(), kernel, arguments...));
  LogLaunch(reinterpret_cast<const void*>(kernel), grid.cluster);
}

// How many of the grid's blocks the device holds at once. It is 0 for clusters that cannot run:
// too large, or in code that was compiled for a card before Hopper.
template <typename Kernel>
int ResidentBlocks(Kernel kernel, Grid grid) {
  grid.blocks = grid.cluster;
  int count = 0;
  if (grid.cluster == 1) {
    const LaunchConfig opt_in(kernel, grid);
    const int threads = grid.threads.x * grid.threads.y * grid.threads.z;
    JAXKERN_CHECK(
        cudaOccupancyMaxActiveBlocksPerMultiprocessor(&count, kernel, threads, grid.shared_bytes));
    return count * MultiprocessorCount();
  }
  if (!CompiledForHopper(kernel)) return 0;
  const LaunchConfig config(kernel, grid);
  int largest = 0;
  JAXKERN_CHECK(cudaOccupancyMaxPotentialClusterSize(&largest, kernel, config.get()));
  if (grid.cluster > static_cast<unsigned>(largest)) return 0;
  JAXKERN_CHECK(cudaOccupancyMaxActiveClusters(&count, kernel, config.get()));
  return count * grid.cluster;
}

}  // namespace jaxkern
