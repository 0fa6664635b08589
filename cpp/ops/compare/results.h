// The layout of the results. The `compare` handler writes one array for each field, with the values
// of all the pairs stacked in it. `compare_unstack` copies those into arrays for each pair.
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
struct StackPosition {
  int pair;
  int first_axis;
  int rank;
};

// Where a pair's summary goes, and the shape that turns its flat worst index into coordinates.
struct Destination : StackPosition {
  uint32_t shape[kMaxComparedRank];
};

// An entry is one batch element or, on a mesh, one partial. It has the results of all the pairs.
struct Stacks : Fields {
  void* worst_excess;
  int pairs;
  int axes;  // the sum of the pairs' ranks. If that is 0, one index of padding makes it 1.

  template <typename A>
  JAXKERN_HD void Write(int64_t entry, const Destination& destination,
                        const Summary<A>& summary) const {
    const int64_t to = entry * pairs + destination.pair;
    mismatches[to] = std::min<int64_t>(summary.mismatches, UINT32_MAX);
    static_cast<A*>(max_abs_error)[to] = summary.largest.error;
    static_cast<A*>(max_rel_error)[to] = summary.largest.relative;
    static_cast<A*>(worst_excess)[to] = summary.largest.excess;
    if (destination.pair + 1 == pairs && destination.first_axis + destination.rank == 0)
      worst_index[entry] = 0;
    int64_t at = summary.worst_at;
    for (int axis = destination.rank - 1; axis >= 0; --axis) {
      worst_index[entry * axes + destination.first_axis + axis] = at % destination.shape[axis];
      at /= destination.shape[axis];
    }
  }
};

// One pair's own results. A field is null if the call does not give it.
struct Unstacked : Fields, StackPosition {
  template <typename A>
  JAXKERN_HD void Fill(int64_t entry, const Stacks& stacks) const {
    const int64_t from = entry * stacks.pairs + pair;
    const auto copy = [&](void* errors, const void* stack) {
      if (errors) static_cast<A*>(errors)[entry] = static_cast<const A*>(stack)[from];
    };
    if (mismatches) mismatches[entry] = stacks.mismatches[from];
    copy(max_abs_error, stacks.max_abs_error);
    copy(max_rel_error, stacks.max_rel_error);
    for (int axis = 0; worst_index && axis < rank; ++axis) {
      worst_index[entry * rank + axis] =
          stacks.worst_index[entry * stacks.axes + first_axis + axis];
    }
  }
};

}  // namespace jaxkern
