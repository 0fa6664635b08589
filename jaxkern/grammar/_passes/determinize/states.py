"""Gives each set of NFA states a state of the table, and lists those that are still to expand."""

from collections.abc import Callable, Sequence

from jaxkern.grammar import _table
from jaxkern.grammar._limits import spend
from jaxkern.grammar._nfa import NFA
from jaxkern.grammar._passes.determinize.deferral import Deferral
from jaxkern.grammar._passes.determinize.exits import Exits
from jaxkern.grammar._passes.determinize.items import RESIDUAL_SHIFT, STATE_MASK, Item
from jaxkern.grammar._passes.distances import NEVER, Distances
from jaxkern.grammar._passes.emit import TableBuilder
from jaxkern.grammar._table import MOVE, PAYLOAD_SHIFT


class States:
    def __init__(
        self,
        nfa: NFA,
        distances: Distances,
        table: TableBuilder,
        exits: Exits,
        deferral: Deferral | None,
        is_wanted: Callable[[tuple[Item, ...]], bool] | None,
    ) -> None:
        """A set that `is_wanted` refuses is never expanded."""
        self._nfa, self._table, self._exits, self._is_wanted = nfa, table, exits, is_wanted
        self._length, self._rule_end = distances.length, distances.rule_end
        self.deferral = deferral
        self._closures: dict[int, tuple[int, ...]] = {}
        self._not_in_chains = {*nfa.calls, *nfa.epsilons, *nfa.ends, *nfa.counted, *nfa.switches}
        self.offsets: dict[tuple[Item, ...], int] = {}
        # A state's offset, its items, and the `residual_depth` at which it was found.
        self.unexpanded: list[tuple[int, tuple[Item, ...], int]] = []
        # How many calls in a row gave out residuals, on the way to the state being expanded.
        self.residual_depth = 0

    def state_of(self, seeds: Sequence[Item]) -> int:
        """The offset of the state that is the ε-closure of `seeds`."""
        epsilons = self._nfa.epsilons
        if self.deferral:
            seeds = self.deferral.prepared(seeds)
        found: set[Item] = set()
        for seed in seeds:
            state = seed & STATE_MASK
            if state not in epsilons:
                found.add(seed)
                continue
            reached = self._closures.get(state)
            if reached is None:
                reached = self._closures[state] = self.closure(state)
            if len(reached) > 8:
                spend(len(reached) // (8 if seed == state else 3))
            found.update(reached if seed == state else map((seed - state).__add__, reached))
        return self.offset_of(tuple(sorted(found)))

    def offset_of(self, items: tuple[Item, ...]) -> int:
        """The same for a closure, in order."""
        offset = self.offsets.get(items)
        if offset is None:
            offset = self.offsets[items] = self._table.add_state()
            if self._is_wanted and not self._is_wanted(items):
                return offset
            if len(items) == 1 and not self.deferral:
                self._add_chain(offset, items[0])
                return offset
            self.note_only_rule(offset, items)
            self.unexpanded.append((offset, items, self.residual_depth))
        return offset

    def note_only_rule(self, record: int, items: Sequence[Item]) -> None:
        """If all the items are in one rule, that rule is the only exit that `record` can reach."""
        rule_end = self._rule_end
        rule = rule_end[items[0] & STATE_MASK]
        if self.deferral and rule != self._nfa.end:
            return  # Its exits may differ in the items that they hand out.
        for item in items:
            if rule_end[item & STATE_MASK] != rule:
                return
        self._exits.only_rule[record] = rule

    def closure(self, start: int) -> tuple[int, ...]:
        """The live states that ε-edges lead to, less those that have nothing but ε-edges."""
        nfa, rule_end = self._nfa, self._rule_end
        reached, seen = [start], {start}
        followed = 0
        for state in reached:
            for target in nfa.epsilons.get(state, ()):
                followed += 1
                if target not in seen and rule_end[target] >= 0:
                    seen.add(target)
                    reached.append(target)
        spend(2 + len(reached) + followed // 16)
        return tuple([s for s in reached if nfa.edges[s] or s in nfa.calls or s == nfa.end])

    def _add_chain(self, offset: int, item: Item) -> None:
        """Fills in a state of one item, and those after it for as long as one byte is forced.

        Most states spell out a key or a word, and this is much quicker than expanding each.
        """
        words, add_state, offsets = self._table.words, self._table.add_state, self.offsets
        edges, stops, only_rule = self._nfa.edges, self._not_in_chains, self._exits.only_rule
        state = item & STATE_MASK
        residual_bits, residual, rule = item - state, item >> RESIDUAL_SHIFT, self._rule_end[state]
        first = offset
        while True:
            only_rule[offset] = rule
            if len(edges[state]) != 1 or state in stops:
                break
            symbols, target = edges[state][0]
            items = (residual_bits + target,)
            if symbols & (symbols - 1) or target in stops or items in offsets:
                break
            following = offsets[items] = add_state()
            need = self._length[state] + residual
            words[offset + _table.SYMBOL] = symbols.bit_length() - 1
            words[offset + _table.ENTRY] = following << PAYLOAD_SHIFT | MOVE
            words[offset + _table.NEED] = need if need < NEVER else NEVER
            offset, state = following, target
        spend(2 + (offset - first) // 4)
        self.unexpanded.append((offset, (residual_bits + state,), self.residual_depth))
