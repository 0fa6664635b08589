"""Regular languages as DFAs over characters, closed under the set operations."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

from jaxkern.grammar._limits import check_states, spend
from jaxkern.grammar._regular import charset
from jaxkern.grammar._regular.charset import EVERY, CharSet

Key = TypeVar("Key", bound=Hashable)
Label = TypeVar("Label", bound=Hashable)
Moves = list[tuple[CharSet, int]]
_DEAD = -1
# Python negates all of a negative int to mask it, however small the mask is.
_LARGE_COMPLEMENT = -(1 << 0x4000)


@dataclasses.dataclass(frozen=True, eq=False)
class Language:
    """State 0 starts. Every state can reach an accepting one, so the empty language has none."""

    moves: list[Moves]
    accepting: list[bool]

    @functools.cached_property
    def weight(self) -> int:
        """That of its heaviest set of characters."""
        return max([charset.weight(chars) for row in self.moves for chars, _ in row], default=0)

    def __bool__(self) -> bool:
        return bool(self.moves)

    def __contains__(self, text: str) -> bool:
        state = self.state_after(text)
        return state is not None and self.accepting[state]

    def state_after(self, text: str) -> int | None:
        """None if no text of the language starts with `text`."""
        if not self:
            return None
        spend(1 + len(text))
        state = 0
        for character in text:
            wanted = charset.single(character)
            moves = self.moves[state]
            if len(moves) > 4 or character > "\u0fff":
                spend((1 + len(moves)) * (4 + charset.weight(wanted)) // 16)
            for chars, target in moves:
                if chars < _LARGE_COMPLEMENT:
                    spend(charset.weight(chars) // 16)
                if chars & wanted:
                    state = target
                    break
            else:
                return None
        return state

    def __and__(self, other: Language) -> Language:
        if self is ANY_TEXT or other is ANY_TEXT or self is other:
            return other if self is ANY_TEXT else self
        return _product(self, other, lambda left, right: left and right)

    def __or__(self, other: Language) -> Language:
        if not self or not other:
            return self or other
        return _product(self, other, lambda left, right: left or right)

    def __sub__(self, other: Language) -> Language:
        if not self or not other:
            return self
        return _product(self, other, lambda left, right: left and not right)

    def __invert__(self) -> Language:
        return ANY_TEXT - self


NO_TEXT = Language([], [])
ANY_TEXT = Language([[(EVERY, 0)]], [True])


def explore(
    start: Key,
    follow: Callable[[Key], Iterable[tuple[CharSet, Key]]],
    accepts: Callable[[Key], bool],
) -> Language:
    """The language of a deterministic automaton given by functions of its states."""
    keys, moves = _reachable(start, follow)
    return _reduce(moves, [accepts(key) for key in keys])


def classify(
    start: Key,
    follow: Callable[[Key], Iterable[tuple[CharSet, Key]]],
    label_of: Callable[[Key], Label | None],
) -> dict[Label, Language]:
    """As `explore`, with a language for each label: the texts that lead to a state that has it."""
    keys, moves = _reachable(start, follow)
    labels = [label_of(key) for key in keys]
    distinct = [label for label in dict.fromkeys(labels) if label is not None]
    spend(len(distinct) * sum(2 + len(row) for row in moves))
    return {label: _reduce(moves, [label == other for other in labels]) for label in distinct}


def _reachable(
    start: Key, follow: Callable[[Key], Iterable[tuple[CharSet, Key]]]
) -> tuple[list[Key], list[Moves]]:
    keys = [start]
    numbers = {start: 0}
    moves: list[Moves] = []
    for key in keys:
        row: dict[int, CharSet] = {}
        steps = 10
        for chars, following in follow(key):
            number = numbers.setdefault(following, len(keys))
            if number == len(keys):
                keys.append(following)
            row[number] = row[number] | chars if number in row else chars
            steps += 3 + charset.weight(chars)
        moves.append([(chars, number) for number, chars in row.items()])
        spend(steps)
        check_states(len(keys))
    return keys, moves


def _reduce(moves: list[Moves], accepting: list[bool]) -> Language:
    """Drops dead ends, and merges states that have the same moves.

    This is cheaper than minimizing, and may leave equivalent cycles apart.
    """
    sources: list[list[int]] = [[] for _ in moves]
    for state, row in enumerate(moves):
        for _, target in row:
            sources[target].append(state)
    # Nearest to acceptance first, so that a state's targets tend to be merged before it is.
    order = [state for state, accepts in enumerate(accepting) if accepts][::-1]
    merged = dict(zip(order, order, strict=True))
    for state in order:
        for source in sources[state]:
            if source not in merged:
                merged[source] = source
                order.append(source)
    if 0 not in merged:
        return NO_TEXT

    def find(state: int) -> int:
        while merged[state] != state:
            merged[state] = state = merged[merged[state]]
        return state

    def live_moves(state: int) -> dict[int, CharSet]:
        row: dict[int, CharSet] = {}
        for chars, target in moves[state]:
            if target in merged:
                target = find(target)
                row[target] = row[target] | chars if target in row else chars
        return row

    while True:
        spend(3 * len(order) + sum(len(moves[state]) for state in order))
        first_with: dict[Hashable, int] = {}
        for state in order:
            signature = (accepting[state], frozenset(live_moves(state).items()))
            merged[state] = first_with.setdefault(signature, state)
        before, order = len(order), list(first_with.values())
        # Another round is worth its time only if this one merged a twentieth of the states.
        if 20 * (before - len(order)) < before:
            break
    start = find(0)
    kept = [start, *sorted(state for state in order if state != start)]
    numbers = {state: number for number, state in enumerate(kept)}
    return Language(
        [[(chars, numbers[to]) for to, chars in live_moves(state).items()] for state in kept],
        [accepting[state] for state in kept],
    )


def _product(left: Language, right: Language, keep: Callable[[bool, bool], bool]) -> Language:
    left_alone, right_alone = keep(True, False), keep(False, True)
    pair_cost = 16 + 4 * max(left.weight, right.weight)

    def follow(pair: tuple[int, int]) -> Iterable[tuple[CharSet, tuple[int, int]]]:
        left_moves = left.moves[pair[0]] if pair[0] != _DEAD else []
        right_moves = right.moves[pair[1]] if pair[1] != _DEAD else []
        taken = 0
        spend(len(left_moves) * len(right_moves) * pair_cost // 128)
        for left_chars, left_target in left_moves:
            taken |= left_chars
            for right_chars, right_target in right_moves:
                if common := left_chars & right_chars:
                    yield common, (left_target, right_target)
                    left_chars ^= common
            if left_chars and left_alone:
                yield left_chars, (left_target, _DEAD)
        if right_alone:
            for right_chars, right_target in right_moves:
                if rest := right_chars & ~taken:
                    yield rest, (_DEAD, right_target)

    def accepts(pair: tuple[int, int]) -> bool:
        return keep(
            pair[0] != _DEAD and left.accepting[pair[0]],
            pair[1] != _DEAD and right.accepting[pair[1]],
        )

    return explore((0 if left else _DEAD, 0 if right else _DEAD), follow, accepts)


def _trie(texts: Iterable[str]) -> tuple[list[Moves], list[bool]]:
    children: list[dict[str, int]] = [{}]
    ends = [False]
    sets: dict[str, CharSet] = {}
    for text in texts:
        spend(1 + 2 * len(text))
        check_states(max(len(children), len(text)))
        node = 0
        for character in text:
            node = children[node].setdefault(character, len(children))
            if node == len(children):
                children.append({})
                ends.append(False)
                if character not in sets:
                    sets[character] = charset.single(character)
                    spend(charset.weight(sets[character]))
        ends[node] = True
    return [[(sets[c], child) for c, child in row.items()] for row in children], ends


def one_of(texts: Iterable[str]) -> Language:
    """Exactly these texts."""
    moves, ends = _trie(texts)
    return Language(moves, ends) if any(ends) else NO_TEXT


def none_of(texts: Iterable[str]) -> Language:
    """`~one_of(texts)`, built directly because every open JSON object needs one."""
    moves, ends = _trie(texts)
    if not any(ends):
        return ANY_TEXT
    elsewhere = len(moves)
    for row in moves:
        row.append((_rest_of(row), elsewhere))
    return Language([*moves, [(EVERY, elsewhere)]], [*(not end for end in ends), True])


def _rest_of(moves: Moves) -> CharSet:
    rest = ~sum(chars for chars, _ in moves)
    spend(1 + charset.weight(rest) * (16 + len(moves)) // 16)
    return rest


def of_length(shortest: int, longest: int | None) -> Language:
    if longest is None and shortest == 0:
        return ANY_TEXT
    if longest is not None and longest < shortest:
        return NO_TEXT
    last = shortest if longest is None else longest
    check_states(last)
    spend(last)
    moves: list[Moves] = [[(EVERY, length + 1)] for length in range(last)]
    moves.append([(EVERY, last)] if longest is None else [])
    return Language(moves, [length >= shortest for length in range(last + 1)])


def through_marker(marker: str) -> Language:
    """Texts that end with their first occurrence of `marker` (Knuth, Morris and Pratt)."""
    check_states(len(marker))
    spend(4 * len(marker))
    advances: list[dict[str, int]] = [{marker[0]: 1}]
    fallback = 0
    for matched, character in enumerate(marker[1:], start=1):
        advances.append({**advances[fallback], character: matched + 1})
        fallback = advances[fallback].get(character, 0)
    moves: list[Moves] = []
    for row in advances:
        moves.append([(charset.single(character), matched) for character, matched in row.items()])
        moves[-1].append((_rest_of(moves[-1]), 0))
    return Language([*moves, []], [False] * len(marker) + [True])


def without_markers(markers: Iterable[str]) -> Language:
    """Texts that hold none of `markers` (Aho and Corasick)."""
    markers = set(markers)
    spend(sum(len(marker) ** 2 for marker in markers) // 128)
    # A state is the longest end of the text that starts a marker.
    following: dict[str, dict[str, None]] = {"": {}}
    for marker in sorted(markers):
        for length, character in enumerate(marker):
            following.setdefault(marker[:length], {})[character] = None

    def follow(text: str) -> Iterable[tuple[CharSet, str]]:
        spend(len(text))
        after: dict[str, str | None] = {}  # None once a marker is complete.
        for start in range(len(text) + 1):
            for character in following.get(text[start:], ()):
                longer = text[start:] + character
                after[character] = None if longer in markers else after.get(character, longer)
        yield from ((charset.single(c), end) for c, end in after.items() if end is not None)
        yield ~charset.of(after), ""

    return explore("", follow, lambda _: True)
