"""The syntax tree of a regular expression."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import math
import sys
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from jaxkern.grammar._limits import LimitError, spend
from jaxkern.grammar._regular.charset import CharSet


class Assertion(enum.IntEnum):
    START = enum.auto()
    END = enum.auto()
    LINE_START = enum.auto()
    LINE_END = enum.auto()
    WORD_BOUNDARY = enum.auto()
    NOT_WORD_BOUNDARY = enum.auto()


class Anchor(NamedTuple):
    assertion: Assertion
    chars: CharSet = 0  # What counts as part of a word, or as the end of a line.


@dataclasses.dataclass(frozen=True)
class Sequence:
    parts: tuple[Tree, ...]


@dataclasses.dataclass(frozen=True)
class Choice:
    options: tuple[Tree, ...]


@dataclasses.dataclass(frozen=True)
class Repeat:
    body: Tree
    least: int
    most: int | None
    lazy: bool = False


@dataclasses.dataclass(frozen=True)
class LookAround:
    body: Tree
    behind: bool
    negated: bool


Tree: TypeAlias = CharSet | Anchor | LookAround | Sequence | Choice | Repeat


def width(tree: Tree) -> tuple[int, float]:
    """The fewest and the most characters in a match, counted as `re` counts them."""
    spend(2)
    match tree:
        case int():
            return 1, 1
        case Sequence(parts):
            widths = [width(part) for part in parts]
            return sum(least for least, _ in widths), sum(most for _, most in widths)
        case Choice(options):
            widths = [width(option) for option in options]
            return min(least for least, _ in widths), max(most for _, most in widths)
        case Repeat(body, times, most_times) if most_times != 0:
            least, most = width(body)
            unbounded = most_times is None or most > sys.maxsize
            return least * times, math.inf if most and unbounded else most * (most_times or 0)
    return 0, 0


class Regex(NamedTuple):
    """A parsed pattern."""

    pattern: str
    ecma: bool  # ECMA-262's dialect, in which a match may lie anywhere in the text.
    tree: Tree
    largest_repeat: int | None  # The position of the counted repeat with the highest count.

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Names the pattern, and the likeliest cause in it, if a limit is passed inside."""
        try:
            yield
        except LimitError as error:
            if self.largest_repeat is None:
                raise LimitError(f"{error}, in {_quoted(self.pattern)}") from None
            position = position_in(self.pattern, self.largest_repeat)
            raise LimitError(f"{error}; the largest repeat is {position}") from None


def position_in(pattern: str, at: int) -> str:
    return f"at position {at} of {_quoted(pattern)}"


def _quoted(pattern: str) -> str:
    return f"the pattern {pattern if len(pattern) <= 80 else pattern[:77] + '...'!r}"
