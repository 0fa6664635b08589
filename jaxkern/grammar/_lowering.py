"""Lowers the rule IR to an automaton, and decides what to give up where it cannot be exact."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from jaxkern.grammar import _limits
from jaxkern.grammar._automaton import Automaton, CannotCombine, measured
from jaxkern.grammar._ir import Embedded, Reference, RuleSet, Text
from jaxkern.grammar._limits import DEFAULT_CAPACITY, allowance, located, steps_left
from jaxkern.grammar._nfa import NFA
from jaxkern.grammar._passes.determinize import OnConflict, TooManyDeferred
from jaxkern.grammar._passes.rules import (
    Bracket,
    Expansion,
    Rules,
    build,
    place_of,
    with_flat_frames,
)
from jaxkern.grammar._passes.rules.graphs import cycles
from jaxkern.grammar._passes.whole_words import has_names, with_whole_words

_DEPTHS = (2, 3, 4, 6, 8, 12, 16, 24, 32)  # Those to try after 1, when the caller names none.
_ENOUGH_DEPTH = 4  # A greater depth than this is worth only a tenth of the compiler's steps.
_LEAST_DEPTH = 2  # Rather than unroll to less than this, words are read whole.
_EXACT_DEFERRED = 3  # A conflict that needs more deferred frames is likely to need any number.
_STEPS_FOR_A_STATE = 50  # About the least that it takes to compile a state of expanded rules.


class Lowered(NamedTuple):
    automaton: Automaton
    unrolled: list[str]  # The rules whose deeper texts it lacks.
    depth: int
    has_whole_words: bool = False
    markers_win: bool = False

    def warnings(self) -> Iterator[str]:
        """What to tell the user of the texts that were dropped."""
        yield from sorted(self.automaton.nfa.warnings)
        if self.has_whole_words:
            yield (
                "the grammar is too large to hold exactly, so its words are read whole: a text may "
                "be refused if it runs two words together, or has a keyword for a name"
            )
        if self.markers_win:
            yield (
                "the grammars are too large to combine exactly: a text may be refused if it has a "
                "marker inside a string or a comment"
            )
        if self.unrolled:
            names = ", ".join(map(repr, sorted(self.unrolled)))
            yield (
                f"the recursion of rule{'s' * (len(self.unrolled) > 1)} {names} cannot be held "
                f"exactly, and is unrolled to depth {self.depth}: texts that nest deeper may be "
                "refused"
            )


def lower(rule_set: RuleSet, max_depth: int | None) -> Lowered:
    if isinstance(start := rule_set.rules[rule_set.start], Embedded) and not start.part:
        return Lowered(Automaton.of(start.nfa), [], 0)
    if not rule_set.start:
        return _combined(Expansion(build(rule_set), (), 1).nfa)
    with located(place_of(rule_set.start)):
        lowered = _best(build(rule_set), max_depth)
    return lowered._replace(automaton=lowered.automaton.with_exact_needs())


def _combined(nfa: NFA) -> Lowered:
    """For a lone expression, which has no recursion of its own."""
    if nfa.markers_win or not (nfa.max_deferred and nfa.marker_ends):
        return Lowered(Automaton.of(nfa), [], 0)
    # A marker inside a program's comment starts a second reading, and the states then multiply.
    with allowance(steps_left() // 4):
        return Lowered(Automaton.of(nfa), [], 0)
    nfa.markers_win = True
    return Lowered(Automaton.of(nfa), [], 0, markers_win=True)


def _best(rules: Rules, max_depth: int | None) -> Lowered:
    first = Expansion(rules, (), 1)
    every_text = _EveryText(rules, first).at_depth
    if not first.brackets or not has_names(first.nfa):
        return _deepest(every_text, max_depth)
    lowered, steps = None, steps_left() // 3
    if _STEPS_FOR_A_STATE * len(first.nfa.edges) < steps:
        with allowance(steps):
            lowered = _deepest(every_text, max_depth)
    whole_words = functools.partial(_with_whole_words, rules)
    if lowered is None:
        return _deepest(whole_words, max_depth)
    if lowered.unrolled and lowered.depth < (max_depth or _LEAST_DEPTH):
        with allowance(steps_left()):
            other = _deepest(whole_words, max_depth)
            return other if not other.unrolled or other.depth > lowered.depth else lowered
    return lowered


def _deepest(at_depth: Callable[[int], Lowered], max_depth: int | None) -> Lowered:
    # Conflicts are cheapest to find at the least depth.
    lowered = at_depth(1)
    if not lowered.unrolled or max_depth == 1:
        return lowered
    if max_depth is not None:
        return at_depth(max_depth)
    first_left = steps_left()
    for depth in _DEPTHS:
        spent, size = first_left - steps_left(), lowered.automaton.table.nbytes
        if size > DEFAULT_CAPACITY or steps_left() < lowered.automaton.steps:
            break
        with allowance(steps_left() if depth <= _ENOUGH_DEPTH else _limits.MAX_STEPS // 10 - spent):
            deeper = at_depth(depth)
            if deeper.automaton.table.nbytes <= DEFAULT_CAPACITY:
                lowered = deeper
        # The table tends to grow by at least the same factor again.
        next_size = lowered.automaton.table.nbytes**2 // size
        if lowered.depth != depth or not lowered.unrolled or next_size > DEFAULT_CAPACITY:
            break
    return lowered


def _with_whole_words(rules: Rules, depth: int) -> Lowered:
    """Every bracket keeps its frame here, and up to `depth` frames are deferred."""
    rules, unrolled = with_flat_frames(rules, depth)
    expansion = Expansion(rules, (), depth)
    nfa = with_whole_words(expansion.nfa)
    nfa.has_rough_needs = nfa.may_drop_deferred = True
    nfa.max_deferred = depth
    automaton = Automaton.determinized(nfa, measured(nfa), OnConflict.DROP)
    deferred = {bracket.rule for bracket in expansion.brackets_of(automaton.dropped_rules)}
    return Lowered(
        automaton, [*deferred.union(unrolled, expansion.unrolled)], depth, has_whole_words=True
    )


def _has_multibyte_text(bracket: Bracket) -> bool:
    return any(isinstance(atom, Text) and not atom.text.isascii() for atom in bracket.body.atoms())


class _EveryText:
    """Settles conflicts by inlining or deferring frames, or else takes their brackets' frames."""

    def __init__(self, rules: Rules, first: Expansion) -> None:
        """`first` is the expansion at depth 1, with every frame."""
        self._rules, self._first = rules, first
        self._without_frame: set[Bracket] = set()

    def at_depth(self, depth: int) -> Lowered:
        while True:
            expansion = self._first
            if depth > 1 or self._without_frame:
                expansion = Expansion(self._rules, self._without_frame, depth)
            if automaton := self._compiled(expansion):
                return Lowered(automaton, list(expansion.unrolled), depth)

    def _compiled(self, expansion: Expansion) -> Automaton | None:
        """None if some brackets have lost their frames, and the expansion must be made again."""
        nfa = expansion.nfa
        if not expansion.brackets:
            return Automaton.of(nfa)
        nfa.has_rough_needs = True
        distances = measured(nfa)
        automaton = Automaton.determinized(nfa, distances, OnConflict.DROP)
        if not automaton.conflicts:
            return automaton
        brackets = expansion.brackets_of(automaton.conflicts.ends())
        if not brackets:
            # A character of several bytes is a call, unless it opens or closes a bracket.
            brackets = set(filter(_has_multibyte_text, expansion.brackets.values()))
            if not brackets:
                return Automaton.of(nfa)
            with allowance(steps_left() // 4), contextlib.suppress(CannotCombine):
                return Automaton.of(nfa)
        start: list[str | Bracket] = [self._rules.start]
        recursive = set(itertools.chain(*cycles(start, self._callees)))
        if brackets <= recursive:
            # Where only the outermost levels conflict, inlining those calls is exact.
            if recursive.isdisjoint(self._without_frame):
                with allowance(min(_limits.MAX_STEPS // 20, 10 * automaton.steps)):
                    if inlined := automaton.inlined():
                        return inlined
            nfa.max_deferred = _EXACT_DEFERRED
            try:
                with allowance(steps_left() // 2):
                    deferring = Automaton.determinized(nfa, distances, OnConflict.DROP)
                    if not deferring.conflicts:
                        return deferring
            except TooManyDeferred as error:
                brackets = brackets & expansion.brackets_of(error.rules) or brackets
        guesses = {bracket for bracket in brackets if bracket.is_guess}
        self._without_frame |= (brackets - recursive) or guesses or brackets
        return None

    def _callees(self, node: str | Bracket) -> Iterator[str | Bracket]:
        rule = node.body if isinstance(node, Bracket) else self._rules.automata[node]
        for atom in rule.atoms():
            if isinstance(atom, Bracket | Reference):
                yield atom if isinstance(atom, Bracket) else atom.name
