"""Expands a term into a union of shapes, through `allOf`, `anyOf`, `oneOf`, `not` and the rest.

`allOf` intersects each shape of one union with each of the other. `oneOf` is the union of its
branches, each less all the others, and `if` is `(if and then) or (else less if)`. So the hard step
is subtraction. A shape less one with the constraints c1 and c2 is two disjoint shapes: the values
that fail c1, and those that meet c1 and fail c2.

    integers less {minimum: 2, maximum: 5}  =  integers < 2,  integers >= 2 and > 5

Shapes that provably share no value are not subtracted, which keeps tagged unions small.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from jaxkern.grammar._frontends.json_schema import keywords, pointers, shapes
from jaxkern.grammar._frontends.json_schema.document import Document, Node
from jaxkern.grammar._frontends.json_schema.keywords import Reader
from jaxkern.grammar._frontends.json_schema.shapes import (
    EVERY_SHAPE,
    Array,
    Number,
    Object,
    Shape,
    String,
)
from jaxkern.grammar._frontends.json_schema.terms import (
    NOTHING,
    Constant,
    Factor,
    Not,
    Term,
    conjoin,
    negated,
    place_of,
)
from jaxkern.grammar._limits import GrammarError, located, spend
from jaxkern.grammar._regular import languages
from jaxkern.grammar._regular.languages import NO_TEXT, Language

# The most shapes that combining may add to a union. Each is one more rule in the automaton.
MAX_CASES = 512
# How many levels down two shapes are searched for a proof that they share no value.
_PROOF_DEPTH = 8


class _Case(NamedTuple):
    """A shape, less some terms. Subtracting waits until the rest of the schema has narrowed it."""

    shape: Shape
    less: tuple[Not, ...] = ()


_EVERY_CASE = [_Case(shape) for shape in EVERY_SHAPE]


class _Cycle(GrammarError):
    """A term was needed while it was being expanded."""


class Solver:
    def __init__(self, document: Document) -> None:
        self.document = document
        self._cases: dict[Factor, list[_Case]] = {}
        self._shapes: dict[Term, list[Shape]] = {}
        self._empty: dict[tuple[Term, int], bool] = {}
        self._open_proofs = 0
        self._expanding: set[Factor | Term] = set()

    def term_of(self, node: Node) -> Term:
        return keywords.term_of(self.document, node)

    def shapes_of(self, term: Term) -> list[Shape]:
        if term not in self._shapes:
            self._begin(term)
            try:
                with located(place_of(term)):
                    found = [s for case in self._cases_of(term) for s in self._subtract_all(case)]
                    if len(found) > 1:
                        spend(sum(map(shapes.weight, found)))
                        found = list(dict.fromkeys(found))
            finally:
                self._expanding.remove(term)
            self._shapes[term] = found
        return self._shapes[term]

    def _begin(self, expanded: Factor | Term) -> None:
        if expanded in self._expanding:
            factor = expanded[0] if isinstance(expanded, tuple) else expanded
            raise _Cycle(f"{factor.pointer}: refers to itself without reading any value")
        self._expanding.add(expanded)

    def is_empty(self, term: Term, depth: int = _PROOF_DEPTH) -> bool:
        """True only with a proof. An empty term that has none becomes a dead end of the NFA."""
        if not term or term is NOTHING:
            return term is NOTHING
        spend(5)
        if (term, depth) not in self._empty:
            if self._open_proofs == _PROOF_DEPTH:
                return False
            self._open_proofs += 1
            try:
                empty = all(
                    self._is_empty_shape(shape, depth - 1) for shape in self.shapes_of(term)
                )
            except _Cycle:
                empty = False
            finally:
                self._open_proofs -= 1
            self._empty[term, depth] = empty
        return self._empty[term, depth]

    def _is_empty_shape(self, shape: Shape, depth: int = _PROOF_DEPTH) -> bool:
        if not depth:
            return False
        if isinstance(shape, Array):
            spend(len(shape.prefix) * (1 + len(shape.contains)) // 8)
            needed = [*shape.prefix, shape.rest][: shape.fewest]
            return any(self.is_empty(term, depth) for term in needed) or any(
                all(self.is_empty(conjoin(some.term, item), depth) for item in items)
                for some in shape.contains
                for items in [(*shape.prefix[some.first :], shape.rest)]
            )
        if isinstance(shape, Object):
            spend(len(shape.required) // 8)
            needed = [term for _, term in shape.required_members]
            return any(self.is_empty(term, depth) for term in needed) or any(
                self._lacks_member(shape, some, depth) for some in shape.contains
            )
        return False

    def _lacks_member(self, shape: Object, some: shapes.ContainsMember, depth: int) -> bool:
        """Whether no member of the shape can be the one that `some` asks for."""
        named = [term for name, term in shape.named.items() if some.covers(name)]
        if not all(self.is_empty(conjoin(term, some.term), depth) for term in named):
            return False
        keys = some.keys
        for held, term in shape.others:
            if self.is_empty(conjoin(term, some.term), depth):
                keys = NO_TEXT if held is keys else keys - held
        return not keys

    def _are_disjoint(self, first: Shape, second: Shape) -> bool:
        """The cheap proof that serves tagged unions, tried before two objects are merged."""
        if not (isinstance(first, Object) and isinstance(second, Object)):
            return False
        for one, other in [(first, second), (second, first)]:
            for count, (name, term) in enumerate(one.required_members):
                if self.is_empty(conjoin(term, other.member(name)), 1):
                    spend(count // 4)
                    return True
            spend(len(one.required) // 4)
        return False

    def _subtract_all(self, case: _Case) -> list[Shape]:
        left = [case.shape]
        for avoided in case.less:
            before = left
            subtracted = self.shapes_of(avoided.term)
            spend(1)
            for other in subtracted:
                if not left:
                    break
                left = [
                    rest for shape in left for rest in self._subtract(shape, other, avoided.pointer)
                ]
                if len(left) > MAX_CASES:
                    self._too_many_cases(avoided.pointer)
                    left = before
                    break
        return left

    def _subtract(self, shape: Shape, other: Shape, pointer: str) -> Iterator[Shape]:
        """Disjoint shapes: each fails one condition of `other` and meets those before it."""
        spend(6)
        if type(shape) is not type(other) or self._are_disjoint(shape, other):
            yield shape
            return
        if isinstance(shape, Number) and isinstance(other, Number) and 1 in other.not_multiple_of:
            shape = shape.without_needless_point()  # To draft 4, 2.0 is not an integer.
        common = shapes.intersect(shape, other)
        if common is None or self._is_empty_shape(common):
            yield shape
            return
        if isinstance(shape, String) and isinstance(other, String) and _are_enums(shape, other):
            kept = tuple(set(shape.values or ()).difference(other.values or ()))
            yield from [dataclasses.replace(shape, values=tuple(sorted(kept)))] if kept else []
            return
        rest: Shape | None = shape
        for holds, fails in other.conditions(pointer):
            spend(10)
            failing = rest and shapes.intersect(rest, fails)
            if rest and failing and not self._is_empty_shape(failing):
                yield failing
                rest = shapes.intersect(rest, holds)
            if rest is None:
                break
        if (
            isinstance(rest, Array)
            and isinstance(other, Array)
            and other.unique
            and not rest.unique
        ):
            self.document.cannot_enforce(other.unique, f"{pointer} asks for a repeated item")

    def _too_many_cases(self, pointer: str) -> None:
        self.document.cannot_enforce(pointer, f"it splits a value into over {MAX_CASES} cases")

    def _cases_of(self, term: Term) -> list[_Case]:
        cases = _EVERY_CASE
        for factor in term:
            if factor not in self._cases:
                self._begin(factor)
                try:
                    with located(factor.pointer):
                        self._cases[factor] = self._expand(factor)
                finally:
                    self._expanding.remove(factor)
            cases = self._product(cases, self._cases[factor], factor.pointer)
        return cases

    def _product(self, firsts: list[_Case], seconds: list[_Case], pointer: str) -> list[_Case]:
        if firsts is _EVERY_CASE or seconds is _EVERY_CASE:
            return seconds if firsts is _EVERY_CASE else firsts
        spend((1 + len(firsts)) * (1 + len(seconds)) // 2)
        branches = _count_objects(firsts) > 1 or _count_objects(seconds) > 1
        cases: dict[_Case, None] = {}
        for first in firsts:
            for second in seconds:
                if branches and self._are_disjoint(first.shape, second.shape):
                    continue
                if shape := shapes.intersect(first.shape, second.shape):
                    spend(3 + shapes.weight(shape) + (len(first.less) + len(second.less)) // 2)
                    cases[_Case(shape, tuple(dict.fromkeys(first.less + second.less)))] = None
            if len(cases) > MAX_CASES + max(len(firsts), len(seconds)):
                self._too_many_cases(pointer)
                return firsts
        return list(cases)

    def _expand(self, factor: Factor) -> list[_Case]:
        if isinstance(factor, Constant):
            return [_Case(keywords.shape_of_constant(factor.value, factor.pointer))]
        if isinstance(factor, Not):
            return _less(_EVERY_CASE, factor) if factor.term else []
        spend(20)
        reader = Reader(self.document, factor, self._strings_of)
        steps = [keyword for keyword in reader.keywords if keyword in keywords.APPLICATORS]
        # Keys are written in the order that their `properties` stand in the document. So the
        # subschema's own shapes, for which "type" stands here, are intersected in that position.
        order = list(reader.keywords)
        own_place = order.index("properties") if "properties" in order else -1
        cases = _EVERY_CASE
        own = [_Case(shape) for shape in reader.own_shapes()]
        steps.insert(sum(order.index(step) < own_place for step in steps), "type")
        for keyword in steps:
            for union in [own] if keyword == "type" else self._unions(reader, keyword):
                cases = self._product(cases, union, factor.at(keyword))
        return cases

    def _unions(self, reader: Reader, keyword: str) -> Iterator[list[_Case]]:
        """A value satisfies the keyword if it is in every one of these unions."""
        node, pointer = reader.node, reader.node.at(keyword)
        match keyword:
            case "$ref":
                if target := self.document.resolve(node):
                    yield self._cases_of(self.term_of(target))
            case "const":
                yield [_Case(keywords.shape_of_constant(reader.keywords[keyword], pointer))]
            case "enum":
                yield _enum_cases(reader.get(keyword, list | tuple, "an array", ()), pointer)
            case "allOf":
                for index in reader.listed(keyword):
                    yield self._cases_of(reader.term(keyword, index))
            case "anyOf":
                branches = [self._cases_of(reader.term(keyword, i)) for i in reader.listed(keyword)]
                for branch in branches:
                    spend(sum(shapes.weight(shape) + len(less) // 16 for shape, less in branch))
                yield list(dict.fromkeys(case for branch in branches for case in branch))
            case "oneOf":
                yield self._one_of(reader)
            case "not":
                yield _less(_EVERY_CASE, negated(reader.negated_term(keyword), pointer))
            case "if":
                if "then" in reader.keywords or "else" in reader.keywords:
                    then = self._cases_of(conjoin(reader.term("if"), reader.term("then")))
                    otherwise = self._cases_of(reader.term("else"))
                    spend(len(then) // 8)
                    yield then + _less(otherwise, negated(reader.negated_term("if"), pointer))
            case "dependencies" | "dependentRequired" | "dependentSchemas":
                for name in reader.mapped(keyword):
                    yield self._dependency(reader, keyword, name)
            case _:
                self.document.cannot_enforce(pointer, "its target depends on the path taken to it")

    def _one_of(self, reader: Reader) -> list[_Case]:
        indices, pointer = reader.listed("oneOf"), reader.node.at("oneOf")
        negations = [negated(reader.negated_term("oneOf", index), pointer) for index in indices]
        spend(len(negations) ** 2 // 16)
        return [
            case
            for index in indices
            for case in _less(
                self._cases_of(reader.term("oneOf", index)),
                *negations[:index],
                *negations[index + 1 :],
            )
        ]

    def _dependency(self, reader: Reader, keyword: str, name: str) -> list[_Case]:
        spend(30)
        value = reader.keywords[keyword][name]
        present = shapes.requiring([name])
        if keyword == "dependentRequired" or isinstance(value, list | tuple):
            present = shapes.requiring([name, *reader.names(keyword, value)])
            consequence = _EVERY_CASE
        else:
            consequence = self._cases_of(reader.term(keyword, name))
        absent = [*(s for s in EVERY_SHAPE if not isinstance(s, Object)), Object({name: NOTHING})]
        with_name = self._product([_Case(present)], consequence, reader.node.at(keyword))
        return [*map(_Case, absent), *with_name]

    def _strings_of(self, term: Term, to_avoid: bool) -> Language | None:
        """Under a format, those that are surely valid, or those that may be if `to_avoid`."""
        try:
            found = [shape for shape in self.shapes_of(term) if isinstance(shape, String)]
        except _Cycle:
            return None
        language = NO_TEXT
        for shape in found:
            if shape.sure is not shape.possible and (shape.longest or 0) > keywords.MAX_KEY_LENGTH:
                return None
            texts = shape.possible if to_avoid else shape.sure
            if shape.values is not None:
                language |= texts & languages.one_of(shape.values)
            else:
                language |= texts & languages.of_length(shape.shortest, shape.longest)
        return language


def _less(cases: list[_Case], *avoided: Not) -> list[_Case]:
    spend(sum(1 + (len(less) + len(avoided)) // 16 if less else 1 for _, less in cases))
    return [_Case(shape, less + avoided) for shape, less in cases]


def _count_objects(cases: list[_Case]) -> int:
    return sum(isinstance(case.shape, Object) for case in cases)


def _are_enums(*strings: String) -> bool:
    return all(string.values is not None and string.sure is string.possible for string in strings)


def _enum_cases(values: list[object], pointer: str) -> list[_Case]:
    texts = tuple(dict.fromkeys(value for value in values if isinstance(value, str)))
    found = [
        keywords.shape_of_constant(value, pointers.join(pointer, index))
        for index, value in enumerate(values)
        if not isinstance(value, str)
    ]
    return [_Case(shape) for shape in ([String(values=texts), *found] if texts else found)]
