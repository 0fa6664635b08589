"""Writes rules into an NFA: a call for each bracket, and a copy of the rule for each reference.

A copy is made once for each state that it returns to. A tail call returns where its caller does, so
tail recursion finds its copy already there and becomes a loop. Other recursion would make copies
without end, and so is *unrolled*: a rule may be nested in itself only `max_depth` times.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from typing import assert_never

from jaxkern.grammar import _ir
from jaxkern.grammar._limits import LimitError, spend
from jaxkern.grammar._nfa import NFA
from jaxkern.grammar._passes.encode import Encoder
from jaxkern.grammar._passes.rules.automata import Atom, Bracket, RuleAutomaton
from jaxkern.grammar._passes.rules.build import Rules, place_of
from jaxkern.grammar._regular import charset, languages


@dataclasses.dataclass(frozen=True, slots=True)
class _Return:
    """Where a copy goes on. With its callers, this is the stack that inlining does away with."""

    state: int
    # How many of the returns from here down lead into each rule.
    open_rules: dict[str, int]
    caller: _Copy | None = None
    caller_state: int = 0  # `state`, as the caller's automaton numbers it.


@dataclasses.dataclass(frozen=True, slots=True)
class _Copy:
    rule: RuleAutomaton
    name: str
    states: list[int]
    return_: _Return
    has_frame: bool = False


class Expansion:
    """The NFA of `rules`, in which the brackets of `without_frame` are copied as rules are."""

    def __init__(self, rules: Rules, without_frame: Collection[Bracket], max_depth: int) -> None:
        self.nfa = nfa = NFA()
        self.brackets: dict[int, Bracket] = {}  # By the end of the NFA's rule for each.
        self.unrolled: dict[str, None] = {}  # The rules that went past `max_depth`.
        self._automata, self._without_frame = rules.automata, without_frame
        self._max_depth = max_depth
        self._encoder = Encoder(nfa, escapes=False)
        self._copies: dict[tuple[RuleAutomaton, str, int], int] = {}
        self._frames: dict[Bracket, int] = {}
        self._leaves: dict[tuple[_ir.Leaf, int], int] = {}
        self._shifts: dict[NFA, int] = {}  # How each embedded NFA's states are renumbered.
        self._embedded: set[_ir.Embedded] = set()
        self._unwritten: list[_Copy] = []

        if rules.may_be_empty:
            nfa.add_epsilon(nfa.start, nfa.end)
        try:
            start = self._copy(rules.automata[rules.start], rules.start, _Return(nfa.end, {}))
            nfa.add_epsilon(nfa.start, start)
            while self._unwritten:
                self._write(self._unwritten.pop())
        except LimitError as error:
            raise error.at(nfa.commonest_place(range(len(nfa.edges)))) from None

    def _copy(self, rule: RuleAutomaton, name: str, return_: _Return) -> int:
        """The first state of the copy of `rule` that goes on to `return_`."""
        key = (rule, name, return_.state)
        if key not in self._copies:
            self._copies[key] = self._add_copy(rule, name, return_, has_frame=False)
        return self._copies[key]

    def _add_copy(self, rule: RuleAutomaton, name: str, return_: _Return, has_frame: bool) -> int:
        spend(10 + len(rule.edges))
        self.nfa.set_place(place_of(name))
        first = self.nfa.add_states(len(rule.edges))
        states = [return_.state if rule.ends_at(s) else first + s for s in range(len(rule.edges))]
        self._unwritten.append(_Copy(rule, name, states, return_, has_frame))
        return first

    def _frame(self, bracket: Bracket) -> int:
        if bracket not in self._frames:
            end = self.nfa.add_rule().end
            self.brackets[end] = bracket
            self._frames[bracket] = self._add_copy(
                bracket.body, bracket.rule, _Return(end, {}), True
            )
        return self._frames[bracket]

    def _write(self, copy: _Copy) -> None:
        nfa, rule, states = self.nfa, copy.rule, copy.states
        for state, edges in enumerate(rule.edges):
            spend(1 + 3 * len(edges))
            source = states[state]
            if rule.final[state] and edges:
                nfa.add_epsilon(source, copy.return_.state)
            for atom, to in edges.items():
                if isinstance(atom, _ir.Reference):
                    self._write_reference(source, atom.name, self._return_to(copy, to, counts=True))
                elif not isinstance(atom, Bracket):
                    is_bracket = copy.has_frame and (state == 0 or rule.final[to])
                    self._write_leaf(copy.name, source, atom, states[to], is_bracket)
                elif atom in self._without_frame:
                    return_ = self._return_to(copy, to, counts=False)
                    nfa.add_epsilon(source, self._copy(atom.body, copy.name, return_))
                else:
                    nfa.add_call(source, self._frame(atom), states[to])
        self._encoder.mark_endless_text(_character_moves(rule), states)

    def _return_to(self, copy: _Copy, state: int, counts: bool) -> _Return:
        rule, outer = copy.rule, copy.return_
        is_repeat = outer.caller and outer.caller.rule is rule and outer.caller_state == state
        if rule.ends_at(state) or (is_repeat and _is_star(rule, state)):
            return outer
        open_rules = outer.open_rules
        if counts:
            spend(len(open_rules) // 8)
            open_rules = open_rules | {copy.name: open_rules.get(copy.name, 0) + 1}
        return _Return(copy.states[state], open_rules, copy, state)

    def _write_reference(self, source: int, name: str, return_: _Return) -> None:
        while return_.open_rules.get(name, 0) > self._max_depth:
            self.unrolled[name] = None
            # A caller that may end here can be left for good, which loses less than the call would.
            if return_.caller is None or not return_.caller.rule.final[return_.caller_state]:
                return
            spend(1)
            return_ = return_.caller.return_
        self.nfa.add_epsilon(source, self._copy(self._automata[name], name, return_))

    def _write_leaf(
        self, name: str, source: int, leaf: _ir.Leaf, target: int, is_bracket: bool
    ) -> None:
        nfa = self.nfa
        if isinstance(leaf, _ir.Text) and is_bracket:
            # A frame's first and last characters cannot be calls of a decoder.
            nfa.add_bytes(source, leaf.text.encode(), target)
        elif isinstance(leaf, _ir.Text):
            self._encoder.add_text(source, leaf.text, target)
        elif isinstance(leaf, _ir.Characters):
            self._encoder.add_characters(source, leaf.chars, target)
        elif isinstance(leaf, _ir.Token):
            nfa.add_edge(source, nfa.symbol_of(leaf.token_id), target)
        else:
            if (leaf, target) not in self._leaves:
                nfa.set_place(place_of(name))
                self._leaves[leaf, target] = start = nfa.add_states(1)
                self._write_automaton(start, leaf, target)
            nfa.add_epsilon(source, self._leaves[leaf, target])

    def _write_automaton(
        self,
        source: int,
        leaf: _ir.Regular | _ir.Embedded | _ir.Marker | _ir.AnyText | _ir.TextUntil,
        target: int,
    ) -> None:
        nfa, encoder = self.nfa, self._encoder
        nfa.has_any_text |= isinstance(leaf, _ir.AnyText | _ir.TextUntil)
        ends = []
        match leaf:
            case _ir.Regular(language):
                ends = encoder.write(language, source)
            case _ir.AnyText(excluding):
                ends = encoder.write(languages.without_markers(excluding), source)
            case _ir.TextUntil(marker):
                first = len(nfa.edges)
                ends = encoder.write(languages.through_marker(marker), source)
                for state in range(first, first + len(marker)):
                    nfa.add_edge(state, nfa.symbol_of(marker), target)
            case _ir.Marker(name):
                encoder.add_text(source, name, target)
                nfa.add_edge(source, nfa.symbol_of(name), target)
            case _ir.Embedded():
                nfa.add_epsilon(source, self._embed(leaf, target))
            case _:
                assert_never(leaf)
        for end in ends:
            nfa.add_epsilon(end, target)

    def _embed(self, leaf: _ir.Embedded, target: int) -> int:
        """The leaf's first state. The rules that it calls come in once for all its uses."""
        nfa, other = self.nfa, leaf.nfa
        if other not in self._shifts:
            self._shifts[other] = nfa.include(other).start - other.start
        start, end = (s + self._shifts[other] for s in leaf.part or (other.start, other.end))
        if leaf in self._embedded:
            return nfa.copy_rule(start, end, target)[start]
        self._embedded.add(leaf)
        nfa.add_epsilon(end, target)
        return start


def _is_star(rule: RuleAutomaton, state: int) -> bool:
    """Whether what may follow `state`, twice over, is no more than it is once.

    That is so in `e ::= n ("+" e)*`, whose recursion therefore needs no stack.
    """
    edges = rule.edges[state].items()
    spend(len(rule.edges))
    return rule.final[state] and all(
        edges <= others.items()
        for others, final in zip(rule.edges, rule.final, strict=True)
        if final
    )


def _character_moves(rule: RuleAutomaton) -> list[languages.Moves]:
    """The rule's edges that read one character, or nothing if none reads nearly all of them."""
    if not any(isinstance(atom, _ir.Characters) and atom.chars < 0 for atom in rule.atoms()):
        return []

    def chars_of(atom: Atom) -> charset.CharSet:
        if isinstance(atom, _ir.Text) and len(atom.text) == 1:
            return charset.single(atom.text)
        return atom.chars if isinstance(atom, _ir.Characters) else 0

    return [[(chars_of(atom), to) for atom, to in edges.items()] for edges in rule.edges]
