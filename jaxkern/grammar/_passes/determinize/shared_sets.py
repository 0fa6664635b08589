"""Makes the guards with which the branches of a union of objects share one set of keys.

Each name has one bit, whichever branch reads it, and the closing brace tests each branch's required
keys. But a need is one number, so it is that of one branch, the *lead*. The lead heads for a key as
a rule with a frame of its own does, and each of its required keys lowers the need. Another branch's
item only follows the bytes of the key, *untested*, and its residual bounds what that branch needs.
When the lead dies, guards add up the difference between its keys and those of the next lead:

    text                 lead    for cat = {"kind", "lives"} and dog = {"kind", "tricks"}
    {"kind":             cat
    {"kind":"dog"        cat     it died inside the string, where the set is out of reach
    {"kind":"dog",       dog     if "kind" is in the set, its length for cat gives way to dog's

The guide cannot plan tokens through a test of the set. So for as long as the text writes just the
lead's required keys, in their order, the state knows the set and tests nothing.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

from jaxkern.grammar import _table
from jaxkern.grammar._limits import spend
from jaxkern.grammar._nfa import NFA
from jaxkern.grammar._passes.determinize.branches import UNTESTED_BIT, Branches, Context
from jaxkern.grammar._passes.determinize.calls import Calls
from jaxkern.grammar._passes.determinize.exits import Exits
from jaxkern.grammar._passes.determinize.items import RESIDUAL_SHIFT, STATE_MASK, Item, Push
from jaxkern.grammar._passes.determinize.set_keys import SetKeys
from jaxkern.grammar._passes.distances import NEVER
from jaxkern.grammar._passes.emit import TableBuilder
from jaxkern.grammar._table import ADD_NEED, ADD_TO_SET, CLOSE_SET, DEAD, NOT_IN_SET, PAYLOAD_SHIFT

EntryOf: TypeAlias = Callable[[tuple[Item, ...]], int]

_UNTESTED = UNTESTED_BIT + (2 * NEVER << RESIDUAL_SHIFT)  # No need counts on such an item.
_PATHS_IN_A_STEP = 32


class _Candidates(NamedTuple):
    """The items after a byte that calls for a choice of the lead or of its key."""

    leads: list[int]  # Each branch, the best first.
    untested: dict[int, Item]  # By branch.
    others: list[Item]
    is_comma: bool


class SharedSets:
    def __init__(
        self, nfa: NFA, rule_end: list[int], keys: SetKeys, table: TableBuilder, exits: Exits
    ) -> None:
        self._nfa, self._rule_end, self._keys = nfa, rule_end, keys
        self._table, self._exits = table, exits
        self.branches = Branches(nfa, rule_end, keys)
        self._paths: dict[int, int] = {}  # Through each guard.

    def push_entry(self, pushes: list[Push], is_detour: bool, calls: Calls) -> int:
        """The entry that opens rules that `Branches.variants` has given."""
        rule_end, keys, switches = self._rule_end, self._keys, self._nfa.switches
        union = self.branches.union_of(frozenset([rule_end[inside] for _, inside in pushes]))
        pushes = [(to, inside) for to, inside in pushes if keys.total(rule_end[inside]) < NEVER]
        if not pushes:
            return DEAD
        spend(8 + 4 * len(pushes))
        _, lead = min(
            (keys.total(rule_end[inside]) + (0 if is_detour else self._need(to)), rule_end[inside])
            for to, inside in pushes
        )
        has_required = bool(keys.rules[lead].required)
        # If all return alike, there is a push for each pair of a return and a first state.
        alike = len({*pushes}) == len({to for to, _ in pushes}) * len({s for _, s in pushes})
        context = Context(union, alike, lead, 0 if has_required else None, has_required)
        opened = []
        for to, state in pushes:
            item = state + self.branches.mark(context, rule_end[state])
            if state in switches and rule_end[state] != lead:
                item = self._untested(item)
            elif state in switches:
                options = switches[state].options
                item += (options if has_required else keys.in_order(options))[0][1] - state
            opened.append((to, item))
        return calls.opening_of_set(opened, is_detour, required=0, need=0)

    def spend_on_paths(self, entries: Iterable[int]) -> None:
        """Bounds the planner's work on a state that has these entries."""
        spend(sum([self._paths.get(entry, 0) for entry in entries]) // _PATHS_IN_A_STEP)

    def keeps_context(self, items: Sequence[Item]) -> bool:
        """Whether the lead is among `items`, and has not left the way to a known set's next key.

        An untested item does not count, since a lead must head for a key to have a need.
        """
        context, readers = self.branches.context_of(items[0]), self._nfa.key_readers
        for item in items:
            state = item & STATE_MASK
            is_lead = self._rule_end[state] == context.lead and not item & UNTESTED_BIT
            if is_lead and (not context.in_key or state in readers):
                return True
        return False

    def entry(self, items: Sequence[Item], entry_of: EntryOf) -> int | None:
        """The guards for a byte that leads to `items` in the same frame. None if it needs none."""
        nfa, context = self._nfa, self.branches.context_of(items[0])
        spend(2 + len(items))
        if items[0] & STATE_MASK in nfa.ends:
            return self._closing(context, {self._end(item) for item in items})
        has_switch = False
        for item in items:
            state = item & STATE_MASK
            if state in nfa.switches:
                has_switch, state = True, nfa.switches[state].options[0][1]
            if state in nfa.adds:
                name = self.branches.keys_of[context.union][self._end(item)].names[nfa.adds[state]]
                return self._adding(context, name, items, entry_of)
        if not has_switch and self.keeps_context(items):
            return None
        candidates = self._candidates(context, items)
        if context.known is None:
            return self._choice_by_tests(context, candidates, entry_of)
        if in_known_set := self._choice_in_known_set(context, context.known, candidates):
            return entry_of(in_known_set)
        return self._led_by(candidates.leads[0], context, items, entry_of)

    def _candidates(self, context: Context, items: Sequence[Item]) -> _Candidates:
        untested, others, is_comma = {}, [], False
        for item in items:
            state, end = item & STATE_MASK, self._end(item)
            if state in self._nfa.switches or item & UNTESTED_BIT:
                is_comma |= state in self._keys.rules[end].after_comma
                untested[end] = self._untested(item)
            else:
                others.append(item)
        # The need before this byte may have counted on any branch, so the nearest takes the lead:
        # at a comma, where items stop being counted, and else only once the lead has died.
        ranks: list[tuple[int, int, Item]]
        if is_comma:
            ranks = [(i >> RESIDUAL_SHIFT, self._end(i) != context.lead, i) for i in items]
        else:
            counted = (*others, *untested.values())
            ranks = [(self._end(i) != context.lead, self._need(i), i) for i in counted]
        leads = dict.fromkeys(self._end(item) for _, _, item in sorted(ranks))
        return _Candidates([*leads], untested, others, is_comma)

    def _choice_by_tests(self, context: Context, candidates: _Candidates, entry_of: EntryOf) -> int:
        """Finds the first branch that can go on, and the key that it is to head for."""
        leads, untested, others, _ = candidates
        can_go_on = {self._end(item) for item in others}
        tests: dict[int, int] = {}
        entry = DEAD
        for lead in leads:
            for name, item in self._options(context, untested.pop(lead, None)):
                if name not in tests:
                    items = (item, *others, *untested.values())
                    tests[name] = self._led_by(lead, context, items, entry_of)
            if lead in can_go_on:
                entry = self._led_by(lead, context, (*others, *untested.values()), entry_of)
                break
        for name, chosen in reversed(tests.items()):
            entry = self._key_guard(NOT_IN_SET, context, name, chosen, entry)
        return entry

    def _choice_in_known_set(
        self, context: Context, known: int, candidates: _Candidates
    ) -> tuple[Item, ...]:
        """The items, if the set stays known: in a value, or heading for the next required key."""
        (lead, *_), untested, others, is_comma = candidates
        if lead in untested:
            wanted = self.branches.keys_of[context.union][lead].first_missing(known)
            for name, item in self._options(context, untested.pop(lead)):
                if name == wanted:
                    heading = context._replace(lead=lead, in_key=True)
                    return self.branches.moved_to(heading, (item, *others, *untested.values()))
        elif not is_comma and (not context.in_key or self.keeps_context(others)):
            return self.branches.moved_to(
                context._replace(lead=lead), (*others, *untested.values())
            )
        return ()

    def _options(self, context: Context, untested: Item | None) -> list[tuple[int, Item]]:
        """The names that an untested item may be reading, and the item that heads for each."""
        if untested is None:
            return []
        state = untested & STATE_MASK
        names = self.branches.keys_of[context.union][self._rule_end[state]].names
        options = self._keys.in_order(self._nfa.key_readers[state])
        spend(len(options))
        return [(names[key], untested - _UNTESTED - state + to) for key, to in options]

    def _adding(self, context: Context, name: int, items: Sequence[Item], entry_of: EntryOf) -> int:
        """For the quote that ends a key, which some of the branches declare."""
        nfa, move = self._nfa, self.branches.moved_to
        added, undeclared, is_tested = [], [], False
        for item in items:
            state = item & STATE_MASK
            bits = item - state - (_UNTESTED if item & UNTESTED_BIT else 0)
            is_tested |= state in nfa.adds and not item & UNTESTED_BIT
            if state in nfa.switches:
                state = nfa.switches[state].options[0][1]
            if state in nfa.adds:
                added.append(bits + nfa.epsilons[state][0])
            else:
                undeclared.append(item)
        after = (*added, *undeclared)
        if context.known is not None:
            if not is_tested:
                return self._led_by(context.lead, context, items, entry_of)
            context = context._replace(known=context.known | 1 << name, in_key=False)
            return self._key_guard(ADD_TO_SET, context, name, entry_of(move(context, after)), 0)
        lead = self._end(min(after, key=lambda i: (self._end(i) != context.lead, self._need(i))))
        share = self.branches.keys_of[context.union][lead].shares.get(name, 0)
        entry = entry_of(move(context._replace(lead=lead), after))
        entry = self._key_guard(ADD_TO_SET, context, name, entry, -share)
        entry = self._change_of_lead(context, lead, entry)
        if is_tested:
            return entry
        repeated = entry_of(tuple(undeclared)) if undeclared else DEAD
        return self._key_guard(NOT_IN_SET, context, name, entry, repeated)

    def _closing(self, context: Context, ends: set[int]) -> int:
        """Pops by the exit of those among `ends` that have their required keys."""
        keys_of = self.branches.keys_of[context.union]

        def tests(pending: list[int], seen: int, complete: tuple[int, ...]) -> int:
            spend(2 + len(pending))
            while pending:
                name = keys_of[pending[0]].first_missing(seen)
                if name is not None:
                    lacking = [end for end in pending if name not in keys_of[end].shares]
                    within = tests(lacking, seen, complete)
                    beyond = tests(pending, seen | 1 << name, complete)
                    return self._key_guard(NOT_IN_SET, context, name, within, beyond)
                complete += (pending[0],)
                pending = [] if context.returns_alike else pending[1:]
            if not complete:
                return DEAD
            pop = (
                self._exits.number((frozenset(complete), frozenset())) << PAYLOAD_SHIFT | _table.POP
            )
            if context.known is not None:
                return self._guard(CLOSE_SET, 0, pop, 0)
            entry = self._guard(CLOSE_SET, 0, pop, self._keys.total(complete[0]))
            return self._change_of_lead(context, complete[0], entry, seen)

        possible = -1 if context.known is None else context.known
        for end in ends:
            possible &= keys_of[end].allowed
        in_order = sorted(ends, key=lambda end: (end != context.lead, end))
        pending = [end for end in in_order if not keys_of[end].required & ~possible]
        return tests(pending, context.known or 0, ())

    def _led_by(self, lead: int, context: Context, items: Sequence[Item], entry_of: EntryOf) -> int:
        """The entry for `items` under this lead, with the set not known."""
        following = context._replace(lead=lead, known=None, in_key=False)
        entry = entry_of(self.branches.moved_to(following, items))
        if context.known is None:
            return self._change_of_lead(context, lead, entry)
        written = self.branches.keys_of[context.union][lead].length_of(context.known)
        return self._guard(ADD_NEED, 0, entry, -written) if written else entry

    def _change_of_lead(self, context: Context, lead: int, entry: int, seen: int = 0) -> int:
        """Puts `entry` behind the guards that make the frame's need that of another branch."""
        if lead == context.lead:
            return entry
        keys_of, sure = self.branches.keys_of[context.union], 0
        for name, excess in keys_of[context.lead].disputes(keys_of[lead]):
            if seen >> name & 1:
                sure += excess
            else:
                changed = self._guard(ADD_NEED, 0, entry, excess)
                entry = self._key_guard(NOT_IN_SET, context, name, entry, changed)
        return self._guard(ADD_NEED, 0, entry, sure) if sure else entry

    def _key_guard(self, kind: int, context: Context, name: int, within: int, beyond: int) -> int:
        return self._guard(kind, self._nfa.unions[context.union].bits[name], within, beyond)

    def _guard(self, kind: int, value: int, within: int, beyond: int) -> int:
        spend(6)
        guard = self._table.add_guard(kind, value, within, beyond)
        following = [within, beyond] if kind == NOT_IN_SET else [within]
        self._exits.depend(guard, following)
        entry = guard << PAYLOAD_SHIFT | _table.GUARD
        self._paths[entry] = sum([self._paths.get(other, 1) for other in following])
        return entry

    def _untested(self, item: Item) -> Item:
        """The item that follows a switch's keys. Any one that reads them has edges for them all."""
        state = item & STATE_MASK
        if state in self._nfa.switches:
            options = self._nfa.switches[state].options
            item += next(to for _, to in options if self._rule_end[to] >= 0) - state
        return item if item & UNTESTED_BIT else item + _UNTESTED

    def _end(self, item: Item) -> int:
        return self._rule_end[item & STATE_MASK]

    def _need(self, item: Item) -> int:
        return self._keys.lengths[item & STATE_MASK] + (item >> RESIDUAL_SHIFT)
