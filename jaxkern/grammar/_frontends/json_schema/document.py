"""A schema document: its draft, the subschemas in it, and the references between them.

Only a subschema can declare an `$id` or an anchor, and an object is a subschema only under a
keyword that holds schemas. In

    {"x-note": {"$id": "urn:a"}, "const": {"$id": "urn:a"},
     "properties": {"const": {"$id": "urn:a"}}}

the first two are data, and `urn:a` is the third. A JSON pointer may still lead into data, such as
OpenAPI's `#/components/schemas/Pet`. Its target is then read as a schema, whose identifiers are
seen only from inside it.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn
from urllib.parse import unquote, urldefrag, urljoin

from jaxkern.grammar._frontends.json_schema import loading, pointers
from jaxkern.grammar._limits import GrammarError, UnenforceableError, located, shown, spend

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
# The keywords that hold a schema or an array of them, and those that hold an object of them.
_HOLD_SCHEMAS = frozenset(
    [
        *("allOf", "anyOf", "oneOf", "not", "if", "then", "else", "contentSchema"),
        *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"),
        *("additionalProperties", "unevaluatedProperties", "propertyNames"),
    ]
)
_HOLD_NAMED_SCHEMAS = frozenset(
    ["$defs", "definitions", "dependencies", "dependentSchemas", "patternProperties", "properties"]
)
# As `_DRAFTS`, for the keywords that matter only to finding identifiers.
_DRAFTS_FOR_IDENTIFIERS = {
    **_DRAFTS,
    **dict.fromkeys(["then", "else"], _DRAFTS["if"]),
    **dict.fromkeys(["$defs", "$anchor", "contentSchema"], range(2019, _NEWEST + 1)),
    "$dynamicAnchor": range(2020, _NEWEST + 1),
    "additionalItems": range(2020),
}

# A base URI, and an anchor or "".
_Address = tuple[str, str]


@dataclasses.dataclass(eq=False, slots=True)
class Node:
    """A subschema. There is one object for each, so nodes compare by identity."""

    value: Any
    pointer: str
    base: str
    # The schema under data that this lies in, if a pointer led there. None in the document proper.
    scope: _Scope | None = None
    # Whether values that match it are the ones to avoid, as under `not`. A keyword that the
    # document's draft lacks is enforced on values to write, and ignored on values to avoid, so
    # that the output is valid whichever way a validator reads it.
    negated: bool = False
    positive: Node | None = None  # If it is negated, the node of the same place that is not.

    def at(self, keyword: str) -> str:
        return f"{self.pointer}/{keyword}"

    def reject(self, keyword: str, wanted: str) -> NoReturn:
        raise GrammarError(
            f"{self.at(keyword)}: must be {wanted}, got {shown(self.value[keyword])}"
        )


@dataclasses.dataclass(eq=False, slots=True)
class _Scope:
    """A schema that lies under data: the subschema that holds the data, and the path from there."""

    holder: Node
    path: tuple[str | int, ...]


class Document:
    def __init__(self, source: Any, lenient: bool) -> None:
        value = loading.load(source)
        keys = loading.checked_keys(value)
        self.lenient = lenient
        self.dropped: dict[str, None] = {}
        self.draft = _draft_of(value)
        # The keywords in the document that its draft does not define.
        self.foreign = {key for key in keys & _DRAFTS.keys() if self.draft not in _DRAFTS[key]}
        # Whether a subschema may be read differently under a negation.
        self._has_polarity = (
            bool(self.foreign) or self.draft == 4 or {"propertyNames", "format"} <= keys
        )
        self._children: dict[tuple[Node, tuple[str | int, ...]], Node] = {}
        self._negated: dict[Node, Node] = {}
        self._negated_keywords: dict[Node, Mapping[str, Any]] = {}
        self._identified: dict[_Scope | None, dict[_Address, Node]] = {}
        self._has_other_keys = not all(isinstance(key, str) for key in keys)
        self.root = Node(value, "#", self._base_of(value, "", "#"))
        self._check_keys(self.root)

    def cannot_enforce(self, pointer: str, reason: str) -> None:
        """Raises, unless the keyword may be dropped."""
        message = f"{pointer} cannot be enforced: {reason}"
        if not self.lenient:
            raise UnenforceableError(f"{message}. lenient=True drops it")
        spend(30)
        self.dropped[message] = None

    def keywords(self, node: Node) -> Mapping[str, Any]:
        """The keywords of a schema that is not a boolean, less those to ignore."""
        value = node.value
        if not isinstance(value, loading.OBJECTS):
            raise GrammarError(
                f"{node.pointer}: a schema must be an object or a boolean, got {shown(value)}"
            )
        if "$ref" in value and self.draft <= 7:
            return {"$ref": value["$ref"]}
        if not node.negated:
            return value
        if node not in self._negated_keywords:
            self._negated_keywords[node] = {k: v for k, v in value.items() if k not in self.foreign}
        return self._negated_keywords[node]

    def child(self, node: Node, *path: str | int) -> Node:
        """The subschema at a keyword, or at a keyword and a name or an index."""
        child = self._descendant(node.positive or node, path, node.scope)
        return self._with_polarity(child, True) if node.negated else child

    def opposite(self, node: Node) -> Node:
        """The same place, seen from the other side of a negation."""
        return self._with_polarity(node, not node.negated) if self._has_polarity else node

    def resolve(self, node: Node) -> Node | None:
        """The target of the node's `$ref`, or None if it was dropped."""
        reference, pointer = node.value["$ref"], node.at("$ref")
        if not isinstance(reference, str):
            node.reject("$ref", "a string")
        # Some validators heed the `$id` of a schema that lies under data, and others do not.
        bases = [node.base]
        if node.scope and node.base == self._root_of(node.scope).base != node.scope.holder.base:
            bases.append(node.scope.holder.base)
        addresses = [_join(base, reference, pointer) for base in bases]
        targets = {self._find(address, node.scope) for address in addresses} - {None}
        if len(targets) > 1:
            reason = "its target depends on an $id under an unknown keyword, which validators "
            self.cannot_enforce(pointer, reason + "read in different ways")
            return None
        if targets and (target := targets.pop()):
            return self._with_polarity(target, node.negated)
        if any(self._find((base, ""), node.scope) for base, _ in addresses):
            raise GrammarError(f"{pointer}: the schema has nothing at {shown(reference)}")
        self.cannot_enforce(pointer, f"{shown(reference)} is remote, and is never fetched")
        return None

    def _find(self, address: _Address, scope: _Scope | None) -> Node | None:
        base, fragment = address
        path = unquote(fragment)
        if path[:1] not in ("", "/"):
            return self._identified_as(address, scope)
        resource = self.root if base == self.root.base else self._identified_as((base, ""), scope)
        keys = [key.replace("~1", "/").replace("~0", "~") for key in path.split("/")[1:]]
        spend(len(keys))
        return resource and self._follow(resource, keys)

    def _follow(self, node: Node, keys: list[str]) -> Node | None:
        """Follows a pointer from one subschema to the next, and at last perhaps into data."""
        path: tuple[str | int, ...] = ()
        value = node.value
        for key in keys:
            if isinstance(value, loading.OBJECTS) and key in value:
                value, path = value[key], (*path, key)
            elif isinstance(value, list | tuple) and _is_index(key, len(value)):
                value, path = value[int(key)], (*path, int(key))
            else:
                return None
            if _is_subschema(node.value, path):
                node, path = self.child(node, *path), ()
        if path and (node, path) not in self._children:
            self._check_keys(self._descendant(node, path, _Scope(node, path)))
        return self._children[node, path] if path else node

    def _descendant(self, node: Node, path: tuple[str | int, ...], scope: _Scope | None) -> Node:
        found = self._children.get((node, path))
        if found is None:
            value = node.value
            for key in path:
                value = value[key]
            pointer = pointers.join(node.pointer, *path)
            spend(8 + len(pointer) // 32)
            base = self._base_of(value, node.base, pointer)
            found = self._children[node, path] = Node(value, pointer, base, scope)
        return found

    def _root_of(self, scope: _Scope | None) -> Node:
        return self._children[scope.holder, scope.path] if scope else self.root

    def _with_polarity(self, node: Node, negated: bool) -> Node:
        node = node.positive or node
        if negated and node not in self._negated:
            self._negated[node] = Node(node.value, node.pointer, node.base, node.scope, True, node)
        return self._negated[node] if negated else node

    def _identifier(self, value: Any) -> str:
        if not isinstance(value, loading.OBJECTS) or ("$ref" in value and self.draft <= 7):
            return ""
        identifier = value.get("id" if self.draft == 4 else "$id")
        return identifier if isinstance(identifier, str) else ""

    def _base_of(self, value: Any, outer_base: str, pointer: str) -> str:
        identifier = self._identifier(value)
        return _join(outer_base, identifier, pointer)[0] if identifier else outer_base

    def _identified_as(self, address: _Address, scope: _Scope | None) -> Node | None:
        """The subschema with that `$id` or anchor. The document proper comes before `scope`."""
        if scope and (found := self._identified_as(address, scope.holder.scope)):
            return found
        if scope not in self._identified:
            self._identified[scope] = self._identifiers_under(self._root_of(scope))
        return self._identified[scope].get(address)

    def _identifiers_under(self, root: Node) -> dict[_Address, Node]:
        """Those that rest on another draft's keyword, such as `$defs` in draft 7, come last."""
        own: dict[_Address, Node] = {(root.base, ""): root}
        foreign: dict[_Address, Node] = {}
        for node, is_own in self._subschemas(root):
            if identifier := self._identifier(node.value):
                anchor = identifier.partition("#")[2]
                is_valid = is_own and (not anchor or self.draft <= 7)
                (own if is_valid else foreign).setdefault((node.base, anchor), node)
            for keyword in ("$anchor", "$dynamicAnchor"):
                if (anchor := node.value.get(keyword)) and isinstance(anchor, str):
                    is_valid = is_own and self._defines(keyword)
                    (own if is_valid else foreign).setdefault((node.base, anchor), node)
        return foreign | own

    def _defines(self, keyword: str) -> bool:
        return self.draft in _DRAFTS_FOR_IDENTIFIERS.get(keyword, [self.draft])

    def _subschemas(self, root: Node) -> Iterator[tuple[Node, bool]]:
        """Those that are objects, in order, and whether the draft defines each keyword above."""
        pending = [(root, True)]
        while pending:
            node, is_own = pending.pop()
            if not isinstance(node.value, loading.OBJECTS):
                continue
            yield node, is_own
            with located(node.pointer):
                spend(8 + len(node.value) // 4)
                pending += [
                    (self.child(node, *path), is_own and self._defines(path[0]))
                    for path in _subschema_paths(node.value)
                ][::-1]

    def _check_keys(self, root: Node) -> None:
        """Refuses a key that is not a string, in a schema or as a name. Annotations are free."""
        for node, _ in self._subschemas(root) if self._has_other_keys else ():
            check_keys(node.value, node.pointer)
            for keyword, value in node.value.items():
                if keyword in _HOLD_NAMED_SCHEMAS or keyword == "dependentRequired":
                    check_keys(value, node.at(keyword))


def check_keys(value: Any, pointer: str) -> None:
    for key in value if isinstance(value, Mapping) else ():
        if not isinstance(key, str):
            raise GrammarError(f"{pointer}: keys must be strings, got {shown(key)}")


def _draft_of(schema: Any) -> int:
    declared = schema.get("$schema") if isinstance(schema, Mapping) else None
    if isinstance(declared, bytes | bytearray):
        raise GrammarError(f"#/$schema: must be a string, got {shown(declared)}")
    found = _DRAFT.search(declared) if isinstance(declared, str) else None
    draft = int(found[1] or found[2]) if found else _NEWEST
    if draft < 4:
        raise GrammarError(f"#/$schema: drafts before 4 are not supported, got {shown(declared)}")
    return draft


def _subschema_paths(schema: Mapping[str, Any]) -> Iterator[tuple[Any, ...]]:
    for keyword, value in schema.items():
        if keyword in _HOLD_NAMED_SCHEMAS and isinstance(value, Mapping):
            yield from ((keyword, name) for name in value)
        elif keyword in _HOLD_SCHEMAS and isinstance(value, list | tuple):
            yield from ((keyword, index) for index in range(len(value)))
        elif keyword in _HOLD_SCHEMAS:
            yield (keyword,)


def _is_subschema(schema: Any, path: tuple[str | int, ...]) -> bool:
    """Whether `path`, which leads somewhere in `schema`, is one of its `_subschema_paths`."""
    if path[0] in _HOLD_NAMED_SCHEMAS:
        return len(path) == 2 and isinstance(path[1], str)
    return path[0] in _HOLD_SCHEMAS and len(path) == 1 + isinstance(schema[path[0]], list | tuple)


def _is_index(key: str, length: int) -> bool:
    return bool(re.fullmatch("[0-9]{1,9}", key)) and int(key) < length


def _join(base: str, reference: str, pointer: str) -> _Address:
    """The URI of `reference`, and its fragment."""
    spend(len(reference) // 8)
    # urljoin would lose a base such as a URN, whose scheme it does not know.
    if reference.startswith("#"):
        return base, reference[1:]
    spend(20 + len(base) // 8)
    try:
        return urldefrag(urljoin(base, reference))
    except ValueError as error:
        raise GrammarError(f"{pointer}: {shown(reference)} is not a URI: {error}") from None
