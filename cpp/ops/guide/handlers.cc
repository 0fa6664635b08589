#include "ffi/handler.h"
#include "ops/guide/guide.h"

namespace jaxkern::guide {
namespace {

Operands DescribeOperands(Buffer rows, Buffer tables, Buffer masks, Buffer offsets, Buffer text,
                          Buffer buckets, Buffer entries) {
  const int64_t row_count = BatchSize(rows, 1);
  const auto dim = [](Buffer buffer, int axis) { return static_cast<uint32_t>(Dim(buffer, axis)); };
  const TokenSizes sizes{
      .tokens = dim(offsets, -1) - 1,
      .mask_count = dim(masks, -2),
      .mask_words = dim(masks, -1),
      .text_bytes = dim(text, -1),
      .entries = dim(entries, -2),
  };
  // A guide is a pytree, so its leaves can come back from a tree map in any shape.
  if (Dim(rows, -1) * ElementBytes(rows) != sizeof(Row) || Dim(tables, -1) % 4 != 0 ||
      ElementBytes(tables) != 4 || ElementBytes(masks) != 4 || ElementBytes(offsets) != 4 ||
      ElementBytes(buckets) != 4 || Dim(buckets, -1) != kBuckets + 1 ||
      Dim(entries, -1) * ElementBytes(entries) != sizeof(TokenEntry) ||
      sizes.mask_words != CeilDiv(sizes.tokens, kTokensPerWord) || sizes.tokens == 0) {
    throw std::invalid_argument("the arrays of a Guide have been reshaped or cast");
  }
  return {
      .rows = Data<Row>(rows),
      .row_count = row_count,
      .tables = Share<uint32_t>(tables, 2, row_count),
      .slots = dim(tables, -2),
      .table_words = dim(tables, -1),
      .masks = Share<uint32_t>(masks, 2, row_count),
      .offsets = Share<uint32_t>(offsets, 1, row_count),
      .text = Share<uint8_t>(text, 1, row_count),
      .buckets = Share<uint32_t>(buckets, 1, row_count),
      .entries = Share<TokenEntry>(entries, 2, row_count),
      .sizes = sizes,
  };
}

BitmaskParams DescribeBitmask(Buffer rows, Buffer tables, Buffer masks, Buffer offsets, Buffer text,
                              Buffer buckets, Buffer entries, Output bitmask, Output run_counts,
                              Output runs) {
  return {DescribeOperands(rows, tables, masks, offsets, text, buckets, entries),
          Data<uint32_t>(*bitmask), Data<uint32_t>(*run_counts), Data<Run>(*runs),
          static_cast<uint32_t>(Dim(*runs, -1))};
}

AdvanceParams DescribeAdvance(Buffer rows, Buffer tables, Buffer masks, Buffer offsets, Buffer text,
                              Buffer buckets, Buffer entries, Buffer tokens, Output advanced) {
  return {DescribeOperands(rows, tables, masks, offsets, text, buckets, entries),
          Data<uint32_t>(tokens), Data<Row>(*advanced)};
}

JAXKERN_HANDLER(guide_bitmask, DescribeBitmask);
JAXKERN_HANDLER(guide_advance, DescribeAdvance);

}  // namespace
}  // namespace jaxkern::guide
