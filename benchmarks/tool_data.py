"""Tools to measure with, and replies to them as each model's chat template writes one."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jaxkern as jk
from benchmarks.grammar_data import examples

STYLES = ("hermes", "llama3", "mistral", "qwen3_coder", "harmony", "gemma4")


def real_tools(schemas: Path) -> Iterator[tuple[dict[str, Any], jk.ToolCall]]:
    """The function-calling schemas of JSONSchemaBench, each with a valid call."""
    for example in examples(schemas):
        source, _, name = example.name.partition("---")
        valid = [text for text, is_valid in example.instances if is_valid]
        if source == "Glaiveai2K" and valid:
            call = jk.ToolCall(name, json.loads(valid[0]))
            yield {"name": name, "parameters": example.schema}, call


def made_up_tools(count: int) -> list[dict[str, Any]]:
    """Tools of five arguments, which share no names and no bounds."""

    def parameters(n: int) -> dict[str, Any]:
        properties = {
            f"query_{n}": {"type": "string"},
            f"limit_{n}": {"type": "integer", "minimum": 1, "maximum": 50 + n},
            f"order_{n}": {"enum": [f"newest_{n}", f"oldest_{n}", f"nearest_{n}"]},
            f"exact_{n}": {"type": "boolean"},
            f"labels_{n}": {"type": "array", "items": {"type": "string"}},
        }
        return {"type": "object", "properties": properties, "required": [*properties][:2]}

    return [{"name": f"search_{n}_records", "parameters": parameters(n)} for n in range(count)]


def written(style: str, reply: jk.Reply) -> str:
    """From the end of the prompt to the stop token."""
    reasoning, content, calls = reply
    texts = [_call(style, *call) for call in calls]
    if style == "harmony":
        messages = [f"<|channel|>analysis<|message|>{reasoning}<|end|>"] * bool(reasoning)
        if not calls:
            messages.append(f"<|channel|>final<|message|>{content}")
        elif content:
            messages.append(f"<|channel|>commentary<|message|>{content}<|end|>")
        return "<|start|>assistant".join(messages + texts)
    if style == "gemma4":
        thought = f"<|channel>thought\n{reasoning}\n<channel|>" * bool(reasoning)
        return thought + "".join(texts) + content
    if style == "mistral":
        return f"[THINK]{reasoning}[/THINK]" * bool(reasoning) + content + "".join(texts)
    gap = "\n" * bool(content and calls) * (2 if style == "qwen3_coder" else 1)
    thought = f"<think>\n{reasoning}\n</think>\n\n" * bool(reasoning)
    return thought + content + gap + "\n".join(texts)


def _call(style: str, name: str, arguments: dict[str, Any]) -> str:
    if style == "qwen3_coder":
        tags = "".join(
            f"<parameter={key}>\n{_json(value) if isinstance(value, dict | list) else value}\n"
            "</parameter>\n"
            for key, value in arguments.items()
        )
        return f"<tool_call>\n<function={name}>\n{tags}</function>\n</tool_call>"
    return {
        "hermes": f"<tool_call>\n{_json({'name': name, 'arguments': arguments})}\n</tool_call>",
        "llama3": _json({"name": name, "parameters": arguments}),
        "mistral": f"[TOOL_CALLS]{name}[ARGS]{_json(arguments)}",
        "harmony": f" to=functions.{name}<|channel|>commentary json<|message|>"
        f"{_json(arguments)}<|call|>",
        "gemma4": f"<|tool_call>call:{name}{_gemma(arguments)}<tool_call|>",
    }[style]


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _gemma(value: Any) -> str:
    if isinstance(value, dict):
        members = [f"{key}:{_gemma(value[key])}" for key in sorted(value, key=str.lower)]
        return "{" + ",".join(members) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_gemma, value)) + "]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else _json(value)
