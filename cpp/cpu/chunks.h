// Loops over memory in chunks of a fixed length. The compiler turns a chunk into a few vector
// instructions with no loop or remainder, and each chunk prefetches a later one.
//
// A chunk is deinterleaved as it is widened: lanes 0 to 15 hold elements 0, 2, ..., 30, and lanes
// 16 to 31 hold elements 1, 3, ..., 31. A 32-bit word of two 16-bit elements is then split with a
// shift and a mask, which is cheaper than the shuffles that would keep their order.
#pragma once

#include <cstdint>
#include <cstring>

#include "ffi/dtype.h"

// Clang loses what `omp simd` promises about the memory that a lambda reads, and would test every
// chunk for overlap. GCC needs no such hint, and with it runs the f32 norms a tenth slower.
#ifdef __clang__
#define JAXKERN_RESTRICT __restrict
#else
#define JAXKERN_RESTRICT
#endif

namespace jaxkern {

constexpr int kChunk = 32;
constexpr int kPairs = kChunk / 2;
constexpr int kCacheLine = 64;
// In elements. The processor's own prefetcher stops at the end of each page.
constexpr int64_t kPrefetchDistance = 1024;

// The index of an element in a widened array.
inline int64_t DeinterleavedIndex(int64_t element) {
  return element / kChunk * kChunk + element % 2 * kPairs + element % kChunk / 2;
}

// The inverse, within one chunk.
inline int InterleavedIndex(int lane) { return lane % kPairs * 2 + lane / kPairs; }

// Calls body(at, size) on the chunks of [0, count). Only the last may be short.
template <typename F>
void ForEachChunk(int64_t count, const F body) {
  int64_t at = 0;
#pragma GCC unroll 1
  for (; at + kChunk <= count; at += kChunk) body(at, kChunk);
  if (at < count) body(at, count % kChunk);
}

// Calls body(at) to body(at + kChunk - 1), which must be independent.
template <typename F>
void ForEachLane(int64_t at, const F& body) {
#pragma omp simd
  for (int lane = 0; lane < kChunk; ++lane) body(at + lane);
}

// Prefetches the chunk `distance` elements past this one, which may lie outside the array.
template <typename T>
void Prefetch(const T* chunk, int64_t distance = kPrefetchDistance) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(chunk) + distance * sizeof(T);
  for (size_t line = 0; line < kChunk * sizeof(T); line += kCacheLine) {
    __builtin_prefetch(reinterpret_cast<const void*>(address + line));
  }
}

namespace internal {

typedef uint32_t Pair [[gnu::may_alias, gnu::aligned(2)]];

// Conversions of a 16-bit float in the high half of a word. WidenHigh needs the low half to be
// zero, and NarrowHigh leaves it unspecified.
template <typename T>
float WidenHigh(uint32_t word) {
  if constexpr (std::is_same_v<T, BFloat16>) return BitCast<float>(word);
  return WidenHalfBits(word >> 16);
}

template <typename T>
uint32_t NarrowHigh(float value) {
  if constexpr (std::is_same_v<T, BFloat16>) return RoundHighHalf(value);
  return RoundToHalfBits(value) << 16;
}

// Copies the first `size` elements of a chunk. In this form it is one masked move on AVX-512.
template <typename T>
void CopyFirst(const T* from, int size, T* to) {
#pragma omp simd
  for (int i = 0; i < kChunk; ++i) {
    if constexpr (sizeof(T) == 2) {
      if (i < size) to[i].bits = from[i].bits;
    } else {
      if (i < size) to[i] = from[i];
    }
  }
}

template <typename T, typename F>
void StoreWholeChunk(T* JAXKERN_RESTRICT to, const F& value) {
#pragma omp simd
  for (int i = 0; i < kPairs; ++i) {
    const Arithmetic<T> even = value(i), odd = value(i + kPairs);
    if constexpr (sizeof(T) == 2) {
      reinterpret_cast<Pair*>(to)[i] =
          NarrowHigh<T>(even) >> 16 | (NarrowHigh<T>(odd) & 0xffff0000);
    } else {
      to[2 * i] = even;
      to[2 * i + 1] = odd;
    }
  }
}

}  // namespace internal

// `size` elements as the lanes of a widened chunk, padded with zeros. Each is widened as it is
// read. Clang would keep an array of widened lanes on the stack, and not in registers.
template <typename T>
class ChunkReader {
 public:
  ChunkReader(const T* from, int size) : from_(size < kChunk ? padded_ : from) {
    if (size == kChunk) return;
    memset(padded_, 0, sizeof(padded_));
    internal::CopyFirst(from, size, padded_);
  }
  ChunkReader(const ChunkReader&) = delete;

  Arithmetic<T> operator[](int lane) const {
    const bool is_odd = lane >= kPairs;
    const int i = is_odd ? lane - kPairs : lane;
    if constexpr (sizeof(T) == 2) {
      const uint32_t pair = reinterpret_cast<const internal::Pair*>(from_)[i];
      return internal::WidenHigh<T>(is_odd ? pair & 0xffff0000 : pair << 16);
    } else {
      return from_[2 * i + is_odd];
    }
  }

 private:
  T padded_[kChunk];
  const T* const from_;
};

// Widens `size` elements into a whole chunk, padded with zeros.
template <typename T>
void LoadChunk(const T* from, int size, Arithmetic<T>* JAXKERN_RESTRICT wide) {
  const ChunkReader chunk(from, size);
#pragma omp simd
  for (int i = 0; i < kPairs; ++i) {
    wide[i] = chunk[i];
    wide[i + kPairs] = chunk[i + kPairs];
  }
}

// Narrows value(0) to value(kChunk - 1), the lanes of a widened chunk, and stores `size` elements.
// `value` must not read `to`.
template <typename T, typename F>
void StoreChunk(T* to, int size, const F& value) {
  T whole[kChunk];
  internal::StoreWholeChunk(size < kChunk ? whole : to, value);
  if (size < kChunk) internal::CopyFirst(whole, size, to);
}

}  // namespace jaxkern
