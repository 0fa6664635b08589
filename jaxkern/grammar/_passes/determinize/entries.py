"""Makes the table's entries: a move, a push or a pop, behind guards where a counter is bounded.

Take two strings that are read together, one with a `maxLength` of 3 and one of 5. The frame has a
single counter. A character leads to both strings while the count is at most 2, to the longer one
while it is at most 4, and then nowhere:

    guard(2, {short, long}, guard(4, {long}, dead))
"""

import dataclasses
from itertools import compress
from typing import cast

from jaxkern.grammar._limits import spend
from jaxkern.grammar._nfa import NFA, UNBOUNDED, Symbols
from jaxkern.grammar._passes.determinize.calls import Calls
from jaxkern.grammar._passes.determinize.conflicts import Resolver, Targets
from jaxkern.grammar._passes.determinize.exits import Exits
from jaxkern.grammar._passes.determinize.items import STATE_MASK, TAG_MASK, Item
from jaxkern.grammar._passes.determinize.own_frames import OwnFrames
from jaxkern.grammar._passes.determinize.states import States
from jaxkern.grammar._passes.distances import NEVER, Distances
from jaxkern.grammar._passes.emit import TableBuilder
from jaxkern.grammar._regular.charset import partition
from jaxkern.grammar._table import (
    COUNT_AT_MOST,
    COUNTS,
    DEAD,
    GUARD,
    MOVE,
    PAYLOAD_SHIFT,
    POP,
    PUSH,
)


@dataclasses.dataclass(slots=True)
class Pushes:
    """The ways to start some calls, which many states share."""

    blocks: dict[Symbols, Targets]
    symbols: Symbols
    returns: list[Item]
    detours: Symbols  # Those whose frames may overestimate the need.
    # The number of their row of entries, once it is made. To `Exits` that row is one record, whose
    # offset is minus the number and so is no real record's.
    row: int = 0


NO_PUSHES = Pushes({}, 0, [], 0)


class Entries:
    def __init__(
        self,
        nfa: NFA,
        distances: Distances,
        table: TableBuilder,
        exits: Exits,
        states: States,
        calls: Calls,
        resolver: Resolver,
        own_frames: OwnFrames | None,
    ) -> None:
        self._own_frames = own_frames
        self._nfa, self._table, self._resolver = nfa, table, resolver
        self._exits, self._states, self._calls = exits, states, calls
        self._max_count, self._rule_end = distances.max_count, distances.rule_end
        self._length = distances.length
        self._special_states = {*nfa.ends, *nfa.adds, *nfa.switches}
        self._special_rules = {nfa.end, *(rule.end for rule in nfa.sets.values())}
        self._special_rules |= {rule.end for rule in nfa.minimums.values()}
        self._entries: dict[Targets, int] = {}
        self._detour_entries: dict[Targets, int] = {}
        self._pushes: dict[tuple[tuple[tuple[Item, int], ...], int], Pushes] = {}

    def entries_of(self, targets: dict[Symbols, Targets]) -> dict[Symbols, int]:
        """The entry for each of some disjoint sets of symbols."""
        known = self._entries.get
        return {on: known(group) or self.entry_of(group) for on, group in targets.items()}

    def pushes_of(self, calls: tuple[tuple[Item, int], ...], need: int) -> Pushes:
        """`calls` pairs each item to return to with the start of the rule that is called.

        `need` is that of the state that makes them.
        """
        length, need_of = self._length, self._resolver.need
        # Only a push that takes at most this many bytes to complete must have an exact need.
        exact_within = NEVER
        # The residuals of a shared set are many, and each would make a copy of the callees.
        if self._nfa.has_rough_needs or calls[0][0] & TAG_MASK:
            exact_within = need if any(need_of(to) + length[r] <= need for to, r in calls) else 0
        pushes = self._pushes.get((calls, exact_within))
        if pushes is None:
            blocks = partition(
                (symbols, (target, inside))
                for target, rule in calls
                for symbols, inside in self._nfa.edges[rule]
                if self._rule_end[inside] >= 0
            )
            detours = sum(
                symbols
                for symbols, group in (blocks if exact_within < NEVER else ())
                if all(need_of(to) + length[inside] >= exact_within for to, inside in group)
            )
            symbols = sum(symbols for symbols, _ in blocks)
            pushes = Pushes(dict(blocks), symbols, [to for to, _ in calls], detours)
            self._pushes[calls, exact_within] = pushes
        return pushes

    def push_entries(self, pushes: Pushes) -> dict[Symbols, int]:
        blocks = pushes.blocks.items()
        return {on: self.entry_of(group, bool(on & pushes.detours)) for on, group in blocks}

    def push_row_of(self, pushes: Pushes) -> int:
        if not pushes.row:
            entries = self.push_entries(pushes)
            pushes.row = self._table.number_push_row(tuple(entries.items()))
            self._states.note_only_rule(-pushes.row, pushes.returns)
            if -pushes.row not in self._exits.only_rule:
                self._exits.depend(-pushes.row, list(entries.values()))
        return pushes.row

    def entry_of(self, targets: Targets, is_detour: bool = False) -> int:
        entries = self._detour_entries if is_detour else self._entries
        entry = entries.get(targets)
        if entry is not None:
            return entry
        max_count, is_bounded = self._max_count, False
        for target in targets:
            item = target if isinstance(target, int) else target[0]
            is_bounded |= max_count[item & STATE_MASK] != UNBOUNDED
        entry = None if is_bounded else self._plain_entry(targets)
        if entry is None and self._own_frames:
            entry = self._own_frames.set_entry(targets, self.entry_of)
        if entry is None and is_bounded:
            entry = self._guarded_entry(targets)
        elif entry is None:
            entry = self._unguarded_entry(targets, is_detour)
        entries[targets] = entry
        return entry

    def _plain_entry(self, targets: Targets) -> int | None:
        """Most entries just move, or enter one rule that has no set or minimum. None for others."""
        first, deferral = targets[0], self._states.deferral
        if deferral and (
            len(targets) > 1 or not isinstance(first, int) or deferral.is_stacked(first)
        ):
            return None
        if isinstance(first, int):
            for item in targets:
                if not isinstance(item, int) or item & STATE_MASK in self._special_states:
                    return None
            items = cast("tuple[Item, ...]", targets)
            if (
                first & TAG_MASK
                and self._own_frames
                and not self._own_frames.shared.keeps_context(items)
            ):
                return None
            spend(4 + len(targets))
            return self._states.state_of(items) << PAYLOAD_SHIFT | MOVE
        returns = [push[0] for push in targets if not isinstance(push, int) and push[1] == first[1]]
        if len(returns) < len(targets) or self._rule_end[first[1]] in self._special_rules:
            return None
        call = self._calls.call_of_one_rule(tuple(returns), first[1])
        return None if call is None else call << PAYLOAD_SHIFT | PUSH

    def _guarded_entry(self, targets: Targets) -> int:
        """Each target is allowed only up to the count that leaves room to finish after it."""
        counted, ends = self._nfa.counted, self._nfa.ends
        max_count, rule_end = self._max_count, self._rule_end
        spend(8 + 2 * len(targets))
        items = [target if isinstance(target, int) else target[0] for target in targets]
        bounds = []
        flag = 0
        for item in items:
            state = item & STATE_MASK
            bound = max_count[state]
            if state in counted:
                bound -= 1
                flag = COUNTS
            bounds.append(UNBOUNDED if bound == ends[rule_end[state]] else bound)
        tightest = min(bounds)
        if tightest == UNBOUNDED:
            return (self._plain_entry(targets) or self._unguarded_entry(targets)) | flag
        rest = tuple(compress(targets, [bound > tightest for bound in bounds]))
        beyond = self.entry_of(rest) if rest else DEAD
        if tightest < 0:
            return beyond
        within = (self._plain_entry(targets) or self._unguarded_entry(targets)) | flag
        if self._own_frames:
            within = self._own_frames.counting_entry(rule_end[items[0] & STATE_MASK], within)
        offset = self._table.add_guard(COUNT_AT_MOST, tightest, within, beyond)
        self._exits.depend(offset, [within, beyond])
        return offset << PAYLOAD_SHIFT | GUARD

    def _unguarded_entry(self, targets: Targets, is_detour: bool = False) -> int:
        spend(4 + len(targets))
        pushes, pops, moves, carried = self._resolver.resolve(targets)
        own = self._own_frames
        if pushes:
            entry = own.push_entry(pushes, is_detour, self._calls, self.entry_of) if own else None
            if entry is not None:
                return entry
            return self._calls.call_of(pushes, carried, is_detour) << PAYLOAD_SHIFT | PUSH
        if pops:
            rules = frozenset([item & STATE_MASK for item in pops])
            entry = self._exits.number((rules, frozenset(carried))) << PAYLOAD_SHIFT | POP
            return own.pop_entry(min(rules), entry) if own else entry
        return self._states.state_of(moves + carried) << PAYLOAD_SHIFT | MOVE
