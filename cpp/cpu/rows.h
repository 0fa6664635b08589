// Moves rows between arrays and scratch memory. A row kernel widens part of an array with
// LoadValues, works on it while it is in cache, and narrows it again with StoreValues.
#pragma once

#include <algorithm>

#include "cpu/scratch.h"
#include "cpu/vectorized.h"

namespace jaxkern {

// The elements [at, at + count) of an array.
struct Span {
  int64_t at;
  int64_t count;
  int64_t prefetch_distance = kPrefetchDistance;
};

template <typename T>
void LoadValues(const T* from, const Span& span, Arithmetic<T>* values) {
  const T* source = from + span.at;
  ForEachChunk(span.count, [=](int64_t at, int size) {
    Prefetch(source + at, span.prefetch_distance);
    LoadChunk(source + at, size, values + at);
  });
}

// The same for a dtype that is known only at run time. It is not inlined, to keep the build short.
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
    Prefetch(target + at, span.prefetch_distance);
    StoreChunk(target + at, size, [&](int64_t lane) { return value(at + lane); });
  });
}

template <typename A, typename F>
void StoreValues(void* to, DType dtype, const Span& span, const F value) {
  VisitBeside<A>(dtype, [&]<typename T>(T) { StoreValues(static_cast<T*>(to), span, value); });
}

// Whether `dtype` is narrower than A.
template <typename A>
bool Rounds(DType dtype) {
  return SizeOf(dtype) < static_cast<int>(sizeof(A));
}

// Rounds widened values to `dtype`, in place.
template <typename A>
void RoundValues(DType dtype, int64_t count, A* values) {
  if (!Rounds<A>(dtype)) return;
  VisitUpToF32(dtype, [&]<typename T>(T) {
    ForEachPadded(count, [=](int64_t i) { values[i] = Widen(Narrow<T>(values[i])); });
  });
}

// A kernel that takes a wide row in pieces of this many elements computes on one piece while the
// next is being prefetched.
constexpr int64_t kRowPiece = 512;

// Narrow rows go through each stage in batches, so that their latencies overlap.
constexpr int kMaxRowsPerBatch = 16;

inline int64_t RowsPerBatch(int64_t width) {
  return std::clamp<int64_t>(kRowPiece / Padded(width), 1, kMaxRowsPerBatch);
}

// Calls body(span, k) on spans that cover `rows` consecutive rows, starting at element `at`. The
// span belongs in scratch line k. Rows that need no padding are contiguous there too, and form one
// span.
template <typename F>
void ForEachRowSpan(int64_t at, int64_t rows, int64_t width, const F& body) {
  const int64_t together = width == Padded(width) ? rows : 1;
  for (int64_t k = 0; k < rows; k += together) body(Span{at + k * width, together * width}, k);
}

}  // namespace jaxkern
