// The CPU's fast path for a block of two dense float arrays: one pass, in which the loads
// overlap the arithmetic.
#pragma once

#include <algorithm>
#include <optional>

#include "cpu/chunks.h"
#include "ops/compare/close.h"

namespace jaxkern {

constexpr int kComparedBlock = 1024;

// Calls visit(a_chunk, b_chunk) on the chunks of a block.
template <typename X, typename Y, typename F>
void ForEachChunkPair(const X* a, const Y* b, const F visit) {
  ForEachChunk(kComparedBlock, [=](int64_t at, int) {
    Prefetch(a + at), Prefetch(b + at);
    visit(a + at, b + at);
  });
}

// Calls body(lane, i) on each lane of a chunk, where i < kPairs is the index of its accumulators.
// With separate accumulators for all 32 lanes, AVX2 would run out of registers.
template <typename F>
void AccumulateLanes(const F& body) {
#pragma omp simd
  for (int i = 0; i < kPairs; ++i) body(i, i), body(i + kPairs, i);
}

// AVX2 can compare 64-bit integers only as signed ones.
template <typename A>
using SignedBits = std::make_signed_t<ErrorBits<A>>;

// The largest of `count` values, none of which is NaN. Clang does not vectorise a maximum of
// floats, so this takes it of integers that sort in the same order.
template <typename A>
A Largest(const A* values, int count) {
  using Bits = SignedBits<A>;
  const auto flip = [](Bits bits) {  // it is its own inverse
    return bits < 0 ? bits ^ std::numeric_limits<Bits>::max() : bits;
  };
  Bits largest = flip(BitCast<Bits>(-kInfinity<A>));
#pragma omp simd reduction(max : largest)
  for (int i = 0; i < count; ++i) {
    const Bits key = flip(BitCast<Bits>(values[i]));
    largest = key > largest ? key : largest;
  }
  return BitCast<A>(flip(largest));
}

template <typename A, typename X, typename Y>
bool DenseBlockIsClose(const Tolerance<A> tolerance, const X* a, const Y* b) {
  alignas(kCacheLine) ErrorBits<A> mismatches[kPairs] = {};
  const auto count = [&](bool equal_nan) {
    const Tolerance<A> fixed{tolerance.rtol, tolerance.atol, equal_nan};
    ForEachChunkPair(a, b, [&](const X* a_chunk, const Y* b_chunk) {
      const ChunkReader as(a_chunk, kChunk);
      const ChunkReader bs(b_chunk, kChunk);
      AccumulateLanes(
          [&](int lane, int i) { mismatches[i] += !fixed.IsClose(as[lane], bs[lane]); });
    });
  };
  // With a constant `equal_nan` the loop is shorter, much so for f64 under clang.
  tolerance.equal_nan ? count(true) : count(false);
  ErrorBits<A> total = 0;
  for (int i = 0; i < kPairs; ++i) total += mismatches[i];
  return total == 0;
}

// What Tolerance's Measure and IsClose would find, unless an error is not finite. Their handling of
// infinities and NaN would make this pass about half as long again. `worst_at` is left at 0.
template <typename A, typename X, typename Y>
std::optional<Summary<A>> SummariseFiniteBlock(const Tolerance<A> tolerance, const X* a,
                                               const Y* b) {
  using Bits = SignedBits<A>;  // an error has no sign
  constexpr A kLargest = std::numeric_limits<A>::max();
  alignas(kCacheLine) Bits mismatches[kPairs] = {}, errors[kPairs] = {}, relatives[kPairs] = {};
  alignas(kCacheLine) A excesses[kPairs];
  std::fill_n(excesses, kPairs, -kInfinity<A>);
  ForEachChunkPair(a, b, [&](const X* a_chunk, const Y* b_chunk) {
    alignas(kCacheLine) A as[kChunk], bs[kChunk];
    LoadChunk(a_chunk, kChunk, as);
    LoadChunk(b_chunk, kChunk, bs);
    // The loops are apart because GCC gives up on one that has many selects.
    const auto error = [&](int lane) { return std::abs(as[lane] - bs[lane]); };
    AccumulateLanes([&](int lane, int i) {
      mismatches[i] += !(error(lane) <= tolerance.Allowed(bs[lane])) & (as[lane] != bs[lane]);
    });
    AccumulateLanes([&](int lane, int i) {
      const A relative = error(lane) / (error(lane) > 0 ? std::abs(bs[lane]) : 1);
      errors[i] = std::max(Bits{errors[i]}, BitCast<Bits>(error(lane)));
      relatives[i] = std::max(Bits{relatives[i]}, BitCast<Bits>(relative));
    });
    AccumulateLanes([&](int lane, int i) {
      const A unbounded = tolerance.Excess(error(lane), bs[lane]);
      const A excess = unbounded < kLargest ? unbounded : kLargest;
      excesses[i] = excess > excesses[i] ? excess : excesses[i];
    });
  });

  Bits count = 0, error = 0, relative = 0;
#pragma omp simd reduction(+ : count) reduction(max : error, relative)
  for (int i = 0; i < kPairs; ++i) {
    count += mismatches[i];
    error = errors[i] > error ? errors[i] : error;
    relative = relatives[i] > relative ? relatives[i] : relative;
  }
  if (!IsFinite(BitCast<A>(error))) return std::nullopt;
  const A excess = Largest(excesses, kPairs);
  return {{static_cast<int64_t>(count), 0, {BitCast<A>(error), BitCast<A>(relative), excess}}};
}

}  // namespace jaxkern
