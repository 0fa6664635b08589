"""Splits a state of a trie into its one letter and the rest, which many states have in common.

An open object reads its undeclared keys with a trie of the declared ones, and those are most of a
schema's states. After `"na` of "name", `m` leads on in the trie, and any other byte does just what
it does after `"n` or `"nam`. So the entries for the rest are made once.
"""

from typing import NamedTuple, TypeAlias

from jaxkern.grammar._nfa import NFA, UNBOUNDED, Symbols
from jaxkern.grammar._passes.determinize.items import STATE_MASK, Item
from jaxkern.grammar._passes.distances import Distances
from jaxkern.grammar._regular.charset import PLAIN

_PLAIN_ASCII = PLAIN & (1 << 128) - 1


# The edges and calls of an NFA state, with its letter read as any other plain byte is.
Rest: TypeAlias = tuple[tuple[tuple[Symbols, int], ...], tuple[tuple[int, int], ...]]


class Split(NamedTuple):
    letter: Symbols
    targets: tuple[Item, ...]  # The state that the letter moves to, with no guard.
    rests: tuple[Item, ...]  # Each item, with an index of `Tries.rests` in place of its state.


class Tries:
    def __init__(self, nfa: NFA, distances: Distances) -> None:
        self._nfa, self._max_count = nfa, distances.max_count
        self._not_just_read = {*nfa.epsilons, *nfa.ends, *nfa.switches}
        self.rests: list[Rest] = []
        self._numbers: dict[Rest, int] = {}
        # A state's letter, or 0 if any plain byte will do, its target, and its rest. Or nothing.
        self._parts: dict[int, tuple[Symbols, int, int] | None] = {}

    def split(self, items: tuple[Item, ...]) -> Split | None:
        """None unless the items that have a letter all have the same."""
        letter, targets, rests = 0, [], []
        for item in items:
            state = item & STATE_MASK
            if state not in self._parts:
                self._parts[state] = self._parts_of(state)
            parts = self._parts[state]
            if parts is None:
                return None
            own, target, rest = parts
            letter |= own
            targets.append(item - state + target)
            rests.append(item - state + rest)
        if letter.bit_count() != 1:
            return None
        return Split(letter, tuple(sorted({*targets})), tuple(rests))

    def _parts_of(self, state: int) -> tuple[Symbols, int, int] | None:
        nfa = self._nfa
        edges, calls = nfa.edges[state], nfa.calls.get(state, ())
        if not edges:
            return None
        letter, target = edges[0]
        if target in self._not_just_read or self._max_count[target] != UNBOUNDED:
            return None
        if letter & (letter - 1) or not letter & _PLAIN_ASCII:
            letter = 0
        elif len(edges) > 1:
            edges = ((edges[1][0] | letter, edges[1][1]), *edges[2:])
            if nfa.edges[state][1][0] & letter:
                return None
        else:
            edges = ()
        if (edges and _PLAIN_ASCII & ~edges[0][0]) or (calls and not edges):
            return None
        for symbols, _ in edges[1:]:
            if symbols & _PLAIN_ASCII:
                return None
        number = self._numbers.setdefault((edges, calls), len(self.rests))
        if number == len(self.rests):
            self.rests.append((edges, calls))
        return letter, target, number
