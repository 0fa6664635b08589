"""The public Grammar class."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Iterable
from typing import Any, SupportsIndex

import numpy.typing as npt

from jaxkern._serialization import versioned_pickles
from jaxkern.grammar import _table
from jaxkern.grammar._automaton import Automaton, NothingMatches
from jaxkern.grammar._frontends import dfa, json_schema, regex
from jaxkern.grammar._limits import GrammarError, metered, shown, spend
from jaxkern.grammar._nfa import NFA
from jaxkern.grammar._passes.encode import Encoder
from jaxkern.grammar._regular import languages
from jaxkern.grammar._regular.languages import Language


@versioned_pickles
class Grammar:
    """A set of texts, compiled and immutable. It is independent of any vocabulary.

    Build one with a `from_*` method, `token` or `text_until`. `a + b` is a text of `a` followed by
    one of `b`, and `a | b` is either. Both are exact, or raise `GrammarError`.
    """

    _automaton: Automaton

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise TypeError("build a Grammar with a class method, such as Grammar.from_choices")

    @classmethod
    def _compile(cls, nfa: NFA) -> Grammar:
        grammar = object.__new__(cls)
        grammar._automaton = Automaton(nfa)
        return grammar

    @classmethod
    def _from_language(cls, language: Language) -> Grammar:
        nfa = NFA()
        for state in Encoder(nfa, escapes=False).write(language, nfa.start):
            nfa.add_epsilon(state, nfa.end)
        return cls._compile(nfa)

    @classmethod
    def from_dfa(
        cls, transitions: npt.ArrayLike, accepting: npt.ArrayLike, start: SupportsIndex = 0
    ) -> Grammar:
        """The texts that a deterministic automaton over bytes accepts.

        Args:
            transitions: `int[S, 256]`, the state after each byte, or -1 where the byte is refused.
            accepting: `bool[S]`, the states in which the text is complete.
            start: The first state.
        """
        first = _checked_index("from_dfa: start", start)
        with metered("from_dfa: transitions"):
            return cls._compile(dfa.translate(transitions, accepting, first))

    @classmethod
    def from_choices(cls, choices: Iterable[str]) -> Grammar:
        """Exactly one of `choices`, which are plain text."""
        if isinstance(choices, str | bytes | bytearray) or not isinstance(choices, Iterable):
            raise TypeError(f"from_choices: choices must be a list of str, got {shown(choices)}")
        with metered("from_choices: choices"):
            texts = []
            for index, choice in enumerate(choices):
                texts.append(_checked_text(f"from_choices: choice {index}", choice))
                spend(1 + len(choice) // 64)
            if not texts:
                raise GrammarError("from_choices: choices is empty, so no text could match")
            return cls._from_language(languages.one_of(texts))

    @classmethod
    def from_regex(cls, pattern: str) -> Grammar:
        r"""The texts that `re.fullmatch(pattern, text)` accepts.

        The syntax is Python's, with `\p{..}` for general categories. Back-references, atomic
        groups and possessive repeats are refused. So are POSIX classes, nested sets and set
        operators, which Python reads as plain characters.
        """
        if not isinstance(pattern, str):
            raise TypeError(f"from_regex: pattern must be a str, got {type(pattern).__name__}")
        with metered("from_regex"):
            parsed = regex.parse(pattern, ecma=False)
            with parsed.blamed():
                return cls._from_language(regex.language_of(parsed))

    @classmethod
    def from_json_schema(
        cls,
        schema: Any,
        *,
        whitespace: str = " ?",
        extra_properties: bool = False,
        lenient: bool = False,
    ) -> Grammar:
        """JSON texts that are valid under `schema`, with keys in their declared order.

        Args:
            schema: A dict, JSON text or bytes, a `Path`, or a pydantic model.
            whitespace: The regex for a gap between JSON tokens. None leads or trails.
            extra_properties: Whether to allow undeclared keys wherever the schema does. Without
                it, an object that declares properties gets only those.
            lenient: Whether to drop a keyword that cannot be enforced, with a warning, instead of
                raising `GrammarError`.
        """
        with metered("#"):
            nfa, dropped = json_schema.translate(schema, whitespace, extra_properties, lenient)
            for message in dropped:
                warnings.warn(f"{message}; it is dropped", stacklevel=2)
            try:
                return cls._compile(nfa)
            except NothingMatches:
                keys = "" if extra_properties else " (objects have only their declared keys)"
                raise GrammarError(f"nothing satisfies the schema at #{keys}") from None

    @classmethod
    def token(cls, token_id: SupportsIndex) -> Grammar:
        """One special token, which has no text."""
        nfa = NFA()
        symbol = nfa.symbol_of(_checked_token("token: token_id", token_id))
        nfa.add_edge(nfa.start, symbol, nfa.end)
        with metered():
            return cls._compile(nfa)

    @classmethod
    def text_until(cls, marker: str | SupportsIndex) -> Grammar:
        """Any text, up to and including the first `marker`: a text, or a special token's id."""
        with metered("text_until: marker"):
            if not isinstance(marker, str):
                token = cls.token(_checked_token("text_until: marker", marker, "a str or an int"))
                return cls._from_language(languages.ANY_TEXT) + token
            if not _checked_text("text_until: marker", marker):
                raise GrammarError("text_until: marker is empty")
            return cls._from_language(languages.through_marker(marker))

    def matches(self, text: str | bytes) -> bool:
        """Whether the whole of `text` is in the grammar. Runs on the host."""
        if isinstance(text, str):
            text = text.encode(errors="surrogatepass")
        if not isinstance(text, bytes | bytearray):
            raise TypeError(f"matches: text must be str or bytes, got {type(text).__name__}")
        return _table.accepts(self._automaton.table, text)

    def __add__(self, other: Grammar) -> Grammar:
        """`a + b`: a text of `a`, and then a text of `b`."""
        if not isinstance(other, Grammar):
            return NotImplemented
        with metered("a + b"):
            nfa = NFA()
            first, second = (nfa.include(part._automaton.nfa) for part in (self, other))
            nfa.add_epsilon(nfa.start, first.start)
            nfa.add_epsilon(first.end, second.start)
            nfa.add_epsilon(second.end, nfa.end)
            return self._compile(nfa)

    def __or__(self, other: Grammar) -> Grammar:
        """`a | b`: a text of either."""
        if not isinstance(other, Grammar):
            return NotImplemented
        with metered("a | b"):
            nfa = NFA()
            for part in (self, other):
                start, end = nfa.include(part._automaton.nfa)
                nfa.add_epsilon(nfa.start, start)
                nfa.add_epsilon(end, nfa.end)
            return self._compile(nfa)

    def __repr__(self) -> str:
        return f"<Grammar of {self._automaton.table.nbytes:,} table bytes>"


def _checked_text(name: str, text: object) -> str:
    if not isinstance(text, str):
        raise TypeError(f"{name} must be a str, got {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise GrammarError(f"{name} has a lone surrogate at position {error.start}") from None
    return text


def _checked_index(name: str, value: Any, wanted: str = "an int") -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be {wanted}, got {type(value).__name__}") from None


def _checked_token(name: str, token: object, wanted: str = "an int") -> int:
    if isinstance(token, bool):
        raise TypeError(f"{name} must be {wanted}, got bool")
    token_id = _checked_index(name, token, wanted)
    if not 0 <= token_id < 1 << 31:
        raise GrammarError(f"{name} must be a token id, from 0 to 2**31 - 1, got {token_id}")
    return token_id
