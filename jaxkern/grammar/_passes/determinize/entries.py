"""Makes the table's entries: a move, a push or a pop, behind guards where a counter is bounded.

Take two strings that are read together, one with a `maxLength` of 3 and one of 5. The frame has a
single counter. A character leads to both strings while the count is at most 2, to the longer one
while it is at most 4, and then nowhere:

    guard(2, {short, long}, guard(4, {long}, dead))
"""

from collections.abc import Sequence
from itertools import compress
from typing import Any, TypeAlias

from jaxkern.grammar._limits import spend
from jaxkern.grammar._nfa import NFA, UNBOUNDED, Symbols
from jaxkern.grammar._passes.determinize.calls import Calls, Push
from jaxkern.grammar._passes.determinize.exits import Exits
from jaxkern.grammar._passes.determinize.states import STATE_MASK, Item, States
from jaxkern.grammar._passes.distances import Distances
from jaxkern.grammar._passes.emit import TableBuilder
from jaxkern.grammar._regular.charset import partition
from jaxkern.grammar._table import COUNTS, DEAD, GUARD, MOVE, PAYLOAD_SHIFT, POP, PUSH

# All that one symbol leads to: items in the same frame, or pushes.
Targets: TypeAlias = tuple[Item, ...] | tuple[Push, ...]


# The entries that start some calls, which many states share: their number, and their symbols. To
# `Exits` they are one record, whose offset is minus the number and so is no real record's.
PushRow: TypeAlias = tuple[int, Symbols]
NO_PUSHES: PushRow = (0, 0)


class Entries:
    def __init__(
        self,
        nfa: NFA,
        distances: Distances,
        table: TableBuilder,
        exits: Exits,
        states: States,
        calls: Calls,
    ) -> None:
        self._nfa, self._table = nfa, table
        self._exits, self._states, self._calls = exits, states, calls
        self._max_count, self._rule_end = distances.max_count, distances.rule_end
        self._entries: dict[Targets, int] = {}
        self._push_rows: dict[tuple[tuple[Item, int], ...], PushRow] = {}

    def entries_of(self, edges: dict[Symbols, list[Item]]) -> dict[Symbols, int]:
        """The entry for each of some disjoint sets of symbols."""
        known = self._entries.get
        return {
            symbols: known(targets := tuple(items)) or self._entry_of(targets)
            for symbols, items in edges.items()
        }

    def push_row_of(self, calls: tuple[tuple[Item, int], ...]) -> PushRow:
        """`calls` pairs each item to return to with the start of the rule that is called."""
        push_row = self._push_rows.get(calls)
        if push_row is None:
            blocks = partition(
                (symbols, (target, inside))
                for target, rule in calls
                for symbols, inside in self._nfa.edges[rule]
                if self._rule_end[inside] >= 0
            )
            row = tuple([(symbols, self._entry_of(pushes)) for symbols, pushes in blocks])
            number = self._table.number_push_row(row)
            self._states.note_only_rule(-number, [target for target, _ in calls])
            if -number not in self._exits.only_rule:
                self._exits.depend(-number, [entry for _, entry in row])
            symbols = sum(symbols for symbols, _ in row)
            push_row = self._push_rows[calls] = (number, symbols)
        return push_row

    def _entry_of(self, targets: tuple[Any, ...]) -> int:
        entry = self._entries.get(targets)
        if entry is None:
            spend(4 + len(targets))
            items = targets if isinstance(targets[0], int) else [item for item, _ in targets]
            for item in items:
                if self._max_count[item & STATE_MASK] != UNBOUNDED:
                    entry = self._guarded_entry(targets, items)
                    break
            else:
                entry = self._unguarded_entry(targets)
            self._entries[targets] = entry
        return entry

    def _guarded_entry(self, targets: tuple[Any, ...], items: Sequence[Item]) -> int:
        """Each target is allowed only up to the count that leaves room to finish after it."""
        counted, ends = self._nfa.counted, self._nfa.ends
        max_count, rule_end = self._max_count, self._rule_end
        spend(4 + len(targets))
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
            return self._unguarded_entry(targets) | flag
        rest = tuple(compress(targets, [bound > tightest for bound in bounds]))
        beyond = self._entry_of(rest) if rest else DEAD
        if tightest < 0:
            return beyond
        within = self._unguarded_entry(targets) | flag
        offset = self._table.add_guard(tightest, within, beyond)
        self._exits.depend(offset, [within, beyond])
        return offset << PAYLOAD_SHIFT | GUARD

    def _unguarded_entry(self, targets: tuple[Any, ...]) -> int:
        if not isinstance(targets[0], int):
            return self._calls.call_of(targets) << PAYLOAD_SHIFT | PUSH
        # Rules that start together end together, so the first target speaks for all of them.
        if targets[0] & STATE_MASK in self._nfa.ends and targets[0] != self._nfa.end:
            rules = frozenset([item & STATE_MASK for item in targets])
            return self._exits.number(rules) << PAYLOAD_SHIFT | POP
        return self._states.state_of(targets) << PAYLOAD_SHIFT | MOVE
