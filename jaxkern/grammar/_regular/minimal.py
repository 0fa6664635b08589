"""Minimal DFAs, which are equal just when their languages are."""

from __future__ import annotations

import functools
from collections.abc import Hashable

from jaxkern.grammar._limits import spend
from jaxkern.grammar._regular.charset import CharSet
from jaxkern.grammar._regular.languages import ANY_TEXT, Language


class Minimal(Language):
    """A Language with the fewest states, numbered in a canonical order."""

    @functools.cached_property
    def _hash(self) -> int:
        return hash((*map(tuple, self.moves), *self.accepting))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Minimal)
            and self.accepting == other.accepting
            and self.moves == other.moves
        )


EVERY_TEXT = Minimal(ANY_TEXT.moves, ANY_TEXT.accepting)


def minimal(language: Language, start: int = 0) -> Minimal:
    """The texts that lead from `start` to acceptance, by Moore's algorithm."""
    if not language:
        return Minimal([], [])
    blocks = list(map(int, language.accepting))

    def moves_to_blocks(state: int) -> dict[int, CharSet]:
        row: dict[int, CharSet] = {}
        for chars, target in language.moves[state]:
            row[blocks[target]] = row.get(blocks[target], 0) | chars
        return row

    steps = sum(map(len, language.moves)) * (1 + language.weight // 16)
    while True:
        spend(10 + 2 * len(blocks) + steps)
        numbers: dict[Hashable, int] = {}
        signatures = [(b, frozenset(moves_to_blocks(s).items())) for s, b in enumerate(blocks)]
        refined = [numbers.setdefault(signature, len(numbers)) for signature in signatures]
        if len(numbers) == len(set(blocks)):
            break
        blocks = refined

    member = {block: state for state, block in enumerate(blocks)}
    order, number_of = [blocks[start]], {blocks[start]: 0}
    moves = []
    for block in order:
        row = sorted((chars, target) for target, chars in moves_to_blocks(member[block]).items())
        for _, target in row:
            if number_of.setdefault(target, len(order)) == len(order):
                order.append(target)
        moves.append([(chars, number_of[target]) for chars, target in row])
    return Minimal(moves, [language.accepting[member[block]] for block in order])
