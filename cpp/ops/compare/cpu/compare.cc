// Dense floats take the fast path in dense.h. Any other block is first converted to the type that
// it is compared in, so one loop serves every pair of dtypes and every broadcast.
#include "cpu/workers.h"

#include <mutex>

#include "ops/compare/compare.h"
#include "ops/compare/cpu/dense.h"

namespace jaxkern {
namespace {

constexpr int kTypicalPairBytes = 8;

// Elements [first, first + count) of a pair's broadcast shape, in row-major order.
struct Block {
  const Pair& pair;
  const BroadcastAxes& axes;
  int64_t element;
  int64_t first;
  int count;

  bool IsDense() const { return axes.rank == 1 && axes.strides[0].a && axes.strides[0].b; }

  // Integers with equal bytes are equal, and need no conversion.
  bool HasEqualBytes() const {
    if (pair.a_type != pair.b_type || !IsDense()) return false;
    const int64_t bytes = SizeOf(pair.a_type);
    return std::memcmp(pair.a.For(element) + first * bytes, pair.b.For(element) + first * bytes,
                       count * bytes) == 0;
  }
};

template <typename T, typename A>
constexpr bool kWidensTo = !std::is_integral_v<T> && std::is_same_v<Arithmetic<T>, A>;

// Calls visit(a, b) with the block's elements in place, if it is a whole block of dense floats.
template <typename A, typename F>
void VisitDenseFloats(const Block& block, const F& visit) {
  if (block.count < kComparedBlock || !block.IsDense()) return;
  const Pair& pair = block.pair;
  VisitElement(pair.a_type, [&]<typename X>(X) {
    if constexpr (kWidensTo<X, A>) {
      VisitElement(pair.b_type, [&]<typename Y>(Y) {
        if constexpr (kWidensTo<Y, A>) {
          visit(reinterpret_cast<const X*>(pair.a.For(block.element)) + block.first,
                reinterpret_cast<const Y*>(pair.b.For(block.element)) + block.first);
        }
      });
    }
  });
}

// One operand's values: in place if it has them as they are, and otherwise in `buffer`.
template <typename Value>
[[gnu::noinline]] const Value* Read(const Block& block, const char* data, Element type,
                                    int64_t Offsets::* side, Value* buffer) {
  const BroadcastAxes& axes = block.axes;
  const bool repeats = axes.strides[0].*side == 0;
  const Value* values = buffer;
  const auto read = [&]<typename T>(T) {
    const T* elements = reinterpret_cast<const T*>(data);
    if constexpr (std::is_same_v<T, Value>) {
      if (axes.rank == 1 && !repeats) return void(values = elements + block.first);
    }
    ForEachRowPiece(block.first, block.first + block.count, axes.sizes[0],
                    [&](int64_t row, int64_t first, int64_t last) {
                      const T* __restrict from = elements + axes.RowStart(row).*side;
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

// Calls visit(a, b) with the block's values, unless they are integers and plainly equal.
template <typename A, typename F>
void VisitValues(const Block& block, const F& visit) {
  const Pair& pair = block.pair;
  const auto read = [&]<typename Value>(Value) {
    alignas(64) Value a[kComparedBlock], b[kComparedBlock];
    visit(Read(block, pair.a.For(block.element), pair.a_type, &Offsets::a, a),
          Read(block, pair.b.For(block.element), pair.b_type, &Offsets::b, b));
  };
  if (!pair.IsExact()) return read(A{});
  if (!block.HasEqualBytes()) read(WideInt<A>{});
}

template <typename A, typename Value>
int CountMismatches(const Tolerance<A> tolerance, const Value* a, const Value* b, int count) {
  int mismatches = 0;
  for (int i = 0; i < count; ++i) mismatches += !tolerance.IsClose(a[i], b[i]);
  return mismatches;
}

template <typename A>
bool IsClose(const Tolerance<A> tolerance, const Block& block) {
  std::optional<bool> close;
  VisitDenseFloats<A>(
      block, [&](const auto* a, const auto* b) { close = DenseBlockIsClose(tolerance, a, b); });
  if (close) return *close;
  VisitValues<A>(block, [&](const auto* a, const auto* b) {
    close = CountMismatches(tolerance, a, b, block.count) == 0;
  });
  return close.value_or(true);  // equal integers are not visited
}

// `summary` covers earlier elements than the block's.
template <typename A, typename Value>
void MergeValues(const Tolerance<A> tolerance, const Value* a, const Value* b, const Block& block,
                 Summary<A>& summary) {
  // GCC vectorises the measuring and the reducing only if they are apart.
  alignas(64) A errors[kComparedBlock], relatives[kComparedBlock], excesses[kComparedBlock];
  const int count = block.count;
  for (int i = 0; i < count; ++i) {
    const Difference<A> difference = tolerance.Measure(a[i], b[i]);
    errors[i] = difference.error;
    relatives[i] = difference.relative;
    excesses[i] = difference.excess;
  }
  ErrorBits<A> error = 0, relative = 0;
  for (int i = 0; i < count; ++i) {
    error = std::max(error, BitCast<ErrorBits<A>>(errors[i]));
    relative = std::max(relative, BitCast<ErrorBits<A>>(relatives[i]));
  }
  const A excess = Largest(excesses, count);
  const bool is_worse = excess > summary.largest.excess;
  const int64_t at = is_worse ? std::find(excesses, excesses + count, excess) - excesses : 0;
  summary.Merge({CountMismatches(tolerance, a, b, count),
                 block.first + at,
                 {BitCast<A>(error), BitCast<A>(relative), excess}});
}

template <typename A>
[[gnu::noinline]] void MergeBlock(const Tolerance<A>& tolerance, const Block& block,
                                  Summary<A>& summary) {
  Vectorized([&] {
    VisitValues<A>(
        block, [&](const auto* a, const auto* b) { MergeValues(tolerance, a, b, block, summary); });
  });
}

// A thread's share of one pair, for one batch element.
struct Piece {
  const CompareInputs& inputs;
  size_t index;
  int64_t element;
  int64_t begin;
  int64_t end;

  Block BlockAt(int64_t first) const {
    return {inputs.pairs[index], inputs.axes[index], element, first,
            static_cast<int>(std::min<int64_t>(end - first, kComparedBlock))};
  }
};

template <typename A>
Summary<A> Summarise(const Tolerance<A> tolerance, const Piece& piece) {
  Summary<A> summary;
  int64_t first = piece.begin;
  for (; first < piece.end; first += kComparedBlock) {
    std::optional<Summary<A>> fast;
    VisitDenseFloats<A>(piece.BlockAt(first), [&](const auto* a, const auto* b) {
      fast = SummariseFiniteBlock(tolerance, a, b);
    });
    // After one failure the fast path is not tried again. Logits masked with -inf would fail it in
    // every block, and be read twice.
    if (!fast) break;
    summary.Merge({fast->mismatches, first, fast->largest});
  }
  if (summary.largest.excess > -kInfinity<A>) {  // so far `worst_at` is only the start of a block
    Summary<A> worst_block;
    MergeBlock(tolerance, piece.BlockAt(summary.worst_at), worst_block);
    summary.worst_at = worst_block.worst_at;
  }
  for (; first < piece.end; first += kComparedBlock) {
    MergeBlock(tolerance, piece.BlockAt(first), summary);
  }
  return summary;
}

// Threads share the pairs as if they were laid end to end.
template <typename F>
void ForEachPiece(const Workers& workers, const CompareInputs& inputs, const F& visit) {
  std::vector<int64_t> starts = {0};
  for (const Pair& pair : inputs.pairs) starts.push_back(starts.back() + pair.size);
  const auto cut = [&](int64_t element, int64_t first, int64_t last) {
    size_t index = std::ranges::upper_bound(starts, first) - starts.begin() - 1;
    for (; starts[index] < last; ++index) {
      visit(Piece{inputs, index, element, std::max<int64_t>(first - starts[index], 0),
                  std::min(last, starts[index + 1]) - starts[index]});
    }
  };
  ParallelFor(workers, inputs.batch.size * starts.back(), kTypicalPairBytes,
              [&](int64_t begin, int64_t end) { ForEachRowPiece(begin, end, starts.back(), cut); });
}

}  // namespace

void RunOnCpu(const Workers& workers, const AllcloseParams& params) {
  const CompareInputs& inputs = params.inputs;
  std::fill_n(params.results, inputs.batch.size * inputs.batch.partials, true);
  VisitArithmetic(inputs.arithmetic, [&]<typename A>(A) {
    ForEachPiece(workers, inputs, [&](const Piece& piece) {
      const Tolerance<A> tolerance = inputs.tolerances.For<A>(piece.element);
      bool* close = params.results + piece.element * inputs.batch.partials;
      for (int64_t first = piece.begin;
           first < piece.end && __atomic_load_n(close, __ATOMIC_RELAXED); first += kComparedBlock) {
        if (!IsClose(tolerance, piece.BlockAt(first))) {
          __atomic_store_n(close, false, __ATOMIC_RELAXED);
        }
      }
    });
  });
}

void RunOnCpu(const Workers& workers, const CompareParams& params) {
  const CompareInputs& inputs = params.inputs;
  const Batch batch = inputs.batch;
  VisitArithmetic(inputs.arithmetic, [&]<typename A>(A) {
    std::vector<Summary<A>> totals(inputs.pairs.size() * batch.size);
    std::mutex mutex;
    ForEachPiece(workers, inputs, [&](const Piece& piece) {
      const Summary<A> summary = Summarise(inputs.tolerances.For<A>(piece.element), piece);
      const std::lock_guard lock(mutex);
      totals[piece.index * batch.size + piece.element].Merge(summary);
    });
    const Summary<A>* total = totals.data();
    for (const Destination& destination : params.destinations) {
      for (int64_t entry = 0; entry < batch.size * batch.partials; ++entry) {
        params.stacks.Write(entry, destination,
                            entry % batch.partials == 0 ? *total++ : Summary<A>{});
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
