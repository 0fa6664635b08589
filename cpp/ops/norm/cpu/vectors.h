// The CPU norm's loops. They widen a part of an array into scratch memory, work on it there, and
// narrow what they store. Scratch memory holds whole widened chunks, whose padding is ignored.
#pragma once

#include <algorithm>
#include <memory>
#include <optional>

#include "cpu/chunks.h"
#include "cpu/workers.h"
#include "ops/norm/norm.h"

namespace jaxkern {

inline int64_t Padded(int64_t count) { return CeilDiv(count, kChunk) * kChunk; }

// Uninitialised lines of `length` elements, each of which starts a cache line.
template <typename A>
class Scratch {
 public:
  explicit Scratch(int64_t length, int64_t lines = 1)
      : stride_(Padded(length)), memory_(new A[lines * stride_ + kCacheLine / sizeof(A)]) {
    // Much quicker than the allocator's own alignment.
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

// Sums are taken in A for this many terms at most, and then in f64, so long ones stay accurate.
constexpr int kShortRun = 16;

// The sum of term(0) to term(count - 1), in an order that depends on `count` alone.
template <typename A, typename F>
A SumOf(int64_t count, const F term) {
  constexpr int64_t kBlock = kShortRun * kChunk;
  double total = 0;
  for (int64_t block = 0; block < count; block += kBlock) {
    alignas(kCacheLine) A lanes[kChunk] = {};
    ForEachChunk(std::min(kBlock, count - block), [&](int64_t at, int size) {
#pragma omp simd
      for (int lane = 0; lane < kChunk; ++lane) {
        const A value = term(block + at + lane);
        lanes[lane] += size == kChunk || ElementAt(lane) < size ? value : 0;
      }
    });
#pragma omp simd
    for (int i = 0; i < 16; ++i) lanes[i] += lanes[i + 16];
#pragma omp simd
    for (int i = 0; i < 8; ++i) lanes[i] += lanes[i + 8];
#pragma omp simd
    for (int i = 0; i < 4; ++i) lanes[i] += lanes[i + 4];
    total += (lanes[0] + lanes[2]) + (lanes[1] + lanes[3]);
  }
  return total;
}

// Consecutive elements of an array, and how many elements later the loop will be soon.
struct Span {
  int64_t at;
  int64_t count;
  int64_t ahead = kStreamAhead;
};

template <typename T>
void LoadValues(const T* from, const Span& span, Arithmetic<T>* values) {
  const T* source = from + span.at;
  ForEachChunk(span.count, [=](int64_t at, int size) {
    Prefetch(source + at, span.ahead);
    LoadChunk(source + at, size, values + at);
  });
}

// Not inlined, to keep the build short.
template <typename A>
[[gnu::noinline]] void LoadValues(const void* from, DType dtype, const Span& span, A* values) {
  Vectorized([&] {
    VisitBeside<A>(dtype,
                   [&]<typename T>(T) { LoadValues(static_cast<const T*>(from), span, values); });
  });
}

// Stores value(i) as element i of the span. It is evaluated on the padding too.
template <typename T, typename F>
void StoreValues(T* to, const Span& span, const F value) {
  T* target = to + span.at;
  ForEachChunk(span.count, [=](int64_t at, int size) {
    Prefetch(target + at, span.ahead);
    StoreChunk(target + at, size, [&](int64_t lane) { return value(at + lane); });
  });
}

template <typename A, typename F>
void StoreValues(void* to, DType dtype, const Span& span, const F value) {
  VisitBeside<A>(dtype, [&]<typename T>(T) { StoreValues(static_cast<T*>(to), span, value); });
}

template <typename A>
bool Rounds(DType dtype) {
  return SizeOf(dtype) < static_cast<int>(sizeof(A));
}

template <typename A>
void RoundValues(DType dtype, int64_t count, A* values) {
  if (!Rounds<A>(dtype)) return;
  VisitUpToF32(dtype, [&]<typename T>(T) {
    ForEachPadded(count, [=](int64_t i) { values[i] = Widen(Narrow<T>(values[i])); });
  });
}

// out_scale * (parameter + offset), widened again only when the row's group changes.
template <typename A>
class WideParameter {
 public:
  static WideParameter Weight(const Shared<char>& weight, DType dtype, int64_t width,
                              const NormOptions<A>& options) {
    return {weight, dtype, width, options.out_scale, weight.data ? options.weight_offset : 1};
  }

  static WideParameter Bias(const Shared<char>& bias, DType dtype, int64_t width,
                            const NormOptions<A>& options) {
    return {bias, dtype, width, options.out_scale, 0};
  }

  const A* For(int64_t row) {
    A* values = values_.Line();
    const char* entry = parameter_.For(row);
    if (entry == loaded_) return values;
    loaded_ = entry;
    if (entry) {
      LoadValues(entry, dtype_, {0, width_}, values);
    } else {
      Fill(values, width_, 0);
    }
    if (scale_ != 1 || offset_ != 0) {
      ForEachPadded(width_, [values, scale = scale_, offset = offset_](int64_t i) {
        values[i] = scale * (values[i] + offset);
      });
    }
    return values;
  }

 private:
  WideParameter(const Shared<char>& parameter, DType dtype, int64_t width, A scale, A offset)
      : parameter_(parameter),
        dtype_(dtype),
        width_(width),
        scale_(scale),
        offset_(offset),
        values_(width) {}

  const Shared<char> parameter_;
  const DType dtype_;
  const int64_t width_;
  const A scale_, offset_;
  const Scratch<A> values_;
  std::optional<const char*> loaded_;
};

}  // namespace jaxkern
