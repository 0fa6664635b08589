// A vector that applies to every row, such as a weight or a bias.
#pragma once

#include <optional>

#include "cpu/rows.h"
#include "ffi/backend.h"

namespace jaxkern {

// Holds scale * (parameter + offset), widened. An absent parameter counts as zeros. Consecutive
// rows usually share one entry of the parameter, so it is loaded again only when the entry changes.
template <typename A>
class WidenedParameter {
 public:
  WidenedParameter(const Shared<char>& parameter, DType dtype, int64_t width, A scale, A offset)
      : parameter_(parameter),
        dtype_(dtype),
        width_(width),
        scale_(scale),
        offset_(offset),
        values_(width) {}

  const A* For(int64_t row) {
    A* values = values_.Line();
    const char* entry = parameter_.For(row);
    if (entry == loaded_) return values;
    loaded_ = entry;
    if (entry) {
      LoadValues(entry, dtype_, {0, width_}, values);
    } else {
      Fill(values, width_, 0);
    }
    if (scale_ != 1 || offset_ != 0) {
      ForEachPadded(width_, [values, scale = scale_, offset = offset_](int64_t i) {
        values[i] = scale * (values[i] + offset);
      });
    }
    return values;
  }

 private:
  const Shared<char> parameter_;
  const DType dtype_;
  const int64_t width_;
  const A scale_, offset_;
  const Scratch<A> values_;
  std::optional<const char*> loaded_;
};

}  // namespace jaxkern
