"""Makes the call records: the state that a push enters, and the state that each exit returns to."""

import dataclasses
from collections.abc import Sequence

from jaxkern.grammar import _table
from jaxkern.grammar._limits import spend
from jaxkern.grammar._passes.determinize.exits import Exits
from jaxkern.grammar._passes.determinize.items import RESIDUAL_SHIFT, STATE_MASK, Item, Push
from jaxkern.grammar._passes.determinize.states import States
from jaxkern.grammar._passes.distances import NEVER, Distances
from jaxkern.grammar._passes.emit import TableBuilder
from jaxkern.grammar._table import MOVE, PAYLOAD_SHIFT

# Where rules stay ambiguous as they recurse, residuals grow at each level, and so the sets never
# repeat. Past this many levels every residual is rounded up to _LARGE_RESIDUAL. The shortest
# completion is then overestimated, but the construction ends.
_MAX_RESIDUAL_DEPTH = 8
_LARGE_RESIDUAL = 1 << 22


@dataclasses.dataclass(slots=True)
class _Call:
    offset: int
    targets: dict[int, tuple[Item, ...]]  # What to return to, by the end of the rule that returns.
    residual_depth: int
    exits: int = 0  # Those that are in `returns` so far.
    returns: dict[int, int] = dataclasses.field(default_factory=dict)


class Calls:
    def __init__(
        self, distances: Distances, table: TableBuilder, exits: Exits, states: States
    ) -> None:
        self._table, self._exits, self._states = table, exits, states
        self._length, self._rule_end = distances.length, distances.rule_end
        self.has_detours = False  # Whether a detour has overestimated a need.
        self._callers: dict[int, list[_Call]] = {}  # By the callee's first state.
        self._first_states: dict[int, int] = {}
        self._states_after: dict[tuple[Item, ...], int] = {}

    def call_of(
        self, pushes: list[Push], carried: list[Item], is_detour: bool, set_info: Sequence[int] = ()
    ) -> int:
        """The offset of a new record that makes all of `pushes` in one frame.

        The frame of a detour, which is on no shortest completion, may count on the longest text
        after it. That overestimates the need, and takes no residuals.
        """
        spend(10 + 3 * len(pushes))
        states, rule_end = self._states, self._rule_end
        targets: dict[int, list[Item]] = {}
        after: dict[int, int] = {}  # The shortest completion of the caller, once each rule ends.
        for item, inside in pushes:
            rule = rule_end[inside & STATE_MASK]
            targets.setdefault(rule, []).append(item)
            length = self._length[item & STATE_MASK] + (item >> RESIDUAL_SHIFT)
            after[rule] = min(length, after.get(rule, NEVER))
        in_frame = least = min(after.values())
        if is_detour:
            in_frame = max([n for n in after.values() if n < _LARGE_RESIDUAL], default=least)
            self.has_detours |= max(after.values()) > least
        offset = self._table.add_call(0 if least == NEVER else in_frame)
        self._table.words += set_info
        call = _Call(
            offset, {rule: tuple(items) for rule, items in targets.items()}, states.residual_depth
        )
        states.note_only_rule(offset, [item for item, _ in pushes] + carried)

        if max(after.values()) == in_frame < NEVER:
            states.residual_depth = 0
            seeds = [inside for _, inside in pushes]
        else:
            states.residual_depth += 1
            residual = {
                rule: NEVER if n == NEVER else max(n - in_frame, 0) for rule, n in after.items()
            }
            if states.residual_depth > _MAX_RESIDUAL_DEPTH or is_detour:
                residual = {
                    rule: n if n in (0, NEVER) else _LARGE_RESIDUAL for rule, n in residual.items()
                }
            seeds = [s + (residual[rule_end[s & STATE_MASK]] << RESIDUAL_SHIFT) for _, s in pushes]
        callee = states.state_of(seeds + carried)
        self._table.words[offset + _table.CALLEE] = callee
        self._callers.setdefault(callee, []).append(call)
        self._add_returns(call, self._exits.of(callee))
        return offset

    def call_of_one_rule(self, returns: tuple[Item, ...], inside: int) -> int | None:
        """As `call_of`, but quicker, for pushes that all enter one state. None if none can end."""
        states, exits = self._states, self._exits
        after = min([self._length[to & STATE_MASK] + (to >> RESIDUAL_SHIFT) for to in returns])
        if after >= NEVER:
            return None
        spend(6 + 4 * len(returns))
        callee = self._first_states.get(inside)
        if callee is None:
            depth, states.residual_depth = states.residual_depth, 0
            callee = self._first_states[inside] = states.state_of([inside])
            states.residual_depth = depth
        state = self._states_after.get(returns)
        if state is None:
            state = self._states_after[returns] = states.state_of(returns)
        exit_ = exits.of(callee).bit_length() - 1
        offset = self._table.add_call_with_return(callee, after, exit_, state)
        if state in exits.only_rule:
            exits.only_rule[offset] = exits.only_rule[state]
        else:
            exits.depend(offset, [state << PAYLOAD_SHIFT | MOVE])
        return offset

    def opening_of_set(
        self, pushes: list[Push], is_detour: bool, *, required: int, need: int
    ) -> int:
        """The entry that makes `pushes` and an empty set, whose first keys are `required`."""
        info = [required, _table.DEAD, 0, 0] + [NEVER] * (-(-required // 4) * 4)
        call = self.call_of(pushes, [], is_detour, info)
        callee = self._table.words[call + _table.CALLEE] << PAYLOAD_SHIFT | MOVE
        return self.behind_guard(_table.OPEN_SET, call, callee, need)

    def behind_guard(self, kind: int, call: int, entry: int, need: int) -> int:
        """The entry of a guard that adds to the need as a call is made."""
        spend(3)
        guard = self._table.add_guard(kind, call, entry, need)
        self._exits.depend(guard, [call << PAYLOAD_SHIFT | _table.PUSH])
        return guard << PAYLOAD_SHIFT | _table.GUARD

    def add_new_returns(self) -> None:
        """Gives every call a return for each exit that its callee has since been found to reach."""
        for callee in self._exits.propagate():
            for call in self._callers.get(callee, ()):
                spend(1)
                self._add_returns(call, self._exits.of(callee))

    def write_returns(self) -> None:
        for calls in self._callers.values():
            for call in calls:
                self._table.set_returns(call.offset, call.returns)

    def _add_returns(self, call: _Call, exits: int) -> None:
        self._states.residual_depth = call.residual_depth
        new, call.exits = exits & ~call.exits, exits
        while new:
            number = new.bit_length() - 1
            new ^= 1 << number
            rules, carried = self._exits.by_number[number]
            seeds = [seed for rule in rules for seed in call.targets[rule]]
            for item in carried:
                seeds += self._handed_out(item, call)
            spend(3 + len(seeds) + (number >> 12))
            state = call.returns[number] = self._states.state_of(seeds)
            if call.offset not in self._exits.only_rule:
                self._exits.depend(call.offset, [state << PAYLOAD_SHIFT | MOVE])

    def _handed_out(self, item: Item, call: _Call) -> list[Item]:
        """What an item becomes when its frame is popped before its rule has ended."""
        deferral, state = self._states.deferral, item & STATE_MASK
        if not deferral or self._rule_end[state] == deferral.nfa.end:
            return [item]
        return [deferral.stacked(state, to) for to in call.targets[self._rule_end[state]]]
