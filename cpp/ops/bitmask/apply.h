#pragma once

#include <limits>

#include "ffi/backend.h"
#include "ops/bitmask/bitmask.h"

namespace jaxkern {

struct ApplyBitmaskParams {
  const void* logits;  // [rows, vocabulary]
  TokenMask mask;      // of the first row
  void* masked;
  DType dtype;
  int64_t rows;
  int64_t vocabulary;
};

// Calls visit with the bits of -inf in `dtype`. Allowed logits are moved as bits, unchanged.
template <typename F>
void VisitMaskedBits(DType dtype, F&& visit) {
  VisitUpToF32(dtype, [&]<typename T>(T) {
    using Bits = std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>;
    visit(BitCast<Bits>(Narrow<T>(-std::numeric_limits<float>::infinity())));
  });
}

void RunOnCpu(const Workers& workers, const ApplyBitmaskParams& params);
void LaunchOnCuda(Stream stream, const ApplyBitmaskParams& params);

}  // namespace jaxkern
