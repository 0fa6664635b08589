// The list of pairs, passed to a kernel by value: a captured launch can read no host memory.
#pragma once

#include "cuda/launch.cuh"
#include "ops/compare/compare.h"

namespace jaxkern {

constexpr int kCompareThreads = 256;
constexpr int kPacksInFlight = 4;
constexpr int kStepPacks =
    kCompareThreads * kPacksInFlight;  // a step is what a block loads at once

// A launch copies all of its parameters, so a few pairs get a small table.
constexpr int kFewPairs = 4;
constexpr int kManyPairs = 360;
constexpr int kMaxParameterBytes = 32764;

struct Entry {
  Pair pair;
  int8_t pack;    // how many elements a thread loads at once
  int8_t a_step;  // the strides of the innermost axis
  int8_t b_step;
  int8_t layout;  // where its axes are in the table, or -1 if it has only one

  JAXKERN_HD int64_t StepSize() const { return kStepPacks * pack; }
};

// One block's share of a pair: the steps that start at `begin`, `begin + stride` and so on. A
// pair's tiles interleave, so that blocks which run together read neighbouring memory.
struct Tile {
  const Entry& entry;
  const BroadcastAxes* axes;  // null if there is only one
  int64_t begin;
  int64_t stride;
  int64_t end;
};

template <int kPairs>
struct Table {
  static constexpr int kLayouts = std::min(kPairs, 16);

  Tolerances tolerances;
  Batch batch;
  int count;
  int64_t first_tiles[kPairs + 1];
  Entry entries[kPairs];
  BroadcastAxes layouts[kLayouts];

  JAXKERN_HD int64_t Tiles() const { return first_tiles[count]; }

  int64_t Steps(int index) const {
    return CeilDiv(entries[index].pair.size, entries[index].StepSize());
  }

  void CutIntoTiles(int64_t most_steps) {
    for (int index = 0; index < count; ++index) {
      first_tiles[index + 1] = first_tiles[index] + CeilDiv(Steps(index), most_steps);
    }
  }

  __device__ Tile TileAt(int64_t tile) const {
    int index = 0;
    for (int last = count - 1; index < last;) {
      const int middle = (index + last + 1) / 2;
      first_tiles[middle] <= tile ? index = middle : last = middle - 1;
    }
    const Entry& entry = entries[index];
    return {entry, entry.layout < 0 ? nullptr : &layouts[entry.layout],
            (tile - first_tiles[index]) * entry.StepSize(),
            (first_tiles[index + 1] - first_tiles[index]) * entry.StepSize(), entry.pair.size};
  }
};
static_assert(sizeof(Table<kManyPairs>) + 64 <= kMaxParameterBytes);

// Vector loads need one dtype or two floats up to f32, and rows that all start on a pack's
// boundary. The f64 kernels have them for 64-bit dtypes alone.
inline int PackSize(const Pair& pair, const BroadcastAxes& axes, DType arithmetic) {
  if (arithmetic == DType::kF64 && SizeOf(pair.a_type) < 8) return 1;
  const auto is_narrow_float = [](Element type) { return !IsInteger(type) && SizeOf(type) <= 4; };
  const bool typed =
      pair.a_type == pair.b_type || (is_narrow_float(pair.a_type) && is_narrow_float(pair.b_type));
  const int pack = 16 / std::max(SizeOf(pair.a_type), SizeOf(pair.b_type));
  const auto is_aligned = [&](const Shared<char>& operand, Element type, int64_t Offsets::* side) {
    const int bytes = pack * SizeOf(type);
    return axes.strides[0].*side == 0 ||
           (Aligned(bytes, operand.data) && operand.entry_size % bytes == 0);
  };
  const bool aligned = (axes.rank == 1 || axes.sizes[0] % pack == 0) &&
                       is_aligned(pair.a, pair.a_type, &Offsets::a) &&
                       is_aligned(pair.b, pair.b_type, &Offsets::b);
  return typed && aligned ? pack : 1;
}

// As many pairs as fit, from `first` on.
template <int kPairs>
Table<kPairs> FillTable(const CompareInputs& inputs, size_t first) {
  Table<kPairs> table{.tolerances = inputs.tolerances, .batch = inputs.batch};
  int layouts = 0;
  for (size_t index = first; index < inputs.pairs.size() && table.count < kPairs; ++index) {
    const Pair& pair = inputs.pairs[index];
    const BroadcastAxes& axes = inputs.axes[index];
    Entry entry{pair, static_cast<int8_t>(PackSize(pair, axes, inputs.arithmetic)),
                axes.strides[0].a != 0, axes.strides[0].b != 0, -1};
    if (axes.rank > 1) {
      entry.layout = std::find(table.layouts, table.layouts + layouts, axes) - table.layouts;
      if (entry.layout == table.kLayouts) break;
      if (entry.layout == layouts) table.layouts[layouts++] = axes;
    }
    table.entries[table.count++] = entry;
  }
  return table;
}

// Calls launch(table, the number of its first pair) until every pair has been in a table.
template <typename F>
void ForEachTable(const CompareInputs& inputs, const F& launch) {
  size_t first = 0;
  const auto consume = [&](auto table) {
    launch(table, first);
    first += table.count;
  };
  while (inputs.pairs.size() - first > kFewPairs) consume(FillTable<kManyPairs>(inputs, first));
  if (first < inputs.pairs.size()) consume(FillTable<kFewPairs>(inputs, first));
}

}  // namespace jaxkern
