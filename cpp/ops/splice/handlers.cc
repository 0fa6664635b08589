#include "ffi/handler.h"
#include "ops/splice/splice.h"

namespace jaxkern {
namespace {

// A sequence spans `token_rank` axes of `hidden`.
RowCopy DescribeCopy(Buffer hidden, Buffer embeddings, Output result, int token_rank) {
  const int64_t sequences = BatchSize(hidden, token_rank + 1);
  return {
      .hidden = Data<char>(hidden),
      .result = Data<char>(*result),
      .embeddings = Share<char>(embeddings, 2, sequences),
      .sequences = sequences,
      .tokens = BatchSize(hidden, 1) / sequences,
      .embedding_rows = Dim(embeddings, -2),
      .row_bytes = Dim(hidden, -1) * ElementBytes(hidden),
  };
}

SpliceParams DescribeSplice(Buffer hidden, Buffer embeddings, Buffer start, Output result) {
  const RowCopy copy = DescribeCopy(hidden, embeddings, result, 1);
  return {copy, Share<int32_t>(start, 0, copy.sequences)};
}

MergeParams DescribeMerge(Buffer hidden, Buffer embeddings, Buffer mask, Buffer offset,
                          Output result, Output positions, int64_t token_rank, int64_t nan_bytes) {
  const RowCopy copy = DescribeCopy(hidden, embeddings, result, token_rank);
  return {copy, Data<uint8_t>(mask), Share<int32_t>(offset, 0, copy.sequences),
          Data<int32_t>(*positions), static_cast<uint64_t>(nan_bytes)};
}

JAXKERN_HANDLER(splice, DescribeSplice);

JAXKERN_HANDLER(merge_embeddings, DescribeMerge, "token_rank", "nan_bytes");

}  // namespace
}  // namespace jaxkern
