"""Reads tools' definitions, in the shapes that the APIs and pydantic give them."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from jaxkern.grammar._frontends.json_schema import TOOL_SCHEMA_KEYS, python_types
from jaxkern.grammar._grammar import _checked_text
from jaxkern.grammar._limits import shown

_RESULT_KEYS = ("outputSchema", "output_schema", "return", "response")


class Definition(NamedTuple):
    name: str
    description: str
    parameters: Any  # A JSON Schema.


def read(definitions: object) -> dict[str, Definition]:
    """By name, in the given order."""
    is_one = isinstance(definitions, str | bytes | os.PathLike | Mapping)
    if is_one or not isinstance(definitions, Iterable):
        raise TypeError(f"Tools: definitions must be a list of tools, got {shown(definitions)}")
    tools: dict[str, Definition] = {}
    for index, given in enumerate(definitions):
        tool = _definition(f"Tools: definitions[{index}]", given)
        if tool.name in tools:
            raise ValueError(f"Tools: two tools are named {shown(tool.name)}")
        tools[tool.name] = tool
    return tools


def _definition(place: str, given: Any) -> Definition:
    if python_types.has_fields(given):
        schema = python_types.schema_of(given)
        return Definition(given.__name__, schema.get("description", ""), schema)
    if hasattr(given, "model_dump"):  # As the MCP and OpenAI packages' own objects.
        given = given.model_dump(by_alias=True, exclude_none=True)
    if not isinstance(given, Mapping):
        raise TypeError(f"{place} must be a dict or a pydantic model, got {shown(given)}")
    is_anthropics = given.get("type") == "custom" and "input_schema" in given
    if given.get("type", "function") != "function" and not is_anthropics:
        raise ValueError(f"{place} must be of type 'function', got {shown(given['type'])}")
    fields = given.get("function", given)
    if not isinstance(fields, Mapping) or fields.get("name") in (None, ""):
        raise ValueError(f"{place} has no name")
    name = _checked_text(f"{place}: name", fields["name"])
    schema = _schema_in(place, fields)
    if python_types.has_schema(schema):
        schema = python_types.schema_of(schema)
    if not isinstance(schema, Mapping):
        raise TypeError(
            f"{place}: the parameters of {shown(name)} must be a JSON Schema, as a dict or a "
            f"pydantic model, got {shown(schema)}"
        )
    return Definition(name, fields.get("description") or "", schema)


def _schema_in(place: str, fields: Mapping[Any, Any]) -> Any:
    for key in TOOL_SCHEMA_KEYS:
        if fields.get(key) is not None:
            return fields[key]
    # Under a wrong key, a schema would silently leave a tool that takes no arguments.
    for key, value in fields.items():
        is_schema = python_types.has_fields(value) or (
            isinstance(value, Mapping) and "properties" in value
        )
        if (is_schema and key not in _RESULT_KEYS) or key == "properties":
            raise ValueError(f"{place} has a schema under {shown(key)}; put it under 'parameters'")
    return {"type": "object", "properties": {}}
