// The gradients of a norm's weight and bias, which are sums over rows. Threads leave partial sums
// in the workspace, and a second pass adds those in a fixed order.
#pragma once

#include "cpu/reduce.h"
#include "cpu/rows.h"
#include "cpu/workers.h"
#include "ops/norm/backward.h"

namespace jaxkern {

// Each group's tiles are divided into parts of nearly equal length.
struct Parts {
  int64_t tiles_per_group;
  int64_t per_group;

  int64_t FirstTile(int64_t part) const { return part * tiles_per_group / per_group; }
};

// Accumulates Σ dy * n and Σ dy for one part after another, and writes each part's sums to its
// [2, width] of the workspace.
template <typename A>
class PartSums {
 public:
  PartSums(const ParameterGradients& gradients, int64_t width, Parts parts, int64_t first_part)
      : weight(gradients.weight ? width : 0),
        bias(gradients.bias ? width : 0),
        workspace_(static_cast<A*>(gradients.workspace)),
        width_(width),
        parts_(parts),
        part_(first_part),
        end_(gradients.weight || gradients.bias ? parts.FirstTile(first_part + 1) : INT64_MAX),
        totals_(std::max(weight.columns(), bias.columns())) {}

  int64_t end_of_part() const { return end_; }

  // Call this when the tiles before `tile` have been added.
  void FlushIfPartEnds(int64_t tile) {
    if (tile < end_) return;
    A *to = workspace_ + 2 * part_ * width_, *totals = totals_.Line();
    for (ColumnSums<A>* sums : {&weight, &bias}) {
      sums->Finish(totals, [](A sum) { return sum; });
      StoreValues(to, {0, sums->columns()}, [=](int64_t i) { return totals[i]; });
      to += width_;
    }
    end_ = parts_.FirstTile(++part_ + 1);
  }

  ColumnSums<A> weight, bias;  // with no columns if that gradient is not wanted

 private:
  A* const workspace_;
  const int64_t width_;
  const Parts parts_;
  int64_t part_, end_;
  const Scratch<A> totals_;
};

// Adds each group's parts in order, and stores the gradients multiplied by `scale`.
template <typename A>
void ReduceParts(const Workers& workers, const ParameterGradients& gradients, int64_t width,
                 int64_t parts, double scale) {
  const auto finish = [&](int64_t group, int64_t first, int64_t last) {
    const int64_t count = last - first;
    const Scratch<double> scratch(count);
    const Scratch<A> loaded(count);
    double* totals = scratch.Line();
    A* sums = loaded.Line();
    for (int line = 0; line < 2; ++line) {
      void* to = line == 0 ? gradients.weight : gradients.bias;
      if (!to) continue;
      Fill(totals, count, 0);
      for (int64_t part = group * parts; part < (group + 1) * parts; ++part) {
        const Span span{(2 * part + line) * width + first, count};
        LoadValues(static_cast<const A*>(gradients.workspace), span, sums);
        ForEachPadded(count, [=](int64_t i) { totals[i] += sums[i]; });
      }
      StoreValues<A>(to, gradients.type, {group * width + first, count},
                     [=](int64_t i) { return A(scale * totals[i]); });
    }
  };
  ParallelFor(workers, gradients.groups * width, 2 * (parts + 1) * sizeof(A),
              [&](int64_t begin, int64_t end) { ForEachRowPiece(begin, end, width, finish); });
}

}  // namespace jaxkern
