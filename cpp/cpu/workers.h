// Parallel loops for the CPU kernels.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>

#include "cpu/vectorized.h"
#include "ffi/dtype.h"

namespace jaxkern {

// XLA's intra-op thread pool, for the duration of one call.
class Workers {
 public:
  using Schedule = std::function<void(std::function<void()>)>;

  Workers(int64_t threads, Schedule schedule)
      : threads_(std::max<int64_t>(threads, 1)), schedule_(std::move(schedule)) {}

  int64_t threads() const { return threads_; }

  // Runs task(0) to task(count - 1) and returns when all are done. The caller takes tasks too,
  // so a busy pool cannot make it wait for work that has not started.
  void Run(int64_t count, const std::function<void(int64_t)>& task) const;

 private:
  int64_t threads_;
  Schedule schedule_;
};

// Less work than this is not worth handing to another thread.
constexpr int64_t kMinTaskBytes = 256 << 10;

// Calls body(begin, end), vectorised, on ranges that cover [0, count). `item_bytes` is the memory
// that one item touches: it keeps small jobs on the calling thread.
template <typename F>
void ParallelFor(const Workers& workers, int64_t count, int64_t item_bytes, const F& body) {
  constexpr int64_t kTasksPerThread = 4;
  const int64_t grain = std::max(CeilDiv(kMinTaskBytes, std::max<int64_t>(item_bytes, 1)),
                                 CeilDiv(count, workers.threads() * kTasksPerThread));
  workers.Run(CeilDiv(count, grain), [&](int64_t task) {
    Vectorized([&] { body(task * grain, std::min(count, (task + 1) * grain)); });
  });
}

// Cuts the items [begin, end) of a row-major array at the ends of its rows, and calls
// body(row, first column, last column + 1) on each piece.
template <typename F>
void ForEachRowPiece(int64_t begin, int64_t end, int64_t width, const F& body) {
  for (int64_t row = begin / width; row * width < end; ++row) {
    body(row, std::max<int64_t>(begin - row * width, 0), std::min(end - row * width, width));
  }
}

}  // namespace jaxkern
