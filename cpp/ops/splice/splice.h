// Both ops copy whole rows of embeddings into [sequences, tokens, row_bytes], as bytes.
#pragma once

#include "ffi/backend.h"

namespace jaxkern {

struct RowCopy {
  const char* hidden;
  char* result;  // usually the same buffer as `hidden`
  Shared<char> embeddings;
  int64_t sequences;
  int64_t tokens;
  int64_t embedding_rows;
  int64_t row_bytes;

  int64_t HiddenBytes() const { return sequences * tokens * row_bytes; }

  JAXKERN_HD char* Target(int64_t sequence, int64_t token) const {
    return result + (sequence * tokens + token) * row_bytes;
  }

  // Null where there is no such embedding.
  JAXKERN_HD const char* Source(int64_t sequence, int64_t index) const {
    if (index < 0 || index >= embedding_rows) return nullptr;
    return embeddings.For(sequence) + index * row_bytes;
  }
};

// The rows that a sequence gets: `count` of them, from embedding `first_index` on.
struct RowRun {
  int64_t first_index;
  int64_t count;
};

struct SpliceParams {
  RowCopy copy;
  Shared<int32_t> start;

  // Rows that would land outside the sequence are dropped.
  JAXKERN_HD RowRun Run(int64_t sequence) const {
    const int64_t at = *start.For(sequence);
    const int64_t first = at < 0 ? -at : 0;
    const int64_t end =
        copy.tokens - at < copy.embedding_rows ? copy.tokens - at : copy.embedding_rows;
    return {first, end > first ? end - first : 0};
  }

  // Where row `k` of the run goes.
  JAXKERN_HD int64_t Token(int64_t sequence, int64_t k) const {
    const int64_t at = *start.For(sequence);
    return (at < 0 ? 0 : at) + k;
  }
};

struct MergeParams {
  RowCopy copy;
  const uint8_t* mask;  // [sequences, tokens]
  Shared<int32_t> offset;
  int32_t* positions;  // workspace [sequences, tokens + 1]: the count of true positions, then each
  uint64_t nan_bytes;  // NaNs of the element type

  JAXKERN_HD int32_t* Positions(int64_t sequence) const {
    return positions + sequence * (copy.tokens + 1);
  }

  JAXKERN_HD RowRun Run(int64_t sequence) const {
    return {*offset.For(sequence), Positions(sequence)[0]};
  }

  JAXKERN_HD int64_t Token(int64_t sequence, int64_t k) const { return Positions(sequence)[1 + k]; }
};

void RunOnCpu(const Workers& workers, const SpliceParams& params);
void RunOnCpu(const Workers& workers, const MergeParams& params);
void LaunchOnCuda(Stream stream, const SpliceParams& params);
void LaunchOnCuda(Stream stream, const MergeParams& params);

}  // namespace jaxkern
