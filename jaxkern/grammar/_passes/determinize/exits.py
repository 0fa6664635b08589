"""Finds which exits each record of a table can reach, while the table is still growing."""

from collections.abc import Iterator

from jaxkern.grammar._limits import STEPS_AT_ONCE, spend
from jaxkern.grammar._table import DEAD, KIND_MASK, PAYLOAD_SHIFT, POP


class Exits:
    """An exit is a set of rules that end on the same byte. Sets of exits are the bits of an int."""

    def __init__(self) -> None:
        self.rules: list[frozenset[int]] = []  # Of each exit.
        self._numbers: dict[frozenset[int], int] = {}
        # A record that lies within one rule has just that rule's exit, so nothing waits on it.
        self.only_rule: dict[int, int] = {}
        self._reached: dict[int, int] = {}
        self._heirs: dict[int, list[int]] = {}
        self._grown: dict[int, None] = {}
        self._bits: dict[int, int] = {}

    def number(self, rules: frozenset[int]) -> int:
        if rules not in self._numbers:
            self._numbers[rules] = len(self.rules)
            self.rules.append(rules)
        return self._numbers[rules]

    def of(self, record: int) -> int:
        rule = self.only_rule.get(record)
        if rule is None:
            return self._reached.get(record, 0)
        if rule not in self._bits:
            self._bits[rule] = 1 << self.number(frozenset([rule]))
        return self._bits[rule]

    def inherit(self, heir: int, entries: list[int]) -> None:
        """`heir` reaches whatever these entries do, now and later."""
        exits = known = self._reached.get(heir, 0)
        for entry in entries:
            record = entry >> PAYLOAD_SHIFT
            if entry & KIND_MASK == POP:
                exits |= 1 << record
            elif entry != DEAD:
                exits |= self.of(record)
                if record not in self.only_rule:
                    self._heirs.setdefault(record, []).append(heir)
        if exits != known:
            self._reached[heir] = exits
            self._grown[heir] = None

    def spread(self) -> Iterator[int]:
        """Passes new exits on to all their heirs, and yields each record that gained some."""
        reached, grown = self._reached, self._grown
        steps = 0
        while grown:
            record, _ = grown.popitem()
            exits = reached[record]
            for heir in self._heirs.get(record, ()):
                steps += 1
                if exits & ~reached.get(heir, 0):
                    reached[heir] = exits | reached.get(heir, 0)
                    grown[heir] = None
            if steps > STEPS_AT_ONCE:
                spend(steps)
                steps = 0
            yield record
