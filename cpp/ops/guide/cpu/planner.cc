// States are planned in order of their need in bytes. A plan is one token, and then the plans of
// the states that the token leads to, which have been made already. So every plan can be carried
// out, however few tokens the search tries: trying more only makes plans shorter.
#include "ops/guide/cpu/planner.h"

#include <cstddef>
#include <functional>
#include <tuple>
#include <utility>

#include "ops/guide/cpu/reach.h"
#include "ops/guide/plan.h"
#include "ops/guide/token_index.h"

namespace jaxkern::guide {
namespace {

// How many bytes a search may try past those that start a token: first along shortest completions,
// and then on detours. The start state decides the least budget, so it gets more.
constexpr int kShortestSteps = 256, kDetourSteps = 32, kStartSteps = 1 << 14;
// Where more bytes than this may come, as in a string, a detour is only more to write.
constexpr size_t kMaxDetourBytes = 64;
constexpr uint32_t kTokenFrames = 8;  // the most that a planned token opens
constexpr uint32_t kFirstLeadByte = 0xc2, kLastLeadByte = 0xf4;  // of UTF-8

// A cursor that starts in a frame of which nothing is known, with frames of its own for the rest.
struct Walk {
  Cursor cursor;
  Frame frames[kTokenFrames + 2];
  uint32_t base;  // the depth of the first frame: 1 if it has a set, and else 0
  uint32_t peak = 0;

  Walk(Table table, const Survey::Node& node)
      : base((table.InfoOf(node.offset).flags & kHasSet) != 0) {
    cursor = {table, nullptr, frames, node.offset, table.At<State>(node.offset), node.max_count,
              0,     base,    0};
    // Only the key in hand is missing, so a plan that leaves it unwritten comes to nothing.
    const uint32_t key = table.InfoOf(node.offset).Field(kKeyShift);
    frames[0] = FrameOf(key ? ~(uint64_t{1} << (key - 1)) : ~uint64_t{0});
  }

  Walk(const Walk& other) : cursor(other.cursor), base(other.base), peak(other.peak) {
    std::copy_n(other.frames, cursor.depth, frames);
    cursor.pushed = frames;
  }
};

// Ties go to a plan whose last token its caller may extend.
bool IsBetter(const Plan& a, const Plan& b) {
  return std::tuple(a.tokens, !a.pops_alone) < std::tuple(b.tokens, !b.pops_alone);
}

// Finds the best token to come next. The `tokens` of its result are those after that one.
class Search {
 public:
  Search(const Survey& survey, TokenTrie trie) : survey_(survey), trie_(trie) {}

  // Tries the tokens that start with the bytes of `prefix`, which `walk` has read.
  Plan From(const Walk& walk, const TrieNode& prefix, int detour_steps) {
    if (prefix.is_token) Land(walk);
    steps_ = kShortestSteps;
    Extend(walk, prefix);
    if (&prefix == &trie_.nodes[0]) TrySpecialTokens(walk);
    // Of all the exits, only that of a shortest completion is known to be cheap for the caller.
    if (best_.tokens == kNever) return pop_;
    if (best_.tokens > 0 && has_skipped_) {
      may_detour_ = true;
      steps_ = detour_steps;
      Extend(walk, prefix);
    }
    return best_;
  }

 private:
  void Extend(const Walk& walk, const TrieNode& node) {
    const State& state = walk.cursor.state;
    const std::vector<uint8_t>& bytes = survey_.NodeAt(walk.cursor.offset).row->bytes;
    const bool is_root = &node == &trie_.nodes[0];
    const bool may_detour = may_detour_ && bytes.size() <= kMaxDetourBytes;
    const auto try_child = [&](const TrieNode& child) {
      const uint32_t entry = walk.cursor.EntryFor(child.byte);
      if (entry == kDead || (steps_ <= 0 && (!is_root || may_detour_))) return;
      Walk next = walk;
      if (!Take(next, entry, is_root ? child.byte : Survey::kNoByte, child.is_token)) return;
      if (static_cast<int32_t>(next.cursor.Need() - walk.cursor.Need()) >= 0 && !may_detour) {
        has_skipped_ |= bytes.size() <= kMaxDetourBytes;
        return;
      }
      --steps_;
      if (child.is_token) Land(next);
      if (child.child_count > 0) Extend(next, child);
    };
    if (node.child_count <= bytes.size() + 1) {
      for (const TrieNode& child : trie_.Children(node)) try_child(child);
      return;
    }
    if (const TrieNode* child = trie_.Child(node, state.symbol)) try_child(*child);
    for (const uint8_t byte : bytes) {
      const TrieNode* child = byte == state.symbol ? nullptr : trie_.Child(node, byte);
      if (child) try_child(*child);
    }
  }

  void TrySpecialTokens(const Walk& walk) {
    const Table& table = walk.cursor.table;
    const Header header = table.At<Header>(0);
    for (uint32_t index = 0; index < header.special_count; ++index) {
      const uint32_t symbol = kFirstSpecialSymbol + index, entry = walk.cursor.EntryFor(symbol);
      if (entry == kDead || static_cast<int32_t>(table[header.specials + index]) < 0) continue;
      Walk next = walk;
      if (Take(next, entry, symbol, true)) Land(next);
    }
  }

  // Takes `entry` if every row in the walk's position would, and stays in the first frame or above.
  // `first_symbol` is the entry's, if that starts the token.
  bool Take(Walk& walk, uint32_t entry, int first_symbol, bool ends_token) {
    Cursor& cursor = walk.cursor;
    const bool in_first_frame = cursor.depth == walk.base;
    if (cursor.depth > kTokenFrames) return false;
    while ((entry & kKindMask) == kGuard) {
      const Guard guard = cursor.table.At<Guard>(entry >> kPayloadShift);
      if (guard.kind == kCountAtMost && cursor.count > guard.value) return false;
      if (guard.kind == kNotInSet && in_first_frame) return false;
      // A required key may be missing, and a comma would then have to take this token's place.
      if (guard.kind == kCloseSet && in_first_frame && guard.value > 0 && first_symbol < 0) {
        return false;
      }
      entry = cursor.Pass(guard);
    }
    if (in_first_frame && (entry & kKindMask) == kPop) {
      if (ends_token) Leave(walk, entry >> kPayloadShift, first_symbol);
      return false;
    }
    const bool is_alive = cursor.Follow(entry);
    walk.peak = std::max(walk.peak, cursor.depth);
    return is_alive;
  }

  // Considers a token that ends by popping the first frame.
  void Leave(const Walk& walk, uint32_t exit, int first_symbol) {
    if (exit >= kStopExit) return;
    const bool is_alone = first_symbol >= 0 && first_symbol == survey_.PopByte(exit);
    const Plan plan{0, exit, walk.peak, is_alone};
    // A state that needs more than a byte may have a way on that is shorter for the caller.
    const uint32_t known = walk.cursor.table.InfoOf(walk.cursor.offset).plan;
    if (known ? known >> kExitShift == exit : walk.cursor.state.need <= 1) {
      Consider(plan);
    } else if (first_symbol >= 0 && IsBetter(plan, pop_)) {
      pop_ = plan;
    }
  }

  void Land(const Walk& walk) {
    Plan plan = PlanOf(walk.cursor);
    plan.peak = std::max(plan.peak, walk.peak);
    Consider(plan);
  }

  void Consider(const Plan& plan) {
    if (plan.tokens + 2 > kPlanMask || plan.peak > kFreeDepth) return;
    if (IsBetter(plan, best_) && (!may_detour_ || plan.exit == best_.exit)) best_ = plan;
  }

  const Survey& survey_;
  TokenTrie trie_;
  Plan best_, pop_;  // `pop_` is the last resort
  int steps_ = 0;
  bool may_detour_ = false, has_skipped_ = false;
};

class Planner {
  using Predicate = std::function<bool(uint32_t)>;

 public:
  Planner(std::span<uint32_t> words, TokenTrie trie)
      : words_(words.data()),
        table_{words.data(), static_cast<uint32_t>(words.size() - 1)},
        trie_(trie),
        survey_(table_) {}

  void Run() {
    // A need, whether it is that of a set's required keys, and the index of a node or a call.
    std::vector<std::tuple<int32_t, bool, uint32_t>> tasks;
    for (uint32_t index = 0; index < survey_.nodes().size(); ++index) {
      const uint32_t offset = survey_.nodes()[index].offset;
      const int32_t need = table_.At<State>(offset).need + std::exchange(PlanWord(offset), 0);
      if (need < static_cast<int32_t>(kNever)) tasks.emplace_back(need, false, index);
    }
    for (uint32_t index = 0; index < survey_.calls().size(); ++index) {
      const Survey::CallSite& site = survey_.calls()[index];
      if (site.opens_set) tasks.emplace_back(site.opening_need, true, index);
    }
    std::sort(tasks.begin(), tasks.end());
    for (const auto& [need, is_set, index] : tasks) {
      is_set ? PlanKeys(survey_.calls()[index]) : PlanState(survey_.nodes()[index]);
    }
    for (const Survey::Node& node : survey_.nodes()) MarkSink(node.offset);
    WriteBounds();
  }

 private:
  // A field of the record that follows a state or a call.
  uint32_t& InfoWord(uint32_t offset, size_t field) {
    return words_[offset + kRecordWords + field / sizeof(uint32_t)];
  }
  uint32_t& PlanWord(uint32_t state) { return InfoWord(state, offsetof(StateInfo, plan)); }

  void WriteBounds() {
    const auto [reaches, bounds] = FindReaches(table_, survey_, trie_.repeats);
    for (uint32_t index = 0; index < reaches.size(); ++index) {
      const uint32_t state = survey_.nodes()[index].offset;
      if (table_.InfoOf(state).flags & kFreeText) continue;
      InfoWord(state, offsetof(StateInfo, text_need)) = reaches[index];
    }
    const Walk walk(table_, survey_.nodes()[0]);
    const Cursor& first = walk.cursor;
    const uint32_t by_tokens = reaches[0] < kNever ? reaches[0] : ~0u;
    const Start start{Min(first.Need(), PlannedTokens(first)), reaches[0],
                      Min(bounds.max_need + 2, by_tokens)};
    // Field by field, since padding would make equal tables differ.
    std::ranges::copy(std::array{bounds.max_need, bounds.depth_limit, bounds.frame_tokens},
                      words_ + kBounds);
    std::ranges::copy(std::array{start.need, start.reach, start.ample_budget}, words_ + kStart);
  }

  void PlanState(const Survey::Node& node) {
    uint32_t& flags = InfoWord(node.offset, offsetof(StateInfo, flags));
    const Walk walk(table_, node);
    Plan plan{.tokens = 0};
    if (!(flags & kAccepting)) {
      const int steps = &node == &survey_.nodes()[0] ? kStartSteps : kDetourSteps;
      plan = Search(survey_, trie_).From(walk, trie_.nodes[0], steps);
      if (plan.tokens++ == kNever) return;
    }
    const auto height = [&](uint32_t peak) { return std::max(peak, walk.base) - walk.base; };
    PlanWord(node.offset) = (plan.tokens + 1) | plan.exit << kExitShift;
    flags |= (plan.pops_alone ? kPopsAlone | kJoinedPopsAlone : 0) | height(plan.peak)
                                                                         << kHeightShift;

    // The token that returns to this state may go on into its frame, as `":` does after a key.
    const TrieNode* popped =
        node.pop_byte >= 0 ? trie_.Child(trie_.nodes[0], node.pop_byte) : nullptr;
    if (popped && plan.tokens > 0) {
      const Plan joined = Search(survey_, trie_).From(walk, *popped, kDetourSteps);
      if (joined.tokens < plan.tokens && joined.exit == plan.exit) {
        flags &= ~(kJoinedPopsAlone | kFieldMask << kHeightShift);
        PlanWord(node.offset) |= Min(plan.tokens - joined.tokens, kMaxSaving) << kSavingShift;
        flags |= (joined.pops_alone ? kJoinedPopsAlone : 0) |
                 height(std::max(plan.peak, joined.peak)) << kHeightShift;
      }
    }
    if (!(flags & kFreeText)) return;
    if (TextLeadsTo(node.offset, [&](uint32_t next) { return next == node.offset; })) {
      flags |= kTextLoops | kTextKeepsPlan;
    } else if (TextLeadsTo(node.offset,
                           [&](uint32_t next) { return IsNoLonger(next, node.offset); })) {
      flags |= kTextKeepsPlan;
    }
  }

  // Counts each required key's tokens, from the comma before it to the end of its value.
  void PlanKeys(const Survey::CallSite& site) {
    const SetInfo info = table_.At<SetInfo>(site.offset + kRecordWords);
    const TrieNode* comma = trie_.Child(trie_.nodes[0], ',');
    for (uint32_t key = 0; comma && key < info.required; ++key) {
      // Required keys come first, so the comma leads to this one if no other is missing before it.
      Walk walk(table_, survey_.nodes()[site.callee]);
      walk.frames[0] = FrameOf(~(uint64_t{1} << key));
      uint32_t entry = info.comma_entry;
      bool is_sure = true;
      while ((entry & kKindMask) == kGuard) {
        const Guard guard = table_.At<Guard>(entry >> kPayloadShift);
        is_sure &= guard.kind != kCountAtMost;
        entry = walk.cursor.Pass(guard);
      }
      if (!is_sure || !walk.cursor.Follow(entry)) continue;
      walk.cursor.count = survey_.NodeAt(walk.cursor.offset).max_count;
      // The comma's token is not counted, and the closing brace's is, which evens out.
      const Plan plan = Search(survey_, trie_).From(walk, *comma, kDetourSteps);
      words_[site.offset + 2 * kRecordWords + key] = plan.tokens;
      uint32_t& height = InfoWord(site.offset, offsetof(SetInfo, height));
      height = std::max(height, std::max(plan.peak, walk.base) - walk.base);
    }
  }

  // An accepting state is left out, since the search for `min_tokens` trusts the precomputed mask.
  void MarkSink(uint32_t state) {
    if ((table_.InfoOf(state).flags & (kFreeText | kTextLoops | kAccepting)) != kFreeText) return;
    const uint32_t entry = EntryAt(state, kSinkByte), sink = entry >> kPayloadShift;
    if (entry != kDead && (entry & kKindMask) == kMove && table_.InfoOf(sink).flags & kTextLoops &&
        TextLeadsTo(state, [&](uint32_t next) { return next == sink; }, kFirstLeadByte)) {
      InfoWord(state, offsetof(StateInfo, text_need)) |= kHasSink;
    }
  }

  // Whether each plain character whose first byte is `least` or more leads from `state` to one that
  // `is_wanted`, if it is not dead.
  bool TextLeadsTo(uint32_t state, const Predicate& is_wanted, uint32_t least = 0) const {
    for (uint32_t byte = least, previous = kDead; byte <= kLastLeadByte; ++byte) {
      if (byte < kFirstLeadByte && !IsPlainAscii(byte)) continue;
      const uint32_t entry = EntryAt(state, byte);
      const int tail = (byte >= 0xc2) + (byte >= 0xe0) + (byte >= 0xf0);
      const bool is_new = entry != previous || byte == 0xc2 || byte == 0xe0 || byte == 0xf0;
      if (is_new && !LeadsTo(is_wanted, entry, 0, tail)) return false;
      previous = entry;
    }
    return true;
  }

  // The same for the characters that take `entry`, under `call` if any, and then `tail` more bytes.
  bool LeadsTo(const Predicate& is_wanted, uint32_t entry, uint32_t call, int tail) const {
    if (entry == kDead) return true;
    uint32_t next = entry >> kPayloadShift;
    if ((entry & kKindMask) == kGuard) {
      const Guard guard = table_.At<Guard>(next);
      return guard.kind == kCountAtMost && LeadsTo(is_wanted, guard.within, call, tail) &&
             LeadsTo(is_wanted, guard.beyond, call, tail);
    }
    if ((entry & kKindMask) == kPush) {
      if (call) return false;
      call = std::exchange(next, table_.At<Call>(next).callee);
    } else if ((entry & kKindMask) == kPop) {
      if (!call) return false;
      next = table_.StateAfter(table_.At<Call>(std::exchange(call, 0)), next);
    }
    if (tail == 0) return !call && is_wanted(next);
    for (uint32_t byte = 0x80, previous = kDead; byte < 0xc0; ++byte) {
      entry = EntryAt(next, byte);
      if (entry != previous && !LeadsTo(is_wanted, entry, call, tail - 1)) return false;
      previous = entry;
    }
    return true;
  }

  // Whether the plan of `state`, and of all that plain text leads to, is no longer than `origin`'s.
  bool IsNoLonger(uint32_t state, uint32_t origin) const {
    if (state == origin) return true;
    const StateInfo a = table_.InfoOf(state), b = table_.InfoOf(origin);
    return a.flags & kTextKeepsPlan && a.plan >> kExitShift == b.plan >> kExitShift &&
           (a.plan & kPlanMask) <= (b.plan & kPlanMask) &&
           (a.flags & kPopsAlone) == (b.flags & kPopsAlone) &&
           a.Field(kHeightShift) <= b.Field(kHeightShift) &&
           a.Field(kKeyShift) == b.Field(kKeyShift);
  }

  uint32_t EntryAt(uint32_t state, uint32_t symbol) const {
    return Cursor{table_, nullptr, nullptr, state, table_.At<State>(state), 0, 0, 0, 0}.EntryFor(
        symbol);
  }

  uint32_t* words_;
  Table table_;
  TokenTrie trie_;
  Survey survey_;
};

}  // namespace

void PlanTable(std::span<uint32_t> table, TokenTrie trie) { Planner(table, trie).Run(); }

}  // namespace jaxkern::guide
