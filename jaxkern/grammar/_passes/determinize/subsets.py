"""Turns an NFA into a table, by the subset construction within each frame.

A state of the table is a set of members: states of the NFA that the text so far could be in.
Members may belong to different rules. The set of rules that end on a closing byte is an exit, and
the call on top of the stack maps the exit to the state that follows.

The shortest completion of a row must be one number for its state plus one for each frame. What
follows a call depends on which rule ends, so the call keeps the least of those lengths, and each
member carries its own rule's excess over that.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from itertools import chain, compress
from typing import Any, NamedTuple, TypeAlias

from jaxkern.grammar import _table
from jaxkern.grammar._limits import spend
from jaxkern.grammar._nfa import NFA, UNBOUNDED, Symbols
from jaxkern.grammar._passes.determinize.exits import Exits
from jaxkern.grammar._passes.distances import NEVER, Distances
from jaxkern.grammar._regular.charset import partition
from jaxkern.grammar._table import COUNTS, DEAD, GUARD, MOVE, PAYLOAD_SHIFT, POP, PUSH, Row, Table

# A member is a state of the NFA in the low bits, and its excess above them.
Member: TypeAlias = int
_STATE_BITS = 20
_STATE = (1 << _STATE_BITS) - 1
# A byte leads to a member: at once, or by way of a called rule, at the state paired with it.
Moves: TypeAlias = tuple[Member, ...] | tuple[tuple[Member, int], ...]

# Rules that stay ambiguous as they recurse drift apart without end. After this many such frames
# in a row, any excess is rounded up to _FAR: the bound is then loose, but the states are finite.
_EXACT_FRAMES = 8
_FAR = 1 << 22


class Conflict(Exception):
    """One byte both starts these calls (source, rule, target) and is read without a push."""

    def __init__(self, calls: set[tuple[int, int, int]]) -> None:
        self.calls = calls


@dataclasses.dataclass
class _Call:
    offset: int
    targets: dict[int, list[Member]]  # By the end of the rule that returns to them.
    uneven_frames: int
    exits: int = 0
    returns: dict[int, int] = dataclasses.field(default_factory=dict)


class _Opening(NamedTuple):
    """The entries that start some calls, which many states can share."""

    number: int
    row: Row
    symbols: Symbols
    stand_in: int  # An entry of no table, which reaches the exits that all of these do.


_NO_OPENING = _Opening(0, (), 0, DEAD)


def determinize(nfa: NFA, distances: Distances) -> Table:
    """States whose `rule_end` is negative are dropped as dead ends."""
    return _Builder(nfa, distances).build()


class _Builder:
    def __init__(self, nfa: NFA, distances: Distances) -> None:
        self.nfa = nfa
        self.length, self.max_count, self.rule_end, _ = distances
        self.words = [0] * _table.first_record(len(nfa.special_tokens))
        self.closures: dict[int, list[int]] = {}
        self.states: dict[tuple[Member, ...], int] = {}
        self.unexpanded: list[tuple[int, tuple[Member, ...], int]] = []
        self.uneven_frames = 0  # Of the state in hand.
        self.entries: dict[Moves, int] = {}
        self.openings: dict[tuple[tuple[Member, int], ...], _Opening] = {}
        self.rows: dict[tuple[Row, int], int] = {((), _NO_OPENING.number): 0}
        self.callers: dict[int, list[_Call]] = {}  # By the callee's first state.
        self.exits = Exits()
        self.conflicts: set[tuple[int, int, int]] = set()
        self.region_needs = [max((self.length[s] for s in r), default=0) for r in nfa.regions]
        self.not_in_chains = {*nfa.calls, *nfa.epsilons, *nfa.ends, *nfa.counted}

    def build(self) -> Table:
        words = self.words
        words[_table.START] = self.state_of([self.nfa.start])
        while self.unexpanded:
            while self.unexpanded:
                state, members, self.uneven_frames = self.unexpanded.pop()
                self.expand(state, members)
            for callee in self.exits.spread():
                for call in self.callers.get(callee, ()):
                    self.add_returns(call, self.exits.of(callee))
        if self.conflicts:
            raise Conflict(self.conflicts)
        for calls in self.callers.values():
            for call in calls:
                words[call.offset + _table.RETURN_COUNT] = len(call.returns)
                words[call.offset + _table.RETURNS] = len(words)
                for pair in sorted(call.returns.items()):
                    words += pair
        pushes = [opening.row for opening in (_NO_OPENING, *self.openings.values())]
        rows = [row + pushes[opening] for row, opening in self.rows]
        return _table.pack(words, list(self.states.values()), rows, self.nfa.special_tokens)

    def closure(self, start: int) -> list[int]:
        """The live states that links lead to, less those that do nothing but link."""
        nfa = self.nfa
        reached, seen = [start], {start}
        for state in reached:
            for target in nfa.epsilons.get(state, ()):
                if target not in seen and self.rule_end[target] >= 0:
                    seen.add(target)
                    reached.append(target)
        spend(2 + len(reached))
        self.closures[start] = [
            state for state in reached if nfa.edges[state] or state in nfa.calls or state == nfa.end
        ]
        return self.closures[start]

    def state_of(self, seeds: Sequence[Member]) -> int:
        links = self.nfa.epsilons
        found: set[Member] = set()
        for seed in seeds:
            state = seed & _STATE
            if state not in links:
                found.add(seed)
            else:
                reached = self.closures.get(state) or self.closure(state)
                found.update(reached if seed == state else map((seed - state).__add__, reached))
        members = tuple(sorted(found))
        offset = self.states.get(members)
        if offset is None:
            offset = self.add_state(members)
            if len(members) == 1:
                self.add_chain(offset, members[0])
                return offset
            self.note_only_rule(offset, members)
            self.unexpanded.append((offset, members, self.uneven_frames))
        return offset

    def add_state(self, members: tuple[Member, ...]) -> int:
        offset = self.states[members] = len(self.words)
        self.words += (0, -1, DEAD, 0, 0, -1, 0, 0)
        return offset

    def note_only_rule(self, record: int, members: Sequence[Member]) -> None:
        rule = self.rule_end[members[0] & _STATE]
        for member in members:
            if self.rule_end[member & _STATE] != rule:
                return
        self.exits.only_rule[record] = rule

    def add_chain(self, offset: int, member: Member) -> None:
        """Fills in a lone member's state, and those after it for as long as one byte is forced.

        Most states spell out a key or a word, so this is a short cut past `expand`.
        """
        words, edges, stops = self.words, self.nfa.edges, self.not_in_chains
        state = member & _STATE
        excess, rule = member - state, self.rule_end[state]
        first = offset
        while True:
            self.exits.only_rule[offset] = rule
            if len(edges[state]) != 1 or state in stops:
                break
            symbols, target = edges[state][0]
            if symbols & (symbols - 1) or target in stops or (excess + target,) in self.states:
                break
            following = self.add_state((excess + target,))
            words[offset + _table.SYMBOL] = symbols.bit_length() - 1
            words[offset + _table.ENTRY] = following << PAYLOAD_SHIFT | MOVE
            words[offset + _table.NEED] = min(self.length[state] + (member >> _STATE_BITS), NEVER)
            offset, state = following, target
        spend(2 + (offset - first) // 4)
        self.unexpanded.append((offset, (excess + state,), self.uneven_frames))

    def expand(self, offset: int, members: tuple[Member, ...]) -> None:
        nfa, words, rule_end = self.nfa, self.words, self.rule_end
        edges: dict[Symbols, list[Member]] = {}
        calls: list[tuple[Member, int]] = []
        read = overlap = 0
        need = NEVER
        for member in members:
            state = member & _STATE
            excess = member - state
            length = self.length[state] + (member >> _STATE_BITS)
            if length < need:
                need = length
            for symbols, target in nfa.edges[state]:
                if rule_end[target] < 0:
                    continue
                if symbols in edges:
                    edges[symbols].append(excess + target)
                else:
                    edges[symbols] = [excess + target]
                    overlap |= read & symbols
                    read |= symbols
            if state in nfa.calls:
                for rule, target in nfa.calls[state]:
                    if rule_end[rule] >= 0 and rule_end[target] >= 0:
                        calls.append((excess + target, rule))
            if state in nfa.free_text:
                self.note_free_text(offset, member, alone=len(members) == 1)
        words[offset + _table.NEED] = need
        if nfa.end in members:
            words[offset + _table.FLAGS] |= _table.ACCEPTING
        spend(8 + 2 * len(members) + len(calls) + 2 * len(edges))

        if overlap:
            edges = {block: [*chain(*groups)] for block, groups in partition(edges.items())}
        known = self.entries.get
        blocks = {
            symbols: known(moves := tuple(targets)) or self.entry_of(moves)
            for symbols, targets in edges.items()
        }
        opening = self.opening_of(tuple(calls)) if calls else _NO_OPENING
        if read & opening.symbols:
            self.note_conflict(members, read)
        if offset not in self.exits.only_rule:
            self.exits.inherit(offset, [*blocks.values(), opening.stand_in])
        row = (self.take_exception(offset, blocks), opening.number)
        words[offset + _table.ROW] = self.rows.setdefault(row, len(self.rows))

    def take_exception(self, offset: int, blocks: dict[Symbols, int]) -> Row:
        """Moves one symbol into the state itself. What is left is often a row that others share."""
        symbol = newest = 0
        for symbols, entry in blocks.items():
            # The newest state has the largest entry, and is the least likely to be in another row.
            if entry > newest and not symbols & (symbols - 1):
                symbol, newest = symbols, entry
        if symbol:
            self.words[offset + _table.SYMBOL] = symbol.bit_length() - 1
            self.words[offset + _table.ENTRY] = blocks.pop(symbol)
            # The row's entry for the symbol is never read, so it may fill the hole in a wide set.
            if blocks and (widest := max(blocks)).bit_count() > 64:
                blocks[widest | symbol] = blocks.pop(widest)
        return tuple(blocks.items())

    def note_free_text(self, offset: int, member: Member, alone: bool) -> None:
        state = member & _STATE
        room, region, quoted = self.nfa.free_text[state]
        max_count = self.nfa.ends[self.rule_end[state]]
        need = self.region_needs[region] + (member >> _STATE_BITS)
        # Another member could take text that this one has no room for.
        if need < NEVER and (alone or room == max_count == UNBOUNDED):
            self.words[offset + _table.FLAGS] = _table.QUOTED * quoted
            self.words[offset + _table.TEXT_ROOM] = room
            self.words[offset + _table.TEXT_COUNT] = max_count
            self.words[offset + _table.TEXT_NEED] = need

    def note_conflict(self, members: tuple[Member, ...], read: Symbols) -> None:
        for member in members:
            for rule, target in self.nfa.calls.get(member & _STATE, ()):
                if any(symbols & read for symbols, _ in self.nfa.edges[rule]):
                    self.conflicts.add((member & _STATE, rule, target))

    def opening_of(self, calls: tuple[tuple[Member, int], ...]) -> _Opening:
        opening = self.openings.get(calls)
        if opening is None:
            blocks = partition(
                (symbols, (target, inside))
                for target, rule in calls
                for symbols, inside in self.nfa.edges[rule]
                if self.rule_end[inside] >= 0
            )
            row = tuple((symbols, self.entry_of(moves)) for symbols, moves in blocks)
            number = len(self.openings) + 1
            self.note_only_rule(-number, [target for target, _ in calls])
            if -number not in self.exits.only_rule:
                self.exits.inherit(-number, [entry for _, entry in row])
            symbols = sum(symbols for symbols, _ in row)
            opening = self.openings[calls] = _Opening(
                number, row, symbols, -number << PAYLOAD_SHIFT
            )
        return opening

    def entry_of(self, moves: tuple[Any, ...]) -> int:
        entry = self.entries.get(moves)
        if entry is None:
            spend(4 + len(moves))
            members = moves if isinstance(moves[0], int) else [member for member, _ in moves]
            for member in members:
                if self.max_count[member & _STATE] != UNBOUNDED:
                    entry = self.guarded_entry(moves, members)
                    break
            else:
                entry = self.plain_entry(moves)
            self.entries[moves] = entry
        return entry

    def guarded_entry(self, moves: tuple[Any, ...], members: Sequence[Member]) -> int:
        """Each move is open only up to the count that leaves room to finish after it."""
        counted, ends = self.nfa.counted, self.nfa.ends
        max_count, rule_end = self.max_count, self.rule_end
        spend(4 + len(moves))
        bounds = []
        flag = 0
        for member in members:
            state = member & _STATE
            bound = max_count[state]
            if state in counted:
                bound -= 1
                flag = COUNTS
            bounds.append(UNBOUNDED if bound == ends[rule_end[state]] else bound)
        tightest = min(bounds)
        if tightest == UNBOUNDED:
            return self.plain_entry(moves) | flag
        rest = tuple(compress(moves, [bound > tightest for bound in bounds]))
        beyond = self.entry_of(rest) if rest else DEAD
        if tightest < 0:
            return beyond
        within = self.plain_entry(moves) | flag
        offset = len(self.words)
        self.words += (tightest, within, beyond, 0)
        self.exits.inherit(offset, [within, beyond])
        return offset << PAYLOAD_SHIFT | GUARD

    def plain_entry(self, moves: tuple[Any, ...]) -> int:
        if not isinstance(moves[0], int):
            return self.call_of(moves) << PAYLOAD_SHIFT | PUSH
        # Rules delimit themselves, so those that start together also end together.
        if moves[0] & _STATE in self.nfa.ends and moves[0] != self.nfa.end:
            rules = frozenset([member & _STATE for member in moves])
            return self.exits.number(rules) << PAYLOAD_SHIFT | POP
        return self.state_of(moves) << PAYLOAD_SHIFT | MOVE

    def call_of(self, moves: tuple[tuple[Member, int], ...]) -> int:
        spend(10 + 3 * len(moves))
        targets: dict[int, list[Member]] = {}
        after: dict[int, int] = {}
        for member, inside in moves:
            rule = self.rule_end[inside]
            targets.setdefault(rule, []).append(member)
            length = self.length[member & _STATE] + (member >> _STATE_BITS)
            after[rule] = min(length, after.get(rule, NEVER))
        least = min(after.values())
        call = _Call(len(self.words), targets, self.uneven_frames)
        self.words += (0, 0 if least == NEVER else least, 0, 0)
        self.note_only_rule(call.offset, [member for member, _ in moves])

        if max(after.values()) == least < NEVER:
            self.uneven_frames = 0
            callee = self.state_of([inside for _, inside in moves])
        else:
            self.uneven_frames += 1
            excess = {rule: NEVER if n == NEVER else n - least for rule, n in after.items()}
            if self.uneven_frames > _EXACT_FRAMES:
                excess = {rule: n if n in (0, NEVER) else _FAR for rule, n in excess.items()}
            callee = self.state_of([s | excess[self.rule_end[s]] << _STATE_BITS for _, s in moves])
        self.words[call.offset + _table.CALLEE] = callee
        self.callers.setdefault(callee, []).append(call)
        self.add_returns(call, self.exits.of(callee))
        return call.offset

    def add_returns(self, call: _Call, exits: int) -> None:
        self.uneven_frames = call.uneven_frames
        fresh, call.exits = exits & ~call.exits, exits
        while fresh:
            number = fresh.bit_length() - 1
            fresh ^= 1 << number
            seeds = [seed for rule in self.exits.rules[number] for seed in call.targets[rule]]
            spend(3 + len(seeds))
            state = call.returns[number] = self.state_of(seeds)
            if call.offset not in self.exits.only_rule:
                self.exits.inherit(call.offset, [state << PAYLOAD_SHIFT | MOVE])
