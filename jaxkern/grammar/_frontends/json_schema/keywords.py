"""Reads the keywords of one subschema that speak of a single type, as shapes."""

from __future__ import annotations

import dataclasses
import decimal
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from jaxkern.grammar._frontends import regex
from jaxkern.grammar._frontends.json_schema import formats, numbers, pointers, shapes
from jaxkern.grammar._frontends.json_schema.document import Document, Node, check_keys
from jaxkern.grammar._frontends.json_schema.shapes import (
    Array,
    Bound,
    ContainsItem,
    Number,
    Object,
    Shape,
    String,
)
from jaxkern.grammar._frontends.json_schema.terms import ANYTHING, NOTHING, Constant, Term, conjoin
from jaxkern.grammar._limits import (
    GrammarError,
    LimitError,
    UnenforceableError,
    cached,
    shown,
    spend,
)
from jaxkern.grammar._regular.languages import ANY_TEXT, NO_TEXT, Language

_TYPES: dict[str, tuple[Shape, ...]] = {
    "null": (shapes.NULL,),
    "boolean": (shapes.TRUE, shapes.FALSE),
    "integer": (shapes.INTEGER,),
    "number": (shapes.ANY_NUMBER,),
    "string": (shapes.ANY_STRING,),
    "array": (shapes.ANY_ARRAY,),
    "object": (shapes.ANY_OBJECT,),
}
_OF_TYPE: dict[type, set[str]] = {
    Number: {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    String: {"minLength", "maxLength", "pattern", "format"},
    Array: {
        *("items", "prefixItems", "unevaluatedItems", "minItems", "maxItems", "uniqueItems"),
        "contains",
    },
    Object: {
        *("properties", "patternProperties", "additionalProperties", "unevaluatedProperties"),
        *("propertyNames", "required", "minProperties", "maxProperties", "discriminator"),
    },
}
_CONDITIONAL = {"anyOf", "oneOf", "if", "dependencies", "dependentSchemas"}
APPLICATORS = _CONDITIONAL | {
    *("$ref", "$dynamicRef", "$recursiveRef", "allOf", "not", "dependentRequired", "enum", "const")
}
ASSERTIONS = APPLICATORS.union(["type"], *_OF_TYPE.values())
_MAX_DIGITS = 400
# The most that may bound the length of a key with a format. Each length copies the format's states.
MAX_KEY_LENGTH = 64


def term_of(document: Document, node: Node) -> Term:
    """The term of a subschema. Those that only refer to one place all get that place's term."""
    seen = set()
    while node not in seen:
        seen.add(node)
        if isinstance(node.value, bool):
            return ANYTHING if node.value else NOTHING
        keywords = document.keywords(node)
        spend(len(keywords) // 16)
        assertions = ASSERTIONS.intersection(keywords)
        if assertions != {"$ref"}:
            return (node,) if assertions else ANYTHING
        spend(10)
        target = document.resolve(node)
        if target is None:
            return ANYTHING
        node = target
    raise GrammarError(f"{node.at('$ref')}: refers to itself without reading any value")


def shape_of_constant(value: Any, pointer: str) -> Shape:
    spend(3)
    if value is None or isinstance(value, bool):
        return shapes.NULL if value is None else shapes.TRUE if value else shapes.FALSE
    if isinstance(value, str):
        return String(values=(value,))
    if isinstance(value, list | tuple):
        spend(15 + len(value) * (6 + len(pointer) // 32))
        items = tuple((Constant(v, pointers.join(pointer, i)),) for i, v in enumerate(value))
        return Array(items, fewest=len(items), most=len(items))
    if isinstance(value, Mapping):
        check_keys(value, pointer)
        spend(15 + len(value) * (6 + len(pointer) // 32))
        named: dict[str, Term] = {
            key: (Constant(item, pointers.join(pointer, key)),) for key, item in value.items()
        }
        return Object(named, ((ANY_TEXT, NOTHING),), frozenset(named), declared=tuple(named))
    number = _fraction(value)
    if number is None:
        raise GrammarError(f"{pointer}: must hold JSON values, got {shown(value)}")
    return Number(Bound(number, False), Bound(-number, False), rounded=_rounded(value, number))


def _rounded(written: Any, number: Fraction) -> frozenset[str]:
    is_changed = (
        not isinstance(written, int | np.integer)
        and number.denominator == 1
        and float(number) != number
    )
    return frozenset([str(number)] if is_changed else [])


def _fraction(value: Any) -> Fraction | None:
    """A finite number, a float being read as the decimal that it prints as."""
    if isinstance(value, float | np.floating | np.integer):
        value = decimal.Decimal(str(value))
    if isinstance(value, bool) or not isinstance(value, int | decimal.Decimal):
        return None
    exact = decimal.Decimal(value)
    if not exact.is_finite() or max(abs(exact.adjusted()), len(str(exact))) > _MAX_DIGITS:
        return None
    spend(15 + abs(exact.adjusted()) // 8)
    return Fraction(exact) if math.isfinite(exact) else None


_search = cached(regex.search)


@dataclasses.dataclass
class Reader:
    """Reads one subschema's keywords, and refuses those that are malformed."""

    document: Document
    node: Node
    # The strings of a term, or None if they cannot be had. See `Solver._strings_of`.
    strings_of: Callable[[Term, bool], Language | None]

    def __post_init__(self) -> None:
        self.keywords = self.document.keywords(self.node)

    def own_shapes(self) -> list[Shape]:
        """The union that `type` and the keywords of each type leave."""
        read: dict[type, Callable[[], Sequence[Shape]]]
        read = {Number: self.number, String: self.string, Array: self.array, Object: self.object}
        found = []
        for whole in self.types():
            shape: Shape | None = whole
            if not _OF_TYPE.get(type(whole), set()).isdisjoint(self.keywords):
                for part in read[type(whole)]():
                    shape = shape and shapes.intersect(shape, part)
            if shape:
                found.append(shape)
        return found

    def types(self) -> tuple[Shape, ...]:
        if "type" not in self.keywords:
            return shapes.EVERY_SHAPE
        names = self.keywords["type"]
        names = names if isinstance(names, list | tuple) else [names]
        if not all(isinstance(name, str) and name in _TYPES for name in names):
            self.node.reject("type", f"one or more of {', '.join(_TYPES)}")
        kept = [name for name in dict.fromkeys(names) if name != "integer" or "number" not in names]
        return tuple(shape for name in kept for shape in _TYPES[name])

    def term(self, *path: str | int) -> Term:
        if path[0] not in self.keywords:
            return ANYTHING
        return term_of(self.document, self.document.child(self.node, *path))

    def negated_term(self, *path: str | int) -> Term:
        return term_of(self.document, self.document.opposite(self.document.child(self.node, *path)))

    def get(self, keyword: str, kind: Any, wanted: str, default: Any) -> Any:
        if keyword in self.keywords and not isinstance(self.keywords[keyword], kind):
            self.node.reject(keyword, wanted)
        return self.keywords.get(keyword, default)

    def listed(self, keyword: str) -> range:
        return range(len(self.get(keyword, list | tuple, "an array", ())))

    def mapped(self, keyword: str) -> Mapping[str, Any]:
        return self.get(keyword, Mapping, "an object", {})

    def names(self, keyword: str, value: Any) -> list[str]:
        if not isinstance(value, list | tuple) or not all(isinstance(name, str) for name in value):
            self.node.reject(
                keyword, "a list of names" if keyword == "required" else "lists of names"
            )
        spend(len(value))
        return list(value)

    def fraction(self, keyword: str) -> Fraction:
        value = _fraction(self.keywords[keyword])
        if value is None:
            self.node.reject(keyword, "a number within the range of float64")
        return value

    def count(self, keyword: str) -> int | None:
        if keyword not in self.keywords:
            return None
        value = _fraction(self.keywords[keyword])
        if value is None or value < 0 or value.denominator != 1:
            self.node.reject(keyword, "a whole number, 0 or more")
        return int(value)

    def pattern(self, pattern: str, pointer: str) -> Language | None:
        try:
            return _search(pattern)
        except UnenforceableError as error:
            self.document.cannot_enforce(pointer, str(error))
            return None
        except LimitError as error:
            raise error.at(pointer) from None
        except GrammarError as error:
            raise GrammarError(f"{pointer}: {error}") from None

    def number(self) -> list[Number]:
        parts = []
        for sign, keyword, exclusive in [
            (1, "minimum", "exclusiveMinimum"),
            (-1, "maximum", "exclusiveMaximum"),
        ]:
            bounds = []
            if keyword in self.keywords:
                bounds.append((keyword, self.keywords.get(exclusive) is True))  # Draft 4's form.
            is_foreign = self.document.draft == 4 and self.node.negated  # See `Node.negated`.
            if not isinstance(self.keywords.get(exclusive, False), bool) and not is_foreign:
                bounds.append((exclusive, True))
            for name, is_exclusive in bounds:
                number = self.fraction(name)
                bound = Bound(sign * number, is_exclusive)
                low, high = (bound, None) if sign > 0 else (None, bound)
                parts.append(Number(low, high, rounded=_rounded(self.keywords[name], number)))
        if "multipleOf" in self.keywords:
            step = self.fraction("multipleOf")
            if step <= 0:
                self.node.reject("multipleOf", "above 0")
            if numbers.can_enforce_step(step):
                parts.append(Number(multiple_of=step))
            else:
                reason = f"its digits, less trailing zeros, pass {numbers.MAX_MODULUS}"
                self.document.cannot_enforce(self.node.at("multipleOf"), reason)
        return parts

    def string(self) -> list[String]:
        parts = [String(shortest=self.count("minLength") or 0, longest=self.count("maxLength"))]
        pattern = self.get("pattern", str, "a string", None)
        if pattern is not None:
            language = self.pattern(pattern, self.node.at("pattern"))
            if language is not None:
                parts.append(String(language, language))
        name = self.get("format", str, "a string", "")
        if name in formats.UNENFORCEABLE:
            self.document.cannot_enforce(self.node.at("format"), f"{name!r} is not regular")
        elif shape := formats.shape_of(name):
            parts.append(shape)
        return parts

    def array(self) -> list[Array]:
        prefix, rest = self.positions()
        unique = self.get("uniqueItems", bool, "true or false", False)
        parts = [
            Array(
                tuple(self.term(*path) for path in prefix),
                self.term(rest),
                self.count("minItems") or 0,
                self.count("maxItems"),
                unique=self.node.at("uniqueItems") if unique else None,
            )
        ]
        if "prefixItems" in self.foreign_keywords() and rest == "items":
            parts.append(Array(rest=self.term("items")))  # As the document's own draft reads it.
        if "contains" in self.keywords:
            least = self.count("minContains")
            if "maxContains" in self.keywords:
                self.document.cannot_enforce(self.node.at("maxContains"), "it needs a second count")
            if least is not None and least > 1:
                self.document.cannot_enforce(self.node.at("minContains"), "it needs a second count")
            if least != 0 or "minContains" in self.foreign_keywords():
                parts.append(Array(fewest=1, contains=(ContainsItem(0, self.term("contains")),)))
        readers = self.evaluators("unevaluatedItems", {"contains"})
        if readers and not any(r.evaluates_every_item(r is self) for r in readers):
            # Draft 2019-09 has `unevaluatedItems`, to which a `prefixItems` evaluates nothing.
            unseen = "prefixItems" if self.document.draft == 2019 else None
            evaluated = max(sum(path[0] != unseen for path in r.positions()[0]) for r in readers)
            parts.append(Array((ANYTHING,) * evaluated, self.term("unevaluatedItems")))
        return parts

    def foreign_keywords(self) -> set[str]:
        return self.document.foreign & self.keywords.keys()

    def positions(self) -> tuple[list[tuple[str, int]], str]:
        """The paths of the schemas of the first items, and the keyword for the rest."""
        is_old_form = isinstance(self.keywords.get("items"), list | tuple)
        first, rest = ("items", "additionalItems") if is_old_form else ("prefixItems", "items")
        return [(first, index) for index in self.listed(first)], rest

    def evaluates_every_item(self, is_self: bool) -> bool:
        inner = not is_self and "unevaluatedItems" in self.keywords
        return inner or self.positions()[1] in self.keywords

    def object(self) -> list[Object]:
        declared = tuple(self.mapped("properties"))
        patterns = self.key_patterns()
        by_pattern = Object(others=tuple((keys, term) for keys, term in patterns if term))
        named = {n: conjoin(self.term("properties", n), by_pattern.member(n)) for n in declared}
        spend(8 * len(named))
        is_map = not {"additionalProperties", "patternProperties"}.isdisjoint(self.keywords)
        parts = [
            Object(
                named,
                by_pattern.others + _beyond(patterns, self.term("additionalProperties")),
                fewest=self.count("minProperties") or 0,
                most=self.count("maxProperties"),
                declared=declared
                if declared or ("properties" in self.keywords and not is_map)
                else None,
                fewest_pointer=self.node.at("minProperties"),
            ),
            shapes.requiring(self.names("required", self.keywords.get("required", ()))),
        ]
        tag = self.keywords.get("discriminator")
        if isinstance(tag, Mapping) and isinstance(tag.get("propertyName"), str):
            parts.append(shapes.requiring([tag["propertyName"]]))
        if names := self.term("propertyNames"):
            allowed = self.strings_of(names, self.node.negated)
            if allowed is None:
                reason = (
                    f"it refers to itself, or bounds a format at a length over {MAX_KEY_LENGTH}"
                )
                self.document.cannot_enforce(self.node.at("propertyNames"), reason)
            else:
                parts.append(Object(others=((~allowed, NOTHING),)))
        readers = self.evaluators("unevaluatedProperties", set())
        if readers and not any(r.evaluates_every_key(r is self) for r in readers):
            evaluated = {name: ANYTHING for r in readers for name in r.mapped("properties")}
            patterns = [pattern for reader in readers for pattern in reader.key_patterns()]
            parts.append(Object(evaluated, _beyond(patterns, self.term("unevaluatedProperties"))))
        return parts

    def key_patterns(self) -> list[tuple[Language, Term]]:
        found = []
        for pattern in self.mapped("patternProperties"):
            spend(4)
            place = self.document.child(self.node, "patternProperties", pattern)
            keys = self.pattern(pattern, place.pointer)
            if keys is not None:
                found.append((keys, term_of(self.document, place)))
        return found

    def evaluates_every_key(self, is_self: bool) -> bool:
        inner = not is_self and "unevaluatedProperties" in self.keywords
        return inner or "additionalProperties" in self.keywords

    def evaluators(self, keyword: str, obstacles: set[str]) -> list[Reader]:
        """The subschemas whose keywords an `unevaluated` one sees. Empty if it does not apply."""
        if not self.term(keyword):
            return []
        readers = [self]
        for reader in readers:
            if found := sorted((_CONDITIONAL | obstacles) & reader.keywords.keys()):
                reason = f"what {reader.node.at(found[0])} evaluates depends on the value"
                self.document.cannot_enforce(self.node.at(keyword), reason)
                return []
            inner = [self.document.child(reader.node, "allOf", i) for i in reader.listed("allOf")]
            if "$ref" in reader.keywords:
                inner += filter(None, [self.document.resolve(reader.node)])
            spend(len(inner) * len(readers))
            readers += [
                dataclasses.replace(self, node=node)
                for node in inner
                if not isinstance(node.value, bool) and all(node is not r.node for r in readers)
            ]
        return readers


def _beyond(patterns: list[tuple[Language, Term]], term: Term) -> tuple[tuple[Language, Term], ...]:
    """Gives `term` to the keys that match none of the patterns."""
    if not term:
        return ()
    matched = functools.reduce(Language.__or__, (keys for keys, _ in patterns), NO_TEXT)
    unmatched = ~matched
    return ((unmatched, term),) if unmatched else ()
