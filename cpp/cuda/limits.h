// What a launch plan may assume of a GPU. Planners are pure functions of this struct, in headers
// that need no CUDA, so that tests can run them for any card.
#pragma once

#include <cstdint>

namespace jaxkern {

constexpr int kWarpSize = 32;
constexpr int kPortableCluster = 8;  // every GPU with clusters takes this many blocks in one
constexpr int kMaxCluster = 16;      // the H100 takes this many, if the kernel opts in

struct DeviceLimits {
  int multiprocessors;
  int64_t shared_bytes_per_block;  // once the kernel has opted in
  int64_t shared_bytes_per_multiprocessor;
  int64_t reserved_bytes_per_block;  // of shared memory, by the driver
  int max_cluster;                   // 1 without clusters
  bool has_tma;

  // For a kernel whose static shared memory is only a few mbarriers.
  int64_t DynamicSharedBytes() const { return shared_bytes_per_block - 256; }
};

}  // namespace jaxkern
