"""A term is a conjunction of subschemas, constants and negations, which is not yet expanded.

Shapes hold terms for their items and members, which keeps a recursive schema finite.
"""

from __future__ import annotations

import dataclasses
import weakref
from typing import Any, TypeAlias

from jaxkern.grammar._frontends.json_schema.document import Node
from jaxkern.grammar._limits import spend


@dataclasses.dataclass(frozen=True, eq=False)
class Constant:
    value: Any
    pointer: str


@dataclasses.dataclass(frozen=True, eq=False)
class Not:
    """Made by `negated`, which keeps one for each term, so that nested ones compare cheaply."""

    term: Term
    pointer: str  # Of the first keyword that negated it.


Factor: TypeAlias = Node | Constant | Not
# The values that are in every factor. The factors' order is the order of an object's keys.
Term: TypeAlias = tuple[Factor, ...]

ANYTHING: Term = ()
NOTHING: Term = (Not(ANYTHING, "#"),)

_negations: weakref.WeakValueDictionary[Term, Not] = weakref.WeakValueDictionary()


def negated(term: Term, pointer: str) -> Not:
    # Every document shares these two terms, and no other.
    if term in (ANYTHING, NOTHING):
        return Not(term, pointer)
    return _negations.setdefault(term, Not(term, pointer))


def place_of(term: Term) -> str:
    """The pointer to name in an error about `term`. Empty for one that every document shares."""
    return term[0].pointer if term and term is not NOTHING else ""


def conjoin(first: Term, second: Term) -> Term:
    if not first or not second or first is second:
        return first or second
    if first is NOTHING or second is NOTHING:
        return NOTHING
    spend(len(first) + len(second))
    factors = dict.fromkeys(first + second)
    for factor in factors:
        if isinstance(factor, Not) and all(part in factors for part in factor.term):
            return NOTHING
    return tuple(factors)


def negation(term: Term, pointer: str) -> Term:
    if not term:
        return NOTHING
    if len(term) == 1 and isinstance(term[0], Not):
        return term[0].term
    return (negated(term, pointer),)
