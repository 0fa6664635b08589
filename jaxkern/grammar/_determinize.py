"""Turns a network into a table, by the subset construction within each frame.

A state of the table is a set of members: states of the network that the text so far could be in.
Members may belong to different rules. The set of rules that end on a closing byte is an exit, and
the call on top of the stack maps the exit to the state that follows.

The shortest completion of a row must be one number for its state plus one for each frame. What
follows a call depends on which rule ends, so the call keeps the least of those lengths, and each
member carries its own rule's excess over that.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import TypeAlias

from jaxkern.grammar import _table
from jaxkern.grammar._charset import partition
from jaxkern.grammar._distances import NEVER, Distances
from jaxkern.grammar._limits import check_states, spend
from jaxkern.grammar._network import UNBOUNDED, Network, Symbols
from jaxkern.grammar._table import COUNTS, DEAD, GUARD, MOVE, PAYLOAD_SHIFT, POP, PUSH, Row, Table

# A member is a state of the network in the low bits, and its excess above them.
Member: TypeAlias = int
_STATE_BITS = 20
_STATE = (1 << _STATE_BITS) - 1
# A byte leads to a member, and on the way through a rule from the given state, or else _NO_CALL.
Move: TypeAlias = tuple[Member, int]
_NO_CALL = -1

# Rules that stay ambiguous as they recurse drift apart without end. After this many such frames
# in a row, any excess is rounded up to _FAR: the bound is then loose, but the states are finite.
_EXACT_FRAMES = 8
_FAR = 1 << 22


class Clash(Exception):
    """One byte both starts these calls (source, rule, target) and is read without a push."""

    def __init__(self, calls: set[tuple[int, int, int]]) -> None:
        self.calls = calls


@dataclasses.dataclass
class _Call:
    offset: int
    targets: dict[int, list[Member]]  # By the end of the rule that returns to them.
    uneven_frames: int
    returns: dict[int, int] = dataclasses.field(default_factory=dict)


def determinize(network: Network, distances: Distances) -> Table:
    """States whose `rule_end` is negative are dropped as dead ends."""
    return _Builder(network, distances).build()


class _Builder:
    def __init__(self, network: Network, distances: Distances) -> None:
        self.network = network
        self.length, self.max_count, self.rule_end, _ = distances
        self.words = [0] * _table.first_record(len(network.special_tokens))
        self.closures: dict[int, list[int]] = {}
        self.states: dict[tuple[Member, ...], int] = {}
        self.unexpanded: list[tuple[int, tuple[Member, ...], int]] = []
        self.uneven_frames = 0  # Of the state in hand.
        self.entries: dict[tuple[Move, ...], int] = {}
        self.openings: dict[tuple[Move, ...], tuple[Row, Symbols, int]] = {}
        self.rows: dict[Row, int] = {}
        self.calls: list[_Call] = []
        self.clashes: set[tuple[int, int, int]] = set()
        self.region_needs = [max((self.length[s] for s in r), default=0) for r in network.regions]

        self.exit_numbers: dict[frozenset[int], int] = {}
        self.exit_rules: list[frozenset[int]] = []
        # By the offset of a record: the exits it can reach, as bits, and who depends on them.
        self.exits: dict[int, int] = {}
        self.heirs: dict[int, list[int]] = {}
        self.callers: dict[int, list[_Call]] = {}
        self.grown: list[tuple[int, int]] = []

    def build(self) -> Table:
        words = self.words
        words[_table.START] = self.state_of([self.network.start])
        while self.unexpanded or self.grown:
            while self.unexpanded:
                state, members, self.uneven_frames = self.unexpanded.pop()
                self.expand(state, members)
            self.spread_exits()
        if self.clashes:
            raise Clash(self.clashes)
        for call in self.calls:
            words[call.offset + _table.RETURN_COUNT] = len(call.returns)
            words[call.offset + _table.RETURNS] = len(words)
            for pair in sorted(call.returns.items()):
                words += pair
        states = list(self.states.values())
        return _table.pack(words, states, list(self.rows), self.network.special_tokens)

    def closure(self, start: int) -> list[int]:
        """The live states that links lead to, less those that do nothing but link."""
        if start not in self.closures:
            network = self.network
            reached, seen = [start], {start}
            for state in reached:
                for target in network.links.get(state, ()):
                    if target not in seen and self.rule_end[target] >= 0:
                        seen.add(target)
                        reached.append(target)
            spend(len(reached))
            self.closures[start] = [
                state
                for state in reached
                if network.edges[state] or state in network.calls or state == network.end
            ]
        return self.closures[start]

    def state_of(self, seeds: Iterable[Member]) -> int:
        links = self.network.links
        found: set[Member] = set()
        for seed in seeds:
            state = seed & _STATE
            if state in links:
                found.update([seed - state + reached for reached in self.closure(state)])
            else:
                found.add(seed)
        members = tuple(sorted(found))
        offset = self.states.get(members)
        if offset is None:
            offset = self.states[members] = len(self.words)
            self.words += (0, -1, DEAD, 0, 0, -1, 0, 0)
            self.unexpanded.append((offset, members, self.uneven_frames))
        return offset

    def expand(self, offset: int, members: tuple[Member, ...]) -> None:
        network, words, rule_end = self.network, self.words, self.rule_end
        edges: list[tuple[Symbols, Move]] = []
        calls: list[Move] = []
        rules = set()
        need = NEVER
        for member in members:
            state = member & _STATE
            excess = member - state
            rules.add(rule_end[state])
            need = min(need, self.length[state] + (member >> _STATE_BITS))
            for symbols, target in network.edges[state]:
                if rule_end[target] >= 0:
                    edges.append((symbols, (excess + target, _NO_CALL)))
            if state in network.calls:
                for rule, target in network.calls[state]:
                    if rule_end[rule] >= 0 and rule_end[target] >= 0:
                        calls.append((excess + target, rule))
            if state in network.open_text:
                self.note_open_text(offset, member, alone=len(members) == 1)
        words[offset + _table.NEED] = need
        words[offset + _table.ACCEPTING] = network.end in members

        blocks = [(symbols, self.entry_of(moves)) for symbols, moves in partition(edges)]
        spend(6 + len(members) + len(calls) + len(edges) * (2 + len(blocks) // 16))
        check_states(len(self.states))
        pushes, opening_symbols, opening = self.opening_of(tuple(calls))
        if calls and any(symbols & opening_symbols for symbols, _ in blocks):
            self.note_clash(members, sum(symbols for symbols, _ in blocks))
        row = self.take_exception(offset, blocks) + pushes
        words[offset + _table.ROW] = self.rows.setdefault(row, len(self.rows))

        if len(rules) == 1:
            self.add_exits(offset, 1 << self.exit_of(frozenset(rules)))
        else:
            self.inherit(offset, opening)
            for _, entry in blocks:
                self.inherit_from_entry(offset, entry)

    def take_exception(self, offset: int, blocks: list[tuple[Symbols, int]]) -> Row:
        """Moves one symbol into the state itself. What is left is often a row that others share."""
        lone = [(entry, symbols) for symbols, entry in blocks if not symbols & (symbols - 1)]
        if not lone:
            return tuple(blocks)
        # The newest state has the largest entry, and is the least likely to be in another row.
        entry, symbol = max(lone)
        self.words[offset + _table.SYMBOL] = symbol.bit_length() - 1
        self.words[offset + _table.ENTRY] = entry
        rest = sorted(block for block in blocks if block[0] != symbol)
        # The row's own entry for the symbol is never read, so it may fill the hole in a wide set.
        if rest and rest[-1][0].bit_count() > 64:
            rest[-1] = (rest[-1][0] | symbol, rest[-1][1])
        return tuple(rest)

    def note_open_text(self, offset: int, member: Member, alone: bool) -> None:
        state = member & _STATE
        room, region = self.network.open_text[state]
        max_count = self.network.ends[self.rule_end[state]]
        need = self.region_needs[region] + (member >> _STATE_BITS)
        # Another member could take text that this one has no room for.
        if need < NEVER and (alone or room == max_count == UNBOUNDED):
            self.words[offset + _table.TEXT_ROOM] = room
            self.words[offset + _table.TEXT_COUNT] = max_count
            self.words[offset + _table.TEXT_NEED] = need

    def note_clash(self, members: tuple[Member, ...], read: Symbols) -> None:
        for member in members:
            for rule, target in self.network.calls.get(member & _STATE, ()):
                if any(symbols & read for symbols, _ in self.network.edges[rule]):
                    self.clashes.add((member & _STATE, rule, target))

    def opening_of(self, calls: tuple[Move, ...]) -> tuple[Row, Symbols, int]:
        """The entries that start these calls, their symbols, and a name for their exits."""
        if calls not in self.openings:
            blocks = partition(
                (symbols, (target, inside))
                for target, rule in calls
                for symbols, inside in self.network.edges[rule]
                if self.rule_end[inside] >= 0
            )
            row = tuple((symbols, self.entry_of(moves)) for symbols, moves in blocks)
            name = -1 - len(self.openings)
            for _, entry in row:
                self.inherit_from_entry(name, entry)
            self.openings[calls] = (row, sum(symbols for symbols, _ in row), name)
        return self.openings[calls]

    def entry_of(self, moves: tuple[Move, ...]) -> int:
        entry = self.entries.get(moves)
        if entry is None:
            entry = self.entries[moves] = self.guarded_entry(moves)
        return entry

    def guarded_entry(self, moves: tuple[Move, ...]) -> int:
        """Each move is open only up to the count that leaves room to finish after it."""
        counted, ends = self.network.counted, self.network.ends
        spend(2 + len(moves))
        bounds = []
        flag = 0
        for member, _ in moves:
            state = member & _STATE
            most = ends[self.rule_end[state]]
            bound = self.max_count[state]
            if state in counted:
                bound -= 1
                flag = COUNTS
            bounds.append(UNBOUNDED if most in (UNBOUNDED, bound) else bound)
        tightest = min(bounds)
        if tightest == UNBOUNDED:
            return self.plain_entry(moves) | flag
        rest = tuple(move for move, bound in zip(moves, bounds, strict=True) if bound > tightest)
        beyond = self.entry_of(rest) if rest else DEAD
        if tightest < 0:
            return beyond
        within = self.plain_entry(moves) | flag
        offset = len(self.words)
        self.words += (tightest, within, beyond, 0)
        self.inherit_from_entry(offset, within)
        self.inherit_from_entry(offset, beyond)
        return offset << PAYLOAD_SHIFT | GUARD

    def plain_entry(self, moves: tuple[Move, ...]) -> int:
        member, inside = moves[0]
        if inside != _NO_CALL:
            return self.call_of(moves) << PAYLOAD_SHIFT | PUSH
        # Rules delimit themselves, so those that start together also end together.
        if member & _STATE in self.network.ends and member != self.network.end:
            rules = frozenset([member & _STATE for member, _ in moves])
            return self.exit_of(rules) << PAYLOAD_SHIFT | POP
        return self.state_of([member for member, _ in moves]) << PAYLOAD_SHIFT | MOVE

    def call_of(self, moves: tuple[Move, ...]) -> int:
        spend(6 + 3 * len(moves))
        targets: dict[int, list[Member]] = {}
        after: dict[int, int] = {}
        for member, inside in moves:
            rule = self.rule_end[inside]
            targets.setdefault(rule, []).append(member)
            length = self.length[member & _STATE] + (member >> _STATE_BITS)
            after[rule] = min(length, after.get(rule, NEVER))
        least = min(after.values()) % NEVER
        excess = {rule: NEVER if n == NEVER else n - least for rule, n in after.items()}
        call = _Call(len(self.words), targets, self.uneven_frames)
        self.words += (0, least, 0, 0)
        self.calls.append(call)

        self.uneven_frames = call.uneven_frames + 1 if any(excess.values()) else 0
        if self.uneven_frames > _EXACT_FRAMES:
            excess = {rule: n if n in (0, NEVER) else _FAR for rule, n in excess.items()}
        callee = self.state_of([s | excess[self.rule_end[s]] << _STATE_BITS for _, s in moves])
        self.uneven_frames = call.uneven_frames
        self.words[call.offset + _table.CALLEE] = callee
        self.callers.setdefault(callee, []).append(call)
        self.add_returns(call, self.exits.get(callee, 0))
        return call.offset

    def add_returns(self, call: _Call, exits: int) -> None:
        self.uneven_frames = call.uneven_frames
        while exits:
            number = exits.bit_length() - 1
            exits ^= 1 << number
            if number not in call.returns:
                seeds = [seed for rule in self.exit_rules[number] for seed in call.targets[rule]]
                spend(3 + len(seeds))
                call.returns[number] = self.state_of(seeds)
                self.inherit(call.offset, call.returns[number])

    def exit_of(self, rules: frozenset[int]) -> int:
        if rules not in self.exit_numbers:
            self.exit_numbers[rules] = len(self.exit_rules)
            self.exit_rules.append(rules)
        return self.exit_numbers[rules]

    def inherit_from_entry(self, heir: int, entry: int) -> None:
        if entry & _table.KIND_MASK == POP:
            self.add_exits(heir, 1 << (entry >> PAYLOAD_SHIFT))
        elif entry != DEAD:
            self.inherit(heir, entry >> PAYLOAD_SHIFT)

    def inherit(self, heir: int, record: int) -> None:
        self.heirs.setdefault(record, []).append(heir)
        if record in self.exits:
            self.add_exits(heir, self.exits[record])

    def add_exits(self, record: int, exits: int) -> None:
        known = self.exits.get(record, 0)
        if exits & ~known:
            self.exits[record] = known | exits
            if record in self.heirs or record in self.callers:
                self.grown.append((record, exits & ~known))

    def spread_exits(self) -> None:
        while self.grown:
            record, exits = self.grown.pop()
            heirs = self.heirs.get(record, ())
            spend(1 + len(heirs) // 2)
            for heir in heirs:
                self.add_exits(heir, self.exits[record])
            for call in self.callers.get(record, ()):
                self.add_returns(call, exits)
