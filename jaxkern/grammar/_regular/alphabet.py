r"""Equivalence classes of characters, which make the sets in an automaton small.

`\w+@x` tells only four kinds of character apart: `@`, `x`, the rest of `\w`, and all others. So
`\w` becomes a set of two classes, where as a set of characters it takes tens of kilobytes.
"""

from collections.abc import Iterable
from typing import TypeAlias

from jaxkern.grammar._limits import spend
from jaxkern.grammar._regular import charset
from jaxkern.grammar._regular.charset import EVERY, CharSet
from jaxkern.grammar._regular.languages import Language

# A set of classes, as the bits of an int. As in a CharSet, the last is the sign bit.
Classes: TypeAlias = int


class Alphabet:
    """The fewest classes of which each of some sets is a union."""

    def __init__(self, sets: Iterable[CharSet]) -> None:
        distinct = [chars for _, chars in {_key(EVERY), *map(_key, sets)}]
        distinct.sort(key=lambda chars: (chars < 0, chars.bit_count(), chars))
        blocks = charset.partition((chars, index) for index, chars in enumerate(distinct))
        self._blocks = [chars for chars, _ in blocks]
        holds = [0] * len(distinct)
        for number, (_, indices) in enumerate(blocks):
            for index in indices:
                holds[index] |= (-1 if number == len(blocks) - 1 else 1) << number
        self._classes = dict(zip(map(_key, distinct), holds, strict=True))
        self._characters: dict[tuple[int, Classes], CharSet] = {}

    def classes(self, chars: CharSet) -> Classes:
        """Those of one of the given sets."""
        return self._classes[_key(chars)]

    def characters(self, classes: Classes) -> CharSet:
        if (key := _key(classes)) not in self._characters:
            chars, left = 0, classes & ((1 << len(self._blocks)) - 1)
            while left:
                number = left.bit_length() - 1
                chars |= self._blocks[number]
                left ^= 1 << number
                spend(1 + charset.weight(chars) // 16)
            self._characters[key] = chars
        return self._characters[key]

    def over_classes(self, language: Language) -> Language:
        moves = [[(self.classes(chars), to) for chars, to in row] for row in language.moves]
        return Language(moves, language.accepting)

    def over_characters(self, language: Language) -> Language:
        moves = [[(self.characters(classes), to) for classes, to in row] for row in language.moves]
        return Language(moves, language.accepting)


def _key(members: int) -> tuple[int, int]:
    """A set as a dict's key. Alone, all the sets of one member have only 61 different hashes."""
    return members.bit_length(), members
