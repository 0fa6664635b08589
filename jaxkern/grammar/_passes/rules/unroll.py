"""Puts a copy of a rule in place of each reference to it.

A copy is made once for each state that it returns to. A tail call returns where its caller does, so
tail recursion finds its copy already there and becomes a loop. Other recursion would make copies
without end, and so is *unrolled*: a rule may be nested in itself only `max_depth` times.
"""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Mapping

from jaxkern.grammar._ir import Reference
from jaxkern.grammar._limits import spend
from jaxkern.grammar._passes.rules.automata import Atom, RuleAutomaton


@dataclasses.dataclass(frozen=True, slots=True)
class Return:
    """Where a copy goes on. With its callers, this is the stack that inlining does away with."""

    state: int
    # How many of the returns from here down lead into each rule.
    open_rules: dict[str, int]
    caller: Copy | None = None
    caller_state: int = 0  # `state`, as the caller's automaton numbers it.


@dataclasses.dataclass(frozen=True, slots=True)
class Copy:
    rule: RuleAutomaton
    name: str
    states: list[int]
    return_: Return
    has_frame: bool = False


class Unroller(abc.ABC):
    """A subclass says what to write into. A reference to none of `automata` is an atom to it."""

    def __init__(self, automata: Mapping[str, RuleAutomaton], max_depth: int) -> None:
        self.unrolled: dict[str, None] = {}  # The rules that went past `max_depth`.
        self._automata, self._max_depth = automata, max_depth
        self._copies: dict[tuple[RuleAutomaton, str, int], int] = {}
        self._unwritten: list[Copy] = []

    @abc.abstractmethod
    def _add_states(self, count: int, name: str) -> int:
        """Adds consecutive states for the rule `name`, and returns the first."""

    @abc.abstractmethod
    def _add_epsilon(self, source: int, target: int) -> None: ...

    @abc.abstractmethod
    def _write_atom(self, copy: Copy, state: int, atom: Atom, to: int) -> None:
        """Writes an edge of `copy`, whose states are numbered as in its rule."""

    def _write_from(self, source: int, rule: RuleAutomaton, name: str, target: int) -> None:
        self._add_epsilon(source, self._copy(rule, name, Return(target, {})))
        while self._unwritten:
            self._write(self._unwritten.pop())

    def _copy(self, rule: RuleAutomaton, name: str, return_: Return) -> int:
        """The first state of the copy of `rule` that goes on to `return_`."""
        key = (rule, name, return_.state)
        if key not in self._copies:
            self._copies[key] = self._add_copy(rule, name, return_, has_frame=False)
        return self._copies[key]

    def _add_copy(self, rule: RuleAutomaton, name: str, return_: Return, has_frame: bool) -> int:
        spend(10 + len(rule.edges))
        first = self._add_states(len(rule.edges), name)
        states = [return_.state if rule.ends_at(s) else first + s for s in range(len(rule.edges))]
        self._unwritten.append(Copy(rule, name, states, return_, has_frame))
        return first

    def _write(self, copy: Copy) -> None:
        for state, edges in enumerate(copy.rule.edges):
            spend(1 + 3 * len(edges))
            source = copy.states[state]
            if copy.rule.final[state] and edges and not copy.has_frame:
                self._add_epsilon(source, copy.return_.state)
            for atom, to in edges.items():
                if isinstance(atom, Reference) and atom.name in self._automata:
                    self._write_reference(source, atom.name, self._return_to(copy, to, counts=True))
                else:
                    self._write_atom(copy, state, atom, to)

    def _return_to(self, copy: Copy, state: int, counts: bool) -> Return:
        rule, outer = copy.rule, copy.return_
        is_repeat = outer.caller and outer.caller.rule is rule and outer.caller_state == state
        if rule.ends_at(state) or (is_repeat and _is_star(rule, state)):
            return outer
        open_rules = outer.open_rules
        if counts:
            spend(len(open_rules) // 8)
            open_rules = open_rules | {copy.name: open_rules.get(copy.name, 0) + 1}
        return Return(copy.states[state], open_rules, copy, state)

    def _write_reference(self, source: int, name: str, return_: Return) -> None:
        while return_.open_rules.get(name, 0) > self._max_depth:
            self.unrolled[name] = None
            # A caller that may end here can be left for good, which loses less than the call would.
            if return_.caller is None or not return_.caller.rule.final[return_.caller_state]:
                return
            spend(1)
            return_ = return_.caller.return_
        self._add_epsilon(source, self._copy(self._automata[name], name, return_))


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
