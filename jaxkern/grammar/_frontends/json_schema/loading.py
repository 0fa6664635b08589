"""Reads a schema from whatever the user passed, and checks its size."""

import decimal
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxkern.grammar._frontends.json_schema import pointers, python_types
from jaxkern.grammar._limits import MAX_STEPS, GrammarError, LimitError, spend

MAX_BYTES = 16 << 20
MAX_NESTING = 256

_MAX_INTEGER_BITS = 14_000  # Python refuses to print a much longer one, as an error message would.
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_SCALARS = (str, float, decimal.Decimal, type(None))
_ARRAYS = (list, tuple)
OBJECTS = (dict, Mapping)  # `isinstance` finds a dict much sooner than it does a Mapping.


def load(source: Any) -> Any:
    if python_types.has_schema(source):
        return python_types.schema_of(source)
    if isinstance(source, Mapping | bool):
        return source
    if not isinstance(source, str | bytes | bytearray | os.PathLike):
        raise TypeError(
            "from_json_schema: schema must be a dict, JSON text or bytes, a Path, or a type such "
            f"as a pydantic model or list[Model], got {type(source).__name__}"
        )
    return parse("from_json_schema: schema", source, "the schema")


def parse(argument: str, source: Any, name: str) -> Any:
    """Reads JSON from text, bytes or a file. Errors speak of the `argument`, or of it by `name`."""
    if isinstance(source, os.PathLike):
        name = os.fspath(source)
        with Path(source).open("rb") as file:
            source = file.read(MAX_BYTES + 1)
    if not isinstance(source, str | bytes | bytearray):
        raise TypeError(
            f"{argument} must be a dict, JSON text or bytes, a Path or a pydantic model, got "
            f"{type(source).__name__}"
        )
    if len(source) > MAX_BYTES:
        raise LimitError(f"{name} is longer than the limit of {MAX_BYTES:,} bytes")
    try:
        # As bytes, a byte-order mark is read as one.
        text = source.encode() if isinstance(source, str) else source
        _spend_on_parsing(text)
        return json.loads(text, parse_float=decimal.Decimal)
    except LimitError:
        raise
    except RecursionError:
        raise LimitError(f"{name} nests deeper than the limit of {MAX_NESTING} levels") from None
    except (ValueError, ArithmeticError) as error:
        hint = "; pass a file as a Path" if isinstance(source, str) and "{" not in source else ""
        raise GrammarError(f"{name} is not valid JSON: {error}{hint}") from None


def _spend_on_parsing(text: bytes | bytearray) -> None:
    """Pays for the values beforehand, since `json.loads` cannot be stopped part of the way."""
    if len(text) > MAX_STEPS // 2:
        spend(text.count(b'"') // 4)
        structure = _STRING.sub("", text.decode("latin-1"))
        spend(sum(map(structure.count, ",[{")))


def checked_keys(document: Any) -> set[Any]:
    """Every key in the document, which must be within the limits."""
    keys: set[Any] = set()
    levels = [[document]]
    item = document
    try:
        while levels[-1]:
            below: list[Any] = []
            for item in levels[-1]:
                if len(levels) > MAX_NESTING + 1:
                    raise LimitError(f"nests deeper than the limit of {MAX_NESTING} levels")
                if isinstance(item, _SCALARS):
                    continue
                if isinstance(item, int):
                    if item.bit_length() > _MAX_INTEGER_BITS:
                        raise LimitError(
                            f"an integer passes the limit of {_MAX_INTEGER_BITS:,} bits"
                        )
                elif isinstance(item, _ARRAYS):
                    spend(1 + len(item))
                    below.extend(item)
                elif isinstance(item, OBJECTS):
                    spend(1 + len(item))
                    keys.update(item)
                    below.extend(item.values())
            levels.append(below)
    except LimitError as error:
        raise error.at(_pointer_to(item, levels[:-1])) from None
    return keys


def _pointer_to(item: Any, levels_above: list[list[Any]]) -> str:
    """Finds an item's place only when it is needed, which keeps the check itself quick."""
    path = []
    for level in reversed(levels_above):
        key, item = next(
            (key, parent)
            for parent in level
            if isinstance(parent, list | tuple | Mapping)
            for key, child in (parent.items() if isinstance(parent, Mapping) else enumerate(parent))
            if child is item
        )
        path.append(key)
    return pointers.join("#", *reversed(path))
