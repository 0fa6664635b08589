// Sums along a row and down columns. Their order is fixed, so results repeat bit for bit.
#pragma once

#include <algorithm>

#include "cpu/scratch.h"

namespace jaxkern {

// A lane adds at most this many terms in the arithmetic type A. These partial sums are then added
// in f64, so that long sums stay accurate.
constexpr int kTermsPerPartial = 16;

// The sum of term(i) over a widened array of `count` elements. `term` is called on the padding too.
template <typename A, typename F>
A SumOf(int64_t count, const F term) {
  constexpr int64_t kBlock = kTermsPerPartial * kChunk;
  double total = 0;
  for (int64_t block = 0; block < count; block += kBlock) {
    alignas(kCacheLine) A lanes[kChunk] = {};
    ForEachChunk(std::min(kBlock, count - block), [&](int64_t at, int size) {
#pragma omp simd
      for (int lane = 0; lane < kChunk; ++lane) {
        const A value = term(block + at + lane);
        lanes[lane] += size == kChunk || InterleavedIndex(lane) < size ? value : 0;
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

// Sums the columns of a matrix that arrives one line at a time.
template <typename A>
class ColumnSums {
 public:
  explicit ColumnSums(int64_t columns) : columns_(columns), partials_(columns), totals_(columns) {
    Fill(partials_.Line(), columns, 0);
    Fill(totals_.Line(), columns, 0);
  }

  int64_t columns() const { return columns_; }

  // Adds a whole line, whose element i is term(i).
  template <typename F>
  void Add(int64_t columns, const F term) {
    AddPiece(0, columns, term);
    EndLine();
  }

  // A line can also be added in pieces, or straight into partials(). EndLine must then follow.
  template <typename F>
  void AddPiece(int64_t first, int64_t columns, const F term) {
    ForEachPadded(columns,
                  [=, partials = partials_.Line() + first](int64_t i) { partials[i] += term(i); });
  }
  A* partials() const { return partials_.Line(); }
  void EndLine() {
    if (++lines_ == kTermsPerPartial) FlushPartials();
  }

  // Writes finish(sum) for each column, and starts again from zero.
  template <typename F>
  void Finish(A* results, const F finish) {
    FlushPartials();
    ForEachPadded(columns_, [=, totals = totals_.Line()](int64_t i) {
      results[i] = finish(totals[i]);
      totals[i] = 0;
    });
  }

 private:
  void FlushPartials() {
    ForEachPadded(columns_, [partials = partials_.Line(), totals = totals_.Line()](int64_t i) {
      totals[i] += partials[i];
      partials[i] = 0;
    });
    lines_ = 0;
  }

  const int64_t columns_;
  const Scratch<A> partials_;
  const Scratch<double> totals_;
  int lines_ = 0;
};

}  // namespace jaxkern
