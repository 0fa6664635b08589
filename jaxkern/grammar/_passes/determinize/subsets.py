"""The subset construction's worklist: expands each state of the table until no new one appears."""

from itertools import chain

from jaxkern.grammar import _table
from jaxkern.grammar._limits import LimitError, spend
from jaxkern.grammar._nfa import NFA, UNBOUNDED, Symbols
from jaxkern.grammar._passes.determinize.calls import Calls
from jaxkern.grammar._passes.determinize.entries import NO_PUSHES, Entries
from jaxkern.grammar._passes.determinize.exits import Exits
from jaxkern.grammar._passes.determinize.states import STATE_BITS, STATE_MASK, Item, States
from jaxkern.grammar._passes.distances import NEVER, Distances
from jaxkern.grammar._passes.emit import TableBuilder
from jaxkern.grammar._regular.charset import partition
from jaxkern.grammar._table import PAYLOAD_SHIFT, Table


class Conflict(Exception):
    """One byte both starts these calls (source, rule, target) and is read without a push."""

    def __init__(self, calls: set[tuple[int, int, int]]) -> None:
        self.calls = calls


def determinize(nfa: NFA, distances: Distances) -> Table:
    """NFA states whose `rule_end` is negative are dropped as dead ends."""
    construction = _SubsetConstruction(nfa, distances)
    try:
        return construction.run()
    except LimitError as error:
        # The state in hand may be innocent, so this names the place that made the most states.
        made = [item & STATE_MASK for items in construction.states.offsets for item in items[:8]]
        raise error.at(nfa.commonest_place(made)) from None


class _SubsetConstruction:
    def __init__(self, nfa: NFA, distances: Distances) -> None:
        self.nfa = nfa
        self.length, self.rule_end = distances.length, distances.rule_end
        self.table = TableBuilder(nfa.special_tokens)
        self.exits = Exits()
        self.states = States(nfa, distances, self.table, self.exits)
        self.calls = Calls(distances, self.table, self.exits, self.states)
        self.entries = Entries(nfa, distances, self.table, self.exits, self.states, self.calls)
        self.conflicts: set[tuple[int, int, int]] = set()
        self.region_needs = [max((self.length[s] for s in r), default=0) for r in nfa.regions]

    def run(self) -> Table:
        states = self.states
        self.table.words[_table.START] = states.state_of([self.nfa.start])
        while states.unexpanded:
            while states.unexpanded:
                offset, items, states.residual_depth = states.unexpanded.pop()
                self.expand(offset, items)
            self.calls.add_new_returns()
        if self.conflicts:
            raise Conflict(self.conflicts)
        self.calls.write_returns()
        return self.table.pack()

    def expand(self, offset: int, items: tuple[Item, ...]) -> None:
        """Fills in a state's record and its transitions, which may find new states."""
        nfa, words, rule_end = self.nfa, self.table.words, self.rule_end
        edges: dict[Symbols, list[Item]] = {}
        calls: list[tuple[Item, int]] = []
        read = overlap = visited = 0
        need = NEVER
        for item in items:
            state = item & STATE_MASK
            residual_bits = item - state
            length = self.length[state] + (item >> STATE_BITS)
            if length < need:
                need = length
            visited += len(nfa.edges[state])
            for symbols, target in nfa.edges[state]:
                if rule_end[target] < 0:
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
            if state in nfa.free_text:
                self.note_free_text(offset, item, alone=len(items) == 1)
        words[offset + _table.NEED] = need
        if nfa.end in items:
            words[offset + _table.FLAGS] |= _table.ACCEPTING
        spend(8 + 2 * len(items) + len(calls) + 2 * len(edges) + visited // 4)

        if overlap:
            edges = {block: [*chain(*groups)] for block, groups in partition(edges.items())}
            spend(sum(map(len, edges.values())) // 16)
        entries = self.entries.entries_of(edges)
        push_row, pushed = self.entries.push_row_of(tuple(calls)) if calls else NO_PUSHES
        if read & pushed:
            self.note_conflict(items, read)
        if offset not in self.exits.only_rule:
            self.exits.depend(offset, [*entries.values(), -push_row << PAYLOAD_SHIFT])
        self.table.set_transitions(offset, entries, push_row)

    def note_free_text(self, offset: int, item: Item, alone: bool) -> None:
        """Lets the mask judge plain tokens in this state by their length, where that is exact."""
        state, words = item & STATE_MASK, self.table.words
        room, region, quoted = self.nfa.free_text[state]
        max_count = self.nfa.ends[self.rule_end[state]]
        need = self.region_needs[region] + (item >> STATE_BITS)
        # Another item could take text that this one has no room for.
        if need < NEVER and (alone or room == max_count == UNBOUNDED):
            words[offset + _table.FLAGS] = _table.QUOTED * quoted
            words[offset + _table.TEXT_ROOM] = room
            words[offset + _table.TEXT_COUNT] = max_count
            words[offset + _table.TEXT_NEED] = need

    def note_conflict(self, items: tuple[Item, ...], read: Symbols) -> None:
        for item in items:
            for rule, target in self.nfa.calls.get(item & STATE_MASK, ()):
                spend(1 + len(self.nfa.edges[rule]) // 8)
                if any(symbols & read for symbols, _ in self.nfa.edges[rule]):
                    self.conflicts.add((item & STATE_MASK, rule, target))
