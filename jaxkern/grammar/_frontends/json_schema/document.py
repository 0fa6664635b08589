"""A schema document: loading it, its draft, the places in it, and references between them."""

from __future__ import annotations

import dataclasses
import decimal
import functools
import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn
from urllib.parse import unquote, urldefrag, urljoin

from jaxkern.grammar._limits import GrammarError, LimitError, UnenforceableError, spend

MAX_BYTES = 16 << 20
MAX_NESTING = 256

_MAX_INTEGER_BITS = 14_000  # Python refuses to print a much longer one, as an error message would.
_NEWEST = 2020
_DRAFT = re.compile(r"json-schema\.org/draft(?:-0(\d)|/(20\d\d))")
# The drafts that define each keyword that not all of them do.
_DRAFTS = {
    **dict.fromkeys(["const", "contains", "propertyNames"], range(6, _NEWEST + 1)),
    "if": range(7, _NEWEST + 1),
    **dict.fromkeys(
        [
            *("dependentRequired", "dependentSchemas", "minContains", "maxContains"),
            *("unevaluatedItems", "unevaluatedProperties"),
        ],
        range(2019, _NEWEST + 1),
    ),
    "prefixItems": range(2020, _NEWEST + 1),
    "dependencies": range(8),
    "discriminator": range(0),  # OpenAPI's and pydantic's.
}
_SCHEMA_MAPS = frozenset(
    ["$defs", "definitions", "dependencies", "dependentSchemas", "patternProperties", "properties"]
)
_DATA = frozenset(["const", "default", "enum", "example", "examples"])


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """A place in the document. There is one object for each, so nodes compare by identity."""

    value: Any
    pointer: str
    base: str
    # Whether values that match it are the ones to avoid, as under `not`. A keyword that the
    # document's draft lacks is enforced on values to write, and ignored on values to avoid, so
    # that the output is valid whichever way a validator reads it.
    avoided: bool

    def at(self, keyword: str) -> str:
        return f"{self.pointer}/{keyword}"

    def reject(self, keyword: str, wanted: str) -> NoReturn:
        shown = repr(self.value[keyword])[:60]
        raise GrammarError(f"{self.at(keyword)}: must be {wanted}, got {shown}")


class Document:
    def __init__(self, source: Any, lenient: bool) -> None:
        value = _load(source)
        keys = _checked_keys(value)
        declared = value.get("$schema") if isinstance(value, Mapping) else None
        draft = _DRAFT.search(declared) if isinstance(declared, str) else None
        self.draft = int(draft[1] or draft[2]) if draft else _NEWEST
        if self.draft < 4:
            raise GrammarError(f"#/$schema: drafts before 4 are not supported, got {declared!r}")
        self.foreign = {key for key in keys & _DRAFTS.keys() if self.draft not in _DRAFTS[key]}
        self.lenient = lenient
        self.dropped: dict[str, None] = {}
        self._nodes: dict[tuple[str, bool], Node] = {}
        self.root = self._node(value, "#", "", False)

    def cannot_enforce(self, pointer: str, reason: str) -> None:
        """Raises, unless the keyword may be dropped."""
        message = f"{pointer} cannot be enforced: {reason}"
        if not self.lenient:
            raise UnenforceableError(f"{message}. lenient=True drops it")
        self.dropped[message] = None

    def keywords(self, node: Node) -> Mapping[str, Any]:
        """The keywords of a schema that is not a boolean, less those to ignore."""
        value = node.value
        if not isinstance(value, Mapping):
            raise GrammarError(
                f"{node.pointer}: a schema must be an object or a boolean, got {repr(value)[:60]}"
            )
        if "$ref" in value and self.draft <= 7:
            return {"$ref": value["$ref"]}
        if node.avoided:
            return {key: item for key, item in value.items() if key not in self.foreign}
        return value

    def child(self, node: Node, *path: str | int) -> Node:
        for key in path:
            step = str(key).replace("~", "~0").replace("/", "~1")
            node = self._node(node.value[key], f"{node.pointer}/{step}", node.base, node.avoided)
        return node

    def opposite(self, node: Node) -> Node:
        """The same place, seen from the other side of a negation."""
        return self._seen_as(node, not node.avoided) if self.foreign or self.draft == 4 else node

    def resolve(self, node: Node) -> Node | None:
        """The target of the node's `$ref`, or None if it was dropped."""
        reference = node.value["$ref"]
        if not isinstance(reference, str):
            node.reject("$ref", "a string")
        address, fragment = urldefrag(_join(node.base, reference, node.at("$ref")))
        path = unquote(fragment)
        is_pointer = path[:1] in ("", "/")
        if is_pointer and address == self.root.base:
            target: Node | None = self.root
        elif address in self._named:
            target = self._named.get(address if is_pointer else f"{address}#{fragment}")
        else:
            self.cannot_enforce(node.at("$ref"), f"{reference!r} is remote, and is never fetched")
            return None
        for step in path.split("/")[1:] if is_pointer else ():
            target = target and self._step(target, step.replace("~1", "/").replace("~0", "~"))
        if target is None:
            raise GrammarError(f"{node.at('$ref')}: the schema has nothing at {reference!r}")
        return self._seen_as(target, node.avoided)

    def _step(self, node: Node, key: str) -> Node | None:
        if isinstance(node.value, Mapping):
            return self.child(node, key) if key in node.value else None
        if isinstance(node.value, list | tuple) and re.fullmatch("[0-9]{1,9}", key):
            return self.child(node, int(key)) if int(key) < len(node.value) else None
        return None

    def _seen_as(self, node: Node, avoided: bool) -> Node:
        key = (node.pointer, avoided)
        if key not in self._nodes:
            self._nodes[key] = dataclasses.replace(node, avoided=avoided)
        return self._nodes[key]

    def _node(self, value: Any, pointer: str, base: str, avoided: bool) -> Node:
        node = self._nodes.get((pointer, avoided))
        if node is None:
            if identifier := self._identifier(value):
                base = urldefrag(_join(base, identifier, pointer)).url
            node = self._nodes[pointer, avoided] = Node(value, pointer, base, avoided)
        return node

    def _identifier(self, value: Any) -> str:
        if not isinstance(value, Mapping) or ("$ref" in value and self.draft <= 7):
            return ""
        identifier = value.get("id" if self.draft == 4 else "$id")
        return identifier if isinstance(identifier, str) else ""

    @functools.cached_property
    def _named(self) -> dict[str, Node]:
        """The subschemas that have an address or an anchor."""
        named = {self.root.base: self.root}
        for node in self._subschemas(self.root):
            if identifier := self._identifier(node.value):
                fragment = identifier.partition("#")[2]
                named.setdefault(f"{node.base}#{fragment}" if fragment else node.base, node)
            for keyword in ("$anchor", "$dynamicAnchor"):
                if keyword in node.value:
                    named.setdefault(f"{node.base}#{node.value[keyword]}", node)
        return named

    def _subschemas(self, node: Node) -> Iterator[Node]:
        if not isinstance(node.value, Mapping):
            return
        spend(10)
        yield node
        for keyword, value in node.value.items():
            paths: list[tuple[str | int, ...]] = [(keyword,)]
            if isinstance(value, list | tuple):
                paths = [(keyword, index) for index in range(len(value))]
            elif keyword in _SCHEMA_MAPS and isinstance(value, Mapping):
                paths = [(keyword, name) for name in value]
            for path in () if keyword in _DATA else paths:
                yield from self._subschemas(self.child(node, *path))


def _join(base: str, reference: str, pointer: str) -> str:
    try:
        # urljoin would lose a base such as a URN, whose scheme it does not know.
        joined = base + reference if reference.startswith("#") else urljoin(base, reference)
        urldefrag(joined)
    except ValueError as error:
        raise GrammarError(f"{pointer}: {reference!r} is not a URI: {error}") from None
    return joined


def _load(source: Any) -> Any:
    if hasattr(source, "model_json_schema"):
        return source.model_json_schema()
    if isinstance(source, Mapping | bool):
        return source
    name = "the schema"
    if isinstance(source, os.PathLike):
        name = os.fspath(source)
        with Path(source).open("rb") as file:
            source = file.read(MAX_BYTES + 1)
    if not isinstance(source, str | bytes | bytearray):
        raise TypeError(
            "from_json_schema: schema must be a dict, JSON text or bytes, a Path or a pydantic "
            f"model, got {type(source).__name__}"
        )
    if len(source) > MAX_BYTES:
        raise LimitError(f"{name} is longer than the limit of {MAX_BYTES:,} bytes")
    try:
        # As bytes, a byte-order mark is read as one.
        text = source.encode() if isinstance(source, str) else source
        return json.loads(text, parse_float=decimal.Decimal)
    except RecursionError:
        raise LimitError(f"{name} nests deeper than the limit of {MAX_NESTING} levels") from None
    except (ValueError, ArithmeticError) as error:
        hint = "; pass a file as a Path" if isinstance(source, str) and "{" not in source else ""
        raise GrammarError(f"{name} is not valid JSON: {error}{hint}") from None


def _checked_keys(value: Any) -> set[str]:
    """Every key in the document, which must be within the limits."""
    keys: set[Any] = set()
    level = [value]
    for _ in range(MAX_NESTING + 1):
        below: list[Any] = []
        for item in level:
            if isinstance(item, str):
                continue
            if isinstance(item, list | tuple):
                spend(1 + len(item))
                below.extend(item)
            elif isinstance(item, Mapping):
                spend(1 + len(item))
                keys.update(item)
                below.extend(item.values())
            elif isinstance(item, int) and item.bit_length() > _MAX_INTEGER_BITS:
                raise LimitError(f"an integer passes the limit of {_MAX_INTEGER_BITS:,} bits")
        if not below:
            break
        level = below
    else:
        raise LimitError(f"the schema nests deeper than the limit of {MAX_NESTING} levels")
    for key in keys:
        if not isinstance(key, str):
            raise GrammarError(f"the schema's keys must be strings, got {key!r}")
    return keys
