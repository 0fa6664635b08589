"""The public Tools class."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from jaxkern._tools import definitions as definitions_reader
from jaxkern._tools import reply_grammar, reply_parser
from jaxkern._tools.reply_parser import Reply
from jaxkern._tools.styles import ToolStyle, layout_of, styles_of
from jaxkern.grammar import Grammar
from jaxkern.grammar._frontends.json_schema import whitespace_language
from jaxkern.grammar._frontends.json_schema.arguments import ArgumentWriter, GemmaArgumentWriter
from jaxkern.grammar._frontends.json_schema.key_order import AnyOrder, in_key_order
from jaxkern.grammar._frontends.json_schema.parameter_tags import ParameterWriter
from jaxkern.grammar._frontends.json_schema.parts import Parts
from jaxkern.grammar._ir import Choice, RuleSet
from jaxkern.grammar._limits import shown
from jaxkern.grammar._lowering import lower

_WRITERS = {"json": ArgumentWriter, "gemma": GemmaArgumentWriter, "xml": ParameterWriter}


class Tools:
    """The tools that a model may call, and the way in which it writes a reply.

    Args:
        definitions: Each is a dict as OpenAI's or MCP's APIs have it, or a pydantic model or a
            dataclass, whose class gives the tool its name.
        style: "hermes" (Qwen, SmolLM3), "llama3", "mistral", "qwen3_coder", "harmony" (gpt-oss),
            "gemma4", or a `ToolStyle`.
    """

    def __init__(self, definitions: Iterable[Any], *, style: str | ToolStyle) -> None:
        self._layouts = [layout_of(each) for each in styles_of(style)]
        self._tools = definitions_reader.read(definitions)

    @property
    def definitions(self) -> list[dict[str, Any]]:
        """The tools in the form that `tokenizer.apply_chat_template(tools=...)` takes."""
        return [{"type": "function", "function": tool._asdict()} for tool in self._tools.values()]

    def grammar(
        self,
        choice: str | Mapping[str, Any] = "auto",
        parallel: bool = True,
        reasoning: bool | Literal["open"] = False,
        *,
        whitespace: str | None = None,
        extra_properties: bool = False,
        lenient: bool = False,
        key_order: Literal["declared", "any"] = "declared",
    ) -> Grammar:
        """The replies whose calls are all valid.

        Args:
            choice: "auto" allows text, calls or both, "required" only calls, and "none" only text.
                A tool's name asks for one call of it, as does OpenAI's `tool_choice` dict.
            parallel: Whether a reply may have several calls, if its style has a way to write them.
            reasoning: True allows a reasoning block first. "open" is for a prompt that has opened
                one, which the reply must close.
            whitespace: As for `Grammar.from_json_schema`. By default, Gemma's syntax has none.
            extra_properties: As for `Grammar.from_json_schema`.
            lenient: As for `Grammar.from_json_schema`.
            key_order: As for `Grammar.from_json_schema`.
        """
        style = self._layouts[0].style
        if not isinstance(reasoning, bool) and reasoning != "open":
            raise ValueError(
                f"Tools.grammar: reasoning must be True, False or 'open', got {shown(reasoning)}"
            )
        if reasoning and not style.reasoning:
            raise ValueError("Tools.grammar: reasoning is asked for, and the style has no block")
        names, is_named = self._chosen(choice)
        if whitespace is None:
            whitespace = "" if style.syntax == "gemma" else " ?"

        def build(any_order: AnyOrder | None) -> tuple[Grammar, list[str]]:
            spaces = whitespace_language("Tools.grammar", whitespace)
            writer = _WRITERS[style.syntax](spaces, extra_properties)
            writer.any_order = any_order
            parts = Parts(writer, lenient=lenient)
            arguments = {
                name: parts.add(
                    self._tools[name].parameters, f"tool {shown(name)}", objects_only=True
                )
                for name in names
            }
            parts.check_satisfiable()
            replies = [
                reply_grammar.reply(
                    layout,
                    arguments,
                    may_answer=choice in ("auto", "none"),
                    parallel=parallel and not is_named,
                    reasoning=reasoning,
                )
                for layout in self._layouts
            ]
            lowered = lower(RuleSet({"": Choice((*replies,))}, ""), None)
            dropped = [f"{message}; it is dropped" for message in parts.dropped]
            return Grammar._of(lowered.automaton), [*dropped, *parts.warnings, *lowered.warnings()]

        grammar, messages = in_key_order("Tools.grammar", "Tools.grammar", key_order, build)
        for message in dict.fromkeys(messages):
            warnings.warn(message, stacklevel=2)
        return grammar

    def _chosen(self, choice: object) -> tuple[list[str], bool]:
        """The tools that may be called, and whether `choice` names one."""
        if choice == "required" and not self._tools:
            raise ValueError("Tools.grammar: choice is 'required', and there are no tools")
        if choice in ("auto", "required", "none"):
            return [] if choice == "none" else [*self._tools], False
        fields = choice.get("function", choice) if isinstance(choice, Mapping) else None
        name = fields.get("name") if isinstance(fields, Mapping) else choice
        if not isinstance(name, str) or name not in self._tools:
            raise ValueError(
                "Tools.grammar: choice must be 'auto', 'required', 'none' or one of the tools "
                f"{shown([*self._tools])}, got {shown(choice)}"
            )
        return [name], True

    def parse(self, text: str) -> Reply:
        """Reads a reply, as `vocab.decode(ids, special=True)` gives it.

        It reads whatever any of this object's grammars can generate. A call that is cut off, names
        no tool or breaks its schema raises `ValueError`, with the position.
        """
        if not isinstance(text, str):
            raise TypeError(
                f"Tools.parse: text must be a str, got {type(text).__name__}; "
                "vocab.decode(ids, special=True) makes one"
            )
        return reply_parser.parse(self._layouts, self._tools, text)

    def __repr__(self) -> str:
        return f"<Tools {shown([*self._tools])}>"
