"""The shortest way to finish from each state of an NFA.

This trims dead ends, bounds the counters, and lets a mask steer a row to finish within its budget.
"""

from __future__ import annotations

import bisect
import dataclasses
import heapq
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

from jaxkern.grammar._limits import spend
from jaxkern.grammar._nfa import BYTES, NFA, Symbols

NEVER = 1 << 29


@dataclasses.dataclass(frozen=True)
class Alphabet:
    """The pieces that a text is written in, at a cost of 1 each."""

    single_bytes: Symbols = BYTES
    # Sorted. Only pieces that hold some other byte matter, as single bytes can spell the rest.
    longer_pieces: Sequence[bytes] = ()


class Distances(NamedTuple):
    """For each state, facts about its shortest way to the end of its own rule."""

    length: list[int]  # NEVER where there is no way.
    max_count: list[int]  # The highest count at which that way is still open.
    rule_end: list[int]
    deepest: int  # The most frames that any of these ways pushes.


# A state to go on from, and what its frame has counted on the way there.
_Frame: TypeAlias = tuple[int, int]


class _Way(NamedTuple):
    """`source` is finished by paying `cost`, then finishing each frame, its own being the first."""

    source: int
    cost: int
    frames: tuple[_Frame, ...]


def measure(nfa: NFA) -> Distances:
    """Distances in bytes."""
    return _shortest(nfa, BYTES, [])


def measure_in(nfa: NFA, alphabet: Alphabet) -> Distances:
    """Distances in single bytes of `alphabet`, and in its longer pieces where those fall short."""
    distances = _shortest(nfa, alphabet.single_bytes, [])
    if not alphabet.longer_pieces:
        return distances
    ways = [
        way
        for state, length in enumerate(distances.length)
        if length == NEVER
        for way in _ways_by_piece(nfa, state, alphabet.longer_pieces)
    ]
    return _shortest(nfa, alphabet.single_bytes, ways) if ways else distances


def _shortest(nfa: NFA, single_bytes: Symbols, ways: list[_Way]) -> Distances:
    """Knuth's form of Dijkstra's algorithm, run backwards from the end of every rule."""
    size, counted = len(nfa.edges), nfa.counted
    spend(3 * size)
    usable = single_bytes | ~BYTES
    edges_into: list[list[int]] = [[] for _ in range(size)]
    for state, edges in enumerate(nfa.edges):
        for symbols, target in edges:
            if symbols & usable:
                edges_into[target].append(state)
    # A state with one way out needs no turn in the queue.
    queued = {*nfa.epsilons, *nfa.calls, *(way.source for way in ways)}
    forced = [len(edges) == 1 and state not in queued for state, edges in enumerate(nfa.edges)]
    epsilons_into: dict[int, list[int]] = {}
    for state, targets in nfa.epsilons.items():
        for target in targets:
            epsilons_into.setdefault(target, []).append(state)
    ways = ways + [
        _Way(state, 0, ((target, target in counted), (rule, 0)))
        for state, calls in nfa.calls.items()
        for rule, target in calls
    ]
    ways_through: dict[int, list[_Way]] = {}
    for way in ways:
        for state, _ in way.frames:
            ways_through.setdefault(state, []).append(way)

    length, max_count, rule_end, depth = [NEVER] * size, [-1] * size, [-1] * size, [0] * size
    # Of equally short ways the roomiest wins, and then the deepest, which a row might take.
    heap = [(0, -most, 0, end, end) for end, most in nfa.ends.items()]
    heapq.heapify(heap)
    push = heapq.heappush
    ready: list[tuple[int, int, int, int, int]] = []
    while ready or heap:
        distance, minus_count, minus_depth, state, end = (
            ready.pop() if ready else heapq.heappop(heap)
        )
        if rule_end[state] >= 0 or minus_count > 0:
            continue
        length[state], max_count[state] = distance if distance < NEVER else NEVER - 1, -minus_count
        rule_end[state], depth[state] = end, -minus_depth
        for source in edges_into[state]:
            if rule_end[source] < 0:
                way_out = (distance + 1, minus_count + (state in counted), minus_depth, source, end)
                if forced[source]:
                    ready.append(way_out)
                else:
                    push(heap, way_out)
        for source in epsilons_into.get(state, ()):
            push(heap, (distance, minus_count, minus_depth, source, end))
        for source, total, frames in ways_through.get(state, ()):
            if rule_end[source] >= 0:
                continue
            deepest = 0
            for level, (part, count) in enumerate(frames):
                if count > max_count[part]:
                    break
                total += length[part]
                deepest = max(deepest, level + depth[part])
            else:
                own, count = frames[0]
                push(heap, (total, count - max_count[own], -deepest, source, rule_end[own]))
    return Distances(length, max_count, rule_end, max(depth))


def _ways_by_piece(nfa: NFA, source: int, pieces: Sequence[bytes]) -> Iterator[_Way]:
    """The ways that start with one whole piece, which may open frames but not outlast its own."""
    found: set[tuple[_Frame, ...]] = set()
    pending: list[tuple[bytes, int, int, set[tuple[_Frame, ...]]]]
    pending = [(b"", 0, len(pieces), {((source, 0),)})]
    while pending:
        prefix, first, stop, stacks = pending.pop()
        if pieces[first] == prefix:
            found |= stacks
            first += 1
        moves = [move for stack in stacks for move in _moves(nfa, stack)]
        spend(2 + len(moves))
        readable = 0
        for symbols, _ in moves:
            readable |= symbols
        while first < stop:
            byte = pieces[first][len(prefix)]
            ahead = readable >> byte
            if not ahead & BYTES >> byte:
                break
            skipped = (ahead & -ahead).bit_length() - 1
            bound = byte + max(skipped, 1)
            after = stop
            if bound < 256:
                after = bisect.bisect_left(pieces, prefix + bytes([bound]), first, stop)
            if not skipped:
                following = {stack for symbols, stack in moves if symbols >> byte & 1}
                pending.append((prefix + bytes([byte]), first, after, following))
            first = after
    return (_Way(source, 1, frames) for frames in found)


def _moves(nfa: NFA, stack: tuple[_Frame, ...]) -> Iterator[tuple[Symbols, tuple[_Frame, ...]]]:
    below, (top, count) = stack[:-1], stack[-1]
    states = [top]
    for state in states:
        states.extend(to for to in nfa.epsilons.get(state, ()) if to not in states)
        for symbols, target in nfa.edges[state]:
            if not below or target not in nfa.ends:
                yield symbols, (*below, (target, count + (target in nfa.counted)))
            elif count <= nfa.ends[target]:
                yield symbols, below
        for rule, target in nfa.calls.get(state, ()):
            caller = (target, count + (target in nfa.counted))
            for symbols, inside in nfa.edges[rule]:
                yield symbols, (*below, caller, (inside, 0))
