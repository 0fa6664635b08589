// Counts the tokens that are sure to complete a text, from the plans that cpu/planner.cc has made.
// jaxkern/_guide/plans.py explains them with an example.
#pragma once

#include "ops/guide/automaton.h"

namespace jaxkern::guide {

// A state's `plan` is one more than its tokens, or 0 if it has none. Above that are the tokens that
// its joined plan saves, and then its exit.
constexpr uint32_t kSavingShift = 14, kExitShift = 16;
constexpr uint32_t kPlanMask = (1 << kSavingShift) - 1, kMaxSaving = 3;
constexpr uint32_t kStopExit = 0xffff;  // the plan completes the text, and pops nothing

// A way to finish every frame of a cursor.
struct Plan {
  uint32_t tokens = kNever;
  uint32_t exit = kStopExit;  // by which it leaves the lowest frame
  uint32_t peak = 0;          // the greatest depth on the way
  bool pops_alone = false;    // its last token is one byte, which the caller's plan may extend
};

// Adds the required members among `missing`, for the set that `call` opened and that ends at
// `depth`.
JAXKERN_HD void AddMembers(const Table& table, uint32_t call, uint64_t missing, uint32_t depth,
                           Plan& plan) {
  const SetInfo info = table.At<SetInfo>(call + kRecordWords);
  missing &= FirstBits(info.required);
  if (missing != 0 && depth + info.height > plan.peak) plan.peak = depth + info.height;
  JAXKERN_ROLLED
  for (uint32_t at = call + 2 * kRecordWords; missing != 0; at += kRecordWords) {
    for (const uint32_t tokens : table.At<KeyTokens>(at).of_keys) {
      plan.tokens += missing & 1 ? Min(tokens, kNever) : 0;
      missing >>= 1;
    }
    plan.tokens = Min(plan.tokens, kNever);
  }
}

// Follows each frame's plan to its exit, and so to the plan of the state that it returns to.
JAXKERN_HD Plan PlanOf(const Cursor& cursor) {
  const Table& table = cursor.table;
  Plan plan{.tokens = 0};
  uint32_t state = cursor.offset;
  JAXKERN_ROLLED
  for (uint32_t depth = cursor.depth;;) {
    const StateInfo info = table.InfoOf(state);
    if ((info.plan & kPlanMask) == 0) return {};
    plan.tokens += (info.plan & kPlanMask) - 1;
    if (plan.pops_alone) plan.tokens -= info.plan >> kSavingShift & kMaxSaving;
    plan.pops_alone = info.flags & (plan.pops_alone ? kJoinedPopsAlone : kPopsAlone);
    plan.exit = info.plan >> kExitShift;
    const uint32_t peak = depth + info.Field(kHeightShift);
    if (peak > plan.peak) plan.peak = peak;
    if (info.flags & kHasSet && depth > 0) {
      uint64_t missing = ~SetIn(cursor.FrameAt(--depth));
      // The state's own plan writes the key that it is in.
      if (const uint32_t key = info.Field(kKeyShift)) {
        missing &= ~(uint64_t{1} << (key - 1) % kSetBits);
      }
      if (missing != 0) {
        if (depth == 0) return {};
        AddMembers(table, cursor.FrameAt(depth - 1).call, missing, depth + 1, plan);
      }
    }
    if (plan.tokens >= kNever) return {};
    if (plan.exit == kStopExit || depth == 0) return plan;
    state = table.StateAfter(table.At<Call>(cursor.FrameAt(--depth).call), plan.exit);
  }
}

// For a cursor that has the whole stack. A plan may take steps that are barred past kFreeDepth.
JAXKERN_HD uint32_t PlannedTokens(const Cursor& cursor) {
  const Plan plan = PlanOf(cursor);
  return plan.exit == kStopExit && plan.peak <= kFreeDepth ? plan.tokens : kNever;
}

}  // namespace jaxkern::guide
