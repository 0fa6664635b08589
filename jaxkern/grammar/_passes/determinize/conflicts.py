"""Finds the conflicts of a subset construction, and settles each without admitting a wrong text.

An entry of the table pushes, pops or does neither. It is a conflict when the items that read one
byte do not agree on which. In `text_until("</think>") | array`, the array pushes on `[`, and the
text just reads it.

The text's item is in the start rule, so it never looks at the stack, and frames under it do no
harm. It can be *carried*: it joins the callee's first state, and an exit hands it back to the
caller. If the array dies first, its frames stay on the stack for good. No text is lost.

Items of other rules do need their frames. Where those disagree, the side with the shortest
completion is kept, so that a budget's promise holds, and the other sides are dropped.
"""

import dataclasses
import enum
from typing import NamedTuple, TypeAlias

from jaxkern.grammar._limits import spend
from jaxkern.grammar._nfa import NFA
from jaxkern.grammar._passes.determinize.deferral import Deferral
from jaxkern.grammar._passes.determinize.items import RESIDUAL_SHIFT, STATE_MASK, Item, Push
from jaxkern.grammar._passes.distances import Distances

# All that one symbol leads to: any pushes, and then any items in the same frame.
Targets: TypeAlias = tuple[Push | Item, ...]


class OnConflict(enum.Enum):
    RAISE = enum.auto()
    CARRY = enum.auto()  # Carries the start rule's items, and drops others where it must.
    DROP = enum.auto()  # Drops the start rule's items too, where it may. The table stays small.


class Conflict(Exception):
    """The items that read one byte do not agree on what it does to the stack."""


class Sides(NamedTuple):
    """The targets of one symbol, by what they do to the stack."""

    pushes: list[Push]
    pops: list[Item]
    moves: list[Item]
    carried: list[Item]


@dataclasses.dataclass
class Conflicts:
    """What a construction has found."""

    # Pushes that others disagreed with: the end of the callee, and the state that it returns to.
    calls: set[tuple[int, int]] = dataclasses.field(default_factory=set)
    # The ends of the rules that shared a frame, of which some ended sooner than others.
    rules: set[int] = dataclasses.field(default_factory=set)
    lost_texts: bool = False

    def __bool__(self) -> bool:
        return bool(self.calls or self.rules)

    def ends(self) -> set[int]:
        """The end of each rule that has a part in a conflict."""
        return self.rules | {end for end, _ in self.calls}


class Resolver:
    def __init__(
        self, nfa: NFA, distances: Distances, on_conflict: OnConflict, deferral: Deferral | None
    ) -> None:
        self._deferral = deferral
        self._nfa, self._on_conflict = nfa, on_conflict
        self._length, self._rule_end = distances.length, distances.rule_end
        self.found = Conflicts()

    def need(self, item: Item) -> int:
        return self._length[item & STATE_MASK] + (item >> RESIDUAL_SHIFT)

    def sides_of(self, targets: Targets) -> Sides:
        sides = Sides([], [], [], [])
        ends, end = self._nfa.ends, self._nfa.end
        for target in targets:
            if not isinstance(target, int):
                sides.pushes.append(target)
            elif target & STATE_MASK in ends and target & STATE_MASK != end:
                sides.pops.append(target)
            else:
                # Frames under a carried item may stay for good, so deferring is better if it can.
                is_carried = self._rule_end[target & STATE_MASK] == end and (
                    not self._deferral or target & STATE_MASK in self._nfa.any_text
                )
                (sides.carried if is_carried else sides.moves).append(target)
        return sides

    def disagree(self, sides: Sides) -> bool:
        return bool(sides.pushes) + bool(sides.pops) + bool(sides.moves or sides.carried) > 1

    def resolve(self, targets: Targets) -> Sides:
        """Sides of which only one is not empty, besides the items that are carried."""
        sides, handed_out = self._deferred(self.sides_of(targets))
        if self.disagree(sides):
            sides = self._settled(sides)
        return sides._replace(carried=sides.carried + handed_out) if handed_out else sides

    def _deferred(self, sides: Sides) -> tuple[Sides, list[Item]]:
        """The sides after any deferring, and the items that their pop hands out of its frame."""
        if not self._deferral:
            return sides, []
        rule_end, end = self._rule_end, self._nfa.end
        calls = [push for push in sides.pushes if rule_end[push[1]] != end]
        settled = self._deferral.settle(calls, sides.pops, sides.moves)
        if settled is None or settled.pushes == calls != []:
            return sides, []
        pushes, pops, moves = settled
        if pushes and sides.carried:
            # As in any push, the frame must not add to the need of a carried item that is shortest.
            least = min(self.need(item) + self._length[inside] for item, inside in pushes)
            pushes += [
                (end, item & STATE_MASK) for item in sides.carried if self.need(item) < least
            ]
        return Sides(pushes, pops, [] if pops else moves, sides.carried), moves if pops else []

    def _settled(self, sides: Sides) -> Sides:
        pushes, pops, moves, carried = sides
        if self._on_conflict is OnConflict.RAISE:
            raise Conflict
        spend(8 + 2 * (len(pushes) + len(pops) + len(moves) + len(carried)))
        rule_end, end = self._rule_end, self._nfa.end
        calls = [(item, inside) for item, inside in pushes if rule_end[inside] != end]
        self.found.calls.update((rule_end[inside], item & STATE_MASK) for item, inside in calls)
        if pops:
            self.found.rules.update(rule_end[item & STATE_MASK] for item in pops + moves)
            self.found.rules.discard(end)
        self.found.lost_texts |= bool(calls) + bool(pops) + bool(moves) > 1

        needs = [
            [self.need(item) for item in pops],
            [self.need(item) for item in moves],
            [self.need(item) + self._length[inside] for item, inside in calls],
        ]
        _, best = min(
            ((min(side), index) for index, side in enumerate(needs) if side), default=(0, 1)
        )
        if best == 2:
            if self._on_conflict is OnConflict.DROP and carried:
                self.found.lost_texts, carried = True, []
            return Sides(pushes, [], [], carried)
        return Sides([], pops, [], carried) if best == 0 else Sides([], [], moves, carried)
