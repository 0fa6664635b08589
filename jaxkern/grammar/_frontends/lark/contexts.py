"""Joins a grammar's rules to its terminals, where a terminal depends on the text around it.

Each rule gets a copy for each context that it starts in and each that it ends in, as when a
context-free language is intersected with a regular one. After `/if\\b/`, the copy of the next rule
has no texts that start with a letter.
"""

import collections
from collections.abc import Iterable, Mapping
from typing import TypeAlias

from jaxkern.grammar import _ir as ir
from jaxkern.grammar._frontends.lark.scanner import Context, Scanner, numbered
from jaxkern.grammar._frontends.notation import one_of
from jaxkern.grammar._limits import located, shown, spend

# Texts, by the context that they end in.
_Ends: TypeAlias = Mapping[Context, ir.Expression]
_Use: TypeAlias = tuple[str, Context]


def join(rules: Mapping[str, ir.Expression], scanner: Scanner, start: str) -> ir.RuleSet:
    first = scanner.start
    terminals = {name: scanner.read(name, first) for name in scanner.terminals}
    ends: _Ends
    if all(ends.keys() <= {first} for ends in terminals.values()):
        joined = {**rules, **{name: one_of(ends.values()) for name, ends in terminals.items()}}
        ends = {first: ir.Reference(start)}
    else:
        product = _Product(rules, scanner)
        joined, ends = product.rules, product.solve(start)
    whole = one_of(ir.Sequence((text, scanner.end(last))) for last, text in ends.items())
    name = f"{start} (with ignored text)"
    return ir.RuleSet({**joined, **scanner.gap_rules, name: whole}, name)


class _Product:
    """Finds the copies by a fixed point: a rule is read again when one that it uses has grown."""

    def __init__(self, rules: Mapping[str, ir.Expression], scanner: Scanner) -> None:
        self.rules: dict[str, ir.Expression] = {}
        self._given, self._scanner = dict(rules), scanner
        self._copies: dict[_Use, dict[Context, ir.Reference]] = {}
        self._counts: collections.Counter[str] = collections.Counter()
        self._users: dict[_Use, dict[_Use, None]] = collections.defaultdict(dict)
        self._pending: dict[_Use, None] = {}
        self._loops: dict[ir.Repeat, ir.Reference] = {}
        self._current: _Use

    def solve(self, start: str) -> _Ends:
        self._current = (start, self._scanner.start)
        whole = self._ends(ir.Reference(start), self._scanner.start)
        while self._pending:
            self._current, _ = self._pending.popitem()
            name, context = self._current
            with located(f"rule {shown(name)}"):
                ends = self._ends(self._given[name], context)
            copies = self._copies[self._current]
            for end, body in ends.items():
                if end not in copies:
                    copies[end] = ir.Reference(numbered(name, self._counts[name]))
                    self._counts[name] += 1
                    self._pending |= self._users[self._current]
                self.rules[copies[end].name] = body
        return whole

    def _ends(self, expression: ir.Expression, context: Context) -> _Ends:
        spend(6)
        match expression:
            case ir.Reference(name) if name in self._scanner.terminals:
                return self._scanner.read(name, context)
            case ir.Reference(name):
                if (name, context) not in self._copies:
                    self._copies[name, context], self._pending[name, context] = {}, None
                self._users[name, context][self._current] = None
                return self._copies[name, context]
            case ir.Choice(options):
                return _merged(self._ends(option, context) for option in options)
            case ir.Sequence(parts):
                ends: _Ends = {context: ir.Text("")}
                for part in parts:
                    ends = self._then(ends, part)
                return ends
        assert isinstance(expression, ir.Repeat)
        return self._repeat(expression, context)

    def _then(self, so_far: _Ends, part: ir.Expression) -> _Ends:
        return _merged(
            {end: _joined(first, second) for end, second in self._ends(part, middle).items()}
            for middle, first in so_far.items()
        )

    def _repeat(self, repeat: ir.Repeat, context: Context) -> _Ends:
        once = self._ends(repeat.body, context)
        if once.keys() == {context}:
            return {context: ir.Repeat(once[context], repeat.least, repeat.most)}
        ends: _Ends = {context: ir.Text("")}
        for _ in range(repeat.least):
            spend(1)
            ends = self._then(ends, repeat.body)
        if repeat.most is None:
            return self._then(ends, self._loop(repeat))
        counts = [ends]
        for _ in range(repeat.most - repeat.least):
            spend(1)
            counts.append(self._then(counts[-1], repeat.body))
        return _merged(counts)

    def _loop(self, repeat: ir.Repeat) -> ir.Reference:
        """A left-recursive rule for any number of the repeat's body."""
        if repeat not in self._loops:
            loop = ir.Reference(f"{self._current[0]} (repeat {len(self._loops) + 1})")
            self._given[loop.name] = ir.Choice((ir.Sequence(()), ir.Sequence((loop, repeat.body))))
            self._loops[repeat] = loop
        return self._loops[repeat]


def _joined(first: ir.Expression, second: ir.Expression) -> ir.Sequence:
    parts = first.parts if isinstance(first, ir.Sequence) else (first,)
    spend(2 + len(parts) // 16)
    return ir.Sequence((*parts, second))


def _merged(alternatives: Iterable[_Ends]) -> _Ends:
    options = collections.defaultdict(list)
    for ends in alternatives:
        for end, expression in ends.items():
            options[end].append(expression)
    return {end: one_of(some) for end, some in options.items()}
