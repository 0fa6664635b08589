// How the results of `compare` lie in memory: stacked for all the pairs, and then apart.
#pragma once

#include <algorithm>

#include "ops/compare/close.h"

namespace jaxkern {

constexpr int kMaxComparedRank = 8;

// The fields of a comparison, as arrays of uint32 and of the arithmetic's type.
struct Fields {
  uint32_t* mismatches;
  void* max_abs_error;
  void* max_rel_error;
  uint32_t* worst_index;
};

// Where a pair is in an entry of the stacks.
struct Place {
  int pair;
  int first_axis;
  int rank;
};

// A pair's place, and the shape that its worst index is in.
struct Report : Place {
  uint32_t shape[kMaxComparedRank];
};

// Each entry of these has the results of all the pairs, end to end.
struct Stacks : Fields {
  void* worst_excess;
  int pairs;
  int axes;  // of all the pairs. If they have none it is 1, and that index is 0.

  template <typename A>
  JAXKERN_HD void Write(int64_t entry, const Report& report, const Summary<A>& summary) const {
    const int64_t to = entry * pairs + report.pair;
    mismatches[to] = std::min<int64_t>(summary.mismatches, UINT32_MAX);
    static_cast<A*>(max_abs_error)[to] = summary.largest.error;
    static_cast<A*>(max_rel_error)[to] = summary.largest.relative;
    static_cast<A*>(worst_excess)[to] = summary.largest.excess;
    if (report.pair + 1 == pairs && report.first_axis + report.rank == 0) worst_index[entry] = 0;
    int64_t at = summary.worst_at;
    for (int axis = report.rank - 1; axis >= 0; --axis) {
      worst_index[entry * axes + report.first_axis + axis] = at % report.shape[axis];
      at /= report.shape[axis];
    }
  }
};

// One pair's own results.
struct Unstacked : Fields, Place {
  template <typename A>
  JAXKERN_HD void Fill(int64_t entry, const Stacks& stacks) const {
    const int64_t from = entry * stacks.pairs + pair;
    mismatches[entry] = stacks.mismatches[from];
    static_cast<A*>(max_abs_error)[entry] = static_cast<const A*>(stacks.max_abs_error)[from];
    static_cast<A*>(max_rel_error)[entry] = static_cast<const A*>(stacks.max_rel_error)[from];
    for (int axis = 0; axis < rank; ++axis) {
      worst_index[entry * rank + axis] =
          stacks.worst_index[entry * stacks.axes + first_axis + axis];
    }
  }
};

}  // namespace jaxkern
