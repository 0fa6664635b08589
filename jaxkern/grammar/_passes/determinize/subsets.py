"""The subset construction's worklist: expands each state of the table until no new one appears."""

from collections.abc import Callable
from itertools import chain
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from jaxkern.grammar import _table
from jaxkern.grammar._limits import LimitError, spend
from jaxkern.grammar._nfa import NFA, Symbols
from jaxkern.grammar._passes.determinize.calls import Calls
from jaxkern.grammar._passes.determinize.conflicts import Conflicts, OnConflict, Resolver, Targets
from jaxkern.grammar._passes.determinize.deferral import Deferral
from jaxkern.grammar._passes.determinize.entries import NO_PUSHES, Entries, Pushes
from jaxkern.grammar._passes.determinize.exits import Exits
from jaxkern.grammar._passes.determinize.free_text import PLAIN_BYTES, FreeTextMarks
from jaxkern.grammar._passes.determinize.items import RESIDUAL_SHIFT, STATE_MASK, TAG_MASK, Item
from jaxkern.grammar._passes.determinize.own_frames import OwnFrames
from jaxkern.grammar._passes.determinize.states import States
from jaxkern.grammar._passes.determinize.tries import Split, Tries
from jaxkern.grammar._passes.distances import NEVER, Distances
from jaxkern.grammar._passes.emit import Row, TableBuilder
from jaxkern.grammar._regular.charset import partition
from jaxkern.grammar._table import PAYLOAD_SHIFT, Table


class Determinized(NamedTuple):
    table: Table
    states: npt.NDArray[np.int32]  # The offset of each.
    conflicts: Conflicts
    has_detours: bool  # Whether `NFA.has_rough_needs` made a difference.
    dropped_rules: set[int]  # See `Deferral.dropped`.
    warnings: set[str]  # Those of the sets that gave way to their fallbacks.


def determinize(nfa: NFA, distances: Distances, on_conflict: OnConflict) -> Determinized:
    """NFA states whose `rule_end` is negative are dropped as dead ends."""
    construction = _SubsetConstruction(nfa, distances, on_conflict)
    try:
        construction.explore()
        return construction.finish()
    except LimitError as error:
        # The state in hand may be innocent, so this names the place that made the most states.
        made = [item & STATE_MASK for items in construction.states.offsets for item in items[:8]]
        raise error.at(nfa.commonest_place(s for s in made if s < len(nfa.edges))) from None


def check_overlap(nfa: NFA, distances: Distances, boundary: int) -> None:
    """Raises `Conflict` if the union of two NFAs has one, given that neither has one alone.

    The second NFA's states start at `boundary`. Only sets with states of both are explored.
    """

    # Lengths cause no conflicts. Without them there are no residuals, and so fewer sets.
    distances = distances._replace(length=[0] * len(distances.length))
    _SubsetConstruction(
        nfa, distances, OnConflict.RAISE, lambda items: items[0] < boundary <= items[-1]
    ).explore()


class _Rest(NamedTuple):
    """What a state of a trie does with any byte but its letter."""

    row: Row
    entries: list[int]
    read: Symbols
    calls: tuple[tuple[Item, int], ...]


class _SubsetConstruction:
    def __init__(
        self,
        nfa: NFA,
        distances: Distances,
        on_conflict: OnConflict,
        is_wanted: Callable[[tuple[Item, ...]], bool] | None = None,
    ) -> None:
        self.deferral = deferral = Deferral(nfa, distances) if nfa.max_deferred else None
        if deferral:
            nfa, distances = deferral.nfa, deferral.distances
        self.nfa = nfa
        self.may_conflict = on_conflict is not OnConflict.RAISE or bool(deferral)
        self.table = TableBuilder(nfa.special_tokens)
        self.exits = Exits(nfa.end)
        self.own_frames = None
        if nfa.sets or nfa.minimums:
            self.own_frames = OwnFrames(nfa, distances, self.table, self.exits)
            if not deferral:  # That adds to the lengths as it goes, and allows no sets.
                distances = distances._replace(length=self.own_frames.keys.lengths)
        self.length, self.rule_end = distances.length, distances.rule_end
        self.states = States(nfa, distances, self.table, self.exits, deferral, is_wanted)
        self.calls = Calls(distances, self.table, self.exits, self.states)
        self.resolver = Resolver(nfa, distances, on_conflict, deferral)
        self.entries = Entries(
            nfa,
            distances,
            self.table,
            self.exits,
            self.states,
            self.calls,
            self.resolver,
            self.own_frames,
        )
        self.free_text = FreeTextMarks(nfa, distances, self.table.words, self.states)
        is_json = nfa.quoted and not (self.may_conflict or nfa.markers_win)
        self.tries = Tries(nfa, distances) if is_json else None
        self.rests: dict[tuple[Item, ...], _Rest] = {}

    def explore(self) -> None:
        states = self.states
        self.table.words[_table.START] = states.state_of([self.nfa.start])
        while states.unexpanded:
            while states.unexpanded:
                offset, items, states.residual_depth = states.unexpanded.pop()
                split = self.tries.split(items) if self.tries else None
                if not (split and self.expand_split(offset, items, split)):
                    self.expand(offset, items)
            self.calls.add_new_returns()

    def finish(self) -> Determinized:
        self.calls.write_returns()
        self.free_text.unmark_before_conflicts()
        if self.own_frames:
            self.own_frames.mark_states(self.states.offsets)
        states = np.array(self.table.states, np.int32)
        return Determinized(
            self.table.pack(),
            states,
            self.resolver.found,
            self.calls.has_detours,
            self.deferral.dropped if self.deferral else set(),
            self.own_frames.warnings if self.own_frames else set(),
        )

    def expand(self, offset: int, items: tuple[Item, ...]) -> None:
        """Fills in a state's record and its transitions, which may find new states."""
        nfa, rule_end = self.nfa, self.rule_end
        edges: dict[Symbols, list[Item]] = {}
        calls: list[tuple[Item, int]] = []
        read = overlap = visited = 0
        marker_ends = self.marker_ends(items) if nfa.markers_win else 0
        for item in items:
            state = item & STATE_MASK
            residual_bits = item - state
            visited += len(nfa.edges[state])
            for symbols, target in nfa.edges[state]:
                if rule_end[target] < 0:
                    continue
                if marker_ends and symbols & marker_ends and self.gives_way(state, target):
                    symbols &= ~marker_ends
                    if not symbols:
                        continue
                if symbols in edges:
                    edges[symbols].append(residual_bits + target)
                else:
                    edges[symbols] = [residual_bits + target]
                    overlap |= read & symbols
                    read |= symbols
            if state in nfa.calls:
                visited += len(nfa.calls[state])
                for rule, target in nfa.calls[state]:
                    if rule_end[rule] >= 0 and rule_end[target] >= 0:
                        calls.append((residual_bits + target, rule))
        need = self.describe(offset, items)
        spend(8 + 2 * len(items) + len(calls) + 2 * len(edges) + visited // 4)

        if overlap:
            edges = {block: [*chain(*groups)] for block, groups in partition(edges.items())}
            spend(sum(map(len, edges.values())) // 16)
        if calls and self.own_frames:
            calls = self.own_frames.rules_to_call(calls, read)
        pushes = self.entries.pushes_of(tuple(calls), need) if calls else NO_PUSHES
        if read & pushes.symbols:
            targets = self.merged(pushes, edges, need)
            pushes = NO_PUSHES
        else:
            targets = {symbols: tuple(items) for symbols, items in edges.items()}
        entries = self.entries.entries_of(targets)
        if self.own_frames and items[0] & TAG_MASK:
            self.own_frames.shared.spend_on_paths(entries.values())
        push_row = self.entries.push_row_of(pushes) if pushes.symbols else 0
        if self.may_conflict:
            every_entry = entries | self.entries.push_entries(pushes)
            self.note_plain_entries(offset, targets, every_entry, bool(marker_ends & PLAIN_BYTES))
        if offset not in self.exits.only_rule:
            self.exits.depend(offset, [*entries.values(), -push_row << PAYLOAD_SHIFT])
        self.table.set_transitions(offset, entries, push_row)

    def expand_split(self, offset: int, items: tuple[Item, ...], split: Split) -> bool:
        """As `expand`, for a state of a trie. False if some byte both pushes and is just read."""
        rest = self.rests.get(split.rests) or self.rest_of(split.rests)
        need = self.describe(offset, items)
        pushes = self.entries.pushes_of(rest.calls, need) if rest.calls else NO_PUSHES
        if rest.read & pushes.symbols:
            return False
        spend(12 + 2 * len(items))
        entry = self.states.offset_of(split.targets) << PAYLOAD_SHIFT | _table.MOVE
        words = self.table.words
        push_row = self.entries.push_row_of(pushes) if pushes.symbols else 0
        if offset not in self.exits.only_rule:
            self.exits.depend(offset, [entry, *rest.entries, -push_row << PAYLOAD_SHIFT])
        if self.own_frames and items[0] & TAG_MASK:
            self.own_frames.shared.spend_on_paths(rest.entries)
        words[offset + _table.SYMBOL] = split.letter.bit_length() - 1
        words[offset + _table.ENTRY] = entry
        self.table.set_row(offset, rest.row, push_row)
        return True

    def rest_of(self, rests: tuple[Item, ...]) -> _Rest:
        assert self.tries
        rule_end, edges, calls = self.rule_end, [], []
        for item in rests:
            bits, (own_edges, own_calls) = item & ~STATE_MASK, self.tries.rests[item & STATE_MASK]
            edges += [(on, bits + to) for on, to in own_edges if rule_end[to] >= 0]
            calls += [(bits + to, r) for r, to in own_calls if min(rule_end[r], rule_end[to]) >= 0]
        spend(4 + 2 * len(edges) + len(calls))
        targets: dict[Symbols, Targets] = dict(partition(edges))
        read = sum(targets)
        if calls and self.own_frames:
            calls = self.own_frames.rules_to_call(calls, read)
        entries = self.entries.entries_of(targets)
        self.rests[rests] = _Rest((*entries.items(),), [*entries.values()], read, (*calls,))
        return self.rests[rests]

    def describe(self, offset: int, items: tuple[Item, ...]) -> int:
        """Writes a state's need, which it returns, and its flags."""
        nfa, words, length, need = self.nfa, self.table.words, self.length, NEVER
        lead = None
        if self.own_frames and items[0] & TAG_MASK:
            lead = self.own_frames.shared.branches.context_of(items[0]).lead
        for item in items:
            state = item & STATE_MASK
            own = length[state] + (item >> RESIDUAL_SHIFT)
            if own < need:
                need = own
            # Plain text may change the lead, and so the need, unless the lead itself takes it.
            if state in nfa.free_text and lead in (None, self.rule_end[state]):
                self.free_text.mark(offset, item, items)
        words[offset + _table.NEED] = need
        if nfa.end in items:
            words[offset + _table.FLAGS] |= _table.ACCEPTING
        return need

    def marker_ends(self, items: tuple[Item, ...]) -> Symbols:
        """The bytes that would complete a marker."""
        found = 0
        for item in items:
            for symbols, target in self.nfa.edges[item & STATE_MASK]:
                if target in self.nfa.marker_ends and self.rule_end[target] >= 0:
                    found |= symbols
        return found

    def gives_way(self, state: int, target: int) -> bool:
        """Whether a marker wins over this edge. A budget may count on one that lowers the need."""
        is_exempt = target in self.nfa.marker_ends or target in self.nfa.any_text
        return not is_exempt and self.length[target] >= self.length[state]

    def merged(
        self, pushes: Pushes, edges: dict[Symbols, list[Item]], need: int
    ) -> dict[Symbols, Targets]:
        """The targets of a state in which some symbols both push and are just read."""
        merged: dict[Symbols, Targets] = {}
        for symbols, groups in partition([*pushes.blocks.items(), *edges.items()]):
            targets = tuple(chain(*groups))
            spend(2 + len(targets))
            if symbols & pushes.symbols:
                # A carried item pays for the frames under it, unless it is on the shortest
                # completion, whose need must go down. Then it counts as a rule with nothing after.
                shortest = [
                    (self.nfa.end, item & STATE_MASK)
                    for item in self.resolver.sides_of(targets).carried
                    if self.resolver.need(item) < need
                ]
                targets = (*shortest, *targets)
            merged[symbols] = targets
        return merged

    def note_plain_entries(
        self,
        offset: int,
        targets: dict[Symbols, Targets],
        entries: dict[Symbols, int],
        is_cut: bool,
    ) -> None:
        spend(2 + len(entries))
        conflicted = is_cut or any(
            self.resolver.disagree(self.resolver.sides_of(group))
            for symbols, group in targets.items()
            if symbols & PLAIN_BYTES and len(group) > 1
        )
        plain = [entry for symbols, entry in entries.items() if symbols & PLAIN_BYTES]
        self.free_text.note_plain_entries(offset, plain, conflicted)
