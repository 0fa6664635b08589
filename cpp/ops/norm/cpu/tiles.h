// How the CPU norm divides its arrays. With an inner axis, vectors run along that axis, and each
// lane belongs to one normalised column of a tile.
#pragma once

#include "ops/norm/cpu/vectors.h"

namespace jaxkern {

// Loads and arithmetic alternate this often, so that the prefetches of one overlap the other.
constexpr int64_t kPiece = 512;

// Narrow rows go through each stage in batches, so that their latencies overlap.
constexpr int kMaxBatch = 16;

inline int64_t RowsPerBatch(int64_t width) {
  return std::clamp<int64_t>(kPiece / Padded(width), 1, kMaxBatch);
}

// Calls load(span, k) so as to fill the scratch lines from k on with the rows that start at `at`.
template <typename F>
void ForEachRowSpan(int64_t at, int64_t rows, int64_t width, const F& load) {
  const int64_t together = width == Padded(width) ? rows : 1;
  for (int64_t k = 0; k < rows; k += together) load(Span{at + k * width, together * width}, k);
}

// Some columns of one row's [width, inner].
struct Tile {
  int64_t row;
  int64_t columns;
  int64_t first_statistic;
  Span first_line;
  int64_t inner;

  Span Line(int64_t line) const {
    return {first_line.at + line * inner, columns, first_line.ahead};
  }
};

// Tiles that stay in the L2 cache. With no inner axis, each is a row.
class Tiling {
 public:
  explicit Tiling(const NormShape& shape)
      : shape_(shape),
        columns_(
            std::min(shape.inner, std::clamp<int64_t>(Padded(65536 / shape.width), kChunk, 512))),
        per_row_(CeilDiv(shape.inner, columns_)) {}

  int64_t columns() const { return columns_; }
  int64_t size() const { return shape_.rows * per_row_; }

  Tile operator[](int64_t index) const {
    const int64_t inner = shape_.inner, row = index / per_row_, first = index % per_row_ * columns_;
    const int64_t columns = std::min(columns_, inner - first);
    const int64_t ahead = CeilDiv<int64_t>(1024, columns_) * inner;
    return {row,
            columns,
            row * inner + first,
            {row * shape_.width * inner + first, columns, ahead},
            inner};
  }

 private:
  NormShape shape_;
  int64_t columns_;
  int64_t per_row_;
};

// A sum down each column, of lines that come one at a time.
template <typename A>
class ColumnSums {
 public:
  explicit ColumnSums(int64_t columns) : columns_(columns), run_(columns), totals_(columns) {
    Fill(run_.Line(), columns, 0);
    Fill(totals_.Line(), columns, 0);
  }

  int64_t columns() const { return columns_; }

  template <typename F>
  void Add(int64_t columns, const F term) {
    AddPiece(0, columns, term);
    EndTerm();
  }

  // For a term that is added in pieces.
  template <typename F>
  void AddPiece(int64_t first, int64_t columns, const F term) {
    ForEachPadded(columns, [=, run = run_.Line() + first](int64_t i) { run[i] += term(i); });
  }
  A* run() const { return run_.Line(); }
  void EndTerm() {
    if (++terms_ == kShortRun) EndRun();
  }

  // Writes finish(sum) for each column, and starts again from zero.
  template <typename F>
  void Take(A* results, const F finish) {
    EndRun();
    ForEachPadded(columns_, [=, totals = totals_.Line()](int64_t i) {
      results[i] = finish(totals[i]);
      totals[i] = 0;
    });
  }

 private:
  void EndRun() {
    ForEachPadded(columns_, [run = run_.Line(), totals = totals_.Line()](int64_t i) {
      totals[i] += run[i];
      run[i] = 0;
    });
    terms_ = 0;
  }

  const int64_t columns_;
  const Scratch<A> run_;
  const Scratch<double> totals_;
  int terms_ = 0;
};

}  // namespace jaxkern
