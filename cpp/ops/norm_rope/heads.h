// Which rows of x share an entry of the cos and sin tables.
#pragma once

#include <algorithm>
#include <span>

#include "ffi/dtype.h"

namespace jaxkern {

// A few rows that share an entry of the tables, so that a kernel loads it once for all of them.
struct HeadBatch {
  int64_t first_row;
  int64_t table_row;
  int count;
};

// The rows of x as [outer, heads, inner], where the tables are broadcast along `heads` and not
// along `inner`. For [batch, tokens, heads] `inner` is 1, and for [batch, heads, tokens] it is the
// tokens.
class HeadLayout {
 public:
  // Takes the batch axes of x and of the tables. A shorter axis of the tables holds copies of one
  // entry. No batch crosses the first `group_rank` axes, along which the weight may change.
  HeadLayout(std::span<const int64_t> x, std::span<const int64_t> table, int group_rank) {
    int axis = x.size() - 1;
    int64_t stride = 1;
    const auto merge = [&](bool is_broadcast, int first_axis) {
      int64_t length = 1;
      for (; axis >= first_axis && (x[axis] == 1 || (table[axis] < x[axis]) == is_broadcast);
           --axis) {
        length *= x[axis], stride *= table[axis];
      }
      return length;
    };
    inner_ = merge(false, group_rank);
    heads_ = merge(true, group_rank);
    while (axis >= 0) {
      if (run_count_ == kMaxRuns) throw std::invalid_argument("cos has too many broadcast axes");
      const bool is_broadcast = run_count_ % 2 == 1;
      Run& run = runs_[run_count_++];
      run.table_stride = is_broadcast ? 0 : stride;
      run.length = merge(is_broadcast, 0);
      outer_ *= run.length;
    }
    if (run_count_ > 0 && runs_[run_count_ - 1].table_stride == 0) --run_count_;
  }

  // With the heads divided evenly into batches of at most `most`.
  HeadLayout InBatchesOf(int64_t most) const {
    HeadLayout layout = *this;
    layout.batches_per_entry_ = CeilDiv(heads_, most);
    layout.batch_size_ = CeilDiv(heads_, layout.batches_per_entry_);
    return layout;
  }

  int64_t rows() const { return outer_ * heads_ * inner_; }

  // These need InBatchesOf.
  JAXKERN_HD int64_t batches() const { return outer_ * batches_per_entry_ * inner_; }
  JAXKERN_HD int batch_size() const { return batch_size_; }
  JAXKERN_HD int64_t row_step() const { return inner_; }  // from a row of a batch to the next

  JAXKERN_HD HeadBatch Batch(uint64_t index) const {
    const uint64_t in_inner = TakeDigit(index, inner_);
    const int64_t head = TakeDigit(index, batches_per_entry_) * batch_size_;
    HeadBatch batch{static_cast<int64_t>((index * heads_ + head) * inner_ + in_inner),
                    static_cast<int64_t>(in_inner),
                    static_cast<int>(std::min<int64_t>(heads_ - head, batch_size_))};
    for (int i = 0; i < run_count_; ++i) {
      batch.table_row += TakeDigit(index, runs_[i].length) * runs_[i].table_stride;
    }
    return batch;
  }

 private:
  static constexpr int kMaxRuns = 16;

  // Neighbouring outer axes that are all broadcast, or of which none is.
  struct Run {
    int64_t length;
    int64_t table_stride;
  };

  // Divides `number` by `base`, and gives the remainder.
  JAXKERN_HD static uint64_t TakeDigit(uint64_t& number, uint64_t base) {
    if (base == 1) return 0;
    const uint64_t quotient = number / base, digit = number - quotient * base;
    number = quotient;
    return digit;
  }

  int64_t outer_ = 1, heads_, inner_;
  int64_t batches_per_entry_ = 0;
  int batch_size_ = 0;
  int run_count_ = 0;
  Run runs_[kMaxRuns] = {};  // innermost first
};

}  // namespace jaxkern
