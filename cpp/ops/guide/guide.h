// Which tokens a row allows, and where a token takes it.
#pragma once

#include "ffi/backend.h"
#include "ops/guide/automaton.h"
#include "ops/guide/tokens.h"

namespace jaxkern::guide {

struct Operands {
  const Row* rows;
  int64_t row_count;
  Shared<uint32_t> tables;  // [slots, table_words]
  uint32_t slots;
  uint32_t table_words;
  Shared<uint32_t> masks;
  Shared<uint32_t> offsets;
  Shared<uint8_t> text;
  Shared<uint32_t> buckets;
  Shared<TokenEntry> entries;
  TokenSizes sizes;
};

constexpr uint32_t kRunTokens = 32;

struct BitmaskParams {
  Operands in;
  uint32_t* bitmask;  // [rows, mask_words]
  // Scratch memory, for the GPU's lists of runs of tokens to walk.
  uint32_t* run_counts;  // [rows]
  uint32_t* runs;        // [rows, max_runs]
  uint32_t max_runs;
};

struct AdvanceParams {
  Operands in;
  const uint32_t* tokens;
  Row* advanced;  // may be `in.rows`
};

// One row with its grammar and vocabulary. `scratch` has room for kMaxDepth frames.
class RowGuide {
 public:
  JAXKERN_HD RowGuide(const Operands& in, int64_t row, Frame* scratch)
      : tokens_{in.masks.For(row),   in.offsets.For(row), in.text.For(row),
                in.buckets.For(row), in.entries.For(row), in.sizes},
        head_(in.rows[row].head) {
    const uint64_t slot = Min(head_.slot, in.slots - 1);
    const Table table{in.tables.For(row) + slot * in.table_words, in.table_words - 1};
    header_ = table.At<Header>(0);
    facts_ = table.At<StateFacts>(head_.state + sizeof(State) / sizeof(uint32_t));
    start_ = {
        table,       in.rows[row].frames, scratch,     head_.state, table.At<State>(head_.state),
        head_.count, head_.need_below,    head_.depth, head_.depth};
    current_ = head_.status == kRunning && head_.slot < in.slots && head_.depth <= kMaxDepth &&
               head_.generation == header_.generation;
  }

  JAXKERN_HD const Tokens& tokens() const { return tokens_; }

  // The tokens of one word of the mask that are allowed without a walk.
  JAXKERN_HD uint32_t SettledWord(uint32_t word) const {
    if (TakesAnything()) return tokens_.MaskWord(kRealMask, word);
    const uint32_t stops = MayStop() ? tokens_.MaskWord(kStopMask, word) : 0;
    if (!Walks() || !InOpenText()) return stops;
    const uint32_t room = Min<uint32_t>(facts_.text_room, facts_.text_count - head_.count);
    return stops | tokens_.MaskWord(kPlainMasks + room, word);
  }

  // False if every token of the bucket is settled or refused.
  JAXKERN_HD bool MustWalk(uint32_t bucket) const {
    if (!Walks()) return false;
    if (InOpenText()) {
      return bucket == kQuotableBucket ||
             (bucket == kUnquotableBucket && !(facts_.flags & kQuoted));
    }
    Cursor cursor = start_;
    return bucket < kByteBuckets && (bucket < kSpaceBuckets || cursor.Step(' ')) &&
           cursor.Step(bucket % kSpaceBuckets);
  }

  JAXKERN_HD bool Allows(const TokenEntry& entry) const {
    Cursor cursor = start_;
    uint64_t bytes = entry.head;
    uint32_t held = Min(entry.length, kHeadBytes);
    Span rest{0, 0};
    if (entry.length > kHeadBytes) {
      rest = tokens_.TextOf(entry.token);
      rest.begin += kHeadBytes;
    }
    for (; held > 0; --held, bytes >>= 8) {
      if (!cursor.Step(bytes & 0xff)) return false;
    }
    return Read(cursor, rest) && Fits(cursor.Need());
  }

  JAXKERN_HD uint32_t SpecialCount() const {
    return Walks() ? Min(header_.special_count, start_.table.last) : 0;
  }

  JAXKERN_HD uint32_t Special(uint32_t index) const {
    return start_.table[header_.specials + index];
  }

  JAXKERN_HD bool AllowsSpecial(uint32_t index) const {
    Cursor cursor = start_;
    return cursor.Step(kFirstSpecialSymbol + index) && Fits(cursor.Need());
  }

  // `row` is this row or a copy of it, and gets what `token` changes.
  JAXKERN_HD void Advance(const Token& token, Row& row) const {
    if (head_.status != kRunning) return;
    Cursor cursor = start_;
    if (current_ && token.is_stop && MayStop()) {
      row.head.status = kFinished;
    } else if (token.is_real && (Walks() ? Take(cursor, token) : TakesAnything())) {
      for (uint32_t level = cursor.intact; level < cursor.depth; ++level) {
        row.frames[level] = cursor.pushed[level];
      }
      for (uint32_t level = cursor.depth; level < head_.depth; ++level) row.frames[level] = {};
      row.head = {kRunning,         head_.slot,
                  head_.generation, cursor.offset,
                  cursor.count,     cursor.need_below,
                  cursor.depth,     head_.tokens_left - (head_.tokens_left != kNoBudget)};
    } else {
      row.head.status = kRejected;
    }
  }

 private:
  // Whether any token but a stop token depends on the grammar.
  JAXKERN_HD bool Walks() const { return current_ && header_.start != 0 && head_.tokens_left > 1; }

  // Whether length alone settles the plain tokens, so that only the others need a walk.
  JAXKERN_HD bool InOpenText() const {
    return facts_.text_room >= 0 && head_.depth < kFreeDepth &&
           Fits(head_.need_below + facts_.text_need);
  }

  JAXKERN_HD bool MayStop() const {
    return !current_ || header_.start == 0 || facts_.flags & kAccepting;
  }

  JAXKERN_HD bool TakesAnything() const {
    return current_ && header_.start == 0 && head_.tokens_left > 1;
  }

  // Whether the budget holds one token, then `need` more, then the stop token.
  JAXKERN_HD bool Fits(uint32_t need) const {
    return need < kNever && static_cast<int32_t>(need) + 2 <= head_.tokens_left;
  }

  JAXKERN_HD bool Read(Cursor& cursor, Span text) const {
    // Most long tokens repeat one byte. A step that changed nothing need not be taken again.
    uint32_t idle_byte = ~0u;
    for (uint32_t at = text.begin; at < text.end; ++at) {
      const uint32_t byte = tokens_.text[at];
      if (byte == idle_byte) continue;
      const uint32_t offset = cursor.offset, count = cursor.count, depth = cursor.depth;
      if (!cursor.Step(byte)) return false;
      idle_byte =
          offset == cursor.offset && count == cursor.count && depth == cursor.depth ? byte : ~0u;
    }
    return true;
  }

  JAXKERN_HD bool Take(Cursor& cursor, const Token& token) const {
    if (token.text.begin < token.text.end) return Read(cursor, token.text) && Fits(cursor.Need());
    for (uint32_t index = 0; index < SpecialCount(); ++index) {
      if (Special(index) == token.id) {
        return cursor.Step(kFirstSpecialSymbol + index) && Fits(cursor.Need());
      }
    }
    return false;
  }

  Tokens tokens_;
  RowHead head_;
  Header header_;
  StateFacts facts_;
  Cursor start_;
  bool current_;  // running, on a slot that has not been replaced since it started
};

void RunOnCpu(const Workers& workers, const BitmaskParams& params);
void RunOnCpu(const Workers& workers, const AdvanceParams& params);
void LaunchOnCuda(Stream stream, const BitmaskParams& params);
void LaunchOnCuda(Stream stream, const AdvanceParams& params);

}  // namespace jaxkern::guide
