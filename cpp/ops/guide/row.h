// One row of a GuideState: where one sequence stands in its grammar. jaxkern/_guide/row.py
// describes the same words.
#pragma once

#include "ops/guide/automaton.h"

namespace jaxkern::guide {

constexpr int32_t kNoBudget = INT32_MAX;

enum Status : int32_t { kRunning, kFinished, kRejected, kStuck };

struct alignas(16) RowHeader {
  int32_t status;
  uint32_t slot;
  uint32_t generation;  // the table's, when the row started
  uint32_t state;
  uint32_t count;
  uint32_t need_below;  // the shortest text that closes the frames under the top one
  uint32_t depth;
  int32_t tokens_left;
};

struct Row {
  RowHeader header;
  Fingerprint fingerprint;  // the table's, when the row started
  Frame frames[kMaxDepth];
};

}  // namespace jaxkern::guide
