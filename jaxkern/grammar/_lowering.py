"""Lowers the rule IR to an automaton, and decides what has to be unrolled, and how deep."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from jaxkern.grammar import _limits
from jaxkern.grammar._automaton import Automaton, measured
from jaxkern.grammar._ir import Embedded, Reference, RuleSet
from jaxkern.grammar._limits import DEFAULT_CAPACITY, allowance, steps_left
from jaxkern.grammar._passes.determinize import OnConflict
from jaxkern.grammar._passes.rules import Bracket, Expansion, Rules, build
from jaxkern.grammar._passes.rules.graphs import cycles

_DEPTHS = (2, 3, 4, 6, 8, 12, 16, 24, 32)  # Those to try after 1, when the caller names none.
_ENOUGH_DEPTH = 4  # A greater depth than this is worth only a tenth of the compiler's steps.


class Lowered(NamedTuple):
    automaton: Automaton
    unrolled: list[str]  # The rules whose deeper texts it lacks.
    depth: int


def lower(rule_set: RuleSet, max_depth: int | None) -> Lowered:
    if isinstance(start := rule_set.rules[rule_set.start], Embedded) and not start.part:
        return Lowered(Automaton.of(start.nfa), [], 0)
    lowered = _deepest(_Lowering(build(rule_set)), max_depth)
    if lowered.automaton.nfa.has_rough_needs and rule_set.start:
        return lowered._replace(automaton=lowered.automaton.with_exact_needs())
    return lowered


def _deepest(lowering: "_Lowering", max_depth: int | None) -> Lowered:
    # Conflicts are cheapest to find at the least depth.
    lowered = lowering.at_depth(1)
    if not lowered.unrolled or max_depth == 1:
        return lowered
    if max_depth is not None:
        return lowering.at_depth(max_depth)
    first_left = steps_left()
    for depth in _DEPTHS:
        spent = first_left - steps_left()
        with allowance(steps_left() if depth <= _ENOUGH_DEPTH else _limits.MAX_STEPS // 10 - spent):
            deeper = lowering.at_depth(depth)
            if deeper.automaton.table.nbytes <= DEFAULT_CAPACITY:
                lowered = deeper
        if lowered.depth != depth or not lowered.unrolled:
            break
    return lowered


class _Lowering:
    """Takes the frames from brackets that conflict, until none does."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._without_frame: set[Bracket] = set()

    def at_depth(self, depth: int) -> Lowered:
        while True:
            expansion = Expansion(self._rules, self._without_frame, depth)
            if automaton := self._compiled(expansion):
                return Lowered(automaton, list(expansion.unrolled), depth)

    def _compiled(self, expansion: Expansion) -> Automaton | None:
        """None if some brackets have lost their frames, and the expansion must be made again."""
        nfa = expansion.nfa
        if not expansion.brackets:
            return Automaton.of(nfa)
        nfa.has_rough_needs = True
        automaton = Automaton.determinized(nfa, measured(nfa), OnConflict.DROP)
        if not automaton.conflicts:
            return automaton
        brackets = {
            expansion.brackets[e] for e in automaton.conflicts.ends() & {*expansion.brackets}
        }
        if not brackets:
            return Automaton.of(nfa)
        start: list[str | Bracket] = [self._rules.start]
        recursive = set(itertools.chain(*cycles(start, self._callees)))
        # Where only the outermost levels conflict, inlining those calls is exact.
        if brackets <= recursive and recursive.isdisjoint(self._without_frame):
            with allowance(_limits.MAX_STEPS // 20):
                if inlined := automaton.inlined():
                    return inlined
        guesses = {bracket for bracket in brackets if bracket.is_guess}
        self._without_frame |= (brackets - recursive) or guesses or brackets
        return None

    def _callees(self, node: str | Bracket) -> Iterator[str | Bracket]:
        rule = node.body if isinstance(node, Bracket) else self._rules.automata[node]
        for atom in rule.atoms():
            if isinstance(atom, Bracket | Reference):
                yield atom if isinstance(atom, Bracket) else atom.name
