// What the planners of the persistent row kernels assume of their occupancy.
#pragma once

#include <algorithm>

#include "cuda/limits.h"

namespace jaxkern {

// A multiprocessor has registers for `most_threads`, which is the kernel's launch bound.
inline int BlocksOnMultiprocessor(const DeviceLimits& limits, int threads, int64_t shared_bytes,
                                  int most_threads = 512) {
  const int64_t static_bytes = limits.shared_bytes_per_block - limits.DynamicSharedBytes();
  const int64_t block_bytes = shared_bytes + static_bytes + limits.reserved_bytes_per_block;
  return std::min<int64_t>(most_threads / threads,
                           limits.shared_bytes_per_multiprocessor / block_bytes);
}

}  // namespace jaxkern
