r"""Compiles a regex's tree to a Language: Thompson's construction, then the subset construction.

Both work on equivalence classes, and not on characters. `\w+@x` tells only four kinds of character
apart: `@`, `x`, the rest of `\w`, and all others. So `\w` becomes a set of two classes, where as a
set of characters it takes tens of kilobytes.

An anchor is an ε-edge with a condition on the characters before and after it. So a state of the DFA
is a set of threads, as in a Pike VM, and the kind of character that was read last. Its ε-closure is
taken once for each kind of character that may come next.
"""

import re
from collections.abc import Iterator
from typing import TypeAlias

from jaxkern.grammar._frontends.regex.tree import (
    Anchor,
    Assertion,
    Choice,
    Regex,
    Repeat,
    Sequence,
    Tree,
)
from jaxkern.grammar._limits import check_states, spend
from jaxkern.grammar._regular import charset, languages
from jaxkern.grammar._regular.charset import EVERY, CharSet
from jaxkern.grammar._regular.languages import Language

# A set of equivalence classes, as the bits of an int.
Classes: TypeAlias = int
_NO_CHARACTER = 0  # Before the text, or after it.

# Python's `$` also matches before a newline that ends the text. A thread that passes it there may
# read that newline and nothing more. So a thread is a node, times four, plus one of these stages.
Thread: TypeAlias = int
_FREE, _BEFORE_LAST, _AT_END = range(3)
# The threads, and the classes that anchors cannot tell from the previous character.
_State: TypeAlias = tuple[frozenset[Thread], Classes]
_MATCH = 0
_MATCHED = (_FREE, _BEFORE_LAST, _AT_END)  # The threads at that node.
_EMPTY_TEXT_HAS_NON_BOUNDARY = bool(re.fullmatch(r"\B", ""))  # Python 3.14 changed this.


def language_of(regex: Regex) -> Language:
    return _Compiler(regex.tree, search=regex.ecma).language()


def _key(members: int) -> tuple[int, int]:
    """A set as a dict's key. Alone, all the sets of one member have only 61 different hashes."""
    return members.bit_length(), members


def _leaves(tree: Tree) -> Iterator[CharSet | Anchor]:
    pending = [tree]
    while pending:
        match node := pending.pop():
            case Sequence(parts) | Choice(parts):
                pending += reversed(parts)
            case Repeat(body):
                pending.append(body)
            case _:
                yield node


class _Compiler:
    def __init__(self, tree: Tree, *, search: bool) -> None:
        self.search = search
        anchors: dict[Anchor, None] = {}
        distinct = {_key(EVERY)}
        for leaf in _leaves(tree):
            if isinstance(leaf, Anchor):
                anchors[leaf] = None
            distinct.add(_key(leaf.chars if isinstance(leaf, Anchor) else leaf))
        sets = [chars for _, chars in distinct]
        sets.sort(key=lambda chars: (chars < 0, chars.bit_count(), chars))
        self.alphabet = charset.partition((chars, index) for index, chars in enumerate(sets))
        holds = [0] * len(sets)
        for class_index, (_, indices) in enumerate(self.alphabet):
            for index in indices:
                holds[index] |= 1 << class_index
        self.classes_of = dict(zip(map(_key, sets), holds, strict=True))
        self.every = self.classes_of[_key(EVERY)]
        self.anchors = [self.anchor_over_classes(anchor) for anchor in anchors]
        watched = [self.every, *(anchor.chars for anchor in self.anchors)]
        # The sets of classes that the anchors tell apart.
        self.kinds = [kind for kind, _ in charset.partition((w, None) for w in watched)]
        self.passing: dict[tuple[Classes, Classes], set[Anchor]] = {}

        # A node reads one of some classes, passes an anchor, or forks; then it goes to its targets.
        self.tests: list[Classes | Anchor | None] = [None]
        self.targets: list[list[int]] = [[]]
        if search:
            tree = Sequence((Repeat(EVERY, 0, None), tree))
        self.start = self.compile(self.over_classes(tree), _MATCH)

    def over_classes(self, tree: Tree) -> Tree:
        """The tree over classes. A repeat would otherwise look up a large set for every copy."""
        match tree:
            case int():
                return self.classes_of[_key(tree)]
            case Anchor():
                return self.anchor_over_classes(tree)
            case Sequence(parts) | Choice(parts):
                return type(tree)(tuple([self.over_classes(part) for part in parts]))
        return Repeat(self.over_classes(tree.body), tree.least, tree.most)

    def anchor_over_classes(self, anchor: Anchor) -> Anchor:
        return Anchor(anchor.assertion, self.classes_of[_key(anchor.chars)])

    def add(self, test: Classes | Anchor | None, *targets: int) -> int:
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

    def passes(self, anchor: Anchor, before: Classes, after: Classes) -> bool:
        watched = anchor.chars
        match anchor.assertion:
            case Assertion.START | Assertion.LINE_START:
                return before == _NO_CHARACTER or bool(before & watched)
            case Assertion.END | Assertion.LINE_END | Assertion.END_OR_LAST_NEWLINE:
                return after == _NO_CHARACTER or bool(after & watched)
            case Assertion.WORD_BOUNDARY:
                return bool(before & watched) != bool(after & watched)
        if before == after == _NO_CHARACTER:
            return self.search or _EMPTY_TEXT_HAS_NON_BOUNDARY
        return bool(before & watched) == bool(after & watched)

    def closure(self, state: _State, after: Classes) -> tuple[list[tuple[Classes, Thread]], bool]:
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
                    if (classes := test & after) and stage != _AT_END:
                        moves.append((classes, 4 * targets[node][0] + _AT_END * stage))
                    continue
                if test not in passing:
                    continue
                if test.assertion is Assertion.END_OR_LAST_NEWLINE and after and stage == _FREE:
                    stage = _BEFORE_LAST
            for target in targets[node]:
                if (following := 4 * target + stage) not in seen:
                    seen.add(following)
                    pending.append(following)
        spend(4 + 3 * len(pending) // 2)
        return moves, not seen.isdisjoint(_MATCHED)

    def follow(self, state: _State) -> Iterator[tuple[Classes, _State]]:
        for kind in self.kinds:
            moves, matched = self.closure(state, kind)
            if matched and self.search:
                yield kind, (frozenset([_MATCH]), self.every)
                continue
            for classes, threads in charset.partition(moves):
                yield classes, (frozenset(threads), kind)

    def language(self) -> Language:
        start = (frozenset([4 * self.start]), _NO_CHARACTER if self.anchors else self.every)
        by_classes = languages.explore(
            start, self.follow, lambda s: self.closure(s, _NO_CHARACTER)[1]
        )
        chars_of: dict[tuple[int, Classes], CharSet] = {}
        for key in {_key(classes) for moves in by_classes.moves for classes, _ in moves}:
            chars, rest = 0, key[1]
            while rest:
                class_index = rest.bit_length() - 1
                chars |= self.alphabet[class_index][0]
                rest ^= 1 << class_index
                spend(1 + charset.weight(chars) // 16)
            chars_of[key] = chars
        moves = [[(chars_of[_key(classes)], to) for classes, to in row] for row in by_classes.moves]
        return Language(moves, by_classes.accepting)
