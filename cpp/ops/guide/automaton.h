// One step of a grammar's deterministic pushdown automaton. jaxkern/grammar/_table.py describes the
// table that it reads, and layout.h lets a test hold the two together.
//
// Rows and tables are run-time values. Every read is clamped, every loop is bounded and sums wrap,
// so a corrupt row or table gives a meaningless mask, but never an access outside its buffer.
#pragma once

#include "ffi/dtype.h"

// A kernel runs most of this code once, so that fetching it takes longer than running it. Loops
// stay rolled, and each caller has as few calls of Step as it can.
#ifdef __CUDA_ARCH__
#define JAXKERN_ROLLED _Pragma("unroll 1")
#else
#define JAXKERN_ROLLED
#endif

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

// A rule that must not repeat its keys has a second frame above its own, which holds their set.
constexpr uint32_t kSetBits = 64;

JAXKERN_HD uint64_t SetIn(Frame frame) { return frame.call | uint64_t{frame.count} << 32; }

JAXKERN_HD Frame FrameOf(uint64_t set) {
  return {static_cast<uint32_t>(set), static_cast<uint32_t>(set >> 32)};
}

JAXKERN_HD uint64_t FirstBits(uint32_t count) {
  return count < kSetBits ? (uint64_t{1} << count) - 1 : ~uint64_t{0};
}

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

// What the planner has found out about the whole table. cpu/reach.h explains a `reach`.
struct alignas(16) Bounds {
  uint32_t max_need;      // no need that a row can have is greater, unless it is kNever
  uint32_t depth_limit;   // a reach holds only at a lesser depth
  uint32_t frame_tokens;  // what each frame adds to a reach, if rules recurse
};

// And about a new row.
struct alignas(16) Start {
  uint32_t need;  // the tokens that a text is sure to fit in
  uint32_t reach;
  uint32_t ample_budget;  // the least that is sure to mask nothing
};

// On `symbol` a state takes `entry`, and on any other symbol the entry in its transition `row`.
struct alignas(16) State {
  uint32_t row;
  uint32_t symbol;
  uint32_t entry;
  uint32_t need;  // the shortest text that finishes this frame
};

// A state's flags, and above them three fields of a byte each.
constexpr uint32_t kAccepting = 1, kQuoted = 2, kFreeText = 4, kHasSet = 8;
constexpr uint32_t kTextKeepsPlan = 16, kPopsAlone = 32, kJoinedPopsAlone = 64, kTextLoops = 128;
constexpr uint32_t kRoomShift = 8, kHeightShift = 16, kKeyShift = 24, kFieldMask = 255;

// A *sink* is a state that plain text never leaves, as that of an undeclared key is once it differs
// from every declared one. The planner sets this bit of a free-text state's `text_need` if
// kSinkByte leads from it to a sink, and every plain character past ASCII leads to the same one.
constexpr uint32_t kHasSink = 1u << 31, kSinkByte = '~';

// Follows each State. It is not read at every step.
struct alignas(16) StateInfo {
  uint32_t flags;
  uint32_t text_count;
  uint32_t text_need;  // or, unless the state is free text, its reach
  uint32_t plan;       // see plan.h

  JAXKERN_HD uint32_t Field(uint32_t shift) const { return flags >> shift & kFieldMask; }
};

struct alignas(16) Call {
  uint32_t callee;
  uint32_t need_after;
  uint32_t return_count;
  uint32_t returns;
};

// Follows the Call of a rule that has a set. After it lie the KeyTokens.
struct alignas(16) SetInfo {
  uint32_t required;     // how many of the first keys
  uint32_t comma_entry;  // the entry that a comma takes after any member
  uint32_t height;       // the most frames that the plan of a required member opens
};

// The tokens that each of four required keys takes.
struct alignas(16) KeyTokens {
  uint32_t of_keys[4];
};

enum GuardKind : uint32_t { kCountAtMost, kNotInSet, kAddToSet, kOpenSet, kCloseSet, kAddNeed };

// The first two kinds choose between two entries. The others go on to `within`, and add `beyond` to
// the need.
struct alignas(16) Guard {
  uint32_t value;
  uint32_t within;
  uint32_t beyond;
  uint32_t kind;
};

enum EntryKind : uint32_t { kMove, kPush, kPop, kGuard };
constexpr uint32_t kKindMask = 3, kCounts = 4, kPayloadShift = 3, kDead = 0;
constexpr uint32_t kFingerprint = 4, kBounds = 8, kStart = 12, kColumns = 16;  // offsets in a table
constexpr uint32_t kRecordWords = 4;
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
    return Load<Record>(reinterpret_cast<const Record*>(words) + Min(offset, last) / kRecordWords);
  }

  JAXKERN_HD StateInfo InfoOf(uint32_t state) const { return At<StateInfo>(state + kRecordWords); }

  // The state that `call` returns to when its callee ends by `exit`, by binary search.
  JAXKERN_HD uint32_t StateAfter(const Call& call, uint32_t exit) const {
    uint32_t pair = call.returns;
    JAXKERN_ROLLED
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

  JAXKERN_HD Frame FrameAt(uint32_t level) const {
    return level < kept_depth ? row_frames[level] : pushed[level];
  }

  JAXKERN_HD uint32_t EntryFor(uint32_t symbol) const {
    const uint32_t column = table[kColumns + symbol];
    return symbol == state.symbol ? state.entry : table[state.row + column];
  }

  // Whether `entry` only changes the state, as most do.
  JAXKERN_HD bool OnlyMoves(uint32_t entry) const {
    return entry != kDead && (entry & (kKindMask | kCounts)) == kMove && depth <= kFreeDepth;
  }

  // Takes any entry. False if the grammar refuses it, after which the cursor is of no use.
  JAXKERN_HD bool Step(uint32_t entry) {
    if (entry == kDead) return false;
    const uint32_t need_before = Need();
    JAXKERN_ROLLED
    while ((entry & kKindMask) == kGuard) {
      const uint32_t chosen = Pass(table.At<Guard>(entry >> kPayloadShift));
      // A guard leads only to earlier ones.
      entry = (chosen & kKindMask) == kGuard && chosen >= entry ? kDead : chosen;
    }
    // Past kFreeDepth a step must shorten the completion. The compiler has checked that a shortest
    // completion fits in the rest of the stack.
    return Follow(entry) && (depth <= kFreeDepth || (entry & kKindMask) == kPop ||
                             Need() < need_before || Need() >= kNever);
  }

  // Does what `guard` says, and returns the entry that comes next.
  JAXKERN_HD uint32_t Pass(const Guard& guard) {
    if (guard.kind == kCountAtMost) return count <= guard.value ? guard.within : guard.beyond;
    if (guard.kind == kOpenSet) {
      if (depth + 2 > kMaxDepth) return kDead;
      Push(guard.value);
      pushed[depth++] = {};
    } else if (guard.kind != kAddNeed) {
      if (depth == 0) return kDead;
      const uint64_t set = SetIn(FrameAt(depth - 1)), bit = uint64_t{1} << guard.value % kSetBits;
      if (guard.kind == kNotInSet) return set & bit ? guard.beyond : guard.within;
      kept_depth = Min(kept_depth, depth - 1);
      if (guard.kind == kAddToSet) {
        pushed[depth - 1] = FrameOf(set | bit);
      } else {
        if (~set & FirstBits(guard.value)) return kDead;
        --depth;
      }
    }
    need_below += guard.beyond;
    return guard.within;
  }

  // Takes an entry that is not a guard.
  JAXKERN_HD bool Follow(uint32_t entry) {
    if (entry == kDead) return false;
    count += (entry & kCounts) != 0;
    uint32_t next = entry >> kPayloadShift;
    if ((entry & kKindMask) == kPush) {
      if (depth == kMaxDepth) return false;
      next = Push(next);
    } else if ((entry & kKindMask) == kPop) {
      if (depth == 0) return false;
      const Frame frame = FrameAt(--depth);
      const Call call = table.At<Call>(frame.call);
      kept_depth = Min(kept_depth, depth);
      count = frame.count;
      need_below -= call.need_after;
      next = table.StateAfter(call, next);
    }
    MoveTo(next);
    return true;
  }

 private:
  // Returns the callee's first state.
  JAXKERN_HD uint32_t Push(uint32_t call_offset) {
    const Call call = table.At<Call>(call_offset);
    pushed[depth++] = {call_offset, count};
    count = 0;
    need_below += call.need_after;
    return call.callee;
  }
};

}  // namespace jaxkern::guide
