"""Writes the rules that keep a set: an object's keys in any order, and an array's unique items.

A state for each set of keys would stop at a dozen. So the frame holds the set, and a state says
only which key the text is *heading for*: of those that start with the bytes so far and are not in
the set, the one with the shortest completion. Take the keys "age", "alias" and "id":

    after a comma          switch(id, age, alias)
    heading for id         `"` `i` `d` `"` adds id        and after `"`, `a` is switch(age, alias)
    heading for age        `"` `a` `g` `e` `"` adds age   and after `"a`, `l` is switch(alias)

A byte that goes on with that key needs no test. Any other is a switch, which is dead if the set has
all of its keys. So no text is a dead end, and each state still has one shortest completion.

Where any undeclared key may come there are no dead ends, so the text heads only for required keys.
An optional one is read as an undeclared one is, and its closing quote is a switch.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple, cast

from jaxkern.grammar._frontends.json_schema import numbers
from jaxkern.grammar._frontends.json_schema.key_order import SHARED_FRAME, declared_order_warning
from jaxkern.grammar._frontends.json_schema.shapes import (
    Array,
    Literal,
    Number,
    Object,
    Shape,
    String,
)
from jaxkern.grammar._frontends.json_schema.terms import ANYTHING, Term
from jaxkern.grammar._limits import spend
from jaxkern.grammar._nfa import NFA, UNBOUNDED, Options, Rule, SetRule, Switch, Symbols
from jaxkern.grammar._regular.languages import ANY_TEXT, Language

if TYPE_CHECKING:
    from jaxkern.grammar._frontends.json_schema.writer import Writer

_QUOTE, _COMMA = 1 << ord('"'), 1 << ord(",")


class _Word(NamedTuple):
    """What adds one key to the set."""

    spellings: list[bytes]  # The shortest first.
    ends: list[tuple[Symbols, int]]  # The edges that follow any of them.


def in_order_of_keys(shape: Object, names: list[str]) -> list[str]:
    """A rule's keys are numbered with the required ones first."""
    return sorted(names, key=lambda name: name not in shape.required)


def has_escapes(names: Iterable[str]) -> bool:
    """Whether a key may be written with a backslash, or with a character of several bytes."""
    return any("\\" in json.dumps(name) for name in names)


def write_object(
    writer: Writer, shape: Object, names: list[str], rule: Rule, fallback: int, *, inline: bool
) -> None:
    """The counter counts only the members that are not required, so those always have room.

    With `inline`, an undeclared key reads its escapes with no call, as any declared key does.
    """
    nfa, required = writer.nfa, len(shape.required)
    names = in_order_of_keys(shape, names)
    is_bounded = shape.most is not None
    nfa.ends[rule.end] = (
        UNBOUNDED if shape.most is None else min(shape.most - required, UNBOUNDED - 1)
    )
    ended = nfa.add_state()

    def before_colon(term: Term, is_optional: bool) -> int:
        keyed = nfa.add_state()
        spaced = writer.after_whitespace(keyed)
        valued = writer.after_punctuation(spaced, ":", counted=is_bounded and is_optional)
        writer.value(term, valued, ended)
        return keyed

    adds = [
        _add(nfa, key, before_colon(shape.named[name], key >= required))
        for key, name in enumerate(names)
    ]
    kinds = writer.undeclared(shape)
    takes_any_key = (
        [term for _, term, _ in kinds] == [ANYTHING] and not shape.others and not is_bounded
    )
    # The trie of undeclared keys spells only plain names as a declared key is spelled.
    headed = required if takes_any_key and all(names) and not has_escapes(names) else len(names)
    words = [
        _Word([text[:-1] for text in _spellings_of_string(name)], [(_QUOTE, add)])
        for name, add in zip(names[:headed], adds, strict=False)
    ]
    options = _write_words(writer, words, required=required, is_branch=shape in writer.unions)
    undeclared = []
    if kinds:
        undeclared.append(nfa.add_state())
        spaced = writer.after_whitespace(*undeclared)
        for keys, term, _ in kinds:
            first = _write_undeclared(writer, keys, spaced, before_colon(term, True), inline)
            for key in range(headed, len(names)):
                spelled = first + cast(int, keys.state_after(names[key]))
                nfa.add_edge(spelled, _QUOTE, _switch(nfa, ((key, adds[key]),)))

    firsts = [_switch(nfa, options, most_seen=0), *undeclared]
    if not required and not shape.fewest:
        firsts.append(nfa.add_state())
        nfa.add_bytes(writer.after_whitespace(firsts[-1]), b"}", rule.end)
    for first in firsts:
        nfa.add_bytes(rule.start, b"{", first)
    spaced, after_comma = writer.after_whitespace(ended), (_switch(nfa, options), *undeclared)
    nfa.add_bytes(spaced, b"}", rule.end)
    for target in after_comma:
        nfa.add_edge(spaced, _COMMA, target)
    starts = tuple([state for _, state in options[:required]])
    warning = declared_order_warning(writer.place, SHARED_FRAME)
    nfa.sets[rule.start] = SetRule(rule.end, starts, after_comma, fallback, warning)


def write_array(
    writer: Writer, shape: Array, values: Sequence[Shape], rule: Rule, fallback: int, warning: str
) -> None:
    """The counter counts items. A number has no last byte, so the byte after an item adds it."""
    nfa, draft = writer.nfa, writer.solver.document.draft
    spelled = [_spellings_of(value, draft) for value in values]
    spelled = sorted(filter(None, spelled), key=lambda texts: len(texts[0]))
    nfa.ends[rule.end] = UNBOUNDED if shape.most is None else min(shape.most, UNBOUNDED - 1)
    nfa.sets[rule.start] = SetRule(rule.end, (), (), fallback, warning)
    if shape.fewest > len(spelled):
        return
    # There is a copy of the items for each count that is short of `minItems`.
    copies = max(shape.fewest, 1)
    before = [nfa.add_state() for _ in range(copies + 1)]
    for written in range(copies):
        ended = nfa.add_state()
        spaced = writer.after_whitespace(ended)
        nfa.add_edge(spaced, _COMMA, before[written + 1])
        if written + 1 == copies:
            nfa.add_bytes(spaced, b"]", rule.end)
        follows = nfa.edges[ended] + (
            nfa.edges[spaced] if spaced in nfa.epsilons.get(ended, ()) else ()
        )
        words = [
            _Word(texts, [(on, _add(nfa, key, to)) for on, to in follows])
            for key, texts in enumerate(spelled)
        ]
        options = _write_words(writer, words, counted=shape.most is not None)
        nfa.switches[before[written]] = Switch(options, most_seen=written)
    nfa.switches[before[-1]] = Switch(options)
    nfa.add_bytes(rule.start, b"[", before[0])
    if not shape.fewest:
        nfa.add_bytes(writer.after_punctuation(rule.start, "["), b"]", rule.end)


def _write_words(
    writer: Writer,
    words: list[_Word],
    *,
    required: int = 0,
    counted: bool = False,
    is_branch: bool = False,
) -> Options:
    """Each word's key and first state, which reads white space and then any of the words."""
    nfa = writer.nfa
    options = []
    before_words: list[int] = []
    # For each prefix, the states that have read it, and where each next symbol takes which keys.
    readers: dict[bytes, list[int]] = {}
    branches: dict[bytes, dict[Symbols, list[tuple[int, int]]]] = {}
    for key, (spellings, ends) in enumerate(words):
        first = nfa.add_state()
        options.append((key, first))
        spaced = writer.after_whitespace(first)
        before_words += range(first, len(nfa.edges))
        for text in spellings:
            spend(8 * len(text))
            state = spaced if text is spellings[0] else nfa.add_state()
            following = nfa.add_states(len(text))
            if counted:
                nfa.counted.add(following)
            for length in range(len(text) + 1):
                edges = ends if length == len(text) else [(1 << text[length], following + length)]
                nfa.edges[state] += tuple(edges)
                readers.setdefault(text[:length], []).append(state)
                for symbols, target in edges:
                    branch = branches.setdefault(text[:length], {}).setdefault(symbols, [])
                    branch.append((key, target))
                state = following + length
        if key < required:
            nfa.in_required_key |= dict.fromkeys(range(first, len(nfa.edges)), key)
    for prefix, branch_of in branches.items():
        if len(readers[prefix]) > 1 and len(branch_of) > 1:
            spend(len(readers[prefix]) * len(branch_of))
            switches = [(symbols, _switch(nfa, tuple(to))) for symbols, to in branch_of.items()]
            for state in readers[prefix]:
                own = nfa.first_symbols(state)
                nfa.edges[state] += tuple([edge for edge in switches if not edge[0] & own])
    if is_branch:
        nfa.key_readers |= dict.fromkeys(before_words, tuple(options))
        for branch_of in branches.values():
            for together in map(tuple, branch_of.values()):
                nfa.key_readers |= {state: together for _, state in together}
    return tuple(options)


def _write_undeclared(
    writer: Writer, keys: Language, source: int, target: int, inline: bool
) -> int:
    """The first of the consecutive states that stand for those of `keys`."""
    nfa = writer.nfa
    opened = nfa.add_state()
    nfa.add_edge(source, _QUOTE, opened)
    for end in writer.quoted.write(keys, opened, inline=inline):
        nfa.add_edge(end, _QUOTE, target)
    return nfa.epsilons[opened][0]


def _add(nfa: NFA, key: int, target: int) -> int:
    state = nfa.add_state()
    nfa.adds[state] = key
    nfa.add_epsilon(state, target)
    return state


def _switch(nfa: NFA, options: Options, most_seen: int | None = None) -> int:
    state = nfa.add_state()
    nfa.switches[state] = Switch(options, most_seen)
    return state


def _spellings_of_string(text: str) -> list[bytes]:
    """As `json.dumps` writes it, in UTF-8 and in ASCII. A lone surrogate is never written."""
    if text not in ANY_TEXT:
        return []
    return list(dict.fromkeys(json.dumps(text, ensure_ascii=a).encode() for a in (False, True)))


def _spellings_of(value: Shape, draft: int) -> list[bytes]:
    match value:
        case Literal(text):
            return [text]
        case Number() if value.only_value is not None:
            texts = numbers.texts_of(value.only_value, value, draft)
            return sorted([text.encode() for text in dict.fromkeys(texts)], key=len)
        case String(values=(text,)) if text in value.sure:
            return _spellings_of_string(text)
    return []
