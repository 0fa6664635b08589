"""Judges a value by a schema's shapes. It accepts whatever the writers write.

`uniqueItems` and `minProperties` are not checked, since a lenient writer may drop them.
"""

from decimal import Decimal
from fractions import Fraction
from typing import Any

from jaxkern.grammar._frontends.json_schema import pointers
from jaxkern.grammar._frontends.json_schema.shapes import (
    FALSE,
    NULL,
    TRUE,
    Array,
    Bound,
    Number,
    Object,
    Shape,
    String,
)
from jaxkern.grammar._frontends.json_schema.solver import Solver
from jaxkern.grammar._frontends.json_schema.terms import Term
from jaxkern.grammar._limits import shown
from jaxkern.grammar._regular.languages import ANY_TEXT


class Validator:
    """Numbers are ints and Decimals. A fault is a pointer into the value, and what is wrong."""

    def __init__(self, solver: Solver) -> None:
        self._solver = solver
        # Without these, nested unions take exponential time. Holding a value keeps its id unique.
        self._known: dict[tuple[Term, int, str], tuple[Any, str | None]] = {}

    def fault(self, term: Term, value: Any, pointer: str = "#") -> str | None:
        if not term:
            return None
        key = (term, id(value), pointer)
        if key not in self._known:
            self._known[key] = (value, self._fault_in_union(term, value, pointer))
        return self._known[key][1]

    def _fault_in_union(self, term: Term, value: Any, pointer: str) -> str | None:
        faults = []
        for shape in self._solver.shapes_of(term):
            if isinstance(shape, Object) and isinstance(value, dict):
                faults.append(self._fault_in_object(shape, value, pointer))
            elif isinstance(shape, Array) and isinstance(value, list):
                faults.append(self._fault_in_array(shape, value, pointer))
            elif _holds_scalar(shape, value):
                return None
            if faults and faults[-1] is None:
                return None
        # Only where one shape has the value's type is its fault sure to be the one to mend.
        return faults[0] if len(faults) == 1 else f"{pointer} may not be {shown(as_floats(value))}"

    def _fault_in_array(self, shape: Array, items: list[Any], pointer: str) -> str | None:
        if len(items) < shape.fewest or (shape.most is not None and len(items) > shape.most):
            return f"{pointer} may not have {len(items)} items"
        for index, item in enumerate(items):
            if fault := self.fault(shape.item(index), item, f"{pointer}/{index}"):
                return fault
        for some in shape.contains:
            if all(self.fault(some.term, item) for item in items[some.first :]):
                return f"{pointer} lacks an item that it must contain"
        return None

    def _fault_in_object(self, shape: Object, members: dict[str, Any], pointer: str) -> str | None:
        if missing := shape.required - members.keys():
            return f"{pointer} lacks {shown(min(missing))}"
        if shape.most is not None and len(members) > shape.most:
            return f"{pointer} may not have {len(members)} keys"
        for name, value in members.items():
            if fault := self.fault(shape.member(name), value, pointers.join(pointer, name)):
                return fault
        for some in shape.contains:
            if all(self.fault(some.term, v) for name, v in members.items() if some.covers(name)):
                return f"{pointer} lacks a member that it must contain"
        return None


def as_floats(value: Any) -> Any:
    """The value as `json.loads` gives it."""
    if isinstance(value, dict):
        return {name: as_floats(member) for name, member in value.items()}
    if isinstance(value, list):
        return [as_floats(item) for item in value]
    return float(value) if isinstance(value, Decimal) else value


def _holds_scalar(shape: Shape, value: Any) -> bool:
    if value is None or isinstance(value, bool):
        return shape == (NULL if value is None else TRUE if value else FALSE)
    if isinstance(shape, String) and isinstance(value, str):
        if shape.values is not None:
            return value in shape.values
        longest = len(value) if shape.longest is None else shape.longest
        return shape.shortest <= len(value) <= longest and (
            shape.possible is ANY_TEXT or value in shape.possible
        )
    if isinstance(shape, Number) and isinstance(value, int | Decimal):
        number = Fraction(value)
        return (
            _is_above(number, shape.low)
            and _is_above(-number, shape.high)
            and not (shape.multiple_of and number % shape.multiple_of)
            and all(number % step for step in shape.not_multiple_of)
        )
    return False


def _is_above(number: Fraction, bound: Bound | None) -> bool:
    return not bound or number > bound.value or (number == bound.value and not bound.exclusive)
