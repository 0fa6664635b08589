// Which tokens a row allows, and where a token takes it. The CPU and the GPU share this code.
//
// To walk a token is to run its bytes through the automaton. Most tokens need no walk: precomputed
// masks answer for stop tokens and for plain tokens in free text, and a bucket whose first byte is
// refused is skipped whole.
#pragma once

#include "ops/guide/guide.h"

namespace jaxkern::guide {

// One row with its grammar and vocabulary. `scratch` has room for kMaxDepth frames.
class Matcher {
 public:
  JAXKERN_HD Matcher(const Operands& in, int64_t row, Frame* scratch)
      : tokens_{in.masks.For(row),   in.offsets.For(row), in.text.For(row),
                in.buckets.For(row), in.entries.For(row), in.sizes},
        header_(in.rows[row].header) {
    const auto fingerprint = Load<Fingerprint>(&in.rows[row].fingerprint);
    const uint64_t slot = Min(header_.slot, in.slots - 1);
    const Table table{in.tables.For(row) + slot * in.table_words, in.table_words - 1};
    table_header_ = table.At<Header>(0);
    const bool same_table = fingerprint == table.At<Fingerprint>(kFingerprint);
    info_ = table.At<StateInfo>(header_.state + sizeof(State) / sizeof(uint32_t));
    start_ = {
        .table = table,
        .row_frames = in.rows[row].frames,
        .pushed = scratch,
        .offset = header_.state,
        .state = table.At<State>(header_.state),
        .count = header_.count,
        .need_below = header_.need_below,
        .depth = header_.depth,
        .kept_depth = header_.depth,
    };
    active_ = header_.status == kRunning && header_.slot < in.slots && header_.depth <= kMaxDepth &&
              header_.generation == table_header_.generation && same_table;
  }

  JAXKERN_HD const TokenIndex& tokens() const { return tokens_; }

  // The tokens of one word of the mask that are allowed without a walk.
  JAXKERN_HD uint32_t PrecomputedWord(uint32_t word) const {
    if (AllowsAnyToken()) return tokens_.MaskWord(kVocabularyMask, word);
    const uint32_t stops = MayStop() ? tokens_.MaskWord(kStopMask, word) : 0;
    if (!IsConstrained() || !InOpenText()) return stops;
    const uint32_t room = Min<uint32_t>(info_.text_room, info_.text_count - header_.count);
    return stops | tokens_.MaskWord(kPlainMasks + room, word);
  }

  // False if PrecomputedWord is already right for every token of the bucket.
  JAXKERN_HD bool MustWalk(uint32_t bucket) const {
    if (!IsConstrained()) return false;
    if (InOpenText()) {
      return bucket == kInStringBucket ||
             (bucket == kNotInStringBucket && !(info_.flags & kQuoted));
    }
    Cursor cursor = start_;
    return bucket < kByteBuckets && (bucket < kSpaceBuckets || cursor.Step(' ')) &&
           cursor.Step(bucket % kSpaceBuckets);
  }

  JAXKERN_HD bool Allows(const TokenEntry& entry) const {
    Cursor cursor = start_;
    uint64_t bytes = entry.prefix;
    uint32_t remaining = Min(entry.length, kPrefixBytes);
    Span rest{0, 0};
    if (entry.length > kPrefixBytes) {
      rest = tokens_.TextOf(entry.token);
      rest.begin += kPrefixBytes;
    }
    for (; remaining > 0; --remaining, bytes >>= 8) {
      if (!cursor.Step(bytes & 0xff)) return false;
    }
    return Read(cursor, rest) && Fits(cursor.Need());
  }

  JAXKERN_HD uint32_t SpecialCount() const {
    return IsConstrained() ? Min(table_header_.special_count, start_.table.last) : 0;
  }

  JAXKERN_HD uint32_t Special(uint32_t index) const {
    return start_.table[table_header_.specials + index];
  }

  JAXKERN_HD bool AllowsSpecial(uint32_t index) const {
    Cursor cursor = start_;
    return cursor.Step(kFirstSpecialSymbol + index) && Fits(cursor.Need());
  }

  // Writes what `token` changes to `row`, which is this row or a copy of it.
  JAXKERN_HD void Advance(const Token& token, Row& row) const {
    if (header_.status != kRunning) return;
    Cursor cursor = start_;
    if (active_ && token.is_stop && MayStop()) {
      row.header.status = kFinished;
    } else if (token.in_vocabulary && (IsConstrained() ? Take(cursor, token) : AllowsAnyToken())) {
      for (uint32_t level = cursor.kept_depth; level < cursor.depth; ++level) {
        row.frames[level] = cursor.pushed[level];
      }
      for (uint32_t level = cursor.depth; level < header_.depth; ++level) row.frames[level] = {};
      row.header = {kRunning,           header_.slot,
                    header_.generation, cursor.offset,
                    cursor.count,       cursor.need_below,
                    cursor.depth,       header_.tokens_left - (header_.tokens_left != kNoBudget)};
    } else {
      row.header.status = kRejected;
    }
  }

 private:
  // Whether the grammar decides the next token. If not, either any token may come, or only a stop.
  JAXKERN_HD bool IsConstrained() const {
    return active_ && table_header_.start != 0 && header_.tokens_left > 1;
  }

  // Whether length alone decides the plain tokens, so that only the others need a walk.
  JAXKERN_HD bool InOpenText() const {
    return info_.text_room >= 0 && header_.depth < kFreeDepth &&
           Fits(header_.need_below + info_.text_need);
  }

  JAXKERN_HD bool MayStop() const {
    return !active_ || table_header_.start == 0 || info_.flags & kAccepting;
  }

  JAXKERN_HD bool AllowsAnyToken() const {
    return active_ && table_header_.start == 0 && header_.tokens_left > 1;
  }

  // Whether the budget holds one token, then `need` more, then the stop token.
  JAXKERN_HD bool Fits(uint32_t need) const {
    return need < kNever && static_cast<int32_t>(need) + 2 <= header_.tokens_left;
  }

  JAXKERN_HD bool Read(Cursor& cursor, Span text) const {
    // Most long tokens repeat one byte. If a step on it changed nothing, neither will the next.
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

  TokenIndex tokens_;
  RowHeader header_;
  Header table_header_;
  StateInfo info_;
  Cursor start_;
  bool active_;  // running, and its slot still holds the table that it started on
};

}  // namespace jaxkern::guide
