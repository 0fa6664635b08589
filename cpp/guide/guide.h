// Which tokens a row allows, and where a token takes it.
#pragma once

#include "common/backend.h"
#include "guide/automaton.h"
#include "guide/tokens.h"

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

struct BitmaskParams {
  Operands in;
  uint32_t* bitmask;  // [rows, mask_words]
};

struct AdvanceParams {
  Operands in;
  const uint32_t* tokens;
  Row* advanced;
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

  // Whether any token but a stop token depends on the grammar.
  JAXKERN_HD bool Walks() const { return current_ && header_.start != 0 && head_.tokens_left > 1; }

  // Whether length alone settles the plain tokens, so that only kNotPlainBucket needs a walk.
  JAXKERN_HD bool InOpenText() const {
    return facts_.text_room >= 0 && head_.depth < kFreeDepth &&
           Fits(head_.need_below + facts_.text_need);
  }

  // The tokens of one word of the mask that are allowed without a walk.
  JAXKERN_HD uint32_t SettledWord(uint32_t word) const {
    if (TakesAnything()) return tokens_.MaskWord(kRealMask, word);
    const uint32_t stops = MayStop() ? tokens_.MaskWord(kStopMask, word) : 0;
    if (!Walks() || !InOpenText()) return stops;
    const uint32_t room = Min<uint32_t>(facts_.text_room, facts_.text_count - head_.count);
    return stops | tokens_.MaskWord(kPlainMasks + room, word);
  }

  // False if every token of the bucket is refused.
  JAXKERN_HD bool MayAllow(uint32_t bucket) const {
    Cursor cursor = start_;
    return (bucket < kSpaceBuckets || cursor.Step(' ')) && cursor.Step(bucket % kSpaceBuckets);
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

  JAXKERN_HD uint32_t SpecialCount() const { return Min(header_.special_count, start_.table.last); }
  JAXKERN_HD uint32_t Special(uint32_t index) const {
    return start_.table[header_.specials + index];
  }

  JAXKERN_HD bool AllowsSpecial(uint32_t index) const {
    Cursor cursor = start_;
    return cursor.Step(kFirstSpecialSymbol + index) && Fits(cursor.Need());
  }

  // `row` holds a copy of this row, and gets what `token` changes.
  JAXKERN_HD void Advance(uint32_t token, Row& row) const {
    if (head_.status != kRunning) return;
    const bool known = token < tokens_.sizes.tokens;
    // The loads start together, before any branch waits for one of them.
    token = Min(token, tokens_.sizes.tokens - 1);
    const bool is_stop = tokens_.InMask(kStopMask, token),
               is_real = tokens_.InMask(kRealMask, token);
    const Span text = tokens_.TextOf(token);
    Cursor cursor = start_;
    if (current_ && known && is_stop && MayStop()) {
      row.head.status = kFinished;
    } else if (known && (Walks() ? Take(cursor, token, text) : TakesAnything() && is_real)) {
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
  JAXKERN_HD bool MayStop() const { return !current_ || header_.start == 0 || facts_.accepting; }

  JAXKERN_HD bool TakesAnything() const {
    return current_ && header_.start == 0 && head_.tokens_left > 1;
  }

  // Whether the budget holds one token, then `need` more, then the stop token.
  JAXKERN_HD bool Fits(uint32_t need) const {
    return need < kNever && static_cast<int32_t>(need) + 2 <= head_.tokens_left;
  }

  JAXKERN_HD bool Read(Cursor& cursor, Span text) const {
    for (uint32_t at = text.begin; at < text.end; ++at) {
      if (!cursor.Step(tokens_.text[at])) return false;
    }
    return true;
  }

  JAXKERN_HD bool Take(Cursor& cursor, uint32_t token, Span text) const {
    if (text.begin < text.end) return Read(cursor, text) && Fits(cursor.Need());
    for (uint32_t index = 0; index < SpecialCount(); ++index) {
      if (Special(index) == token) {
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
