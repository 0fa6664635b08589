"""The public Grammar class."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, Literal, SupportsIndex, TypeVar

import numpy.typing as npt

from jaxkern._serialization import versioned_pickles
from jaxkern.grammar import _ir, _table
from jaxkern.grammar._automaton import Automaton, NothingMatches
from jaxkern.grammar._frontends import dfa, gbnf, json_schema, lark, regex, structural_tag
from jaxkern.grammar._frontends.json_schema.key_order import AnyOrder, in_key_order
from jaxkern.grammar._limits import GrammarError, metered, shown, spend
from jaxkern.grammar._lowering import lower
from jaxkern.grammar._regular import languages

T = TypeVar("T")


@versioned_pickles
class Grammar:
    """A set of texts, compiled and immutable. It is independent of any vocabulary.

    Build one with a `from_*` method, and combine them: `a + b` is a text of `a` followed by one of
    `b`, and `a | b` is either. Wherever a grammar can be combined, so can a `str`, which is plain
    text. Grammars with the same table are equal and hash alike.
    """

    _automaton: Automaton

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise TypeError("build a Grammar with a class method, such as Grammar.from_choices")

    @classmethod
    def _of(cls, automaton: Automaton) -> Grammar:
        grammar = object.__new__(cls)
        grammar._automaton = automaton
        return grammar

    @classmethod
    def _from_expression(cls, expression: _ir.Expression, stacklevel: int = 4) -> Grammar:
        return cls._from_rules(_ir.RuleSet({"": expression}, ""), None, stacklevel)

    @classmethod
    def _from_rules(
        cls, rule_set: _ir.RuleSet, max_depth: SupportsIndex | None, stacklevel: int = 3
    ) -> Grammar:
        """For a public method to call, to whose caller any warning points."""
        depth = None if max_depth is None else _checked_count("max_depth", max_depth, least=1)
        lowered = lower(rule_set, depth)
        for message in lowered.warnings():
            warnings.warn(message, stacklevel=stacklevel)
        return cls._of(lowered.automaton)

    @property
    def _expression(self) -> _ir.Expression:
        return _ir.Embedded(self._automaton.nfa)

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
            return cls._from_expression(_ir.Embedded(dfa.translate(transitions, accepting, first)))

    @classmethod
    def from_choices(cls, choices: Iterable[str]) -> Grammar:
        """Exactly one of `choices`, which are plain text."""
        with metered("from_choices: choices"):
            texts: list[str] = []
            for _, choice in _listed("from_choices: choices", choices, "str"):
                texts.append(_checked_text(f"from_choices: choice {len(texts)}", choice))
                spend(len(choice) // 64)
            if not texts:
                raise GrammarError("from_choices: choices is empty, so no text could match")
            return cls._from_expression(_ir.Regular(languages.one_of(texts)))

    @classmethod
    def from_regex(cls, pattern: str) -> Grammar:
        r"""The texts that `re.fullmatch(pattern, text)` accepts.

        The syntax is Python's, with `\p{..}` for general categories, scripts and emoji.
        Back-references, atomic groups and possessive repeats are refused. So are POSIX classes,
        nested sets and set operators, which Python reads as plain characters.
        """
        if not isinstance(pattern, str):
            raise TypeError(f"from_regex: pattern must be a str, got {type(pattern).__name__}")
        with metered("from_regex"):
            parsed = regex.parse(pattern, ecma=False)
            with parsed.blamed():
                return cls._from_expression(_ir.Regular(regex.language_of(parsed)))

    @classmethod
    def from_json_schema(
        cls,
        schema: Any,
        *,
        whitespace: str = " ?",
        extra_properties: bool = False,
        lenient: bool = False,
        key_order: Literal["declared", "any"] = "declared",
    ) -> Grammar:
        """JSON texts that are valid under `schema`.

        Args:
            schema: A dict, JSON text or bytes, a `Path`, a pydantic model or `TypeAdapter`, or a
                type that pydantic can describe, such as a dataclass or `list[Model]`.
            whitespace: The regex for a gap between JSON tokens. None leads or trails.
            extra_properties: Whether to allow undeclared keys wherever the schema does. Without
                it, an object that declares properties gets only those.
            lenient: Whether to drop a keyword that cannot be enforced, with a warning, instead of
                raising `GrammarError`.
            key_order: "any" lets an object's keys come in any order, no declared one twice.
                Where that cannot be had, as past 64 keys, the declared order stays, with a warning.
        """

        def build(any_order: AnyOrder | None) -> tuple[Automaton, list[str]]:
            nfa, messages = json_schema.translate(
                schema, whitespace, extra_properties, lenient, any_order
            )
            try:
                automaton = Automaton.of(nfa)
            except NothingMatches:
                keys = "" if extra_properties else " (objects have only their declared keys)"
                raise GrammarError(f"nothing satisfies the schema at #{keys}") from None
            return automaton, messages + sorted(automaton.nfa.warnings)

        automaton, messages = in_key_order("from_json_schema", "#", key_order, build)
        for message in dict.fromkeys(messages):
            warnings.warn(message, stacklevel=2)
        return cls._of(automaton)

    @classmethod
    def from_gbnf(
        cls, text: str, *, start: str = "root", max_depth: SupportsIndex | None = None
    ) -> Grammar:
        """The texts of a grammar in GBNF, the notation of llama.cpp. Rules may be left-recursive.

        Args:
            text: The grammar.
            start: The rule that the whole text must match.
            max_depth: How deep to unroll recursion that cannot be held exactly. That refuses deeper
                texts, with a warning, and admits no invalid one. None picks a depth that fits.
        """
        _check_notation("from_gbnf", text, start)
        with metered("from_gbnf"):
            return cls._from_rules(gbnf.translate(text, start), max_depth)

    @classmethod
    def from_lark(
        cls, text: str, *, start: str = "start", max_depth: SupportsIndex | None = None
    ) -> Grammar:
        """The texts that `lark.Lark(text, start=start, lexer="dynamic_complete")` parses.

        Needs the `lark` extra. The arguments are those of `from_gbnf`.
        """
        _check_notation("from_lark", text, start)
        with metered("from_lark"):
            return cls._from_rules(lark.translate(text, start), max_depth)

    @classmethod
    def from_structural_tag(cls, tag: Any) -> Grammar:
        """The texts of a structural tag: XGrammar's JSON, as vLLM and SGLang take it.

        Args:
            tag: A dict, JSON text or bytes, a `Path`, or XGrammar's own object. It has a `format`,
                is one, or has the older form's `structures` and `triggers`.
        """
        notations: structural_tag.Notations = {
            "ebnf": lambda text: cls._from_rules(gbnf.translate(text, "root"), None)._expression,
            "lark": lambda text: cls._from_rules(lark.translate(text, "start"), None)._expression,
        }
        with metered("from_structural_tag"):
            return cls._from_expression(structural_tag.translate(tag, notations))

    @classmethod
    def token(cls, token_id: SupportsIndex) -> Grammar:
        """One special token, which has no text."""
        with metered():
            return cls._from_expression(_ir.Token(_checked_token("token: token_id", token_id)))

    @classmethod
    def marker(cls, name: str) -> Grammar:
        """The text `name`, or the special token of that name if the guide's vocabulary has one.

        If that is a stop token, the row may stop where the marker would end the text.
        """
        with metered("marker: name"):
            return cls._from_expression(_ir.Marker(_checked_marker("marker: name", name)))

    @classmethod
    def any_text(cls, excluding: Iterable[str] = ()) -> Grammar:
        """Any text, the empty one too, that holds none of the markers in `excluding`."""
        with metered("any_text: excluding"):
            listed = _listed("any_text: excluding", excluding, "str")
            markers = [_checked_marker(name, marker) for name, marker in listed]
            return cls._from_expression(_ir.AnyText(tuple(markers)))

    @classmethod
    def text_until(cls, marker: str | SupportsIndex) -> Grammar:
        """Any text, up to and including the first `marker`: a marker, or a special token's id."""
        name = "text_until: marker"
        with metered(name):
            if isinstance(marker, str):
                return cls._from_expression(_ir.TextUntil(_checked_marker(name, marker)))
            token = _ir.Token(_checked_token(name, marker, "a str or an int"))
            return cls._from_expression(_ir.Sequence((_ir.AnyText(), token)))

    @classmethod
    def sequence(cls, parts: Iterable[Grammar | str]) -> Grammar:
        """A text of each of `parts` in turn. Unlike a chain of `+`, it is compiled once."""
        with metered("sequence"):
            return cls._from_expression(_ir.Sequence(_expressions("sequence: parts", parts)))

    @classmethod
    def one_of(cls, parts: Iterable[Grammar | str]) -> Grammar:
        """A text of any one of `parts`."""
        with metered("one_of"):
            options = _expressions("one_of: parts", parts)
            if not options:
                raise GrammarError("one_of: parts is empty, so no text could match")
            return cls._from_expression(_ir.Choice(options))

    def repeat(
        self,
        min: SupportsIndex = 0,
        max: SupportsIndex | None = None,
        *,
        separator: Grammar | str = "",
    ) -> Grammar:
        """From `min` to `max` texts of this grammar, with `separator` between each two."""
        least = _checked_count("repeat: min", min, least=0)
        most = None if max is None else _checked_count("repeat: max", max, least=least)
        between = _expression_of("repeat: separator", separator)
        with metered("repeat"):
            return self._from_expression(_ir.Repeat(self._expression, least, most, between))

    def optional(self) -> Grammar:
        """A text of this grammar, or the empty text."""
        with metered("optional"):
            return self._from_expression(_ir.Repeat(self._expression, 0, 1))

    def matches(self, text: str | bytes) -> bool:
        """Whether the whole of `text` is in the grammar, with markers as text. Runs on the host."""
        if isinstance(text, str):
            text = text.encode(errors="surrogatepass")
        if not isinstance(text, bytes | bytearray):
            raise TypeError(f"matches: text must be str or bytes, got {type(text).__name__}")
        return _table.accepts(self._automaton.table, text)

    def __add__(self, other: Grammar | str) -> Grammar:
        """`a + b`: a text of `a`, and then a text of `b`."""
        return self._joined(self, other) if isinstance(other, Grammar | str) else NotImplemented

    def __radd__(self, other: str) -> Grammar:
        return self._joined(other, self) if isinstance(other, str) else NotImplemented

    @classmethod
    def _joined(cls, a: Grammar | str, b: Grammar | str) -> Grammar:
        parts = _expression_of("a + b: a", a), _expression_of("a + b: b", b)
        with metered("a + b"):
            return cls._from_expression(_ir.Sequence(parts), stacklevel=5)

    def __or__(self, other: Grammar | str) -> Grammar:
        """`a | b`: a text of either."""
        if not isinstance(other, Grammar | str):
            return NotImplemented
        with metered("a | b"):
            if isinstance(other, str):
                other = self._from_expression(_expression_of("a | b: the str", other))
            union = self._automaton.union(other._automaton)
        known = self._automaton.nfa.warnings | other._automaton.nfa.warnings
        for message in sorted(union.nfa.warnings - known):
            warnings.warn(message, stacklevel=2)
        return self._of(union)

    def __ror__(self, other: str) -> Grammar:
        return self.__or__(other)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Grammar):
            return NotImplemented
        return self._automaton.digest == other._automaton.digest

    def __hash__(self) -> int:
        return hash(self._automaton.digest)

    def __repr__(self) -> str:
        return f"<Grammar of {self._automaton.table.nbytes:,} table bytes>"


def _listed(name: str, values: Iterable[T], wanted: str) -> Iterator[tuple[str, T]]:
    """Each value with its name, such as `parts[2]`. An endless iterator meets the step limit."""
    if isinstance(values, str | bytes | bytearray) or not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a list of {wanted}, got {shown(values)}")
    for index, value in enumerate(values):
        spend(2)
        yield f"{name}[{index}]", value


def _expressions(name: str, parts: Iterable[Grammar | str]) -> tuple[_ir.Expression, ...]:
    return tuple([_expression_of(*named) for named in _listed(name, parts, "Grammar or str")])


def _expression_of(name: str, part: object) -> _ir.Expression:
    if isinstance(part, Grammar):
        return part._expression
    if not isinstance(part, str):
        raise TypeError(f"{name} must be a Grammar or a str, got {type(part).__name__}")
    return _ir.Text(_checked_text(name, part))


def _checked_marker(name: str, marker: object) -> str:
    if not (text := _checked_text(name, marker)):
        raise GrammarError(f"{name} is empty")
    return text


def _check_notation(method: str, text: object, start: object) -> None:
    for name, value in [("text", text), ("start", start)]:
        if not isinstance(value, str):
            raise TypeError(f"{method}: {name} must be a str, got {type(value).__name__}")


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


def _checked_count(name: str, value: object, least: int) -> int:
    count = _checked_index(name, value)
    if count < least:
        raise GrammarError(f"{name} must be at least {least}, got {count}")
    return count


def _checked_token(name: str, token: object, wanted: str = "an int") -> int:
    if isinstance(token, bool):
        raise TypeError(f"{name} must be {wanted}, got bool")
    token_id = _checked_index(name, token, wanted)
    if not 0 <= token_id < 1 << 31:
        raise GrammarError(f"{name} must be a token id, from 0 to 2**31 - 1, got {token_id}")
    return token_id
