// The CPU norm's loops over short vectors.
#pragma once

#include <algorithm>
#include <vector>

#include "norm/norm.h"

namespace jaxkern {

// The sum of term(0) to term(count - 1), in an order that depends on `count` alone.
template <typename A, typename F>
A SumOf(int64_t count, const F& term) {
  constexpr int kLanes = 32;
  constexpr int kBlock = 16 * kLanes;  // short runs in A keep a long row's sum accurate
  const int64_t whole = count / kLanes * kLanes;
  double total = 0;
  for (int64_t block = 0; block < whole; block += kBlock) {
    A lanes[kLanes] = {};
    for (int64_t at = block; at < std::min(block + kBlock, whole); at += kLanes) {
#pragma omp simd
      for (int i = 0; i < kLanes; ++i) lanes[i] += term(at + i);
    }
    for (int i = 0; i < 16; ++i) lanes[i] += lanes[i + 16];
    for (int i = 0; i < 8; ++i) lanes[i] += lanes[i + 8];
    for (int i = 0; i < 4; ++i) lanes[i] += lanes[i + 4];
    total += (lanes[0] + lanes[2]) + (lanes[1] + lanes[3]);
  }
  for (int64_t at = whole; at < count; ++at) total += term(at);
  return total;
}

template <typename A>
void LoadValues(const void* from, DType dtype, int64_t at, int64_t count, A* values) {
  VisitBeside<A>(dtype, [&]<typename T>(T) {
    const T* source = static_cast<const T*>(from) + at;
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) values[i] = Load(source + i);
  });
}

// Stores value(0) to value(count - 1) from element `at` on.
template <typename A, typename F>
void StoreValues(void* to, DType dtype, int64_t at, int64_t count, const F value) {
  VisitBeside<A>(dtype, [&]<typename T>(T) {
    T* target = static_cast<T*>(to) + at;
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) Store(target + i, value(i));
  });
}

template <typename A>
void RoundValues(DType dtype, int64_t count, A* values) {
  if (SizeOf(dtype) >= static_cast<int>(sizeof(A))) return;
  VisitUpToF32(dtype, [&]<typename T>(T) {
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) values[i] = Widen(Narrow<T>(values[i]));
  });
}

// A weight or a bias in A, converted again only when the row's group changes.
template <typename A>
class WideParameter {
 public:
  WideParameter(const Shared<char>& parameter, DType dtype, int64_t width, A absent)
      : parameter_(parameter), dtype_(dtype), values_(width, absent) {}

  const A* For(int64_t row) {
    if (const char* entry = parameter_.For(row); entry != loaded_) {
      LoadValues(entry, dtype_, 0, values_.size(), values_.data());
      loaded_ = entry;
    }
    return values_.data();
  }

 private:
  const Shared<char> parameter_;
  const DType dtype_;
  std::vector<A> values_;
  const char* loaded_ = nullptr;
};

// How many of the inner axis's columns to take at once, so that a tile stays in the L2 cache.
inline int64_t TileColumns(const NormShape& shape) {
  return std::min(shape.inner, std::clamp<int64_t>(65536 / shape.width / 16 * 16, 16, 512));
}

}  // namespace jaxkern
