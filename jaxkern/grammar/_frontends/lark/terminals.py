r"""The texts that Lark's `dynamic_complete` lexer takes as one terminal.

The lexer calls `re.match` at the terminal's position, and again on each proper prefix of that
match, cut out of the text. So a terminal is not every full match of its regex. `/a|ab/` is never
`ab`, and `/".*?"/` ends at its second quote. An ignored terminal has only the first call, so
`%ignore / +/` takes every space that there is.

That, and assertions such as `\b` and `(?!\d)`, make a terminal depend on the text around it.
"""

import enum
import functools
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from jaxkern.grammar._frontends.regex.first_match import FirstMatch, State
from jaxkern.grammar._frontends.regex.subsets import History
from jaxkern.grammar._frontends.regex.tree import Tree
from jaxkern.grammar._limits import spend
from jaxkern.grammar._regular import charset, languages
from jaxkern.grammar._regular.alphabet import Classes
from jaxkern.grammar._regular.languages import ANY_TEXT, Language
from jaxkern.grammar._regular.minimal import Minimal, minimal


class Case(NamedTuple):
    """The terminal may be any of `text`, if all that comes before and after it is in these."""

    text: Language
    before: Language = ANY_TEXT
    after: Language = ANY_TEXT


def cases_of(tree: Tree, *, ignored: bool) -> list[Case]:
    matcher = FirstMatch(tree)
    program = matcher.program
    if not (ignored or program.anchors or program.looks):
        # A text that is its own first match is a prefix of the first match wherever it stands.
        text = languages.explore(
            matcher.start(matcher.no_history),
            matcher.follow,
            lambda state: matcher.accepts(matcher.ending(state)),
        )
        return [Case(program.alphabet.over_characters(text))]

    @functools.cache
    def after(pair: _Pair) -> Minimal | None:
        return minimal(_after(matcher, *pair)) or None

    def cases_after(history: History) -> frozenset[tuple[Minimal, Minimal]]:
        start = matcher.start(history), None if ignored else matcher.start(matcher.no_history)
        texts = languages.classify(start, lambda pair: _follow_both(matcher, *pair), after)
        return frozenset((minimal(text), rest) for rest, text in texts.items())

    befores = languages.classify(matcher.no_history, matcher.follow_history, cases_after)
    return [
        Case(*map(program.alphabet.over_characters, (text, before, rest)))
        for cases, before in befores.items()
        for text, rest in cases
    ]


# The match in the whole text, and the match in a prefix that is cut out of it, while that lasts.
_Pair: TypeAlias = tuple[State, State | None]


def _follow_both(
    matcher: FirstMatch, whole: State, cut: State | None
) -> Iterator[tuple[Classes, _Pair]]:
    cut_moves = matcher.follow(cut) if cut else []
    for classes, following in matcher.follow(whole):
        spend(2 + len(cut_moves) // 8)
        for cut_classes, cut_following in cut_moves:
            if common := classes & cut_classes:
                yield common, (following, cut_following)
                classes ^= common
        if classes:
            yield classes, (following, None)


class _Stage(enum.IntEnum):
    """Where a reader of the text after the terminal is, if the terminal came from a prefix."""

    IN_PREFIX = enum.auto()
    IN_MATCH = enum.auto()
    PAST_MATCH = enum.auto()


_Guess: TypeAlias = tuple[_Stage, State, State | None]


def _after(matcher: FirstMatch, whole: State, cut: State | None) -> Language:
    """The texts before which the terminal may end here.

    Either the match in the whole text ends here, or it goes on past the end of a prefix whose match
    does. The automaton guesses where that prefix and that match end.
    """

    def follow_guess(guess: _Guess) -> Iterator[tuple[Classes, _Guess]]:
        stage, whole, cut = guess
        past_prefix = stage is _Stage.IN_MATCH or (cut is not None and matcher.accepts(cut))
        for classes, (following, cut_following) in _follow_both(matcher, whole, cut):
            if cut_following:
                yield classes, (_Stage.IN_PREFIX, following, cut_following)
            if past_prefix:
                yield classes, (_Stage.IN_MATCH, following, None)
                yield classes, (_Stage.PAST_MATCH, matcher.ending(following), None)
            elif stage is _Stage.PAST_MATCH:
                yield classes, (stage, following, None)

    def follow(guesses: frozenset[_Guess]) -> list[tuple[Classes, frozenset[_Guess]]]:
        spend(10 * len(guesses))
        moves = charset.partition(move for guess in guesses for move in follow_guess(guess))
        return [(classes, frozenset(following)) for classes, following in moves]

    def accepts(guesses: frozenset[_Guess]) -> bool:
        return any(stage is _Stage.PAST_MATCH and matcher.accepts(s) for stage, s, _ in guesses)

    start: list[_Guess] = [(_Stage.PAST_MATCH, matcher.ending(whole), None)]
    if cut:
        start.append((_Stage.IN_PREFIX, whole, matcher.ending(cut)))
    return languages.explore(frozenset(start), follow, accepts)
