// Both operands are read a chunk at a time into the type they are compared in, so one loop serves
// every pair of dtypes and every broadcast.
#include "common/cpu.h"

#include <mutex>

#include "compare/compare.h"

namespace jaxkern {
namespace {

constexpr int kChunkSize = 1024;
constexpr int kTypicalPairBytes = 8;

// Elements [first, first + count) of a pair's broadcast shape, in row-major order.
struct Chunk {
  const Pair& pair;
  const BroadcastAxes& axes;
  int64_t element;
  int64_t first;
  int count;

  // A cheap way past integers that need no closer look.
  bool HasEqualBytes() const {
    if (pair.a_type != pair.b_type || axes.rank > 1) return false;
    if (!axes.strides[0].a || !axes.strides[0].b) return false;
    const int64_t bytes = SizeOf(pair.a_type);
    return std::memcmp(pair.a.For(element) + first * bytes, pair.b.For(element) + first * bytes,
                       count * bytes) == 0;
  }
};

// One operand's values: in place if it has them as they are, and otherwise in `buffer`.
template <typename Value>
[[gnu::noinline]] const Value* Read(const Chunk& chunk, const char* data, Element type,
                                    int64_t Offsets::* side, Value* buffer) {
  const BroadcastAxes& axes = chunk.axes;
  const bool repeats = axes.strides[0].*side == 0;
  const Value* values = buffer;
  const auto read = [&]<typename T>(T) {
    const T* elements = reinterpret_cast<const T*>(data);
    if constexpr (std::is_same_v<T, Value>) {
      if (axes.rank == 1 && !repeats) return void(values = elements + chunk.first);
    }
    ForEachRowPiece(chunk.first, chunk.first + chunk.count, axes.sizes[0],
                    [&](int64_t line, int64_t first, int64_t last) {
                      const T* __restrict from = elements + axes.LineStart(line).*side;
                      if (repeats) {
                        std::fill_n(buffer, last - first, LoadAs<Value>(from));
                      } else {
                        Value* __restrict to = buffer;
                        for (int64_t i = first; i < last; ++i) *to++ = LoadAs<Value>(from + i);
                      }
                      buffer += last - first;
                    });
  };
  Vectorized([&] { VisitElement(type, read); });
  return values;
}

// Calls visit(a, b) with the chunk's values, unless they are integers and plainly equal.
template <typename A, typename F>
void VisitValues(const Chunk& chunk, const F& visit) {
  const Pair& pair = chunk.pair;
  const auto read = [&]<typename Value>(Value) {
    alignas(64) Value a[kChunkSize], b[kChunkSize];
    visit(Read(chunk, pair.a.For(chunk.element), pair.a_type, &Offsets::a, a),
          Read(chunk, pair.b.For(chunk.element), pair.b_type, &Offsets::b, b));
  };
  if (!pair.IsExact()) return read(A{});
  if (!chunk.HasEqualBytes()) read(Whole<A>{});
}

template <typename A, typename Value>
int CountMismatches(const Tolerance<A> tolerance, const Value* a, const Value* b, int count) {
  int mismatches = 0;
  for (int i = 0; i < count; ++i) mismatches += !tolerance.Accepts(a[i], b[i]);
  return mismatches;
}

// `summary` covers earlier elements than the chunk's.
template <typename A, typename Value>
void Summarise(const Tolerance<A> tolerance, const Value* a, const Value* b, const Chunk& chunk,
               Summary<A>& summary) {
  // GCC vectorises the measuring and the reducing only if they are apart.
  alignas(64) A errors[kChunkSize], relatives[kChunkSize], excesses[kChunkSize];
  const int count = chunk.count;
  for (int i = 0; i < count; ++i) {
    const Gap<A> gap = tolerance.Measure(a[i], b[i]);
    errors[i] = gap.error;
    relatives[i] = gap.relative;
    excesses[i] = gap.excess;
  }
  ErrorBits<A> error = 0, relative = 0;
  for (int i = 0; i < count; ++i) {
    error = std::max(error, BitCast<ErrorBits<A>>(errors[i]));
    relative = std::max(relative, BitCast<ErrorBits<A>>(relatives[i]));
  }
  A excess = -kInfinity<A>;
#pragma omp simd reduction(max : excess)
  for (int i = 0; i < count; ++i) excess = excesses[i] > excess ? excesses[i] : excess;
  const bool is_worse = excess > summary.largest.excess;
  const int64_t at = is_worse ? std::find(excesses, excesses + count, excess) - excesses : 0;
  summary.Merge({CountMismatches(tolerance, a, b, count),
                 chunk.first + at,
                 {BitCast<A>(error), BitCast<A>(relative), excess}});
}

// A thread's share of one pair, for one batch element.
struct Piece {
  const Comparands& comparands;
  size_t index;
  int64_t element;
  int64_t begin;
  int64_t end;

  Chunk ChunkAt(int64_t first) const {
    return {comparands.pairs[index], comparands.axes[index], element, first,
            static_cast<int>(std::min<int64_t>(end - first, kChunkSize))};
  }
};

// Threads share the pairs as if they were laid end to end.
template <typename F>
void ForEachPiece(const Workers& workers, const Comparands& comparands, const F& visit) {
  std::vector<int64_t> starts = {0};
  for (const Pair& pair : comparands.pairs) starts.push_back(starts.back() + pair.size);
  const auto cut = [&](int64_t element, int64_t first, int64_t last) {
    size_t index = std::ranges::upper_bound(starts, first) - starts.begin() - 1;
    for (; starts[index] < last; ++index) {
      visit(Piece{comparands, index, element, std::max<int64_t>(first - starts[index], 0),
                  std::min(last, starts[index + 1]) - starts[index]});
    }
  };
  ParallelFor(workers, comparands.batch.size * starts.back(), kTypicalPairBytes,
              [&](int64_t begin, int64_t end) { ForEachRowPiece(begin, end, starts.back(), cut); });
}

}  // namespace

void RunOnCpu(const Workers& workers, const AllcloseParams& params) {
  const Comparands& comparands = params.comparands;
  std::fill_n(params.results, comparands.batch.size * comparands.batch.slots, true);
  VisitArithmetic(comparands.arithmetic, [&]<typename A>(A) {
    ForEachPiece(workers, comparands, [&](const Piece& piece) {
      const Tolerance<A> tolerance = comparands.tolerances.For<A>(piece.element);
      bool* close = params.results + piece.element * comparands.batch.slots;
      for (int64_t first = piece.begin;
           first < piece.end && __atomic_load_n(close, __ATOMIC_RELAXED); first += kChunkSize) {
        const Chunk chunk = piece.ChunkAt(first);
        VisitValues<A>(chunk, [&](const auto* a, const auto* b) {
          if (CountMismatches(tolerance, a, b, chunk.count) > 0) {
            __atomic_store_n(close, false, __ATOMIC_RELAXED);
          }
        });
      }
    });
  });
}

void RunOnCpu(const Workers& workers, const CompareParams& params) {
  const Comparands& comparands = params.comparands;
  const Batch batch = comparands.batch;
  VisitArithmetic(comparands.arithmetic, [&]<typename A>(A) {
    std::vector<Summary<A>> totals(comparands.pairs.size() * batch.size);
    std::mutex mutex;
    ForEachPiece(workers, comparands, [&](const Piece& piece) {
      const Tolerance<A> tolerance = comparands.tolerances.For<A>(piece.element);
      Summary<A> summary;
      for (int64_t first = piece.begin; first < piece.end; first += kChunkSize) {
        const Chunk chunk = piece.ChunkAt(first);
        VisitValues<A>(chunk, [&](const auto* a, const auto* b) {
          Summarise(tolerance, a, b, chunk, summary);
        });
      }
      const std::lock_guard lock(mutex);
      totals[piece.index * batch.size + piece.element].Merge(summary);
    });
    const Summary<A>* total = totals.data();
    for (const Report& report : params.reports) {
      for (int64_t entry = 0; entry < batch.size * batch.slots; ++entry) {
        params.stacks.Write(entry, report, entry % batch.slots == 0 ? *total++ : Summary<A>{});
      }
    }
  });
}

void RunOnCpu(const Workers&, const UnstackParams& params) {
  VisitArithmetic(params.arithmetic, [&]<typename A>(A) {
    for (int64_t entry = 0; entry < params.batch_size; ++entry) {
      for (const Unstacked& result : params.results) result.Fill<A>(entry, params.stacks);
    }
  });
}

}  // namespace jaxkern
