"""The form that every grammar is first built in: rules of states that read bytes and call rules."""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

from jaxkern.grammar._limits import check_states

# Bit b is byte b, and bit 256 + k is the k-th special token that the NFA names.
Symbols: TypeAlias = int
BYTES: Symbols = (1 << 256) - 1
UNBOUNDED = 1 << 30


class Rule(NamedTuple):
    """A call pushes on the byte that leaves `start`, and pops on the byte that enters `end`."""

    start: int
    end: int


class FreeText(NamedTuple):
    """From such a state plain text of up to `room` characters goes on, and no longer text does."""

    room: int
    region: int  # The index in `NFA.regions` of the states that it can lead to.
    quoted: bool  # Inside a JSON string, where no control character can stand.


class NFA:
    """A nondeterministic automaton with a stack, and one counter for each frame."""

    def __init__(self) -> None:
        self.edges: list[list[tuple[Symbols, int]]] = []
        self.calls: dict[int, list[tuple[int, int]]] = {}  # A rule's start, and where it returns.
        self.epsilons: dict[int, list[int]] = {}  # Moves that read nothing.
        self.counted: set[int] = set()  # An edge or a call into one of these adds 1 to the count.
        self.ends: dict[int, int] = {}  # Each rule's end, and the most that the rule may count.
        self.free_text: dict[int, FreeText] = {}
        self.regions: list[list[int]] = []
        self.special_tokens: list[int] = []
        self.start, self.end = self.add_rule()

    def add_state(self) -> int:
        self.edges.append([])
        return len(self.edges) - 1

    def add_states(self, count: int) -> int:
        """Adds consecutive states, and returns the first."""
        first = len(self.edges)
        check_states(first + count)
        self.edges.extend([[] for _ in range(count)])
        return first

    def add_rule(self, max_count: int | None = None) -> Rule:
        start = self.add_states(2)
        self.ends[start + 1] = UNBOUNDED if max_count is None else min(max_count, UNBOUNDED - 1)
        return Rule(start, start + 1)

    def add_edge(self, source: int, symbols: Symbols, target: int) -> None:
        self.edges[source].append((symbols, target))

    def add_call(self, source: int, rule_start: int, target: int) -> None:
        self.calls.setdefault(source, []).append((rule_start, target))

    def add_epsilon(self, source: int, target: int) -> None:
        self.epsilons.setdefault(source, []).append(target)

    def add_bytes(self, source: int, text: bytes, target: int) -> None:
        """Adds a path that reads `text`, which is not empty."""
        state = self.add_states(len(text) - 1)
        for byte in text[:-1]:
            self.edges[source].append((1 << byte, state))
            source, state = state, state + 1
        self.edges[source].append((1 << text[-1], target))

    def symbol_of(self, token: int) -> Symbols:
        if token not in self.special_tokens:
            self.special_tokens.append(token)
        return 1 << (256 + self.special_tokens.index(token))

    def include(self, other: NFA) -> Rule:
        """Copies `other` in, and returns its start and end as ordinary states to link to."""
        shift = self.add_states(len(other.edges))
        renamed = [self.symbol_of(token) for token in other.special_tokens]

        def rename(symbols: Symbols) -> Symbols:
            if symbols <= BYTES:
                return symbols
            tokens = (new for k, new in enumerate(renamed) if symbols >> (256 + k) & 1)
            return symbols & BYTES | sum(tokens)

        self.edges[shift:] = [[(rename(on), to + shift) for on, to in row] for row in other.edges]
        for state, calls in other.calls.items():
            self.calls[state + shift] = [(rule + shift, to + shift) for rule, to in calls]
        for state, links in other.epsilons.items():
            self.epsilons[state + shift] = [to + shift for to in links]
        self.counted.update(state + shift for state in other.counted)
        self.ends.update((end + shift, n) for end, n in other.ends.items() if end != other.end)
        for state, text in other.free_text.items():
            self.free_text[state + shift] = text._replace(region=text.region + len(self.regions))
        self.regions.extend([state + shift for state in region] for region in other.regions)
        return Rule(other.start + shift, other.end + shift)

    def inline(self, source: int, rule_start: int, target: int) -> bool:
        """Replaces a call by a copy of its rule. A rule that counts needs its frame: False."""
        originals = [rule_start]
        copies = {rule_start: self.add_state()}

        def copy_of(state: int) -> int:
            if state in self.ends:
                return target
            if state not in copies:
                copies[state] = self.add_states(1)
                originals.append(state)
            return copies[state]

        for state in originals:
            if state in self.counted:
                return False
            for symbols, following in self.edges[state]:
                self.add_edge(copies[state], symbols, copy_of(following))
            for rule, following in self.calls.get(state, ()):
                self.add_call(copies[state], rule, copy_of(following))
            for following in self.epsilons.get(state, ()):
                self.add_epsilon(copies[state], copy_of(following))
        self.calls[source].remove((rule_start, target))
        self.add_epsilon(source, copies[rule_start])
        return True
