// The shared memory in which a block looks for a row's cut.
#pragma once

#include "ops/sample/cuda/histogram.cuh"

namespace jaxkern {

// What Window keeps in each of its stages.
union WindowStorage {
  static constexpr int kSteps = 4096;
  static constexpr int kCapacity = 4 * kSampleThreads;

  uint32_t counts[kSteps];
  Candidate list[kCapacity];
  uint32_t bins[kBins];
  uint32_t masses[kMaxVocabulary / kSegmentSize];
};

// Window and radix selection never run at the same time, so they share one allocation, as CUB's
// TempStorage does. Each starts from zeros.
union SelectStorage {
  Histogram histogram;
  WindowStorage window;
  Histogram::Copies words[kSampleThreads];

  // Zeroes both, but for the histogram's spare bins, which are never read. A barrier must follow.
  __device__ void Clear() { words[Histogram::OwnBin()] = {}; }
};
static_assert(sizeof(WindowStorage) <= sizeof(SelectStorage::words));
static_assert(sizeof(SelectStorage) == SharedLayout::kCacheAt);

}  // namespace jaxkern
