// One step of a grammar's deterministic pushdown automaton. jaxkern/grammar/_table.py describes the
// table that it reads, and layout.h lets a test hold the two together.
//
// Rows and tables are run-time values. Every read is clamped, every loop is bounded and sums wrap,
// so a corrupt row or table gives a meaningless mask, but never an access outside its buffer.
#pragma once

#include "ffi/dtype.h"

namespace jaxkern::guide {

// A row nests freely up to kFreeDepth frames. Deeper, it may only take a shortest way out.
constexpr uint32_t kFreeDepth = 40;
constexpr uint32_t kMaxDepth = 2 * kFreeDepth;
constexpr uint32_t kNever = 1 << 29;  // the length of a completion that does not exist

// What the stack holds for each rule that is open.
struct alignas(8) Frame {
  uint32_t call;   // the offset of the Call that opened it
  uint32_t count;  // the caller's counter, which is restored on return
};

// A table's records. Each is one 16-byte load. A `need` is the length of a shortest completion.
struct alignas(16) Header {
  uint32_t start;       // 0 for no constraint
  uint32_t generation;  // how often the slot has been replaced
  uint32_t special_count;
  uint32_t specials;
};

// A hash of the table and of the vocabulary that it was built for.
struct alignas(16) Fingerprint {
  uint32_t words[4];

  // It has no branch, so that loading the words never waits for an earlier comparison.
  JAXKERN_HD bool operator==(const Fingerprint& other) const {
    uint32_t difference = 0;
    for (int i = 0; i < 4; ++i) difference |= words[i] ^ other.words[i];
    return difference == 0;
  }
};

// On `symbol` a state takes `entry`, and on any other symbol the entry in its transition `row`.
struct alignas(16) State {
  uint32_t row;
  uint32_t symbol;
  uint32_t entry;
  uint32_t need;  // the shortest text that finishes this frame
};

// Follows each State. It is read once for a row, and not at every step.
struct alignas(16) StateInfo {
  uint32_t flags;
  int32_t text_room;  // negative unless length alone decides which plain tokens go on
  uint32_t text_count;
  uint32_t text_need;
};

struct alignas(16) Call {
  uint32_t callee;
  uint32_t need_after;
  uint32_t return_count;
  uint32_t returns;
};

// Chooses between two entries by whether the frame's counter is at most `max_count`.
struct alignas(16) Guard {
  uint32_t max_count;
  uint32_t within;
  uint32_t beyond;
};

constexpr uint32_t kAccepting = 1, kQuoted = 2;  // flags

enum EntryKind : uint32_t { kMove, kPush, kPop, kGuard };
constexpr uint32_t kKindMask = 3, kCounts = 4, kPayloadShift = 3, kDead = 0;
constexpr uint32_t kFingerprint = 4, kColumns = 8;  // offsets in a table
constexpr uint32_t kFirstSpecialSymbol = 256;

template <typename T>
JAXKERN_HD T Min(T a, T b) {
  return a < b ? a : b;
}

// Reads a record in one non-coherent load. `griddepcontrol.wait` does not order those, so a kernel
// that calls this must not start before its operands are complete: see cuda/guide.cu.
template <typename T>
JAXKERN_HD T Load(const void* from) {
  T value;
#ifdef __CUDA_ARCH__
  using Bits = std::conditional_t<sizeof(T) == 16, uint4,
                                  std::conditional_t<sizeof(T) == 8, uint2, uint32_t>>;
  static_assert(sizeof(Bits) == sizeof(T));
  const Bits bits = __ldg(static_cast<const Bits*>(from));
  from = &bits;
#endif
  memcpy(&value, from, sizeof(T));
  return value;
}

struct Table {
  const uint32_t* words;
  uint32_t last;  // the last offset; a table is a whole number of records

  JAXKERN_HD uint32_t operator[](uint32_t offset) const {
    return Load<uint32_t>(words + Min(offset, last));
  }

  template <typename Record>
  JAXKERN_HD Record At(uint32_t offset) const {
    return Load<Record>(words + (Min(offset, last) & ~3u));
  }

  // The state that `call` returns to when its callee ends by `exit`, by binary search.
  JAXKERN_HD uint32_t StateAfter(const Call& call, uint32_t exit) const {
    uint32_t pair = call.returns;
    for (uint32_t count = call.return_count; count > 1; count -= count / 2) {
      const uint32_t middle = pair + count / 2 * 2;
      if ((*this)[middle] <= exit) pair = middle;
    }
    return (*this)[pair + 1];
  }
};

// The automaton's position while it reads a token from a row. It never writes to the row, so that
// many tokens can be tried at once. Frames below `kept_depth` are still the row's own, and those
// above are in `pushed`, at their index in the stack.
struct Cursor {
  Table table;
  const Frame* row_frames;
  Frame* pushed;
  uint32_t offset;  // of `state`
  State state;
  uint32_t count;
  uint32_t need_below;
  uint32_t depth;
  uint32_t kept_depth;

  JAXKERN_HD uint32_t Need() const { return need_below + state.need; }

  JAXKERN_HD void MoveTo(uint32_t next) {
    if (next == offset) return;
    offset = next;
    state = table.At<State>(next);
  }

  // False if the grammar refuses `symbol`, after which the cursor is of no use.
  JAXKERN_HD bool Step(uint32_t symbol) {
    const uint32_t column = table[kColumns + symbol];
    uint32_t entry = symbol == state.symbol ? state.entry : table[state.row + column];
    if (entry == kDead) return false;
    if ((entry & (kKindMask | kCounts)) == kMove && depth <= kFreeDepth) {  // most steps
      MoveTo(entry >> kPayloadShift);
      return true;
    }
    while ((entry & kKindMask) == kGuard) {
      const Guard guard = table.At<Guard>(entry >> kPayloadShift);
      const uint32_t chosen = count <= guard.max_count ? guard.within : guard.beyond;
      // A guard leads only to earlier ones.
      entry = (chosen & kKindMask) == kGuard && chosen >= entry ? kDead : chosen;
    }
    if (entry == kDead) return false;
    count += (entry & kCounts) != 0;

    const uint32_t need_before = Need();
    uint32_t next = entry >> kPayloadShift;
    if ((entry & kKindMask) == kPush) {
      if (depth == kMaxDepth) return false;
      const Call call = table.At<Call>(next);
      pushed[depth++] = {next, count};
      count = 0;
      need_below += call.need_after;
      next = call.callee;
    } else if ((entry & kKindMask) == kPop) {
      if (depth == 0) return false;
      --depth;
      const Frame frame = depth < kept_depth ? row_frames[depth] : pushed[depth];
      const Call call = table.At<Call>(frame.call);
      kept_depth = Min(kept_depth, depth);
      count = frame.count;
      need_below -= call.need_after;
      next = table.StateAfter(call, next);
    }
    MoveTo(next);
    // Past kFreeDepth a step must shorten the completion. The compiler has checked that a shortest
    // completion fits in the rest of the stack.
    return depth <= kFreeDepth || (entry & kKindMask) == kPop || Need() < need_before ||
           Need() >= kNever;
  }
};

}  // namespace jaxkern::guide
