"""The rule IR, which every front end produces: named rules, each a regular expression over leaves.

    list ::= "[" (item ("," item)*)? "]"

is `Sequence((Text("["), Repeat(Sequence((Reference("item"), Repeat(...))), 0, 1), Text("]")))`.
Rules may be empty, ambiguous, and recursive in any way. Nodes are immutable and may be shared.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import TypeAlias

from jaxkern.grammar._nfa import NFA, Rule
from jaxkern.grammar._regular.charset import CharSet
from jaxkern.grammar._regular.languages import Language


@dataclasses.dataclass(frozen=True)
class Text:
    """Exactly this text, which may be empty and has no lone surrogate."""

    text: str


@dataclasses.dataclass(frozen=True)
class Characters:
    """Any one character of a set."""

    chars: CharSet


@dataclasses.dataclass(frozen=True)
class Regular:
    """The texts of a DFA over characters, such as a regex's."""

    language: Language


@dataclasses.dataclass(frozen=True)
class Embedded:
    """The texts of an automaton over bytes: a schema's, a user's DFA, or a compiled grammar's."""

    nfa: NFA
    # Two states of the start rule, to take only the texts between them. No edge may enter the first
    # or leave the second. Several schemas can then share one NFA, and so their strings' rules.
    part: Rule | None = None


@dataclasses.dataclass(frozen=True)
class Token:
    """The special token with this id."""

    token_id: int


@dataclasses.dataclass(frozen=True)
class Marker:
    """This text, which is not empty, or the vocabulary's special token of this name."""

    name: str


@dataclasses.dataclass(frozen=True)
class AnyText:
    """Any text, the empty one too, that holds none of these markers and no special token."""

    excluding: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class TextUntil:
    """Any text, up to and including the first occurrence of a marker."""

    marker: str


@dataclasses.dataclass(frozen=True)
class Reference:
    """The texts of the rule with this name."""

    name: str


# These three compare by identity, since comparing shared subtrees could take exponential time.
@dataclasses.dataclass(frozen=True, eq=False)
class Sequence:
    """A text of each part in turn. With no parts, the empty text."""

    parts: tuple[Expression, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Choice:
    """A text of any one option. With no options, no text."""

    options: tuple[Expression, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Repeat:
    """From `least` to `most` texts of `body`, with a text of `separator` between each two."""

    body: Expression
    least: int = 0
    most: int | None = None
    separator: Expression = Text("")


Leaf: TypeAlias = Text | Characters | Regular | Embedded | Token | Marker | AnyText | TextUntil
Expression: TypeAlias = Leaf | Reference | Sequence | Choice | Repeat


@dataclasses.dataclass(frozen=True, eq=False)
class RuleSet:
    """The texts of the rule `start`. Every name that is referred to is one of `rules`."""

    rules: Mapping[str, Expression]
    start: str
