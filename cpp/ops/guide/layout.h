// The layout that the kernels read, under the names that Python gives it. The CPU module exports
// this, and tests/guide/test_layout.py holds it equal to the Python constants.
#pragma once

#include <cstddef>
#include <map>
#include <string>

#include "ops/guide/guide.h"
#include "ops/guide/plan.h"

namespace jaxkern::guide {

using Constants = std::map<std::string, int64_t>;

constexpr int64_t kWordBytes = sizeof(uint32_t);
#define JAXKERN_WORD(Record, field) (offsetof(Record, field) / kWordBytes)

inline Constants TableLayout() {
  constexpr int64_t kInfo = sizeof(State) / kWordBytes;
  return {
      {"START", JAXKERN_WORD(Header, start)},
      {"GENERATION", JAXKERN_WORD(Header, generation)},
      {"SPECIAL_COUNT", JAXKERN_WORD(Header, special_count)},
      {"SPECIALS", JAXKERN_WORD(Header, specials)},
      {"FINGERPRINT", kFingerprint},
      {"FINGERPRINT_WORDS", sizeof(Fingerprint) / kWordBytes},
      {"START_NEED", kStart + JAXKERN_WORD(Start, need)},
      {"START_REACH", kStart + JAXKERN_WORD(Start, reach)},
      {"AMPLE_BUDGET", kStart + JAXKERN_WORD(Start, ample_budget)},
      {"DEPTH_LIMIT", kBounds + JAXKERN_WORD(Bounds, depth_limit)},
      {"FRAME_TOKENS", kBounds + JAXKERN_WORD(Bounds, frame_tokens)},
      {"MAX_NEED", kBounds + JAXKERN_WORD(Bounds, max_need)},
      {"COLUMNS", kColumns},
      {"ROW", JAXKERN_WORD(State, row)},
      {"SYMBOL", JAXKERN_WORD(State, symbol)},
      {"ENTRY", JAXKERN_WORD(State, entry)},
      {"NEED", JAXKERN_WORD(State, need)},
      {"FLAGS", kInfo + JAXKERN_WORD(StateInfo, flags)},
      {"PLAN", kInfo + JAXKERN_WORD(StateInfo, plan)},
      {"TEXT_COUNT", kInfo + JAXKERN_WORD(StateInfo, text_count)},
      {"TEXT_NEED", kInfo + JAXKERN_WORD(StateInfo, text_need)},
      {"ACCEPTING", kAccepting},
      {"QUOTED", kQuoted},
      {"FREE_TEXT", kFreeText},
      {"HAS_SET", kHasSet},
      {"TEXT_KEEPS_PLAN", kTextKeepsPlan},
      {"TEXT_LOOPS", kTextLoops},
      {"POPS_ALONE", kPopsAlone},
      {"SAVING_SHIFT", kSavingShift},
      {"MAX_SAVING", kMaxSaving},
      {"JOINED_POPS_ALONE", kJoinedPopsAlone},
      {"ROOM_SHIFT", kRoomShift},
      {"HEIGHT_SHIFT", kHeightShift},
      {"KEY_SHIFT", kKeyShift},
      {"FIELD_MASK", kFieldMask},
      {"EXIT_SHIFT", kExitShift},
      {"PLAN_MASK", kPlanMask},
      {"STOP_EXIT", kStopExit},
      {"SET_BITS", kSetBits},
      {"COUNT_AT_MOST", kCountAtMost},
      {"NOT_IN_SET", kNotInSet},
      {"ADD_TO_SET", kAddToSet},
      {"OPEN_SET", kOpenSet},
      {"CLOSE_SET", kCloseSet},
      {"ADD_NEED", kAddNeed},
      {"CALLEE", JAXKERN_WORD(Call, callee)},
      {"NEED_AFTER", JAXKERN_WORD(Call, need_after)},
      {"RETURN_COUNT", JAXKERN_WORD(Call, return_count)},
      {"RETURNS", JAXKERN_WORD(Call, returns)},
      {"REQUIRED", kRecordWords + JAXKERN_WORD(SetInfo, required)},
      {"COMMA_ENTRY", kRecordWords + JAXKERN_WORD(SetInfo, comma_entry)},
      {"KEY_HEIGHT", kRecordWords + JAXKERN_WORD(SetInfo, height)},
      {"KEY_TOKENS", 2 * kRecordWords},
      {"VALUE", JAXKERN_WORD(Guard, value)},
      {"GUARD_KIND", JAXKERN_WORD(Guard, kind)},
      {"WITHIN", JAXKERN_WORD(Guard, within)},
      {"BEYOND", JAXKERN_WORD(Guard, beyond)},
      {"MOVE", kMove},
      {"PUSH", kPush},
      {"POP", kPop},
      {"GUARD", kGuard},
      {"KIND_MASK", kKindMask},
      {"COUNTS", kCounts},
      {"PAYLOAD_SHIFT", kPayloadShift},
      {"DEAD", kDead},
  };
}

inline Constants RowLayout() {
  return {
      {"STATUS", JAXKERN_WORD(Row, header.status)},
      {"SLOT", JAXKERN_WORD(Row, header.slot)},
      {"GENERATION", JAXKERN_WORD(Row, header.generation)},
      {"STATE", JAXKERN_WORD(Row, header.state)},
      {"COUNT", JAXKERN_WORD(Row, header.count)},
      {"NEED_BELOW", JAXKERN_WORD(Row, header.need_below)},
      {"DEPTH", JAXKERN_WORD(Row, header.depth)},
      {"BUDGET", JAXKERN_WORD(Row, header.budget)},
      {"TOKENS_LEFT", JAXKERN_WORD(Row, limits.tokens_left)},
      {"REACH", JAXKERN_WORD(Row, limits.reach)},
      {"TOKENS_OWED", JAXKERN_WORD(Row, limits.tokens_owed)},
      {"STEERED", JAXKERN_WORD(Row, limits.steered)},
      {"FINGERPRINT", JAXKERN_WORD(Row, fingerprint)},
      {"FRAMES", JAXKERN_WORD(Row, frames)},
      {"FRAME_WORDS", sizeof(Frame) / kWordBytes},
      {"ROW_WORDS", sizeof(Row) / kWordBytes},
      {"NO_BUDGET", kNoBudget},
  };
}

inline Constants TokenIndexLayout() {
  return {
      {"STOP_MASK", kStopMask},
      {"VOCABULARY_MASK", kVocabularyMask},
      {"NOT_IN_STRING_MASK", kNotInStringMask},
      {"PLAIN_MASKS", kPlainMasks},
      {"SPACE_BUCKETS", kSpaceBuckets},
      {"IN_STRING_BUCKET", kInStringBucket},
      {"NOT_IN_STRING_BUCKET", kNotInStringBucket},
      {"BUCKETS", kBuckets},
      {"PREFIX_BYTES", kPrefixBytes},
      {"RUN_TOKENS", kRunTokens},
      {"ENTRY_TOKEN", JAXKERN_WORD(TokenEntry, token)},
      {"ENTRY_LENGTH", JAXKERN_WORD(TokenEntry, length)},
      {"ENTRY_PREFIX", JAXKERN_WORD(TokenEntry, prefix)},
      {"ENTRY_WORDS", sizeof(TokenEntry) / kWordBytes},
  };
}

#undef JAXKERN_WORD

inline std::map<std::string, Constants> Layout() {
  return {
      {"table", TableLayout()},
      {"row", RowLayout()},
      {"token_index", TokenIndexLayout()},
      {"status",
       {{"RUNNING", kRunning},
        {"FINISHED", kFinished},
        {"REJECTED", kRejected},
        {"STUCK", kStuck}}},
      {"limits",
       {{"FREE_DEPTH", kFreeDepth},
        {"MAX_DEPTH", kMaxDepth},
        {"NEVER", kNever},
        {"FIRST_SPECIAL_SYMBOL", kFirstSpecialSymbol}}},
  };
}

}  // namespace jaxkern::guide
