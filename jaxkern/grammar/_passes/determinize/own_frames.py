"""Makes the guards of the rules that need a frame to themselves: those with a set or a minimum.

What such a rule still needs depends on its frame, so a state's need leaves it out. The push adds it
to the row's need, and each required key or counted unit takes its share off again. For an object
that requires "a" and "b", whose members take 6 bytes each with their commas:

    text        the state's need    the frame's
    {                  0                12
    {"a               -2                12        the key's own share is already spent in part
    {"a"               3                 6
    {"a":1             1                 6

Where such a rule would share its frame, `shared_sets` takes over if it can. If not, a set gives way
to its fallback, and a minimum is unrolled.
"""

from collections.abc import Callable
from typing import cast

from jaxkern.grammar import _table
from jaxkern.grammar._limits import spend
from jaxkern.grammar._nfa import NFA, Symbols
from jaxkern.grammar._passes.determinize.calls import Calls
from jaxkern.grammar._passes.determinize.conflicts import Targets
from jaxkern.grammar._passes.determinize.exits import Exits
from jaxkern.grammar._passes.determinize.items import STATE_MASK, TAG_MASK, Item, Push
from jaxkern.grammar._passes.determinize.set_keys import SetKeys
from jaxkern.grammar._passes.determinize.shared_sets import SharedSets
from jaxkern.grammar._passes.distances import NEVER, Distances
from jaxkern.grammar._passes.emit import TableBuilder
from jaxkern.grammar._table import COUNTS, DEAD, GUARD, PAYLOAD_SHIFT, PUSH


class SharedMinimum(Exception):
    """The rule that starts at `start` has a minimum, and would share its frame."""

    def __init__(self, start: int) -> None:
        self.start = start


class OwnFrames:
    def __init__(self, nfa: NFA, distances: Distances, table: TableBuilder, exits: Exits) -> None:
        self._nfa, self._table = nfa, table
        self._rule_end, self._length = distances.rule_end, distances.length
        self.keys = SetKeys(nfa, distances)
        self.shared = SharedSets(nfa, distances.rule_end, self.keys, table, exits)
        self._sets = self.keys.rules
        self._minimums = {rule.end: rule for rule in nfa.minimums.values()}
        self.warnings: set[str] = set()

    def rules_to_call(self, calls: list[tuple[Item, int]], read: Symbols) -> list[tuple[Item, int]]:
        """The calls of a state whose edges `read` those bytes, with no set where none can be."""
        nfa, rules = self._nfa, {rule for _, rule in calls}
        replaced: dict[int, int] = {}
        for rule in sorted(r for r in rules if r in nfa.sets or r in nfa.minimums):
            if rule in replaced:
                continue
            spend(len(rules))
            first = nfa.first_symbols(rule)
            together = frozenset([other for other in rules if first & nfa.first_symbols(other)])
            if not first & read and not nfa.max_deferred:
                if len(together) == 1:
                    continue
                replaced |= self.shared.branches.variants(together)
            if rule in nfa.minimums:
                raise SharedMinimum(rule)
            if rule not in replaced:
                self.warnings.add(nfa.sets[rule].warning)
                replaced[rule] = nfa.sets[rule].fallback
        if not replaced:
            return calls
        calls = [(to, replaced.get(rule, rule)) for to, rule in calls]
        return [(to, rule) for to, rule in calls if self._rule_end[rule] >= 0]

    def set_entry(self, targets: Targets, entry_of: Callable[[Targets], int]) -> int | None:
        """The guards for a switch or an add among `targets`. None if they have neither."""
        nfa = self._nfa
        for item in targets:
            if not isinstance(item, int):
                return None
            if item & TAG_MASK:
                return self.shared.entry(cast(tuple[Item, ...], targets), entry_of)
            state = item & STATE_MASK
            if state not in nfa.adds and state not in nfa.switches:
                continue
            others = tuple([other for other in targets if other != item])
            if state in nfa.adds:
                key, (target,) = nfa.adds[state], nfa.epsilons[state]
                entry = entry_of((item - state + target, *others))
                share = self.keys.share(self._rule_end[state], key)
                return self._guard(_table.ADD_TO_SET, key, entry, -share)
            entry = entry_of(others) if others else DEAD
            for key, option in reversed(self._options_of(state)):
                chosen = entry_of((item - state + option, *others))
                entry = self._guard(_table.NOT_IN_SET, key, chosen, entry)
            return entry
        return None

    def push_entry(
        self, pushes: list[Push], is_detour: bool, calls: Calls, entry_of: Callable[[Targets], int]
    ) -> int | None:
        """None unless the callee has a set or a minimum."""
        end = self._rule_end[pushes[0][1]]
        if minimum := self._minimums.get(end):
            need = minimum.times * self._length[minimum.unit]
            if need >= NEVER:
                return DEAD
            call = calls.call_of(pushes, [], False)
            return calls.behind_guard(_table.ADD_NEED, call, call << PAYLOAD_SHIFT | PUSH, need)
        rule = self._sets.get(end)
        if rule is None:
            return None
        if any(self._rule_end[inside] != end for _, inside in pushes):
            return self.shared.push_entry(pushes, is_detour, calls)
        need = self.keys.total(end)
        if need >= NEVER:
            return DEAD
        # The set is empty, so a switch is its first option.
        switches = self._nfa.switches
        pushes = [(to, self._options_of(s)[0][1] if s in switches else s) for to, s in pushes]
        entry = calls.opening_of_set(pushes, False, required=len(rule.required), need=need)
        if rule.required:
            alive = tuple([state for state in rule.after_comma if self._rule_end[state] >= 0])
            words = self._table.words
            call = words[(entry >> PAYLOAD_SHIFT) + _table.VALUE]
            words[call + _table.COMMA_ENTRY] = entry_of(alive)
        return entry

    def pop_entry(self, end: int, entry: int) -> int:
        """Puts `entry`, which ends a rule, behind whatever that rule must test first."""
        if rule := self._sets.get(end):
            return self._guard(_table.CLOSE_SET, len(rule.required), entry, 0)
        if minimum := self._minimums.get(end):
            return self._guard(_table.COUNT_AT_MOST, minimum.times - 1, DEAD, entry)
        return entry

    def counting_entry(self, end: int, entry: int) -> int:
        """Lowers the need as `entry` counts towards its rule's minimum."""
        minimum = self._minimums.get(end)
        if minimum is None or not entry & COUNTS:
            return entry
        lowering = self._guard(_table.ADD_NEED, 0, entry, -self._length[minimum.unit])
        return self._guard(_table.COUNT_AT_MOST, minimum.times - 1, lowering, entry)

    def mark_states(self, offsets: dict[tuple[Item, ...], int]) -> None:
        words, in_key = self._table.words, self._nfa.in_required_key
        for items, offset in offsets.items():
            end = self._rule_end[items[0] & STATE_MASK]
            if end in self._sets:
                words[offset + _table.FLAGS] |= _table.HAS_SET
                if items[0] & TAG_MASK:
                    continue  # The call of a shared set has no required keys for a plan to count.
                for key in {in_key[i & STATE_MASK] for i in items if i & STATE_MASK in in_key}:
                    words[offset + _table.FLAGS] |= key + 1 << _table.KEY_SHIFT
                    words[offset + _table.PLAN] = self.keys.share(end, key)

    def _options_of(self, switch: int) -> list[tuple[int, int]]:
        return self.keys.in_order(self._nfa.switches[switch].options)

    def _guard(self, kind: int, value: int, within: int, beyond: int) -> int:
        spend(3)
        return self._table.add_guard(kind, value, within, beyond) << PAYLOAD_SHIFT | GUARD
