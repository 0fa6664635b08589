"""How each family of models writes a reply, as its chat template does."""

import dataclasses
import functools
import json
import string
from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

from jaxkern.grammar._frontends.markers import MARKER
from jaxkern.grammar._limits import shown

Spellings: TypeAlias = str | Sequence[str]
NAME, ID = "{name}", "{id}"
ID_CHARACTERS, ID_LENGTH = string.ascii_letters + string.digits, 9
_PLACEHOLDERS = {
    "call": "{arguments}",
    "calls": "{calls}",
    "reasoning": "{text}",
    "answer": "{text}",
    "preamble": "{text}",
}


class Delimiters(NamedTuple):
    """The texts that may stand before a placeholder, and those that may stand after it."""

    before: tuple[str, ...]
    after: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class ToolStyle:
    """How a model writes tool calls: a template for each part of its reply.

    A template is plain text round its placeholders, and other braces need no escape. Text such as
    `<tag>` or `[TAG]` is a marker, so it may be a special token. Where a template is a list of
    spellings, the start of any one may go with the end of any other.

    Args:
        call: One call, with `{name}` and then `{arguments}`. A name between double quotes is
            escaped as in JSON. `{id}` stands for nine letters or digits, which `parse` drops.
        separator: What stands between two calls, or None if a reply has at most one.
        calls: All the calls together, as `{calls}`.
        syntax: That of the arguments: "json", "gemma", or "xml" for Qwen3-Coder's parameter tags.
        reasoning: The reasoning block, round `{text}`. By default there is none.
        answer: A reply with no call, round `{text}`.
        preamble: The text that may come before the calls, round `{text}`.
        text_after_calls: Whether free text may follow the calls too.
    """

    call: Spellings
    _: dataclasses.KW_ONLY
    separator: str | None = ""
    calls: Spellings = "{calls}"
    syntax: Literal["json", "gemma", "xml"] = "json"
    reasoning: Spellings = ()
    answer: Spellings = "{text}"
    preamble: Spellings = "{text}"
    text_after_calls: bool = False

    def __post_init__(self) -> None:
        for field in _PLACEHOLDERS:
            object.__setattr__(self, field, _checked_spellings(field, getattr(self, field)))
        if not isinstance(self.separator, str | None):
            raise TypeError(f"ToolStyle: separator must be a str or None, got {self.separator!r}")
        if self.syntax not in ("json", "gemma", "xml"):
            raise ValueError(
                f"ToolStyle: syntax must be 'json', 'gemma' or 'xml', got {self.syntax!r}"
            )
        layout = layout_of(self)
        if any(text.count(NAME) != 1 for text in layout.call.before):
            raise ValueError("ToolStyle: call must hold {name} once, before {arguments}")
        if "" in layout.openings:
            raise ValueError(
                "ToolStyle: call must start with fixed text, to tell it from an answer"
            )
        if "" in (*layout.reasoning.before, *layout.reasoning.after):
            raise ValueError("ToolStyle: reasoning must have fixed text on both sides of {text}")


def _checked_spellings(field: str, given: object) -> tuple[str, ...]:
    spellings = (given,) if isinstance(given, str) else given
    if not isinstance(spellings, list | tuple) or not all(isinstance(s, str) for s in spellings):
        raise TypeError(f"ToolStyle: {field} must be a str or a list of them, got {shown(given)}")
    placeholder = _PLACEHOLDERS[field]
    if any(s.count(placeholder) != 1 for s in spellings) or not (spellings or field == "reasoning"):
        raise ValueError(f"ToolStyle: {field} must hold {placeholder} once, got {shown(given)}")
    if field != "call" and any(ID in spelling for spelling in spellings):
        raise ValueError(f"ToolStyle: only call may hold {ID}, and {field} does")
    return tuple(spellings)


class Layout(NamedTuple):
    """A style, with its templates cut at their placeholders."""

    style: ToolStyle
    call: Delimiters
    calls: Delimiters
    reasoning: Delimiters
    answer: Delimiters
    preamble: Delimiters

    @property
    def openings(self) -> list[str]:
        """The fixed texts with which the calls may begin."""
        starts = [outer + inner for outer in self.calls.before for inner in self.call.before]
        return [start.partition(NAME)[0].partition(ID)[0] for start in starts]

    @property
    def not_in_reasoning(self) -> tuple[str, ...]:
        return _first_markers(self.reasoning.after)

    @property
    def not_in_content(self) -> tuple[str, ...]:
        """Without these, a reply has one reading, even if the prompt opened its reasoning."""
        fixed = [*self.reasoning.before, *self.reasoning.after]
        if "" in (*self.answer.before, *self.preamble.after):  # Nothing else parts text and calls.
            fixed += self.openings
        return _first_markers((*fixed, *self.answer.after, *self.preamble.after))


def layout_of(style: ToolStyle) -> Layout:
    def cut(field: str) -> Delimiters:
        halves = [text.split(_PLACEHOLDERS[field]) for text in getattr(style, field)]
        return Delimiters(*(tuple(dict.fromkeys(half[i] for half in halves)) for i in range(2)))

    return Layout(style, *map(cut, _PLACEHOLDERS))


def around_name(start: str, name: str) -> tuple[str, str, str]:
    """The start of a call: the text before the name, the name as it is written, and the rest."""
    before, after = start.split(NAME)
    is_quoted = before.endswith('"') and after.startswith('"')
    return before, json.dumps(name, ensure_ascii=False)[1:-1] if is_quoted else name, after


def _first_marker(text: str) -> str:
    found = MARKER.search(text)
    return found[0] if found else text


def _first_markers(texts: Sequence[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(_first_marker(text) for text in texts if text))


# Qwen writes two line feeds after the block, and SmolLM3 one.
_THINK = ["<think>{text}</think>" + "\n" * count for count in range(3)]
_mistral = functools.partial(ToolStyle, reasoning="[THINK]{text}[/THINK]")

# A model may write a reply in any one of its entry's styles.
STYLES: dict[str, list[ToolStyle]] = {
    "hermes": [
        ToolStyle(
            '<tool_call>\n{"name": "{name}", "arguments": {arguments}}\n</tool_call>',
            separator="\n",
            reasoning=_THINK,
        )
    ],
    "llama3": [
        ToolStyle(
            '{"name": "{name}", "parameters": {arguments}}',
            separator=None,
            calls=["{calls}", "<|python_tag|>{calls}"],
            reasoning=_THINK,
        )
    ],
    "mistral": [
        _mistral(
            [
                "[TOOL_CALLS]{name}[ARGS]{arguments}",
                "[TOOL_CALLS]{name}[CALL_ID]{id}[ARGS]{arguments}",
            ]
        ),
        _mistral(  # Before Mistral Small 3.2.
            [
                '{"name": "{name}", "arguments": {arguments}}',
                '{"name": "{name}", "arguments": {arguments}, "id": "{id}"}',
            ],
            separator=", ",
            calls=["[TOOL_CALLS][{calls}]", "[TOOL_CALLS] [{calls}]"],
        ),
    ],
    "qwen3_coder": [
        ToolStyle(
            "<tool_call>\n<function={name}>\n{arguments}</function>\n</tool_call>",
            separator="\n",
            syntax="xml",
            reasoning=_THINK,
        )
    ],
    # `<|call|>` and `<|return|>` are usually stop tokens, which a decoded reply does not hold.
    "harmony": [
        ToolStyle(
            [
                " to=functions.{name}<|channel|>commentary json<|message|>{arguments}",
                " to=functions.{name}<|channel|>commentary <|constrain|>json<|message|>{arguments}",
                "<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{arguments}",
                "<|channel|>commentary to=functions.{name}<|constrain|>json<|message|>{arguments}",
            ],
            separator="<|call|><|start|>assistant",
            calls=["{calls}<|call|>", "{calls}"],
            reasoning="<|channel|>analysis<|message|>{text}<|end|><|start|>assistant",
            answer=[
                f"<|channel|>final<|message|>{{text}}{e}" for e in ("<|return|>", "<|end|>", "")
            ],
            preamble="<|channel|>commentary<|message|>{text}<|end|><|start|>assistant",
        )
    ],
    "gemma4": [
        ToolStyle(
            "<|tool_call>call:{name}{arguments}<tool_call|>",
            syntax="gemma",
            reasoning="<|channel>thought\n{text}<channel|>",
            text_after_calls=True,
        )
    ],
}


def styles_of(style: object) -> list[ToolStyle]:
    if isinstance(style, ToolStyle):
        return [style]
    wanted = f"Tools: style must be a ToolStyle or one of {', '.join(map(repr, STYLES))}"
    if not isinstance(style, str):
        raise TypeError(f"{wanted}, got {shown(style)}")
    if style not in STYLES:
        raise ValueError(f"{wanted}, got {shown(style)}")
    return STYLES[style]
