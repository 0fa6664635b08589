"""A rule as a DFA over atoms, and the NFA from which the passes make one."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from typing import TypeAlias, TypeVar

from jaxkern.grammar._ir import Leaf, Reference
from jaxkern.grammar._limits import check_states, spend
from jaxkern.grammar._passes.rules.graphs import postorder

Key = TypeVar("Key", bound=Hashable)


@dataclasses.dataclass(frozen=True, eq=False)
class Bracket:
    """A part of a rule that can have a stack frame: each path starts and ends with a character."""

    body: RuleAutomaton
    rule: str  # The name of the rule that it was cut from.
    is_guess: bool  # Whether its ends are something other than (), [] or {}.


# Atoms are compared whole: a literal "a" and the class [a-z] are simply two different atoms.
Atom: TypeAlias = Leaf | Reference | Bracket


@dataclasses.dataclass(frozen=True, eq=False)
class RuleAutomaton:
    """State 0 starts. Every state can reach a final one, but for state 0 of a rule with no text."""

    edges: list[dict[Atom, int]]
    final: list[bool]

    def atoms(self) -> Iterator[Atom]:
        spend(len(self.edges) // 2)
        return (atom for edges in self.edges for atom in edges)

    def ends_at(self, state: int) -> bool:
        """Whether nothing can follow `state`, so that a reference into it is a tail call."""
        return self.final[state] and not self.edges[state]


def explore(
    start: Key, follow: Callable[[Key], Iterable[tuple[Atom, Key]]], is_final: Callable[[Key], bool]
) -> RuleAutomaton:
    """The minimal automaton for one that functions of its states describe."""
    keys, numbers = [start], {start: 0}
    edges: list[dict[Atom, int]] = []
    sources: list[list[int]] = [[]]
    for state, key in enumerate(keys):
        edges.append({})
        for atom, following in follow(key):
            if numbers.setdefault(following, len(keys)) == len(keys):
                keys.append(following)
                sources.append([])
            edges[state][atom] = target = numbers[following]
            sources[target].append(state)
        spend(6 + 2 * len(edges[state]))
        check_states(len(keys))
    final = list(map(is_final, keys))
    live = set(postorder(itertools.compress(range(len(keys)), final), sources.__getitem__))
    edges = [{atom: to for atom, to in row.items() if to in live} for row in edges]

    blocks = _equivalent_states(edges, final, sources)
    kept, number_of = [0], {blocks[0]: 0}
    for state in kept:
        for target in edges[state].values():
            if number_of.setdefault(blocks[target], len(kept)) == len(kept):
                kept.append(target)
    return RuleAutomaton(
        [{atom: number_of[blocks[to]] for atom, to in edges[state].items()} for state in kept],
        [final[state] for state in kept],
    )


def _equivalent_states(
    edges: list[dict[Atom, int]], final: list[bool], sources: list[list[int]]
) -> list[int]:
    """A block for each state, by Moore's algorithm.

    A round looks only at the states whose targets have just changed block, so that a long chain
    takes linear time.
    """
    blocks = [0] * len(edges)
    sizes = [len(edges)]
    unsettled: Collection[int] = range(len(edges))
    while unsettled:
        groups: dict[Hashable, list[int]] = {}
        for state in unsettled:
            spend(3 + len(edges[state]))
            targets = frozenset([(atom, blocks[to]) for atom, to in edges[state].items()])
            groups.setdefault((blocks[state], final[state], targets), []).append(state)
        moved: list[int] = []
        for group in sorted(groups.values(), key=len):
            block = blocks[group[0]]
            if sizes[block] > len(group):
                sizes[block] -= len(group)
                for state in group:
                    blocks[state] = len(sizes)
                sizes.append(len(group))
                moved += group
        unsettled = {source for state in moved for source in sources[state]}
    return blocks


class RuleNFA:
    """An automaton over atoms as it is put together, from `start` to `end`."""

    def __init__(self) -> None:
        self._edges: list[list[tuple[Atom, int]]] = []
        self._epsilons: list[list[int]] = []
        self.start, self.end = self.add_state(), self.add_state()

    def add_state(self) -> int:
        check_states(len(self._edges))
        spend(2)
        self._edges.append([])
        self._epsilons.append([])
        return len(self._edges) - 1

    def add_edge(self, source: int, atom: Atom, target: int) -> None:
        self._edges[source].append((atom, target))

    def add_epsilon(self, source: int, target: int) -> None:
        self._epsilons[source].append(target)

    def include(self, rule: RuleAutomaton, target: int) -> int:
        """Copies `rule` in, to go on to `target`. Its states are numbered from the result on."""
        first = len(self._edges)
        for edges, is_final in zip(rule.edges, rule.final, strict=True):
            spend(len(edges))
            state = self.add_state()
            self._edges[state] = [(atom, first + to) for atom, to in edges.items()]
            if is_final:
                self.add_epsilon(state, target)
        return first

    def determinized(self) -> RuleAutomaton:
        """The DFA of every sequence of atoms but the empty one."""

        def closure(states: list[int]) -> tuple[int, ...]:
            seen = set(states)
            for state in states:
                for target in self._epsilons[state]:
                    if target not in seen:
                        seen.add(target)
                        states.append(target)
            spend(2 + len(states))
            return tuple(sorted([s for s in seen if self._edges[s] or s == self.end]))

        def follow(states: tuple[int, ...]) -> Iterator[tuple[Atom, tuple[int, ...]]]:
            targets: dict[Atom, list[int]] = {}
            for state in states:
                for atom, target in self._edges[state]:
                    targets.setdefault(atom, []).append(target)
            return ((atom, closure(group)) for atom, group in targets.items())

        start = tuple([state for state in closure([self.start]) if state != self.end])
        return explore(start, follow, lambda states: self.end in states)
