"""Writes rules into an NFA over bytes: a call for each bracket, and a copy for each reference."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import assert_never

from jaxkern.grammar import _ir
from jaxkern.grammar._limits import LimitError
from jaxkern.grammar._nfa import NFA
from jaxkern.grammar._passes.encode import Encoder
from jaxkern.grammar._passes.rules.automata import Atom, Bracket, RuleAutomaton
from jaxkern.grammar._passes.rules.build import Rules, place_of
from jaxkern.grammar._passes.rules.unroll import Copy, Return, Unroller
from jaxkern.grammar._regular import charset, languages


class Expansion(Unroller):
    """The NFA of `rules`, in which the brackets of `without_frame` are copied as rules are."""

    def __init__(self, rules: Rules, without_frame: Collection[Bracket], max_depth: int) -> None:
        super().__init__(rules.automata, max_depth)
        self.nfa = nfa = NFA()
        self.brackets: dict[int, Bracket] = {}  # By the end of the NFA's rule for each.
        self._bodies, self._without_frame = rules.bodies, without_frame
        self._encoder = Encoder(nfa, escapes=False)
        self._frames: dict[Bracket, int] = {}
        self._leaves: dict[tuple[_ir.Leaf, int], int] = {}
        self._shifts: dict[NFA, int] = {}  # How each embedded NFA's states are renumbered.
        self._embedded: set[_ir.Embedded] = set()

        if rules.may_be_empty:
            nfa.add_epsilon(nfa.start, nfa.end)
        try:
            self._write_from(nfa.start, rules.automata[rules.start], rules.start, nfa.end)
        except LimitError as error:
            raise error.at(nfa.commonest_place(range(len(nfa.edges)))) from None

    def brackets_of(self, ends: Iterable[int]) -> set[Bracket]:
        """The brackets among the NFA's rules with these ends."""
        return {self.brackets[end] for end in ends if end in self.brackets}

    def _add_states(self, count: int, name: str) -> int:
        self.nfa.set_place(place_of(name))
        return self.nfa.add_states(count)

    def _add_epsilon(self, source: int, target: int) -> None:
        self.nfa.add_epsilon(source, target)

    def _write(self, copy: Copy) -> None:
        super()._write(copy)
        self._encoder.mark_endless_text(_character_moves(copy.rule), copy.states)

    def _write_atom(self, copy: Copy, state: int, atom: Atom, to: int) -> None:
        assert not isinstance(atom, _ir.Reference)
        source, target = copy.states[state], copy.states[to]
        if not isinstance(atom, Bracket):
            # Only an edge into its end pops a frame, even if the text could also go on.
            if copy.has_frame and copy.rule.final[to]:
                self._write_leaf(copy.name, source, atom, copy.return_.state, is_bracket=True)
            if not (copy.has_frame and copy.rule.ends_at(to)):
                self._write_leaf(copy.name, source, atom, target, copy.has_frame and state == 0)
        elif atom in self._without_frame:
            return_ = self._return_to(copy, to, counts=False)
            self.nfa.add_epsilon(source, self._copy(atom.body, copy.name, return_))
        else:
            self.nfa.add_call(source, self._frame(atom), target)

    def _frame(self, bracket: Bracket) -> int:
        if bracket not in self._frames:
            end = self.nfa.add_rule().end
            self.brackets[end] = bracket
            body = self._bodies.get(bracket, bracket.body)
            self._frames[bracket] = self._add_copy(body, bracket.rule, Return(end, {}), True)
        return self._frames[bracket]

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
        first, ends = len(nfa.edges), []
        match leaf:
            case _ir.Regular(language):
                ends = encoder.write(language, source)
            case _ir.AnyText(excluding):
                ends = encoder.write(languages.without_markers(excluding), source)
                nfa.any_text.update(range(first, len(nfa.edges)))
            case _ir.TextUntil(marker):
                ends = encoder.write(languages.through_marker(marker), source)
                nfa.any_text.update(range(first, len(nfa.edges)))
                nfa.marker_ends.update(ends)
                for state in range(first, first + len(marker)):
                    nfa.add_edge(state, nfa.symbol_of(marker), target)
            case _ir.Marker(name):
                ends = [nfa.add_states(1)]
                encoder.add_text(source, name, *ends)
                nfa.marker_ends.update(ends)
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


def _character_moves(rule: RuleAutomaton) -> list[languages.Moves]:
    """The rule's edges that read one character, or nothing if none reads nearly all of them."""
    if not any(isinstance(atom, _ir.Characters) and atom.chars < 0 for atom in rule.atoms()):
        return []

    def chars_of(atom: Atom) -> charset.CharSet:
        if isinstance(atom, _ir.Text) and len(atom.text) == 1:
            return charset.single(atom.text)
        return atom.chars if isinstance(atom, _ir.Characters) else 0

    return [[(chars_of(atom), to) for atom, to in edges.items()] for edges in rule.edges]
