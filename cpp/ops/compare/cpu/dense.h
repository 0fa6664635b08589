// The CPU's fast path for a block of two dense float arrays: one pass, in which the loads
// overlap the arithmetic.
#pragma once

#include <algorithm>
#include <optional>

#include "cpu/chunks.h"
#include "ops/compare/close.h"

namespace jaxkern {

constexpr int kComparedBlock = 1024;

// Calls visit(as, bs) with each pair of widened chunks of a block.
template <typename X, typename Y, typename F>
void ForEachChunkPair(const X* a, const Y* b, const F visit) {
  ForEachChunk(kComparedBlock, [=](int64_t at, int size) {
    Arithmetic<X> as[kChunk], bs[kChunk];
    Prefetch(a + at), Prefetch(b + at);
    LoadChunk(a + at, size, as);
    LoadChunk(b + at, size, bs);
    visit(as, bs);
  });
}

template <typename A, typename X, typename Y>
bool DenseBlockIsClose(const Tolerance<A> tolerance, const X* a, const Y* b) {
  ErrorBits<A> mismatches[kChunk] = {};
  ForEachChunkPair(a, b, [&](const A* as, const A* bs) {
    ForEachLane(0, [&](int lane) { mismatches[lane] += !tolerance.IsClose(as[lane], bs[lane]); });
  });
  ErrorBits<A> total = 0;
  for (int lane = 0; lane < kChunk; ++lane) total += mismatches[lane];
  return total == 0;
}

// What Tolerance's Measure and IsClose would find, unless an error is not finite. Their handling of
// infinities and NaN would make this pass about half as long again. `worst_at` is left at 0.
template <typename A, typename X, typename Y>
std::optional<Summary<A>> SummariseFiniteBlock(const Tolerance<A> tolerance, const X* a,
                                               const Y* b) {
  using Bits = ErrorBits<A>;
  constexpr A kLargest = std::numeric_limits<A>::max();
  Bits mismatches[kChunk] = {}, errors[kChunk] = {}, relatives[kChunk] = {};
  A excesses[kChunk];
  std::fill_n(excesses, kChunk, -kInfinity<A>);
  ForEachChunkPair(a, b, [&](const A* as, const A* bs) {
    // The loops are apart because GCC gives up on one that has many selects.
    const auto error = [=](int lane) { return std::abs(as[lane] - bs[lane]); };
    ForEachLane(0, [&](int lane) {
      mismatches[lane] += !(error(lane) <= tolerance.Allowed(bs[lane])) & (as[lane] != bs[lane]);
    });
    ForEachLane(0, [&](int lane) {
      const A relative = error(lane) / (error(lane) > 0 ? std::abs(bs[lane]) : 1);
      errors[lane] = std::max(Bits{errors[lane]}, BitCast<Bits>(error(lane)));
      relatives[lane] = std::max(Bits{relatives[lane]}, BitCast<Bits>(relative));
    });
    ForEachLane(0, [&](int lane) {
      const A unbounded = tolerance.Excess(error(lane), bs[lane]);
      const A excess = unbounded < kLargest ? unbounded : kLargest;
      excesses[lane] = excess > excesses[lane] ? excess : excesses[lane];
    });
  });

  Bits count = 0, error = 0, relative = 0;
  A excess = -kInfinity<A>;
#pragma omp simd reduction(+ : count) reduction(max : error, relative, excess)
  for (int lane = 0; lane < kChunk; ++lane) {
    count += mismatches[lane];
    error = errors[lane] > error ? errors[lane] : error;
    relative = relatives[lane] > relative ? relatives[lane] : relative;
    excess = excesses[lane] > excess ? excesses[lane] : excess;
  }
  if (!IsFinite(BitCast<A>(error))) return std::nullopt;
  return {{static_cast<int64_t>(count), 0, {BitCast<A>(error), BitCast<A>(relative), excess}}};
}

}  // namespace jaxkern
