// Tiles for an op that reduces along an axis other than the last. SIMD lanes then run along the
// inner axis, so each lane reduces one column of a tile.
#pragma once

#include <algorithm>

#include "cpu/rows.h"
#include "ffi/backend.h"

namespace jaxkern {

// Consecutive columns of one row's [width, inner] matrix. It has `width` lines.
struct Tile {
  int64_t row;
  int64_t columns;
  int64_t first_column;  // counted through all rows, as an index into [rows, inner]
  Span first_line;
  int64_t inner;

  Span Line(int64_t line) const {
    return {first_line.at + line * inner, columns, first_line.prefetch_distance};
  }
};

// Divides an array into tiles that fit the L2 cache. With no inner axis, each tile is one row.
class Tiling {
 public:
  explicit Tiling(const RowShape& shape)
      : shape_(shape),
        columns_(std::min(shape.inner, std::clamp<int64_t>(Padded(kTileElements / shape.width),
                                                           kChunk, kMaxColumns))),
        per_row_(CeilDiv(shape.inner, columns_)) {}

  int64_t columns() const { return columns_; }
  int64_t size() const { return shape_.rows * per_row_; }

  Tile operator[](int64_t index) const {
    const int64_t inner = shape_.inner, row = index / per_row_, first = index % per_row_ * columns_;
    const int64_t columns = std::min(columns_, inner - first);
    const int64_t prefetch_distance = CeilDiv(kPrefetchDistance, columns_) * inner;
    return {row,
            columns,
            row * inner + first,
            {row * shape_.width * inner + first, columns, prefetch_distance},
            inner};
  }

 private:
  static constexpr int64_t kTileElements = 65536;
  static constexpr int64_t kMaxColumns = 512;

  RowShape shape_;
  int64_t columns_;
  int64_t per_row_;
};

}  // namespace jaxkern
