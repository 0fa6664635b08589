"""Settles a conflict by keeping a frame in the table's state, until all items agree on the stack.

    statement ::= B | name "=" name        B ::= "begin" statement* "end"

After `begin`, B has pushed, but `beginning` could still be a name. So the table does not push yet.
B's item becomes a *stacked* state, which pairs B's state with the state that it returns to. A space
then kills the name, every item has a frame, and that byte makes the push.

Likewise B pops at `end`, though `ending` could be a name inside B. The table pops, and the exit
hands the name's item out, stacked on B's return. If an `i` follows, that byte pushes again.

This is exact while the items differ by at most `NFA.max_deferred` frames. An item that would differ
by more is dropped, unless its completion is the shortest, in which case the others are.
"""

from collections.abc import Sequence
from typing import NamedTuple

from jaxkern.grammar._limits import check_states, spend
from jaxkern.grammar._nfa import NFA, UNBOUNDED
from jaxkern.grammar._passes.determinize.items import RESIDUAL_SHIFT, STATE_MASK, Item, Push
from jaxkern.grammar._passes.distances import NEVER, Distances


class TooManyDeferred(Exception):
    """An item would be dropped, which `NFA.may_drop_deferred` forbids."""

    def __init__(self, rules: set[int]) -> None:
        self.rules = rules  # The end of each rule whose frame it has deferred.


class Settled(NamedTuple):
    """Either `pushes` is alone, or `moves` is, or `moves` are handed out of the frame of `pops`."""

    pushes: list[Push]
    pops: list[Item]
    moves: list[Item]


class Deferral:
    """Adds stacked states to its own copies of an NFA and its distances, as they are reached."""

    def __init__(self, nfa: NFA, distances: Distances) -> None:
        self.nfa = nfa.copy()
        self.distances = Distances(*(facts.copy() for facts in distances))
        self.dropped: set[int] = set()  # The end of each rule for whose frames an item was dropped.
        # A stack is a state and then the states that it returns to, the innermost first.
        self._stacks: dict[int, tuple[int, ...]] = {}
        self._numbers: dict[tuple[int, ...], int] = {}
        self._without_edges: set[int] = set()

    def is_stacked(self, item: Item) -> bool:
        return item & STATE_MASK in self._stacks

    def stacked(self, inner: int, outer: Item) -> Item:
        """The item that finishes the rule of the state `inner`, and then goes on as `outer`."""
        state = outer & STATE_MASK
        return outer - state + self._number(self._stack(inner) + self._stack(state))

    def settle(self, pushes: list[Push], pops: list[Item], moves: list[Item]) -> Settled | None:
        """None if a rule has a counter, which lives in its frame."""
        if not pushes and not pops and not any(map(self.is_stacked, moves)):
            return Settled([], [], moves)
        spend(12 + 4 * (len(pushes) + len(pops) + len(moves)))
        most = self.nfa.max_deferred
        if not pops and not moves and all(self._frames(item) <= most for item, _ in pushes):
            return Settled(pushes, [], [])
        max_count = self.distances.max_count
        items = [*moves, *pops, *(item for push in pushes for item in push)]
        if any(max_count[item & STATE_MASK] != UNBOUNDED for item in items):
            return None
        moves = moves + [self.stacked(inside, item) for item, inside in pushes]
        if not pops and (late := self._late_pushes(moves)):
            return Settled(late, [], [])
        too_deep = [item for item in moves if self._frames(item) + bool(pops) > most]
        if not too_deep:
            return Settled([], pops, moves)
        rule_end = self.distances.rule_end
        rules = {rule_end[state] for item in too_deep for state in self._stack(item & STATE_MASK)}
        if not self.nfa.may_drop_deferred:
            raise TooManyDeferred(rules)
        self.dropped |= rules
        shallow = [item for item in moves if item not in too_deep]
        shortest = min(pops + shallow + too_deep, key=self._need)
        if shortest not in too_deep:
            return Settled([], pops, shallow)
        alike = [item for item in moves if self._outermost(item) == self._outermost(shortest)]
        return Settled(self._late_pushes(alike), [], [])

    def prepared(self, seeds: Sequence[Item]) -> Sequence[Item]:
        """The seeds of a state, with no name that would end as a keyword, and with their edges."""
        states = [seed & STATE_MASK for seed in seeds]
        if len(seeds) > 1 and not self.nfa.keywords.isdisjoint(states):
            names = self.nfa.names
            seeds = [seed - s + names.get(s, s) for seed, s in zip(seeds, states, strict=True)]
            states = [seed & STATE_MASK for seed in seeds]
        if not self._without_edges.isdisjoint(states):
            self._add_edges(states)
        return seeds

    def _add_edges(self, pending: list[int]) -> None:
        """Gives stacked states their edges, and so too the states that their ε-edges lead to."""
        nfa, rule_end = self.nfa, self.distances.rule_end
        for state in pending:
            if state not in self._without_edges:
                continue
            self._without_edges.remove(state)
            top, returns = self._stacks[state][0], self._stacks[state][1:]
            spend(4 + len(nfa.edges[top]))
            for symbols, to in nfa.edges[top]:
                if rule_end[to] >= 0:
                    nfa.add_edge(state, symbols, self._number((to, *returns)))
            for rule, to in nfa.calls.get(top, ()):
                if rule_end[to] >= 0:
                    nfa.add_call(state, rule, self._number((to, *returns)))
            for to in nfa.epsilons.get(top, ()):
                if rule_end[to] >= 0:
                    pending.append(self._number((to, *returns)))
                    nfa.add_epsilon(state, pending[-1])

    def _late_pushes(self, items: list[Item]) -> list[Push]:
        """A push of each item's outermost frame, or nothing if they cannot share one."""
        if not all(map(self.is_stacked, items)):
            return []
        pushes = {
            (self._outermost(item), self._number(self._stacks[item & STATE_MASK][:-1])): None
            for item in items
        }
        # An exit tells only which rules have ended. So within a rule, each state must have each
        # return, or one would come out at another's.
        by_rule: dict[int, list[Push]] = {}
        for push in pushes:
            by_rule.setdefault(self.distances.rule_end[push[1]], []).append(push)
        for some in by_rule.values():
            if len(some) != len({item for item, _ in some}) * len({inner for _, inner in some}):
                return []
        return list(pushes)

    def _outermost(self, item: Item) -> Item:
        state = item & STATE_MASK
        return item - state + self._stack(state)[-1]

    def _stack(self, state: int) -> tuple[int, ...]:
        return self._stacks.get(state) or (state,)

    def _frames(self, item: Item) -> int:
        return len(self._stack(item & STATE_MASK)) - 1

    def _need(self, item: Item) -> int:
        return self.distances.length[item & STATE_MASK] + (item >> RESIDUAL_SHIFT)

    def _number(self, stack: tuple[int, ...]) -> int:
        nfa, distances = self.nfa, self.distances
        if len(stack) > 1 and stack[0] in nfa.ends:
            stack = stack[1:]
        if len(stack) == 1:
            return stack[0]
        state = self._numbers.get(stack)
        if state is None:
            spend(6)
            state = self._numbers[stack] = nfa.add_state()
            check_states(state)
            self._stacks[state] = stack
            self._without_edges.add(state)
            distances.length.append(min(sum(distances.length[s] for s in stack), NEVER))
            distances.max_count.append(UNBOUNDED)
            distances.rule_end.append(distances.rule_end[stack[-1]])
            if stack[0] in nfa.keywords:
                nfa.keywords.add(state)
            if stack[0] in nfa.names:
                nfa.names[state] = self._number((nfa.names[stack[0]], *stack[1:]))
        return state
