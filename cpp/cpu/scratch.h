// Scratch memory for widened values, and loops over it. It holds whole chunks, so a loop needs no
// remainder. The padding is computed on like any value, and is never stored or summed.
#pragma once

#include <memory>

#include "cpu/chunks.h"

namespace jaxkern {

inline int64_t Padded(int64_t count) { return CeilDiv(count, kChunk) * kChunk; }

// An uninitialised [lines, length] array. Each line is padded, and aligned to a cache line.
template <typename A>
class Scratch {
 public:
  explicit Scratch(int64_t length, int64_t lines = 1)
      : stride_(Padded(length)), memory_(new A[lines * stride_ + kCacheLine / sizeof(A)]) {
    // Aligning by hand is much quicker than an aligned allocation.
    data_ = memory_.get() + -reinterpret_cast<uintptr_t>(memory_.get()) % kCacheLine / sizeof(A);
  }

  A* Line(int64_t index = 0) const { return data_ + index * stride_; }

 private:
  int64_t stride_;
  std::unique_ptr<A[]> memory_;
  A* data_;
};

// Calls body(i) on [0, count) and its padding.
template <typename F>
void ForEachPadded(int64_t count, const F body) {
#pragma GCC unroll 1
  for (int64_t at = 0; at < count; at += kChunk) ForEachLane(at, body);
}

template <typename A>
void Fill(A* values, int64_t count, std::type_identity_t<A> value) {
  ForEachPadded(count, [=](int64_t i) { values[i] = value; });
}

}  // namespace jaxkern
