"""Shapes: sets of JSON values of one type. A schema is a union of them.

`a.meet(b)` is the intersection, or None where that is plainly empty. `b.conditions()` takes `b`
apart, as pairs of a condition and its opposite, which is all that subtracting `b` needs. Both are
exact. What an automaton cannot hold is narrowed only when a shape is written.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple, TypeAlias

from jaxkern.grammar._frontends.json_schema.terms import ANYTHING, NOTHING, Term, both, negation
from jaxkern.grammar._limits import spend
from jaxkern.grammar._regular import languages
from jaxkern.grammar._regular.languages import ANY_TEXT, Language


def _least(first: int | None, second: int | None) -> int | None:
    return second if first is None else first if second is None else min(first, second)


class Word(NamedTuple):
    """`null`, `true` or `false`."""

    text: bytes

    def meet(self, other: Word) -> Word | None:
        return self if self == other else None

    def conditions(self, pointer: str) -> Iterator[tuple[Word, Word]]:
        return iter(())


class Bound(NamedTuple):
    """A lower bound. An upper one is held as a lower bound on the number's negative."""

    value: Fraction
    exclusive: bool

    def opposite(self) -> Bound:
        return Bound(-self.value, not self.exclusive)


@dataclasses.dataclass(frozen=True)
class Number:
    low: Bound | None = None
    high: Bound | None = None
    step: Fraction | None = None  # It is a multiple of this,
    off_steps: frozenset[Fraction] = frozenset()  # and of none of these.
    integer: bool = False  # Written with no point, as draft 4 demands of an integer.
    # Whole numbers that the schema spells as floats, such as 1e23, and that float64 changes.
    rounded: frozenset[Fraction] = frozenset()

    @property
    def only_value(self) -> Fraction | None:
        return (
            self.low.value
            if self.low and self.high and self.low.value == -self.high.value
            else None
        )

    def without_needless_point(self) -> Number:
        unit = self.step if self.only_value is None else self.only_value
        if unit is None or unit.denominator != 1:
            return self
        return dataclasses.replace(self, step=self.step or Fraction(1), integer=True)

    @functools.cached_property
    def _ends(self) -> tuple[float, float]:
        """The bounds as floats, which compare many times faster than fractions."""
        low, high = (float(bound.value) if bound else -math.inf for bound in (self.low, self.high))
        return low, -high

    def meet(self, other: Number) -> Number | None:
        spend(1)
        if self._ends[1] < other._ends[0] or other._ends[1] < self._ends[0]:
            return None
        spend(25 + 3 * (len(self.off_steps) + len(other.off_steps)))
        step = self.step or other.step
        if self.step and other.step:
            numerator = math.lcm(self.step.numerator, other.step.numerator)
            step = Fraction(numerator, math.gcd(self.step.denominator, other.step.denominator))
        low = max(filter(None, [self.low, other.low]), default=None)
        high = max(filter(None, [self.high, other.high]), default=None)
        if low and high and low >= high.opposite():
            return None
        off_steps, rounded = self.off_steps | other.off_steps, self.rounded | other.rounded
        met = Number(low, high, step, off_steps, self.integer or other.integer, rounded)
        value = met.only_value
        if value is not None and step and value % step:
            return None
        unit = step if value is None else value
        return None if unit is not None and any(unit % off == 0 for off in met.off_steps) else met

    def conditions(self, pointer: str) -> Iterator[tuple[Number, Number]]:
        if self.low:
            yield Number(low=self.low), Number(high=self.low.opposite())
        if self.high:
            yield Number(high=self.high), Number(low=self.high.opposite())
        if self.step:
            yield Number(step=self.step), Number(off_steps=frozenset([self.step]))
        for step in sorted(self.off_steps):
            yield Number(off_steps=frozenset([step])), Number(step=step, integer=step == 1)


@dataclasses.dataclass(frozen=True)
class String:
    # A format is known only between two languages: all of `sure` is valid, and only `possible` is.
    sure: Language = ANY_TEXT
    possible: Language = ANY_TEXT
    shortest: int = 0
    longest: int | None = None
    values: tuple[str, ...] | None = None  # If given, it is one of these, and they are `possible`.

    def meet(self, other: String) -> String | None:
        shortest, longest = max(self.shortest, other.shortest), _least(self.longest, other.longest)
        if longest is not None and longest < shortest:
            return None
        sure = self.sure & other.sure
        exact = self.sure is self.possible and other.sure is other.possible
        possible = sure if exact else self.possible & other.possible
        values = self.values if other.values is None else other.values
        if values is None:
            return String(sure, possible, shortest, longest) if possible else None
        spend(len(values) // 4)
        if self.values is not None and other.values is not None:
            values = tuple(filter(set(other.values).__contains__, self.values))
        values = tuple(
            value
            for value in values
            if shortest <= len(value) <= (len(value) if longest is None else longest)
            and (possible is ANY_TEXT or value in possible)
        )
        if not values:
            return None
        return String(values=values) if sure is possible else String(sure, possible, values=values)

    def conditions(self, pointer: str) -> Iterator[tuple[String, String]]:
        if self.values is not None:
            others = languages.none_of(self.values)
            yield String(values=self.values), String(others, others)
        if self.sure is not ANY_TEXT:
            sure = ~self.possible
            possible = sure if self.sure is self.possible else ~self.sure
            yield String(self.sure, self.possible), String(sure, possible)
        if self.shortest:
            yield String(shortest=self.shortest), String(longest=self.shortest - 1)
        if self.longest is not None:
            yield String(longest=self.longest), String(shortest=self.longest + 1)


class SomeItem(NamedTuple):
    """Some item from index `first` on is in `term`."""

    first: int
    term: Term


@dataclasses.dataclass(frozen=True)
class Array:
    prefix: tuple[Term, ...] = ()
    rest: Term = ANYTHING
    fewest: int = 0
    most: int | None = None
    some: tuple[SomeItem, ...] = ()
    unique: str | None = None  # The pointer of a `uniqueItems` that applies.

    def item(self, index: int) -> Term:
        return self.prefix[index] if index < len(self.prefix) else self.rest

    def meet(self, other: Array) -> Array | None:
        fewest, most = max(self.fewest, other.fewest), _least(self.most, other.most)
        if most is not None and most < fewest:
            return None
        count = max(len(self.prefix), len(other.prefix))
        spend(count)
        prefix = tuple(both(self.item(index), other.item(index)) for index in range(count))
        some = tuple(dict.fromkeys(self.some + other.some))
        rest = both(self.rest, other.rest)
        return Array(prefix, rest, fewest, most, some, self.unique or other.unique)

    def conditions(self, pointer: str) -> Iterator[tuple[Array, Array]]:
        """All but `unique`, which has no opposite here."""
        if self.fewest:
            yield Array(fewest=self.fewest), Array(most=self.fewest - 1)
        if self.most is not None:
            yield Array(most=self.most), Array(fewest=self.most + 1)
        for index, term in enumerate(self.prefix):
            before = (ANYTHING,) * index
            failing = (*before, negation(term, pointer))
            yield Array((*before, term)), Array(failing, fewest=index + 1)
        if self.rest:
            first = len(self.prefix)
            exception = SomeItem(first, negation(self.rest, pointer))
            yield Array((ANYTHING,) * first, self.rest), Array(fewest=first + 1, some=(exception,))
        for some in self.some:
            none = Array((ANYTHING,) * some.first, negation(some.term, pointer))
            yield Array(some=(some,)), none


class SomeMember(NamedTuple):
    """Some key that is in `keys`, and not in `excepted`, has a value in `term`."""

    keys: Language
    excepted: tuple[str, ...]
    term: Term

    def covers(self, name: str) -> bool:
        return name not in self.excepted and name in self.keys


@dataclasses.dataclass(frozen=True, eq=False)
class Object:
    named: dict[str, Term] = dataclasses.field(default_factory=dict)
    # The value of any other key is in the term of each of these languages that holds the key.
    others: tuple[tuple[Language, Term], ...] = ()
    required: frozenset[str] = frozenset()
    fewest: int = 0
    most: int | None = None
    some: tuple[SomeMember, ...] = ()
    # These three steer the writing, and are no part of the set.
    declared: tuple[str, ...] | None = None  # By `properties`, in order.
    asked_for: frozenset[str] = frozenset()  # By `required` and the like, and not by a negation.
    fewest_pointer: str = "#"

    def member(self, name: str) -> Term:
        term = self.named.get(name)
        if term is None:
            term = ANYTHING
            for keys, other in self.others:
                if keys is ANY_TEXT or name in keys:
                    term = both(term, other)
        return term

    def meet(self, other: Object) -> Object | None:
        fewest, most = max(self.fewest, other.fewest), _least(self.most, other.most)
        required = self.required | other.required
        if most is not None and most < max(fewest, len(required)):
            return None
        names = self.named | other.named
        spend(4 + len(names))
        named = {name: both(self.member(name), other.member(name)) for name in names}
        if any(named[name] is NOTHING for name in required):
            return None
        declared = other.declared if self.declared is None else self.declared
        if self.declared is not None and other.declared:
            declared = tuple(dict.fromkeys(self.declared + other.declared))
        return Object(
            named,
            tuple(dict.fromkeys(self.others + other.others)),
            required,
            fewest,
            most,
            tuple(dict.fromkeys(self.some + other.some)),
            declared,
            self.asked_for | other.asked_for,
            self.fewest_pointer if self.fewest >= other.fewest else other.fewest_pointer,
        )

    def conditions(self, pointer: str) -> Iterator[tuple[Object, Object]]:
        for name in self.named:
            if name in self.required:
                yield having(name), Object({name: NOTHING})
        for name, term in self.named.items():
            if term:
                yield Object({name: term}), having(name, negation(term, pointer))
        free = dict.fromkeys(self.named, ANYTHING)
        for keys, term in self.others:
            exception = SomeMember(keys, tuple(self.named), negation(term, pointer))
            yield Object(free, ((keys, term),)), Object(some=(exception,))
        for some in self.some:
            none = ((some.keys, negation(some.term, pointer)),)
            yield Object(some=(some,)), Object(dict.fromkeys(some.excepted, ANYTHING), none)
        if self.fewest:
            yield Object(fewest=self.fewest, fewest_pointer=pointer), Object(most=self.fewest - 1)
        if self.most is not None:
            yield Object(most=self.most), Object(fewest=self.most + 1, fewest_pointer=pointer)


def having(name: str, term: Term = ANYTHING) -> Object:
    return Object({name: term}, required=frozenset([name]))


def requiring(names: list[str]) -> Object:
    wanted = frozenset(names)
    return Object(dict.fromkeys(names, ANYTHING), required=wanted, asked_for=wanted)


Shape: TypeAlias = Word | Number | String | Array | Object

NULL, TRUE, FALSE = Word(b"null"), Word(b"true"), Word(b"false")
ANY_NUMBER, ANY_STRING, ANY_ARRAY, ANY_OBJECT = Number(), String(), Array(), Object()
INTEGER = Number(step=Fraction(1), integer=True)
EVERY_SHAPE: tuple[Shape, ...] = (NULL, TRUE, FALSE, ANY_NUMBER, ANY_STRING, ANY_ARRAY, ANY_OBJECT)


def meet(first: Shape, second: Shape) -> Shape | None:
    if type(first) is not type(second):
        return None
    for whole in (ANY_NUMBER, ANY_STRING, ANY_ARRAY, ANY_OBJECT):
        if first is whole or second is whole:
            return second if first is whole else first
    return first.meet(second)  # type: ignore[arg-type]
