"""The branches of the unions that share a set, and what the tags of their items stand for.

A set of names is the bits of an int here. `Union.bits` turns a name into its bit of the frame.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxkern.grammar._limits import spend
from jaxkern.grammar._nfa import NFA, Branch
from jaxkern.grammar._passes.determinize.items import (
    RESIDUAL_SHIFT,
    STATE_MASK,
    TAG_MASK,
    TAG_SHIFT,
    Item,
)
from jaxkern.grammar._passes.determinize.set_keys import SetKeys

# The most keys that a change of lead may test. Each doubles the paths through its guards, all of
# which the guide's planner follows.
MAX_DISPUTED_KEYS = 12
UNTESTED_BIT = 1 << TAG_SHIFT  # The lowest bit of a tag. The others number its context, from 1.


class BranchKeys(NamedTuple):
    names: tuple[int, ...]  # Of each of the rule's keys.
    shares: dict[int, int]  # The length of each required name's member, in the rule's order.
    required: int
    allowed: int

    def first_missing(self, seen: int) -> int | None:
        return next((name for name in self.shares if not seen >> name & 1), None)

    def length_of(self, names: int) -> int:
        """That of the required members among `names`."""
        return sum(share for name, share in self.shares.items() if names >> name & 1)

    def disputes(self, other: BranchKeys) -> Iterator[tuple[int, int]]:
        """Each name that both allow and whose shares differ, and how much greater this one's is."""
        spend(1 + (len(self.shares) + len(other.shares)) // 2)
        for name in self.shares | other.shares:
            excess = self.shares.get(name, 0) - other.shares.get(name, 0)
            if excess and (self.allowed & other.allowed) >> name & 1:
                yield name, excess


class Context(NamedTuple):
    """What all the items of a state in a shared frame have in common."""

    union: int  # An index of `NFA.unions`.
    returns_alike: bool  # Whether the caller goes on in the same way, whichever branches end.
    lead: int  # The end of its rule.
    # The set, if it is known. The frame then needs nothing, and outside keys residuals are exact.
    known: int | None
    in_key: bool  # Whether the set is known, and the lead is heading for a key.


class Branches:
    def __init__(self, nfa: NFA, rule_end: list[int], keys: SetKeys) -> None:
        self._nfa, self._rule_end, self._keys = nfa, rule_end, keys
        self._unions_of: dict[int, list[int]] = {}
        for number, union in enumerate(nfa.unions):
            for start in union.branches:
                self._unions_of.setdefault(start, []).append(number)
        # For each union, by the ends of the rules.
        self.keys_of: list[dict[int, BranchKeys]] = [{} for _ in nfa.unions]
        self._by_ends: dict[frozenset[int], int] = {}  # The union of the rules that open a frame.
        self._variants: dict[frozenset[int], dict[int, int]] = {}
        self._contexts: list[Context] = []
        self._tags: dict[Context, int] = {}
        self._marks: dict[tuple[Context, int], int] = {}

    def variants(self, starts: frozenset[int]) -> dict[int, int]:
        """The rule to call in place of each of these, so that they share a set. Or nothing."""
        if starts not in self._variants:
            self._variants[starts] = self._find_variants(starts)
        return self._variants[starts]

    def _find_variants(self, starts: frozenset[int]) -> dict[int, int]:
        unions, numbers = self._nfa.unions, self._unions_of.get(min(starts), [])
        spend(len(starts) * len(numbers))
        number = next((n for n in numbers if starts <= unions[n].branches.keys()), None)
        if number is None:
            return {}
        branches = {start: unions[number].branches[start] for start in sorted(starts)}
        keys_of = {self._rule_end[b.start]: self._keys_of(b) for b in branches.values()}
        spend(len(starts) ** 2 // 4)
        for a, b in itertools.combinations(keys_of.values(), 2):
            in_common = (a.required | b.required) & a.allowed & b.allowed
            if in_common.bit_count() > MAX_DISPUTED_KEYS < len([*a.disputes(b)]):
                return {}
        self.keys_of[number] |= keys_of
        self._by_ends.setdefault(frozenset(keys_of), number)
        return {start: branch.start for start, branch in branches.items()}

    def union_of(self, ends: frozenset[int]) -> int:
        """For some of the rules that `variants` has given: a caller's count may rule out others."""
        if ends not in self._by_ends:
            spend(len(ends) * len(self._by_ends) // 4)
            self._by_ends[ends] = next(n for given, n in self._by_ends.items() if ends <= given)
        return self._by_ends[ends]

    def _keys_of(self, branch: Branch) -> BranchKeys:
        spend(4 + len(branch.names))
        rule, names = self._nfa.sets[branch.start], branch.names
        shares = {names[key]: self._keys.share(rule.end, key) for key in range(len(rule.required))}
        allowed = -1 if branch.is_open else sum(1 << name for name in names)
        return BranchKeys(names, shares, sum(1 << name for name in shares), allowed)

    def context_of(self, item: Item) -> Context:
        return self._contexts[((item & TAG_MASK) >> TAG_SHIFT + 1) - 1]

    def mark(self, context: Context, end: int) -> int:
        """What a state of this branch adds to be an item: a tag, and a residual for its keys."""
        mark = self._marks.get((context, end))
        if mark is None:
            keys_of = self.keys_of[context.union]
            spend(4 + len(keys_of[end].shares))
            own, lead, known = keys_of[end], keys_of[context.lead], context.known
            # A key may stray from the known set in a call, whose return has no guard. The need
            # there must not count on less than it will when the set is no longer known.
            if known is None or context.in_key:
                # The lead's keys may have taken more off the frame's need than this one's would.
                need = own.length_of(-1) + sum(max(excess, 0) for _, excess in lead.disputes(own))
                need -= lead.length_of(known or 0)
            else:
                need = own.length_of(~known)
            if context not in self._tags:
                self._contexts.append(context)
                self._tags[context] = len(self._contexts) << TAG_SHIFT + 1
            mark = self._marks[context, end] = self._tags[context] + (need << RESIDUAL_SHIFT)
        return mark

    def moved_to(self, context: Context, items: Sequence[Item]) -> tuple[Item, ...]:
        """The items of one state, in another context."""
        spend(1 + len(items))
        old, mark = self.context_of(items[0]), self.mark
        if old == context:
            return tuple(items)
        ends = [self._rule_end[item & STATE_MASK] for item in items]
        return tuple(
            [i + mark(context, e) - mark(old, e) for i, e in zip(items, ends, strict=True)]
        )
