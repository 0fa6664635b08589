r"""Reads a terminal, and the ignored text before it, from each context that it may stand in.

A context is what terminals can tell of the text so far, and what they demand of the rest. With
`%ignore /#[^\n]*/`, the context after `#x` demands a line feed or the end of the text. Most such
demands are met or broken by the next terminal, so that most grammars have one context between them.
"""

import collections
import functools
import itertools
import operator
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from jaxkern.grammar import _ir as ir
from jaxkern.grammar._frontends.lark.terminals import Case
from jaxkern.grammar._frontends.notation import one_character, one_of
from jaxkern.grammar._limits import located, shown, spend
from jaxkern.grammar._regular import charset, languages
from jaxkern.grammar._regular.alphabet import Alphabet, Classes
from jaxkern.grammar._regular.charset import EVERY
from jaxkern.grammar._regular.languages import Language
from jaxkern.grammar._regular.minimal import EVERY_TEXT, Minimal, minimal

_MAX_SPELLED_STEPS = 200


class Context(NamedTuple):
    # For each `Case.before`, the texts that would lead into it from here.
    before: tuple[Minimal, ...]
    rest: Minimal


class _Case(NamedTuple):
    """A Case over the scanner's classes of characters, which every language here is over."""

    text: Language
    before: Minimal
    after: Minimal


class _Item(NamedTuple):
    """A place in the text of a case."""

    case: _Case
    state: int
    context: Context


class Scanner:
    def __init__(self, terminals: Mapping[str, list[Case]], ignored: list[Case]) -> None:
        given = [*ignored, *itertools.chain(*terminals.values())]
        rows = (row for case in given for language in case for row in language.moves)
        with located("the terminals' characters"):
            self._alphabet = Alphabet(chars for row in rows for chars, _ in row)
        self.terminals = {}
        for name, own in terminals.items():
            with located(f"terminal {shown(name)}"):
                self.terminals[name] = self._over_classes(own)
        with located("%ignore"):
            self._ignored = self._over_classes(ignored)
        cases = itertools.chain(self._ignored, *self.terminals.values())
        self._watched = tuple(dict.fromkeys(c.before for c in cases if c.before != EVERY_TEXT))
        self.start = Context(self._watched, EVERY_TEXT)
        self.gap_rules: dict[str, ir.Expression] = {}
        self._gap_names: dict[Minimal, str] = {}
        # These caches last as long as the scanner does.
        self.read = functools.cache(self._read)
        self._gaps = functools.cache(self._find_gaps)
        self._gap = functools.cache(self._name_gap)
        self._moves = functools.cache(self._find_moves)
        self._remainder = functools.cache(minimal)
        self._demand = functools.cache(_demand)

    def _over_classes(self, cases: list[Case]) -> list[_Case]:
        parts = (map(self._alphabet.over_classes, case) for case in cases)
        return [
            _Case(text, minimal(before), minimal(after)) for text, before, after in parts if text
        ]

    def end(self, context: Context) -> ir.Expression:
        """The ignored text that may end the whole."""
        return self._gap(context, tuple(c for c in self._gaps(context) if c.rest.accepting[0]))

    def _read(self, terminal: str, context: Context) -> dict[Context, ir.Expression]:
        """Ignored text and then `terminal`, by the context after them."""
        middles = collections.defaultdict(list)
        gaps = self._gaps(context)
        with located(f"terminal {shown(terminal)}"):
            for middle in gaps:
                for end, text in self._texts(self.terminals[terminal], middle).items():
                    middles[end, text].append(middle)
        options = collections.defaultdict(list)
        for (end, text), some in middles.items():
            own = _expression(self._alphabet.over_characters(text))
            options[end].append(ir.Sequence((self._gap(context, tuple(some)), own)))
        return {end: one_of(some) for end, some in options.items()}

    def _name_gap(self, context: Context, ends: tuple[Context, ...]) -> ir.Expression:
        if not self._ignored:
            return ir.Text("") if ends else ir.Choice(())
        texts = (self._gaps(context)[end] for end in ends)
        with located("%ignore"):
            gap = minimal(functools.reduce(operator.or_, texts, languages.NO_TEXT))
            if gap not in self._gap_names:
                self._gap_names[gap] = name = numbered("%ignore", len(self._gap_names))
                self.gap_rules[name] = ir.Regular(self._alphabet.over_characters(gap))
        return ir.Reference(self._gap_names[gap])

    def _find_gaps(self, context: Context) -> dict[Context, Language]:
        nothing = _Case(Language([[]], [True]), EVERY_TEXT, EVERY_TEXT)
        with located("%ignore"):
            return self._classify([_Item(nothing, 0, context)], again=self._ignored)

    def _texts(self, cases: list[_Case], context: Context) -> Mapping[Context, Language]:
        if not self._watched and len(cases) == 1 and cases[0].after == EVERY_TEXT:
            # The usual terminal, whose first character settles the context, needs no product.
            first = sum(chars for chars, _ in cases[0].text.moves[0])
            ends = {end for chars, end in self._moves(context) if chars & first}
            allowed = sum(chars for chars, _ in self._moves(context))
            if not ends or (ends == {self.start} and not first & ~allowed):
                return dict.fromkeys(ends, cases[0].text)
        texts = self._classify(self._begin(cases, context), again=[])
        return {end: minimal(text) for end, text in texts.items()}

    def _begin(self, cases: list[_Case], context: Context) -> list[_Item]:
        spend(len(cases) + len(self._watched))
        failed = {
            w for w, left in zip(self._watched, context.before, strict=True) if "" not in left
        }
        return [_Item(case, 0, context) for case in cases if case.before not in failed]

    def _classify(self, start: list[_Item], *, again: list[_Case]) -> dict[Context, Language]:
        """The texts that finish one of `start` and any number of `again`, by their last context."""

        def ended(items: frozenset[_Item]) -> Context | None:
            done = [item for item in items if item.case.text.accepting[item.state]]
            rest = self._demand(frozenset((item.context.rest, item.case.after) for item in done))
            return Context(done[0].context.before, rest) if rest else None

        def follow(items: frozenset[_Item]) -> list[tuple[Classes, frozenset[_Item]]]:
            context = ended(items)
            moves = []
            for case, state, before in [*items, *(self._begin(again, context) if context else ())]:
                own, others = case.text.moves[state], self._moves(before)
                spend(8 + len(own) * len(others) * 2)
                for chars, target in own:
                    moves += [(chars & also, _Item(case, target, after)) for also, after in others]
            return [(chars, frozenset(some)) for chars, some in charset.partition(moves)]

        return languages.classify(frozenset(start), follow, ended)

    def _find_moves(self, context: Context) -> list[tuple[Classes, Context]]:
        """The context after each character that it allows."""
        moves: list[tuple[Classes, tuple[Minimal, ...]]] = [(EVERY, ())]
        for language in (*context.before, context.rest):
            row = language.moves[0] if language else []
            own = [(chars, self._remainder(language, target)) for chars, target in row]
            own.append((~sum(chars for chars, _ in row), Minimal([], [])))
            spend(len(moves) * len(own) * 2)
            moves = [(a & b, (*left, last)) for a, left in moves for b, last in own if a & b]
        return [(chars, Context(left[:-1], left[-1])) for chars, left in moves if left[-1]]


def _demand(ways: Iterable[tuple[Minimal, Minimal]]) -> Minimal:
    """The texts that are in both languages of some pair."""
    return minimal(functools.reduce(operator.or_, (a & b for a, b in ways), languages.NO_TEXT))


def _expression(language: Language) -> ir.Expression:
    """A few short texts are spelled out, so that the compiler sees the brackets in them."""
    options = []
    pending: list[tuple[int, tuple[ir.Expression, ...]]] = [(0, ())]
    for _ in range(_MAX_SPELLED_STEPS):
        spend(4)
        state, parts = pending.pop()
        if language.accepting[state]:
            options.append(ir.Sequence(parts))
        pending += [(to, (*parts, one_character(chars))) for chars, to in language.moves[state]]
        if not pending:
            return one_of(options)
    return ir.Regular(language)


def numbered(name: str, index: int) -> str:
    """The name of one of the rules that are made from one of the user's."""
    return f"{name} ({index + 1})" if index else name
