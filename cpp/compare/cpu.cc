#include "common/cpu.h"

#include "compare/close.h"

namespace jaxkern {
namespace {

constexpr int64_t kElementsPerCheck = 8192;  // read between looks at whether the answer is known

template <int kAStride, int kBStride, typename TA, typename TB>
bool RunIsClose(const Comparands<TA, TB> pair, const TA* a, const TB* b, int64_t first,
                int64_t last) {
  int mismatches = 0;
  for (int64_t i = first; i < last; ++i)
    mismatches += !pair.Close(a + i * kAStride, b + i * kBStride);
  return mismatches == 0;
}

// Elements [begin, end) of the broadcast shape, in row-major order.
template <typename TA, typename TB>
bool RangeIsClose(const Comparands<TA, TB>& pair, const BroadcastAxes& axes, int64_t begin,
                  int64_t end) {
  bool close = true;
  ForEachRowPiece(begin, end, axes.sizes[0], [&](int64_t line, int64_t first, int64_t last) {
    int64_t a_offset = 0, b_offset = 0;
    axes.Seek(line, a_offset, b_offset);
    const TA* a = pair.a + a_offset;
    const TB* b = pair.b + b_offset;
    close &= !axes.a_strides[0]   ? RunIsClose<0, 1>(pair, a, b, first, last)
             : !axes.b_strides[0] ? RunIsClose<1, 0>(pair, a, b, first, last)
                                  : RunIsClose<1, 1>(pair, a, b, first, last);
  });
  return close;
}

}  // namespace

void RunOnCpu(const Workers& workers, const AllcloseParams& params) {
  std::fill_n(params.results, params.batch_size, true);
  const int64_t size = params.axes.Lines() * params.axes.sizes[0];
  VisitComparands(params, [&]<typename TA, typename TB>(TA, TB) {
    const auto compare = [&](int64_t element, int64_t first, int64_t last) {
      const Comparands<TA, TB> pair(params, element);
      bool* close = params.results + element;
      for (; first < last && __atomic_load_n(close, __ATOMIC_RELAXED); first += kElementsPerCheck) {
        if (!RangeIsClose(pair, params.axes, first, std::min(first + kElementsPerCheck, last))) {
          __atomic_store_n(close, false, __ATOMIC_RELAXED);
        }
      }
    };
    ParallelFor(workers, params.batch_size * size, sizeof(TA) + sizeof(TB),
                [&](int64_t begin, int64_t end) { ForEachRowPiece(begin, end, size, compare); });
  });
}

}  // namespace jaxkern
