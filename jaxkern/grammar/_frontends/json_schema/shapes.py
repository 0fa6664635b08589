"""A shape is a conjunction of constraints on JSON values of one type. A schema is a union of them.

`a.intersect(b)` is the intersection, or None where that is plainly empty. `b.conditions()` gives
each of `b`'s constraints with its negation, which is all that subtracting `b` needs. Both are
exact. What an automaton cannot hold is narrowed only when a shape is written.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple, TypeAlias

from jaxkern.grammar._frontends.json_schema.terms import ANYTHING, NOTHING, Term, conjoin, negation
from jaxkern.grammar._limits import spend
from jaxkern.grammar._regular import languages
from jaxkern.grammar._regular.languages import ANY_TEXT, Language


def _least(first: int | None, second: int | None) -> int | None:
    return second if first is None else first if second is None else min(first, second)


class Literal(NamedTuple):
    """`null`, `true` or `false`."""

    text: bytes

    def intersect(self, other: Literal) -> Literal | None:
        return self if self == other else None

    def conditions(self, pointer: str) -> Iterator[tuple[Literal, Literal]]:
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
    multiple_of: Fraction | None = None
    not_multiple_of: frozenset[Fraction] = frozenset()
    integer: bool = False  # Written with no point, as draft 4 demands of an integer.
    # The digits of whole numbers that the schema spells as floats and float64 changes, as 1e23.
    rounded: frozenset[str] = frozenset()

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        """Python hashes a number by its remainder, so an `enum` could make all of them collide."""
        low, high = (bound and bound.value for bound in (self.low, self.high))
        numbers = [n for n in (low, high, self.multiple_of) if n is not None]
        digits = [f"{n.numerator:x}/{n.denominator:x}" for n in numbers]
        return hash((*digits, self.not_multiple_of, self.integer))

    @functools.cached_property
    def only_value(self) -> Fraction | None:
        return (
            self.low.value
            if self.low and self.high and self.low.value == -self.high.value
            else None
        )

    def without_needless_point(self) -> Number:
        unit = self.multiple_of if self.only_value is None else self.only_value
        if unit is None or unit.denominator != 1:
            return self
        return dataclasses.replace(self, multiple_of=self.multiple_of or Fraction(1), integer=True)

    @functools.cached_property
    def _ends(self) -> tuple[float, float]:
        """The bounds as floats, which compare many times faster than fractions."""
        low, high = (float(bound.value) if bound else -math.inf for bound in (self.low, self.high))
        return low, -high

    def intersect(self, other: Number) -> Number | None:
        spend(1)
        if self._ends[1] < other._ends[0] or other._ends[1] < self._ends[0]:
            return None
        spend(25 + 3 * (len(self.not_multiple_of) + len(other.not_multiple_of)))
        step = self.multiple_of or other.multiple_of
        if self.multiple_of and other.multiple_of:
            numerator = math.lcm(self.multiple_of.numerator, other.multiple_of.numerator)
            step = Fraction(
                numerator, math.gcd(self.multiple_of.denominator, other.multiple_of.denominator)
            )
        low = max(filter(None, [self.low, other.low]), default=None)
        high = max(filter(None, [self.high, other.high]), default=None)
        if low and high and low >= high.opposite():
            return None
        not_multiple_of, rounded = (
            self.not_multiple_of | other.not_multiple_of,
            self.rounded | other.rounded,
        )
        met = Number(low, high, step, not_multiple_of, self.integer or other.integer, rounded)
        value = met.only_value
        if value is not None and step and value % step:
            return None
        unit = step if value is None else value
        return (
            None
            if unit is not None and any(unit % off == 0 for off in met.not_multiple_of)
            else met
        )

    def conditions(self, pointer: str) -> Iterator[tuple[Number, Number]]:
        if self.low:
            yield Number(low=self.low), Number(high=self.low.opposite())
        if self.high:
            yield Number(high=self.high), Number(low=self.high.opposite())
        if self.multiple_of:
            yield (
                Number(multiple_of=self.multiple_of),
                Number(not_multiple_of=frozenset([self.multiple_of])),
            )
        for step in sorted(self.not_multiple_of):
            yield (
                Number(not_multiple_of=frozenset([step])),
                Number(multiple_of=step, integer=step == 1),
            )


@dataclasses.dataclass(frozen=True)
class String:
    # Validators differ on formats, so one is approximated from both sides. Every text in `sure` is
    # valid, and no text outside `possible` is. Without a format, the two are one object.
    sure: Language = ANY_TEXT
    possible: Language = ANY_TEXT
    shortest: int = 0
    longest: int | None = None
    values: tuple[str, ...] | None = None  # If given, it is one of these, and they are `possible`.

    def intersect(self, other: String) -> String | None:
        shortest, longest = max(self.shortest, other.shortest), _least(self.longest, other.longest)
        if longest is not None and longest < shortest:
            return None
        sure = self.sure & other.sure
        exact = self.sure is self.possible and other.sure is other.possible
        possible = sure if exact else self.possible & other.possible
        values = self.values if other.values is None else other.values
        if values is None:
            return String(sure, possible, shortest, longest) if possible else None
        spend((len(self.values or ()) + len(other.values or ())) // 4)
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


class ContainsItem(NamedTuple):
    """Some item from index `first` on is in `term`."""

    first: int
    term: Term


@dataclasses.dataclass(frozen=True)
class Array:
    prefix: tuple[Term, ...] = ()
    rest: Term = ANYTHING
    fewest: int = 0
    most: int | None = None
    contains: tuple[ContainsItem, ...] = ()
    unique: str | None = None  # The pointer of a `uniqueItems` that applies.

    def item(self, index: int) -> Term:
        return self.prefix[index] if index < len(self.prefix) else self.rest

    def intersect(self, other: Array) -> Array | None:
        fewest, most = max(self.fewest, other.fewest), _least(self.most, other.most)
        if most is not None and most < fewest:
            return None
        count = max(len(self.prefix), len(other.prefix))
        spend(2 + count + (len(self.contains) + len(other.contains)) // 4)
        prefix = tuple(conjoin(self.item(index), other.item(index)) for index in range(count))
        some = tuple(dict.fromkeys(self.contains + other.contains))
        rest = conjoin(self.rest, other.rest)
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
            exception = ContainsItem(first, negation(self.rest, pointer))
            yield (
                Array((ANYTHING,) * first, self.rest),
                Array(fewest=first + 1, contains=(exception,)),
            )
        for some in self.contains:
            none = Array((ANYTHING,) * some.first, negation(some.term, pointer))
            yield Array(contains=(some,)), none


class ContainsMember(NamedTuple):
    """Some key that is in `keys`, and not in `excepted`, has a value in `term`."""

    keys: Language
    excepted: tuple[str, ...]
    term: Term

    def covers(self, name: str) -> bool:
        spend(len(self.excepted) // 32)
        return name not in self.excepted and name in self.keys


@dataclasses.dataclass(frozen=True, eq=False)
class Object:
    named: dict[str, Term] = dataclasses.field(default_factory=dict)
    # The value of any other key is in the term of each of these languages that holds the key.
    others: tuple[tuple[Language, Term], ...] = ()
    required: frozenset[str] = frozenset()
    fewest: int = 0
    most: int | None = None
    contains: tuple[ContainsMember, ...] = ()
    # These three tell the writer which keys to offer, and do not change the set of values.
    declared: tuple[str, ...] | None = None  # By `properties`, in order.
    asked_for: frozenset[str] = frozenset()  # By `required` and the like, and not by a negation.
    fewest_pointer: str = "#"  # The keyword that set `fewest`, for an error message.

    @functools.cached_property
    def required_members(self) -> list[tuple[str, Term]]:
        return [(name, term) for name, term in self.named.items() if name in self.required]

    def member(self, name: str) -> Term:
        term = self.named.get(name)
        if term is None:
            term = ANYTHING
            for keys, other in self.others:
                if keys is ANY_TEXT or name in keys:
                    term = conjoin(term, other)
        return term

    def intersect(self, other: Object) -> Object | None:
        spend((_size_beside_names(self) + _size_beside_names(other)) // 8)
        fewest, most = max(self.fewest, other.fewest), _least(self.most, other.most)
        required = self.required | other.required
        if most is not None and most < max(fewest, len(required)):
            return None
        names = self.named | other.named
        spend(8 + 3 * len(names) // 2)
        named = {name: conjoin(self.member(name), other.member(name)) for name in names}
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
            tuple(dict.fromkeys(self.contains + other.contains)),
            declared,
            self.asked_for | other.asked_for,
            self.fewest_pointer if self.fewest >= other.fewest else other.fewest_pointer,
        )

    def conditions(self, pointer: str) -> Iterator[tuple[Object, Object]]:
        for name, _ in self.required_members:
            yield having(name), Object({name: NOTHING})
        for name, term in self.named.items():
            if term:
                yield Object({name: term}), having(name, negation(term, pointer))
        free = dict.fromkeys(self.named, ANYTHING)
        for keys, term in self.others:
            exception = ContainsMember(keys, tuple(self.named), negation(term, pointer))
            yield Object(free, ((keys, term),)), Object(contains=(exception,))
        for some in self.contains:
            none = ((some.keys, negation(some.term, pointer)),)
            yield Object(contains=(some,)), Object(dict.fromkeys(some.excepted, ANYTHING), none)
        if self.fewest:
            yield Object(fewest=self.fewest, fewest_pointer=pointer), Object(most=self.fewest - 1)
        if self.most is not None:
            yield Object(most=self.most), Object(fewest=self.most + 1, fewest_pointer=pointer)


def _size_beside_names(shape: Object) -> int:
    return (
        len(shape.required) + len(shape.others) + sum(len(s.excepted) + 1 for s in shape.contains)
    )


def having(name: str, term: Term = ANYTHING) -> Object:
    return Object({name: term}, required=frozenset([name]))


def requiring(names: list[str]) -> Object:
    wanted = frozenset(names)
    return Object(dict.fromkeys(names, ANYTHING), required=wanted, asked_for=wanted)


Shape: TypeAlias = Literal | Number | String | Array | Object

NULL, TRUE, FALSE = Literal(b"null"), Literal(b"true"), Literal(b"false")
ANY_NUMBER, ANY_STRING, ANY_ARRAY, ANY_OBJECT = Number(), String(), Array(), Object()
INTEGER = Number(multiple_of=Fraction(1), integer=True)
EVERY_SHAPE: tuple[Shape, ...] = (NULL, TRUE, FALSE, ANY_NUMBER, ANY_STRING, ANY_ARRAY, ANY_OBJECT)


def weight(shape: Shape) -> int:
    """The steps to charge for hashing a shape. Objects hash by identity, and numbers only once."""
    if isinstance(shape, String):
        return 1 + len(shape.values or ()) // 64
    return 1 + (len(shape.prefix) + len(shape.contains)) // 16 if isinstance(shape, Array) else 1


def intersect(first: Shape, second: Shape) -> Shape | None:
    if type(first) is not type(second):
        return None
    for whole in (ANY_NUMBER, ANY_STRING, ANY_ARRAY, ANY_OBJECT):
        if first is whole or second is whole:
            return second if first is whole else first
    return first.intersect(second)  # type: ignore[arg-type]
