"""Marks the states of a table in which the mask may judge plain tokens by their length alone."""

from collections.abc import Iterable, Iterator

from jaxkern.grammar import _table
from jaxkern.grammar._limits import spend
from jaxkern.grammar._nfa import NFA, UNBOUNDED
from jaxkern.grammar._passes.determinize.items import RESIDUAL_SHIFT, STATE_MASK, Item
from jaxkern.grammar._passes.determinize.states import States
from jaxkern.grammar._passes.distances import NEVER, Distances
from jaxkern.grammar._regular.charset import PLAIN
from jaxkern.grammar._table import GUARD, KIND_MASK, PAYLOAD_SHIFT, POP, PUSH

# The bytes that plain text can hold. PLAIN's bits past ASCII are all set, as these must be.
PLAIN_BYTES = PLAIN & (1 << 256) - 1


class FreeTextMarks:
    def __init__(self, nfa: NFA, distances: Distances, words: list[int], states: States) -> None:
        self._nfa, self._words, self._states = nfa, words, states
        self._length, self._rule_end = distances.length, distances.rule_end
        self._quoted_rules = {self._rule_end[state] for state in nfa.quoted}
        self._region_needs: dict[int, int] = {}
        self._goes_on: dict[int, bool] = {}
        # Kept only where there may be conflicts: each state's entries for plain bytes.
        self._plain_entries: dict[int, list[int]] = {}
        self._conflicted: list[int] = []

    def mark(self, offset: int, item: Item, items: tuple[Item, ...]) -> None:
        """Marks a state for its free-text `item`, if the other items leave that exact."""
        nfa, words, state = self._nfa, self._words, item & STATE_MASK
        room, region, quoted = nfa.free_text[state]
        max_count = nfa.ends[self._rule_end[state]] if state in nfa.counted else UNBOUNDED
        # Another item could take text that this one has no room for, now or once it has ended.
        if len(items) > 1 and not room == max_count == UNBOUNDED:
            return
        if room != UNBOUNDED and self._plain_text_may_follow(region):
            return
        if region not in self._region_needs:
            self._region_needs[region] = max(self._length[s] for s in nfa.regions[region])
        need = self._region_needs[region] + (item >> RESIDUAL_SHIFT)
        if need < NEVER:
            if quoted and len(items) > 1:
                quoted = self._quoted_rules >= {self._rule_end[i & STATE_MASK] for i in items}
            # No plain token is as long as the greatest room that the field holds.
            room_bits = min(room, _table.FIELD_MASK) << _table.ROOM_SHIFT
            words[offset + _table.FLAGS] = _table.FREE_TEXT | _table.QUOTED * quoted | room_bits
            words[offset + _table.TEXT_COUNT] = max_count
            words[offset + _table.TEXT_NEED] = need

    def _plain_text_may_follow(self, region: int) -> bool:
        if region not in self._goes_on:
            nfa = self._nfa
            self._goes_on[region] = any(
                after in nfa.calls or any(symbols & PLAIN_BYTES for symbols, _ in nfa.edges[after])
                for state in nfa.regions[region]
                for target in nfa.epsilons.get(state, ())
                for after in self._states.closure(target)
            )
        return self._goes_on[region]

    def note_plain_entries(self, offset: int, entries: list[int], conflicted: bool) -> None:
        self._plain_entries[offset] = entries
        if conflicted:
            self._conflicted.append(offset)

    def unmark_before_conflicts(self) -> None:
        """Plain text that runs into a conflict may be dropped there, or may need more after it."""
        if not self._conflicted:
            return
        sources: dict[int, list[int]] = {}
        for offset, entries in self._plain_entries.items():
            spend(1 + len(entries))
            for target in self._states_after(entries):
                sources.setdefault(target, []).append(offset)
        pending = self._conflicted
        for offset in pending:
            self._words[offset + _table.FLAGS] &= ~_table.FREE_TEXT
            pending += sources.pop(offset, ())

    def _states_after(self, entries: Iterable[int]) -> Iterator[int]:
        words = self._words
        for entry in entries:
            kind, record = entry & KIND_MASK, entry >> PAYLOAD_SHIFT
            if kind == GUARD:
                value, within, beyond, guard_kind = words[record : record + 4]
                if guard_kind == _table.OPEN_SET:
                    within = value << PAYLOAD_SHIFT | PUSH
                is_test = guard_kind in (_table.COUNT_AT_MOST, _table.NOT_IN_SET)
                yield from self._states_after([within, beyond] if is_test else [within])
            elif kind == PUSH:
                yield words[record + _table.CALLEE]
                first, count = words[record + _table.RETURNS], words[record + _table.RETURN_COUNT]
                yield from words[first + 1 : first + 2 * count : 2]
            elif kind != POP:
                yield record
