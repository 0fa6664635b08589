"""Writes an array's rule, with states, a set or a counter for how far it has come."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable
from typing import TYPE_CHECKING, NamedTuple

from jaxkern.grammar._frontends.json_schema import numbers, sets
from jaxkern.grammar._frontends.json_schema.elements import (
    MAX_UNROLLED_MINIMUM,
    Elements,
    States,
    meeting,
    subsets,
)
from jaxkern.grammar._frontends.json_schema.key_order import SHARED_FRAME
from jaxkern.grammar._frontends.json_schema.shapes import (
    Array,
    Literal,
    Number,
    Shape,
    String,
)
from jaxkern.grammar._limits import spend
from jaxkern.grammar._nfa import UNBOUNDED, Minimum, Rule
from jaxkern.grammar._table import SET_BITS

if TYPE_CHECKING:
    from jaxkern.grammar._frontends.json_schema.writer import Writer

# Up to this many values, `uniqueItems` takes a state for each set of them, which suits any frame.
_MAX_VALUES_IN_STATES = 10


class _Items(NamedTuple):
    """How far an array has come."""

    written: int  # Stops growing once no constraint depends on it.
    unmet: frozenset[int]  # The indices of `Array.contains` that no item has met yet.
    used: frozenset[int]  # Under `uniqueItems`, indices of values.


def write(writer: Writer, shape: Array, rule: Rule) -> None:
    values = _distinct_values(writer, shape)
    if values and len(values) > _MAX_VALUES_IN_STATES:
        warning = f"{shape.unique}: the items keep their listed order, because {SHARED_FRAME}"
        fallback = writer.nfa.add_rule(shape.most - 1 if shape.most else None)
        writer.sequence(fallback, "[]", shape.most, _listed_items(writer, shape, values))
        sets.write_array(writer, shape, values, rule, fallback.start, warning)
    elif shape.fewest > MAX_UNROLLED_MINIMUM and not (
        shape.prefix or shape.contains or values is not None
    ):
        _array_with_minimum(writer, shape, rule)
    else:
        writer.sequence(rule, "[]", shape.most, _items(writer, shape, values))


def _array_with_minimum(writer: Writer, shape: Array, rule: Rule) -> None:
    nfa, first = writer.nfa, len(writer.nfa.edges)
    nfa.ends[rule.end] = min(nfa.ends[rule.end], UNBOUNDED - 1)
    writer.sequence(
        rule, "[]", UNBOUNDED, _items(writer, dataclasses.replace(shape, fewest=1), None)
    )
    # Any other counted state is that of a string, which was written before the comma.
    comma = max(nfa.counted.intersection(range(first, len(nfa.edges))))
    nfa.minimums[rule.start] = Minimum(rule.end, comma, shape.fewest - 1)


def _listed_items(writer: Writer, shape: Array, values: list[Shape]) -> Elements[tuple[int, int]]:
    """Unique items in the order of `values`. A key is the next index, and the count so far."""
    from_index: States[tuple[int, int]] = States(writer.nfa)

    def write_next(key: tuple[int, int], source: int, ended: States[tuple[int, int]]) -> None:
        writer.nfa.add_epsilon(source, from_index[key])
        for (index, written), state in from_index.visit():
            if index < len(values):
                after = ended[index + 1, min(written + 1, shape.fewest)]
                writer.one_of([values[index]], state, after)
                writer.nfa.add_epsilon(state, from_index[index + 1, written])

    return Elements((0, 0), lambda key: key[1] >= shape.fewest, write_next)


def _items(writer: Writer, shape: Array, values: list[Shape] | None) -> Elements[_Items]:
    last_distinct = max(len(shape.prefix), shape.fewest, *(some.first for some in shape.contains))

    def write_next(key: _Items, source: int, ended: States[_Items]) -> None:
        written = min(key.written + 1, last_distinct)
        for index, value in enumerate(values or ()):
            if index not in key.used:
                writer.one_of(
                    [value], source, ended[_Items(written, key.unmet, key.used | {index})]
                )
        if values is not None:
            return
        for met in subsets(
            [i for i in sorted(key.unmet) if shape.contains[i].first <= key.written]
        ):
            spend(len(key.unmet) // 2)
            term = meeting(shape.item(key.written), shape, met)
            writer.value(term, source, ended[_Items(written, key.unmet - {*met}, key.used)])

    def may_close(key: _Items) -> bool:
        return key.written >= shape.fewest and not key.unmet

    start = _Items(0, frozenset(range(len(shape.contains))), frozenset())
    return Elements(start, may_close, write_next)


def _distinct_values(writer: Writer, shape: Array) -> list[Shape] | None:
    """Under `uniqueItems`, the few values that an item can have."""
    if not shape.unique or shape.most in (0, 1):
        return None
    most = SET_BITS if writer.is_json else _MAX_VALUES_IN_STATES
    values: dict[Hashable, Shape] = {}
    is_listed = not shape.prefix and not shape.contains
    for item in writer.solver.shapes_of(shape.rest):
        spend(3)
        if isinstance(item, String) and item.values is not None:
            spend(2 * len(item.values))
            values |= {v: String(item.sure, item.possible, values=(v,)) for v in item.values}
        elif isinstance(item, Number) and item.only_value is not None:
            values[float(item.only_value)] = item
        elif isinstance(item, Number):
            integers = numbers.integers_of(item, most)
            values.update((integers or {}).items())
            is_listed &= integers is not None
        elif isinstance(item, Literal):
            values[item] = item
        else:
            is_listed = False
    if is_listed and len(values) <= most:
        return list(values.values())
    reason = f"the items are not drawn from at most {most} scalars"
    writer.solver.document.cannot_enforce(shape.unique, reason)
    return None
