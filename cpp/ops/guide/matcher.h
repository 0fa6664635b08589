// Which tokens a row allows, and where a token takes it. The CPU and the GPU share this code.
//
// To walk a token is to run its bytes through the automaton. Most tokens need no walk: precomputed
// masks answer for stop tokens and for plain tokens in free text, and a bucket whose first byte is
// refused is skipped whole.
#pragma once

#include "ops/guide/guide.h"
#include "ops/guide/plan.h"

namespace jaxkern::guide {

// What becomes of the plain tokens: each is walked, or all that are short enough are allowed, or
// none.
struct Plain {
  enum { kWalked, kAllowed, kMasked } verdict;
  // Unless this is dead, the verdict is a sink's, and this entry leads there. A token that starts
  // with an ASCII byte of another entry is an exception, and is walked.
  uint32_t sink_entry = kDead;

  // Whether a walk may refuse a token that PrecomputedWord has allowed.
  JAXKERN_HD bool AllowsTooMany() const { return verdict == kAllowed && sink_entry != kDead; }
};

// One row with its grammar and vocabulary. `scratch` has room for kMaxDepth frames.
class Matcher {
 public:
  JAXKERN_HD Matcher(const Operands& in, int64_t row, Frame* scratch)
      : tokens_{in.masks.For(row),   in.offsets.For(row), in.text.For(row),
                in.buckets.For(row), in.entries.For(row), in.sizes},
        header_(in.rows[row].header),
        limits_(in.rows[row].limits) {
    const auto fingerprint = Load<Fingerprint>(&in.rows[row].fingerprint);
    const uint64_t slot = Min(header_.slot, in.slots - 1);
    const Table table{in.tables.For(row) + slot * in.table_words, in.table_words - 1};
    table_header_ = table.At<Header>(0);
    const bool same_table = fingerprint == table.At<Fingerprint>(kFingerprint);
    bounds_ = table.At<Bounds>(kBounds);
    info_ = table.InfoOf(header_.state);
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

  // Whether `min_tokens` masks the stop tokens, provided that some other token is allowed.
  JAXKERN_HD bool OwesTokens() const { return active_ && limits_.tokens_owed > 0 && IsComplete(); }

  // The stop tokens of one word of the mask, unless `min_tokens` holds them back.
  JAXKERN_HD uint32_t StopWord(uint32_t word) const {
    return IsComplete() ? tokens_.MaskWord(kStopMask, word) : 0;
  }

  JAXKERN_HD Plain JudgePlain() const {
    if (!IsConstrained() || !(info_.flags & kFreeText) || header_.depth >= kFreeDepth) {
      return {Plain::kWalked};
    }
    if (Fits(header_.need_below + (info_.text_need & ~kHasSink))) return {Plain::kAllowed};
    // Where plain tokens end, or else a state whose plan is no shorter than theirs.
    Cursor end = start_;
    const uint32_t entry = info_.text_need & kHasSink ? start_.EntryFor(kSinkByte) : kDead;
    if (entry != kDead) end.MoveTo(entry >> kPayloadShift);
    const bool is_exact = entry != kDead || info_.flags & kTextLoops;
    if (!is_exact && !(info_.flags & kTextKeepsPlan)) return {Plain::kWalked};
    if ((is_exact && Fits(end.Need())) || PlanFits(end)) return {Plain::kAllowed, entry};
    return {is_exact ? Plain::kMasked : Plain::kWalked, entry};
  }

  // The tokens of one word of the mask that are allowed without a walk, less the stop tokens.
  JAXKERN_HD uint32_t PrecomputedWord(uint32_t word, Plain plain) const {
    if (AllowsAnyToken()) {
      return tokens_.MaskWord(kVocabularyMask, word) & ~tokens_.MaskWord(kStopMask, word);
    }
    if (plain.verdict != Plain::kAllowed) return 0;
    const uint32_t room = Min(info_.Field(kRoomShift), info_.text_count - header_.count);
    return tokens_.MaskWord(kPlainMasks + room, word);
  }

  // False if PrecomputedWord is already right for every token of the bucket.
  JAXKERN_HD bool MustWalk(uint32_t bucket, Plain plain) const {
    if (!IsConstrained() || !Fits(0)) return false;
    if (plain.verdict != Plain::kWalked) {
      if (bucket < kByteBuckets) return IsException(bucket < kSpaceBuckets ? bucket : ' ', plain);
      return bucket == kInStringBucket || !(info_.flags & kQuoted);
    }
    Cursor cursor = start_;
    const uint32_t length = bucket < kSpaceBuckets ? 1 : 2;
    const auto byte_at = [&](uint32_t at) {
      return at + 1 < length ? ' ' : bucket % kSpaceBuckets;
    };
    return bucket < kByteBuckets && Read(cursor, length, byte_at);
  }

  JAXKERN_HD bool Allows(const TokenEntry& entry) const {
    const uint32_t begin = entry.length > kPrefixBytes ? tokens_.TextOf(entry.token).begin : 0;
    const auto byte_at = [&](uint32_t at) -> uint8_t {
      return at < kPrefixBytes ? entry.prefix >> 8 * at : tokens_.Byte(begin + at);
    };
    Cursor cursor = start_;
    return Read(cursor, Min(entry.length, tokens_.sizes.text_bytes), byte_at) && CanFinish(cursor);
  }

  // The same without the buckets, for any token of the vocabulary. Stop and special tokens are left
  // to StopWord and AllowsSpecial.
  JAXKERN_HD bool Allows(uint32_t token, Plain plain) const {
    const Span text = tokens_.TextOf(token);
    const bool is_plain = tokens_.IsPlain(token);
    const bool is_not_in_string = tokens_.InMask(kNotInStringMask, token);
    const bool precomputed =
        PrecomputedWord(token / kTokensPerWord, plain) >> token % kTokensPerWord & 1;
    if (!IsConstrained() || text.begin == text.end) return precomputed;
    if (plain.verdict != Plain::kWalked) {
      if (is_plain && !IsException(tokens_.text[text.begin], plain)) return precomputed;
      if (is_not_in_string && info_.flags & kQuoted) return false;
    }
    Cursor cursor = start_;
    const auto byte_at = [&](uint32_t at) { return tokens_.text[text.begin + at]; };
    return Read(cursor, text.end - text.begin, byte_at) && CanFinish(cursor);
  }

  JAXKERN_HD uint32_t SpecialCount() const {
    return IsConstrained() ? Min(table_header_.special_count, start_.table.last) : 0;
  }

  JAXKERN_HD uint32_t Special(uint32_t index) const {
    return start_.table[table_header_.specials + index];
  }

  // A marker that the vocabulary has no token for is refused.
  JAXKERN_HD bool AllowsSpecial(uint32_t index) const {
    Cursor cursor = start_;
    return Special(index) < tokens_.sizes.tokens &&
           cursor.Step(cursor.EntryFor(kFirstSpecialSymbol + index)) && CanFinish(cursor);
  }

  // Writes what `token` changes to `row`, which is this row or a copy of it. `is_held` says that
  // the row OwesTokens, and that a search has found another token.
  JAXKERN_HD void Advance(const Token& token, bool is_held, Row& row) const {
    if (header_.status != kRunning) return;
    RowLimits limits = limits_;
    limits.steered |= active_ && header_.budget != kNoBudget;
    Cursor cursor = start_;
    if (!token.is_stop && token.in_vocabulary &&
        (IsConstrained() ? Take(cursor, token, limits.reach) : AllowsAnyToken())) {
      JAXKERN_ROLLED
      for (uint32_t level = cursor.kept_depth; level < cursor.depth; ++level) {
        row.frames[level] = cursor.pushed[level];
      }
      JAXKERN_ROLLED
      for (uint32_t level = cursor.depth; level < header_.depth; ++level) row.frames[level] = {};
      // The sum wraps, as a corrupt row's may.
      limits.tokens_left += limits.tokens_left != kNoBudget ? ~0u : 0;
      limits.tokens_owed -= limits.tokens_owed > 0;
      row.header = {
          kRunning,           header_.slot,
          header_.generation, cursor.offset,
          cursor.count,       cursor.need_below,
          cursor.depth,       IsAmple(limits, cursor.depth) ? kNoBudget : limits.tokens_left};
      row.limits = limits;
    } else {
      const bool stops = token.is_stop && active_ && IsComplete() && !is_held;
      row.header.status = stops ? kFinished : kRejected;
      row.limits.steered = limits.steered;
    }
  }

 private:
  // Whether the grammar decides the next token. If not, either any token may come, or only a stop.
  JAXKERN_HD bool IsConstrained() const { return active_ && table_header_.start != 0; }

  JAXKERN_HD bool IsComplete() const { return !IsConstrained() || info_.flags & kAccepting; }

  JAXKERN_HD bool AllowsAnyToken() const { return active_ && !IsConstrained() && Fits(0); }

  JAXKERN_HD bool IsException(uint32_t first_byte, Plain plain) const {
    return plain.sink_entry != kDead && IsPlainAscii(first_byte) &&
           start_.EntryFor(first_byte) != plain.sink_entry;
  }

  // Whether the budget holds one token, then `need` more, then the stop token.
  JAXKERN_HD bool Fits(uint32_t need) const {
    return need < kNever && static_cast<int32_t>(need) + 2 <= header_.budget;
  }

  JAXKERN_HD bool PlanFits(const Cursor& cursor) const {
    return cursor.Need() < kNever && Fits(PlannedTokens(cursor));
  }

  // For a token that the automaton has read to its end. The plans are read only if they must be.
  JAXKERN_HD bool CanFinish(const Cursor& cursor) const {
    return Fits(cursor.Need()) || PlanFits(cursor);
  }

  // Whether the tokens that are left are sure to mask nothing at the next step.
  JAXKERN_HD bool IsAmple(const RowLimits& limits, uint32_t depth) const {
    const uint32_t for_frames = limits.reach != 0 ? depth * bounds_.frame_tokens : 0;
    return static_cast<int32_t>(bounds_.max_need + 2) <= limits.tokens_left ||
           (depth < bounds_.depth_limit && limits.reach < kNever &&
            static_cast<int32_t>(limits.reach + for_frames) <= limits.tokens_left);
  }

  // Lowers `reach`, if it is given, to that of each state on the way.
  template <typename SymbolAt>
  JAXKERN_HD bool Read(Cursor& cursor, uint32_t length, SymbolAt symbol_at,
                       uint32_t* reach = nullptr) const {
    const auto lower_reach = [&] {
      if (!reach) return;
      const StateInfo info = cursor.table.InfoOf(cursor.offset);
      *reach = Min(*reach, info.flags & kFreeText ? kNever : info.text_need);
    };
    JAXKERN_ROLLED
    for (uint32_t at = 0; at < length; ++at) {
      // The moves have a loop of their own. A warp's lanes then take their other steps together,
      // wherever in their tokens those come.
      uint32_t entry;
      JAXKERN_ROLLED
      do {
        entry = cursor.EntryFor(symbol_at(at));
        if (!cursor.OnlyMoves(entry)) break;
        const uint32_t next = entry >> kPayloadShift;
        if (at >= kPrefixBytes && next == cursor.offset) at = SkipRepeats(at, length, symbol_at);
        cursor.MoveTo(next);
        lower_reach();
      } while (++at < length);
      if (at == length) break;
      if (!cursor.Step(entry)) return false;
      lower_reach();
    }
    return true;
  }

  // Most long tokens repeat one byte, and if a step on it changes nothing, neither will the next.
  // Returns the index of a later one in the same stretch.
  template <typename SymbolAt>
  JAXKERN_HD static uint32_t SkipRepeats(uint32_t at, uint32_t length, SymbolAt symbol_at) {
    constexpr uint32_t kAtOnce = 4;  // so that their loads overlap
    const uint32_t symbol = symbol_at(at);
    JAXKERN_ROLLED
    for (; at + kAtOnce < length; at += kAtOnce) {
      uint32_t difference = 0;
      for (uint32_t ahead = 1; ahead <= kAtOnce; ++ahead)
        difference |= symbol_at(at + ahead) ^ symbol;
      if (difference != 0) break;
    }
    return at;
  }

  JAXKERN_HD bool Take(Cursor& cursor, const Token& token, uint32_t& reach) const {
    const uint32_t bytes = token.text.end - token.text.begin;
    uint32_t special = 0;
    if (bytes == 0) {
      JAXKERN_ROLLED
      while (special < SpecialCount() && Special(special) != token.id) ++special;
      if (special == SpecialCount()) return false;
    }
    const auto symbol_at = [&](uint32_t at) {
      return bytes == 0 ? kFirstSpecialSymbol + special : tokens_.text[token.text.begin + at];
    };
    return Read(cursor, bytes == 0 ? 1 : bytes, symbol_at, &reach) && CanFinish(cursor);
  }

  TokenIndex tokens_;
  RowHeader header_;
  RowLimits limits_;
  Header table_header_;
  StateInfo info_;
  Bounds bounds_;
  Cursor start_;
  bool active_;  // running, and its slot still holds the table that it started on
};

}  // namespace jaxkern::guide
