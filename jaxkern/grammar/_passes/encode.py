r"""Encodes a language of characters as NFA states over bytes: in UTF-8, or with JSON's escapes.

An ASCII character is an edge. A character of several bytes is a call to a decoder, which is a rule
that all uses of one set of characters share. For `[aé]{2}`:

    0 --"a"--> 1 --"a"--> 2        D = 0xC3 0xA9
    0 --call D-> 1 --call D-> 2

So `\w{100}` costs 100 states and one decoder, and not 100 decoders.
"""

import functools
import math
from collections.abc import Sequence
from typing import TypeAlias

from jaxkern.grammar._limits import spend
from jaxkern.grammar._nfa import NFA, UNBOUNDED, FreeText, Symbols
from jaxkern.grammar._regular import charset
from jaxkern.grammar._regular.charset import EVERY, PLAIN, CharSet
from jaxkern.grammar._regular.languages import Language, Moves

_ASCII = charset.span(0, 0x7F)
UNESCAPED_ASCII = charset.span(0x20, 0x7F) & ~charset.of('"\\')
_SHORT_ESCAPES = dict(zip('"\\/\b\f\n\r\t', b'"\\/bfnrt', strict=True))

# One byte of an encoding, as a digit of the code point: the bytes that write each value.
Digit: TypeAlias = tuple[Symbols, ...]
Edges: TypeAlias = list[tuple[Symbols, int]]


def _bytes_from(first: int, count: int) -> Digit:
    return tuple(1 << byte for byte in range(first, first + count))


def _hex(values: str) -> Digit:
    return tuple(charset.of(value + value.upper()) for value in values)


_TAIL = _bytes_from(0x80, 64)
_HEX = _hex("0123456789abcdef")
_BACKSLASH, _U = _bytes_from(ord("\\"), 1), _bytes_from(ord("u"), 1)
_UTF8_FORMS = (  # The code points that each covers, and its bytes.
    ((1 << 0x800) - (1 << 0x80), (_bytes_from(0xC0, 32), _TAIL)),
    ((1 << 0x10000) - (1 << 0x800), (_bytes_from(0xE0, 16), _TAIL, _TAIL)),
    ((1 << 0x110000) - (1 << 0x10000), (_bytes_from(0xF0, 5), _TAIL, _TAIL, _TAIL)),
)
_BASIC_ESCAPE = (_U, _HEX, _HEX, _HEX, _HEX)
_PAIR_ESCAPE = (
    *(_U, _hex("d"), _hex("89ab"), _HEX, _HEX),
    *(_BACKSLASH, _U, _hex("d"), _hex("cdef"), _HEX, _HEX),
)


@functools.lru_cache(maxsize=512)
def _decoder(chars: CharSet, escapes: bool) -> list[Edges]:
    """The states of a rule that reads one of `chars`. State 0 is its start, and 1 its end."""
    states: list[Edges] = [[], []]
    numbers: dict[tuple[int, tuple[Digit, ...]], int] = {(1, ()): 1}

    def edges_for(values: int, digits: tuple[Digit, ...]) -> Edges:
        """Edges that start to read `digits`, for just the numbers whose bits `values` has."""
        stride = math.prod(map(len, digits[1:]))
        spend(4 + charset.weight(values) // 4)
        groups: dict[int, Symbols] = {}
        while values:
            digit = (values.bit_length() - 1) // stride
            rest = values >> digit * stride
            values ^= rest << digit * stride
            groups[rest] = groups.get(rest, 0) | digits[0][digit]
            spend(1 + (stride >> 13))
        return [(symbols, state_for(rest, digits[1:])) for rest, symbols in groups.items()]

    def state_for(values: int, digits: tuple[Digit, ...]) -> int:
        if (values, digits) not in numbers:
            states.append(edges_for(values, digits))
            numbers[values, digits] = len(states) - 1
        return numbers[values, digits]

    code_points = charset.code_point_bits(chars)
    for covered, digits in _UTF8_FORMS:
        states[0] += edges_for(code_points & covered, digits)
    if escapes:
        escaped = edges_for(code_points & ((1 << 0x10000) - 1), _BASIC_ESCAPE)
        escaped += edges_for(code_points >> 0x10000, _PAIR_ESCAPE)
        if short := sum(1 << byte for c, byte in _SHORT_ESCAPES.items() if chars >> ord(c) & 1):
            escaped.append((short, 1))
        states.append(escaped)
        states[0].append((_BACKSLASH[0], len(states) - 1))
    return states


class Encoder:
    """Writes languages into one NFA. With `escapes`, as they stand between JSON's quotes."""

    def __init__(self, nfa: NFA, *, escapes: bool) -> None:
        self._nfa = nfa
        self._escapes = escapes
        self._one_byte = UNESCAPED_ASCII if escapes else _ASCII
        self._decoders: dict[CharSet, int] = {}

    def write(
        self, language: Language, source: int, *, counted: bool = False, inline: bool = False
    ) -> list[int]:
        """Adds `language` after `source`, and returns the states where its texts end.

        With `inline`, it has copies of the decoders and calls none.
        """
        if not language:
            return []
        nfa = self._nfa
        first = nfa.add_states(len(language.moves))
        spend(2 * len(language.moves) + sum(map(len, language.moves)) // 2)
        nfa.add_epsilon(source, first)
        for state, moves in enumerate(language.moves, start=first):
            for chars, target in moves:
                self.add_characters(state, chars, first + target)
        if inline:
            self._inline_decoders(range(first, first + len(language.moves)))
        if self._escapes:
            nfa.quoted.add(first)
        if counted:
            nfa.counted.update(range(first, first + len(language.moves)))
        self._mark_free_text(language, first, counted)
        return [state for state, end in enumerate(language.accepting, start=first) if end]

    def add_characters(self, source: int, chars: CharSet, target: int) -> None:
        """Adds the ways to read one of `chars`."""
        direct = chars & self._one_byte
        if direct:
            self._nfa.edges[source] += ((direct, target),)
        if direct != chars:
            spend(2 + charset.weight(chars) // 8)
            # A needless escape, such as `\/`, is allowed only where any character is.
            called = chars if chars == EVERY and self._escapes else chars ^ direct
            self._nfa.add_call(source, self._decoder_for(called), target)

    def add_text(self, source: int, text: str, target: int) -> None:
        """Adds a path that reads `text`, which is not empty."""
        spend(len(text))
        first = self._nfa.add_states(len(text) - 1)
        targets = [*range(first, first + len(text) - 1), target]
        for character, following in zip(text, targets, strict=True):
            self.add_characters(source, charset.single(character), following)
            source = following

    def mark_endless_text(self, moves: list[Moves], states: Sequence[int]) -> None:
        """Marks those of `states` from which `moves`, which may overlap, read any plain text."""
        rooms = _rooms(moves)
        self._mark(moves, states, {s: room for s, room in rooms.items() if room == UNBOUNDED})

    def _inline_decoders(self, states: range) -> None:
        nfa = self._nfa
        copy_of = functools.cache(lambda start, to: nfa.copy_rule(start, start + 1, to)[start])
        for state in states:
            for call in nfa.calls.pop(state, ()):
                nfa.edges[state] += nfa.edges[copy_of(*call)]

    def _decoder_for(self, chars: CharSet) -> int:
        start = self._decoders.get(chars)
        if start is None:
            states = _decoder(chars, self._escapes)
            spend(3 * len(states))
            start = self._decoders[chars] = self._nfa.add_rule().start
            self._nfa.add_states(len(states) - 2)
            self._nfa.edges[start:] = [
                tuple([(on, start + to) for on, to in row]) for row in states
            ]
        return start

    def _mark_free_text(self, language: Language, first: int, counted: bool) -> None:
        # Only a set that reaches the last character, and so is negative, can complete PLAIN.
        if not any(chars < 0 for moves in language.moves for chars, _ in moves):
            return
        rooms = _counted_rooms(language) if counted else _rooms(language.moves)
        self._mark(language.moves, range(first, first + len(language.moves)), rooms)

    def _mark(self, moves: list[Moves], states: Sequence[int], rooms: dict[int, int]) -> None:
        regions = self._nfa.regions
        whole = len(regions)
        if rooms:
            regions.append([states[state] for state in rooms])
        for state, room in rooms.items():
            region = whole
            if any(to == state and not PLAIN & ~chars for chars, to in moves[state]):
                region = len(regions)
                regions.append([states[state]])
            self._nfa.free_text[states[state]] = FreeText(room, region, self._escapes)


def _rooms(all_moves: list[Moves]) -> dict[int, int]:
    """The states from which length alone decides whether plain text is allowed, and that length."""
    sources: list[list[int]] = [[] for _ in all_moves]
    rooms: dict[int, int] = {}
    bounded = []
    for state, moves in enumerate(all_moves):
        missing = PLAIN
        for chars, target in moves:
            if weight := charset.weight(chars):
                spend(weight // 3)
            if chars & PLAIN:
                sources[target].append(state)
                missing &= ~chars
        if missing:
            bounded.append(state)
        if missing == PLAIN:
            rooms[state] = 0
    seen = set(bounded)
    for state in bounded:
        for source in sources[state]:
            if source not in seen:
                seen.add(source)
                bounded.append(source)
                after = {rooms.get(to) for chars, to in all_moves[source] if chars & PLAIN}
                if state in rooms and len(after) == 1:
                    rooms[source] = rooms[state] + 1
    return rooms | {state: UNBOUNDED for state in range(len(sources)) if state not in seen}


def _counted_rooms(language: Language) -> dict[int, int]:
    """The same under a counter, where text must also leave room for whatever has to follow it."""
    rooms: dict[int, int] = {}
    for state, moves in reversed(list(enumerate(language.moves))):
        if language.accepting[state]:
            if any(target == state and not PLAIN & ~chars for chars, target in moves):
                rooms[state] = UNBOUNDED
        elif len(moves) == 1 and moves[0][0] == EVERY and moves[0][1] in rooms:
            rooms[state] = UNBOUNDED
    return rooms
