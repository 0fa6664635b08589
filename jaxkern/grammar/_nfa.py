"""The form that the rule IR is lowered to: a set of rules, each an NFA over bytes.

A state has edges that read a symbol, ε-edges that read nothing, and calls of other rules. Together
the rules are a nondeterministic pushdown automaton. Each stack frame also has one counter, so that
a bound such as `maxLength` takes no states. A rule may also have a set of up to 64 keys, so
that an object's keys can come in any order: see `_frontends/json_schema/sets.py`.
"""

from __future__ import annotations

import bisect
import collections
import copy
import functools
import operator
from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeAlias, TypeVar

from jaxkern.grammar._limits import check_states, spend

# Bit b is byte b, and bit 256 + k is the k-th special token that the NFA names.
Symbols: TypeAlias = int
BYTES: Symbols = (1 << 256) - 1
UNBOUNDED = 1 << 30
# Keys of a set, each with the state that heads for it.
Options: TypeAlias = tuple[tuple[int, int], ...]

T = TypeVar("T")


class Rule(NamedTuple):
    """A call pushes on the byte that leaves `start`, and pops on the byte that enters `end`."""

    start: int
    end: int


class FreeText(NamedTuple):
    """Marks a state that allows any plain text of up to `room` characters, and none that is longer.

    Plain text is made of `charset.PLAIN`. Most tokens are, so the mask judges them by length alone.
    """

    room: int
    region: int  # The index in `NFA.regions` of the states that it can lead to.
    quoted: bool  # Inside a JSON string, where no control character can stand.


class Switch(NamedTuple):
    """A state that stands for one of `options`: of those whose key the set lacks, the shortest."""

    options: Options
    most_seen: int | None = None  # How many keys the set can hold here, if completions count on it.


class SetRule(NamedTuple):
    """A rule whose frame has a set. Its first keys are required, and it cannot end without them."""

    end: int
    required: tuple[int, ...]  # For each of those keys, the state that a comma leads to.
    after_comma: tuple[int, ...]  # All that a comma leads to.
    # The start of a rule that has the same shortest text, and the keys in one order. It takes this
    # one's place in a frame that others share, unless all of them are branches of one `Union`.
    fallback: int
    warning: str  # For when it does.


class Branch(NamedTuple):
    """An object of a `Union`, as a rule that has a set."""

    start: int
    names: tuple[int, ...]  # The number that the union has for each of the rule's keys.
    is_open: bool  # Whether it takes undeclared keys.


class Union(NamedTuple):
    """Objects that one brace may open together, and that can then share a set."""

    branches: dict[int, Branch]  # By the start of the rule that is called for the object.
    bits: tuple[int, ...]  # For each name. Two have the same only if no branch allows both.


class Minimum(NamedTuple):
    """A rule that cannot end until it has entered its one counted state, `unit`, `times` times."""

    end: int
    unit: int
    times: int


class NFA:
    """All the rules of a grammar, whose states are numbered together."""

    def __init__(self) -> None:
        # These hold plain tuples of ints, which Python's garbage collector stops tracking. Lists
        # for each state would set off full collections, which take longer than most compilations.
        self.edges: list[tuple[tuple[Symbols, int], ...]] = []
        self.calls: dict[int, tuple[tuple[int, int], ...]] = {}  # A rule's start, and the return.
        self.epsilons: dict[int, tuple[int, ...]] = {}
        self.counted: set[int] = set()  # An edge or a call into one of these adds 1 to the count.
        self.ends: dict[int, int] = {}  # Each rule's end, and the most that the rule may count.
        self.free_text: dict[int, FreeText] = {}
        self.regions: list[list[int]] = []
        self.quoted: set[int] = set()  # A state of each rule that is a JSON string.
        self.special_tokens: list[int | str] = []  # Ids, and the names of markers.
        self.any_text: set[int] = set()  # The states of each `any_text` and `text_until`.
        # How many frames a conflict may defer, and whether an item that needs more may be dropped.
        self.max_deferred = 0
        self.may_drop_deferred = False
        # The state after each marker's text, and whether others that read it give way to it.
        self.marker_ends: set[int] = set()
        self.markers_win = False
        # Beside a state of `keywords`, one of `names` gives way to the state that it maps to.
        self.keywords: set[int] = set()
        self.names: dict[int, int] = {}
        # Whether needs may be overestimated, which keeps the table of an ambiguous grammar small.
        self.has_rough_needs = False
        self.sets: dict[int, SetRule] = {}  # By the rule's start, as `minimums` are.
        self.minimums: dict[int, Minimum] = {}
        self.switches: dict[int, Switch] = {}
        # The key that a state adds to the set, before its one ε-edge.
        self.adds: dict[int, int] = {}
        self.unions: list[Union] = []
        # For each state in a branch's declared key, all those that have read the same bytes.
        self.key_readers: dict[int, Options] = {}
        self.in_required_key: dict[int, int] = {}  # The states from a comma to where it is added.
        self.warnings: set[str] = set()  # Those of the sets whose fallback has been used.
        # For error messages: the states from each number on were made for that place in the input.
        self._places: list[tuple[int, str]] = [(0, "")]
        self.start, self.end = self.add_rule()

    def set_place(self, place: str) -> None:
        """Says which place in the input the states that are added next come from."""
        self._places.append((len(self.edges), place))

    def place_of(self, state: int) -> str:
        after = bisect.bisect_right(self._places, state, key=lambda mark: mark[0])
        return self._places[after - 1][1]

    def commonest_place(self, states: Iterable[int]) -> str:
        """The place that most of `states` come from, judged by a sample of them."""
        listed = list(states)
        counts = collections.Counter(map(self.place_of, listed[:: 1 + len(listed) // 10_000]))
        return max(counts, key=counts.__getitem__, default="")

    def add_state(self) -> int:
        self.edges.append(())
        return len(self.edges) - 1

    def add_states(self, count: int) -> int:
        """Adds consecutive states, and returns the first."""
        first = len(self.edges)
        check_states(first + count)
        self.edges += [()] * count
        return first

    def add_rule(self, max_count: int | None = None) -> Rule:
        start = self.add_states(2)
        self.ends[start + 1] = UNBOUNDED if max_count is None else min(max_count, UNBOUNDED - 1)
        return Rule(start, start + 1)

    def add_edge(self, source: int, symbols: Symbols, target: int) -> None:
        self.edges[source] += ((symbols, target),)

    def add_call(self, source: int, rule_start: int, target: int) -> None:
        _append(self.calls, source, (rule_start, target))

    def add_epsilon(self, source: int, target: int) -> None:
        _append(self.epsilons, source, target)

    def add_bytes(self, source: int, text: bytes, target: int) -> None:
        """Adds a path that reads `text`, which is not empty."""
        state = self.add_states(len(text) - 1)
        for byte in text[:-1]:
            self.edges[source] += ((1 << byte, state),)
            source, state = state, state + 1
        self.edges[source] += ((1 << text[-1], target),)

    def first_symbols(self, rule_start: int) -> Symbols:
        return functools.reduce(operator.or_, [on for on, _ in self.edges[rule_start]], 0)

    def symbol_of(self, token: int | str) -> Symbols:
        if token not in self.special_tokens:
            self.special_tokens.append(token)
        return 1 << (256 + self.special_tokens.index(token))

    def copy(self) -> NFA:
        """An NFA with the same states, that can grow apart from this one."""
        spend(len(self.edges) // 64)
        other = copy.copy(self)
        vars(other).update({name: copy.copy(value) for name, value in vars(self).items()})
        return other

    def copy_rule(self, start: int, end: int, target: int) -> dict[int, int]:
        """Copies the states from `start` to `end`, with `target` for `end`, and returns each copy.

        The rules that they call are shared.
        """
        originals = [start]
        copies = {end: target, start: self.add_states(1)}

        def copy_of(state: int) -> int:
            if state not in copies:
                copies[state] = self.add_states(1)
                originals.append(state)
            return copies[state]

        for state in originals:
            edges, new = self.edges[state], copies[state]
            calls, epsilons = self.calls.get(state, ()), self.epsilons.get(state, ())
            spend(2 + len(edges) + len(calls) + len(epsilons))
            self.edges[new] = tuple([(symbols, copy_of(to)) for symbols, to in edges])
            if calls:
                self.calls[new] = tuple([(rule, copy_of(to)) for rule, to in calls])
            if epsilons:
                self.epsilons[new] = tuple([copy_of(to) for to in epsilons])
            if state in self.names:
                self.names[new] = copy_of(self.names[state])
            for marked in (self.any_text, self.marker_ends, self.keywords):
                if state in marked:
                    marked.add(new)
        regions: dict[int, int] = {}
        for state in originals:
            if text := self.free_text.get(state):
                if text.region not in regions:
                    regions[text.region] = len(self.regions)
                    self.regions.append(
                        [copies[s] for s in self.regions[text.region] if s in copies]
                    )
                self.free_text[copies[state]] = FreeText(text.room, regions[text.region], False)
        return copies

    def include(self, other: NFA, token_ids: Mapping[int | str, int | str] | None = None) -> Rule:
        """Copies `other` in, and returns its start and end as ordinary states.

        The markers that `token_ids` lists become those special tokens.
        """
        spend(sum(map(len, other.edges)) // 2)
        shift = self.add_states(len(other.edges))
        renamed = [self.symbol_of((token_ids or {}).get(t, t)) for t in other.special_tokens]

        def rename(symbols: Symbols) -> Symbols:
            if symbols <= BYTES:
                return symbols
            tokens = {new for k, new in enumerate(renamed) if symbols >> (256 + k) & 1}
            return symbols & BYTES | sum(tokens)

        self.edges[shift:] = [
            tuple([(rename(on), to + shift) for on, to in row]) for row in other.edges
        ]
        for state, calls in other.calls.items():
            self.calls[state + shift] = tuple([(rule + shift, to + shift) for rule, to in calls])
        for state, targets in other.epsilons.items():
            self.epsilons[state + shift] = tuple([to + shift for to in targets])
        self.counted.update(state + shift for state in other.counted)
        self.quoted.update(state + shift for state in other.quoted)
        self.any_text.update(state + shift for state in other.any_text)
        self.max_deferred = max(self.max_deferred, other.max_deferred)
        self.may_drop_deferred |= other.may_drop_deferred
        self.marker_ends.update(state + shift for state in other.marker_ends)
        self.markers_win |= other.markers_win
        self.keywords.update(state + shift for state in other.keywords)
        self.names.update((state + shift, to + shift) for state, to in other.names.items())
        self.has_rough_needs |= other.has_rough_needs
        self.ends.update((end + shift, n) for end, n in other.ends.items() if end != other.end)
        for state, text in other.free_text.items():
            self.free_text[state + shift] = text._replace(region=text.region + len(self.regions))
        self.regions.extend([state + shift for state in region] for region in other.regions)
        self._include_sets(other, shift)
        return Rule(other.start + shift, other.end + shift)

    def _include_sets(self, other: NFA, shift: int) -> None:
        for start, rule in other.sets.items():
            self.sets[start + shift] = rule._replace(
                end=rule.end + shift,
                required=tuple([state + shift for state in rule.required]),
                after_comma=tuple([state + shift for state in rule.after_comma]),
                fallback=rule.fallback + shift,
            )
        for start, (end, unit, times) in other.minimums.items():
            self.minimums[start + shift] = Minimum(end + shift, unit + shift, times)

        @functools.cache
        def shifted(options: Options) -> Options:
            return tuple([(key, to + shift) for key, to in options])

        for state, (options, most_seen) in other.switches.items():
            self.switches[state + shift] = Switch(shifted(options), most_seen)
        self.key_readers.update((s + shift, shifted(all_)) for s, all_ in other.key_readers.items())
        for branches, bits in other.unions:
            moved = {s + shift: b._replace(start=b.start + shift) for s, b in branches.items()}
            self.unions.append(Union(moved, bits))
        self.adds.update((state + shift, key) for state, key in other.adds.items())
        self.in_required_key.update((s + shift, key) for s, key in other.in_required_key.items())


def _append(by_state: dict[int, tuple[T, ...]], state: int, item: T) -> None:
    items = by_state[state] = (*by_state.get(state, ()), item)
    if len(items) > 128:
        spend(len(items) // 128)
