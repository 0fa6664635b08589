"""A reply in one style, as an expression of the rule IR.

reply = reasoning? (answer | preamble? call (separator call)* text?)
"""

import functools
import itertools
from collections.abc import Iterable, Mapping
from typing import Literal

from jaxkern._tools.styles import ID, ID_CHARACTERS, ID_LENGTH, Delimiters, Layout, around_name
from jaxkern.grammar._frontends.markers import with_markers
from jaxkern.grammar._ir import AnyText, Choice, Embedded, Expression, Repeat, Sequence, Text
from jaxkern.grammar._nfa import NFA
from jaxkern.grammar._regular import charset


def _call_id() -> Embedded:
    """An id may stand after each tool's name. As a rule, its states are made only once."""
    nfa = NFA()
    rule = nfa.add_rule()
    nfa.add_call(nfa.start, rule.start, nfa.end)
    states = [rule.start, *(nfa.add_state() for _ in range(ID_LENGTH - 1)), rule.end]
    for source, target in itertools.pairwise(states):
        nfa.add_edge(source, charset.of(ID_CHARACTERS), target)
    return Embedded(nfa)


_CALL_ID = _call_id()


def reply(
    layout: Layout,
    arguments: Mapping[str, Expression],
    *,
    may_answer: bool,
    parallel: bool,
    reasoning: bool | Literal["open"],
) -> Expression:
    """`arguments` has the tools that may be called, by name."""
    body = _calls(layout, arguments, parallel)
    if may_answer:
        text = AnyText(layout.not_in_content)
        preamble = Repeat(_between(layout.preamble, text), 0, 1)
        after = text if layout.style.text_after_calls else Text("")
        body = Choice((_between(layout.answer, text), Sequence((preamble, body, after))))
    if not reasoning:
        return body
    thought = AnyText(layout.not_in_reasoning)
    if reasoning == "open":
        return Sequence((thought, _any_of(layout.reasoning.after), body))
    return Sequence((Repeat(_between(layout.reasoning, thought), 0, 1), body))


def _calls(layout: Layout, arguments: Mapping[str, Expression], parallel: bool) -> Expression:
    # By the text before the name, so that it is written once and not for each tool.
    tails: dict[str, list[Expression]] = {}
    any_of = functools.cache(_any_of)
    for name, leaf in arguments.items():
        spellings: dict[tuple[str, str], list[str]] = {}
        for start in layout.call.before:
            before, written, after = around_name(start, name)
            spellings.setdefault((before, written), []).append(after)
        for (before, written), afters in spellings.items():
            tails.setdefault(before, []).append(Sequence((Text(written), any_of((*afters,)), leaf)))
    starts = [Sequence((_fixed(before), Choice((*rest,)))) for before, rest in tails.items()]
    calls: Expression = Sequence((Choice((*starts,)), _any_of(layout.call.after)))
    if parallel and layout.style.separator is not None:
        calls = Repeat(calls, 1, None, _fixed(layout.style.separator))
    return _between(layout.calls, calls)


def _between(delimiters: Delimiters, inside: Expression) -> Expression:
    return Sequence((_any_of(delimiters.before), inside, _any_of(delimiters.after)))


def _any_of(texts: Iterable[str]) -> Expression:
    return Choice(tuple(map(_fixed, texts)))


def _fixed(text: str) -> Expression:
    first, *rest = map(with_markers, text.split(ID))
    parts = [first]
    for piece in rest:
        parts += [_CALL_ID, piece]
    return Sequence((*parts,))
