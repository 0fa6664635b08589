"""Compiles a regular expression to a Language: Thompson's construction, then subsets."""

import re
from collections.abc import Iterator
from typing import TypeAlias

from jaxkern.grammar._frontends.regex.parser import (
    Anchor,
    Choice,
    Place,
    Repeat,
    Sequence,
    Tree,
    parse,
)
from jaxkern.grammar._limits import check_states, spend
from jaxkern.grammar._regular import charset, languages
from jaxkern.grammar._regular.charset import EVERY, CharSet
from jaxkern.grammar._regular.languages import Language

# Characters that the pattern does not tell apart are one letter. A set of letters is an int too,
# and a small one, where a class such as `\w` is tens of kilobytes.
Letters: TypeAlias = int
_NO_LETTER = 0  # Before the text, or after it.

# A thread is a node, times four, plus how far it is past a `$` that stood before a last newline.
Thread: TypeAlias = int
_FREE, _BEFORE_LAST, _AT_END = range(3)
# The threads, and the letters that anchors cannot tell from the previous character.
_State: TypeAlias = tuple[frozenset[Thread], Letters]
_MATCH = 0
_MATCHED = (_FREE, _BEFORE_LAST, _AT_END)  # The threads at that node.
_EMPTY_TEXT_HAS_NON_EDGE = bool(re.fullmatch(r"\B", ""))  # Python 3.14 changed this.


def full_match(pattern: str) -> Language:
    """The texts that Python's `re.fullmatch` accepts."""
    return _Machine(parse(pattern, ecma=False), search=False).language()


def search(pattern: str) -> Language:
    """The texts in which an ECMA-262 pattern, with the `u` flag, finds a match."""
    return _Machine(parse(pattern, ecma=True), search=True).language()


def _leaves(tree: Tree) -> Iterator[CharSet | Anchor]:
    match tree:
        case Sequence(parts) | Choice(parts):
            for part in parts:
                yield from _leaves(part)
        case Repeat(body):
            yield from _leaves(body)
        case _:
            yield tree


class _Machine:
    def __init__(self, tree: Tree, *, search: bool) -> None:
        self.search = search
        leaves = dict.fromkeys(_leaves(tree))
        sets = [leaf.chars if isinstance(leaf, Anchor) else leaf for leaf in leaves]
        sets = sorted({*sets, EVERY}, key=lambda chars: (chars < 0, chars.bit_count(), chars))
        self.alphabet = charset.partition((chars, index) for index, chars in enumerate(sets))
        holds = [0] * len(sets)
        for letter, (_, indices) in enumerate(self.alphabet):
            for index in indices:
                holds[index] |= 1 << letter
        self.letters_of = dict(zip(sets, holds, strict=True))
        self.every = self.letters_of[EVERY]
        self.anchors = [self.lettered_anchor(leaf) for leaf in leaves if isinstance(leaf, Anchor)]
        watched = [self.every, *(anchor.chars for anchor in self.anchors)]
        self.kinds = [kind for kind, _ in charset.partition((w, None) for w in watched)]
        self.passing: dict[tuple[Letters, Letters], set[Anchor]] = {}

        # A node reads one of some letters, passes an anchor, or forks; then it goes to its targets.
        self.tests: list[Letters | Anchor | None] = [None]
        self.targets: list[list[int]] = [[]]
        if search:
            tree = Sequence((Repeat(EVERY, 0, None), tree))
        self.start = self.compile(self.lettered(tree), _MATCH)

    def lettered(self, tree: Tree) -> Tree:
        """The tree over letters. A repeat would otherwise look up a large set for every copy."""
        match tree:
            case int():
                return self.letters_of[tree]
            case Anchor():
                return self.lettered_anchor(tree)
            case Sequence(parts) | Choice(parts):
                return type(tree)(tuple([self.lettered(part) for part in parts]))
        return Repeat(self.lettered(tree.body), tree.least, tree.most)

    def lettered_anchor(self, anchor: Anchor) -> Anchor:
        return Anchor(anchor.place, self.letters_of[anchor.chars])

    def add(self, test: Letters | Anchor | None, *targets: int) -> int:
        self.tests.append(test)
        self.targets.append(list(targets))
        check_states(len(self.tests))
        return len(self.tests) - 1

    def compile(self, tree: Tree, following: int) -> int:
        """The node that matches `tree` and goes on to `following`."""
        spend(3)
        match tree:
            case int() | Anchor():
                return self.add(tree, following)
            case Choice(options):
                return self.add(None, *(self.compile(option, following) for option in options))
            case Sequence(parts):
                for part in reversed(parts):
                    following = self.compile(part, following)
                return following
        least, node = tree.least, following
        if tree.most is None:
            loop = self.add(None, following)
            body = self.compile(tree.body, loop)
            self.targets[loop].append(body)
            least, node = max(least - 1, 0), body if least else loop
        else:
            for _ in range(tree.most - least):
                node = self.add(None, self.compile(tree.body, node), following)
        for _ in range(least):
            node = self.compile(tree.body, node)
        return node

    def passes(self, anchor: Anchor, before: Letters, after: Letters) -> bool:
        watched = anchor.chars
        match anchor.place:
            case Place.START | Place.LINE_START:
                return before == _NO_LETTER or bool(before & watched)
            case Place.END | Place.LINE_END | Place.END_OR_LAST_NEWLINE:
                return after == _NO_LETTER or bool(after & watched)
            case Place.WORD_EDGE:
                return bool(before & watched) != bool(after & watched)
        if before == after == _NO_LETTER:
            return self.search or _EMPTY_TEXT_HAS_NON_EDGE
        return bool(before & watched) == bool(after & watched)

    def spread(self, state: _State, after: Letters) -> tuple[list[tuple[Letters, Thread]], bool]:
        """The moves on a next character in `after`, and whether a match ends before it."""
        threads, before = state
        pending, seen = list(threads), set(threads)
        tests, targets = self.tests, self.targets
        passing = self.passing.get((before, after))
        if passing is None:
            passing = {anchor for anchor in self.anchors if self.passes(anchor, before, after)}
            self.passing[before, after] = passing
        moves = []
        for thread in pending:
            node, stage = thread >> 2, thread & 3
            test = tests[node]
            if test is not None:
                if isinstance(test, int):
                    if (letters := test & after) and stage != _AT_END:
                        moves.append((letters, 4 * targets[node][0] + _AT_END * stage))
                    continue
                if test not in passing:
                    continue
                if test.place is Place.END_OR_LAST_NEWLINE and after and stage == _FREE:
                    stage = _BEFORE_LAST
            for target in targets[node]:
                if (following := 4 * target + stage) not in seen:
                    seen.add(following)
                    pending.append(following)
        spend(4 + 3 * len(pending) // 2)
        return moves, not seen.isdisjoint(_MATCHED)

    def follow(self, state: _State) -> Iterator[tuple[Letters, _State]]:
        for kind in self.kinds:
            moves, matched = self.spread(state, kind)
            if matched and self.search:
                yield kind, (frozenset([_MATCH]), self.every)
                continue
            for letters, threads in charset.partition(moves):
                yield letters, (frozenset(threads), kind)

    def language(self) -> Language:
        start = (frozenset([4 * self.start]), _NO_LETTER if self.anchors else self.every)
        by_letters = languages.explore(start, self.follow, lambda s: self.spread(s, _NO_LETTER)[1])
        chars_of: dict[Letters, CharSet] = {}
        for letters in {letters for moves in by_letters.moves for letters, _ in moves}:
            chars, rest = 0, letters
            while rest:
                letter = rest.bit_length() - 1
                chars |= self.alphabet[letter][0]
                rest ^= 1 << letter
                spend(1 + charset.weight(chars) // 16)
            chars_of[letters] = chars
        moves = [[(chars_of[letters], to) for letters, to in row] for row in by_letters.moves]
        return Language(moves, by_letters.accepting)
