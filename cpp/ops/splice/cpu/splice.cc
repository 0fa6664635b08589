#include "cpu/workers.h"

#include <cstring>
#include <vector>

#include "ops/splice/splice.h"

namespace jaxkern {
namespace {

// Repeats the 8 bytes of `pattern`.
void FillBytes(char* target, int64_t bytes, uint64_t pattern) {
  int64_t at = 0;
  for (; at + 8 <= bytes; at += 8) std::memcpy(target + at, &pattern, 8);
  for (; at < bytes; ++at) target[at] = pattern >> at % 8 * 8;
}

template <typename Params>
void CopyRows(const Workers& workers, const Params& params, uint64_t fill) {
  const RowCopy& copy = params.copy;
  if (copy.result != copy.hidden) {
    ParallelFor(workers, copy.HiddenBytes(), 2, [&](int64_t begin, int64_t end) {
      std::memcpy(copy.result + begin, copy.hidden + begin, end - begin);
    });
  }

  // The rows are numbered through all sequences, so that threads get equal shares.
  std::vector<int64_t> rows_before(copy.sequences + 1);
  for (int64_t sequence = 0; sequence < copy.sequences; ++sequence) {
    rows_before[sequence + 1] = rows_before[sequence] + params.Run(sequence).count;
  }
  ParallelFor(workers, rows_before.back(), 2 * copy.row_bytes, [&](int64_t begin, int64_t end) {
    int64_t sequence = std::ranges::upper_bound(rows_before, begin) - rows_before.begin() - 1;
    for (int64_t row = begin; row < end; ++row) {
      while (row >= rows_before[sequence + 1]) ++sequence;
      const int64_t k = row - rows_before[sequence];
      char* target = copy.Target(sequence, params.Token(sequence, k));
      if (const char* source = copy.Source(sequence, params.Run(sequence).first_index + k)) {
        std::memcpy(target, source, copy.row_bytes);
      } else {
        FillBytes(target, copy.row_bytes, fill);
      }
    }
  });
}

}  // namespace

void RunOnCpu(const Workers& workers, const SpliceParams& params) { CopyRows(workers, params, 0); }

void RunOnCpu(const Workers& workers, const MergeParams& params) {
  const int64_t tokens = params.copy.tokens;
  ParallelFor(workers, params.copy.sequences, 4 * tokens, [&](int64_t begin, int64_t end) {
    for (int64_t sequence = begin; sequence < end; ++sequence) {
      int32_t* positions = params.Positions(sequence);
      int32_t count = 0;
      for (int64_t token = 0; token < tokens; ++token) {
        if (params.mask[sequence * tokens + token]) positions[++count] = token;
      }
      positions[0] = count;
    }
  });
  CopyRows(workers, params, params.nan_bytes);
}

}  // namespace jaxkern
