"""Finds which exits each record of a table can reach, while the table is still growing.

A call needs a return for each exit that its callee can reach, and making one for every set of rules
would take exponential time. So this is a dataflow analysis: a record reaches the exits of its own
pops, and all that its successors reach.
"""

from collections.abc import Iterator
from typing import TypeAlias

from jaxkern.grammar._limits import STEPS_AT_ONCE, spend
from jaxkern.grammar._table import DEAD, KIND_MASK, PAYLOAD_SHIFT, POP

# The rules that end on the same byte, and the items that are carried out of their frame.
Exit: TypeAlias = tuple[frozenset[int], frozenset[int]]


class Exits:
    """Numbers the exits. Sets of them are the bits of an int."""

    def __init__(self, start_rule: int) -> None:
        self.by_number: list[Exit] = []
        self._numbers: dict[Exit, int] = {}
        # Most records lie within one rule. That rule is their only exit, so they need no analysis.
        self.only_rule: dict[int, int] = {}
        self._bit_of_rule = {start_rule: 0}  # It never pops.
        self._reached: dict[int, int] = {}
        self._dependents: dict[int, list[int]] = {}
        self._changed: dict[int, None] = {}

    def number(self, exit_: Exit) -> int:
        if exit_ not in self._numbers:
            self._numbers[exit_] = len(self.by_number)
            self.by_number.append(exit_)
        return self._numbers[exit_]

    def of(self, record: int) -> int:
        """The exits that `record` is known to reach so far."""
        rule = self.only_rule.get(record)
        if rule is None:
            return self._reached.get(record, 0)
        if rule not in self._bit_of_rule:
            self._bit_of_rule[rule] = 1 << self.number((frozenset([rule]), frozenset()))
        return self._bit_of_rule[rule]

    def depend(self, dependent: int, entries: list[int]) -> None:
        """The record `dependent` reaches whatever these entries do, now and later."""
        exits = known = self._reached.get(dependent, 0)
        for entry in entries:
            record = entry >> PAYLOAD_SHIFT
            if entry & KIND_MASK == POP:
                exits |= 1 << record
            elif entry != DEAD:
                exits |= self.of(record)
                if record not in self.only_rule:
                    self._dependents.setdefault(record, []).append(dependent)
        if exits != known:
            spend(exits.bit_length() >> 10)
            self._reached[dependent] = exits
            self._changed[dependent] = None

    def propagate(self) -> Iterator[int]:
        """Passes new exits on to a fixed point, and yields each record that gained some."""
        reached, changed = self._reached, self._changed
        steps = 0
        while changed:
            record, _ = changed.popitem()
            exits = reached[record]
            steps_each = 1 + (exits.bit_length() >> 12)
            for dependent in self._dependents.get(record, ()):
                steps += steps_each
                if exits & ~reached.get(dependent, 0):
                    reached[dependent] = exits | reached.get(dependent, 0)
                    changed[dependent] = None
            if steps > STEPS_AT_ONCE:
                spend(steps)
                steps = 0
            yield record
        spend(steps)
