"""Thompson's construction: from a regex's tree to an NFA over classes of characters."""

import enum
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from jaxkern.grammar._frontends.regex.tree import (
    Anchor,
    Choice,
    LookAround,
    Repeat,
    Sequence,
    Tree,
    width,
)
from jaxkern.grammar._limits import check_states, spend
from jaxkern.grammar._regular import charset
from jaxkern.grammar._regular.alphabet import Alphabet, Classes
from jaxkern.grammar._regular.charset import EVERY, CharSet

# Where the pattern ends, and where the body of each look-around does.
MATCH = 0


class Look(NamedTuple):
    """A look-around, whose body is compiled apart from the pattern."""

    start: int
    behind: bool
    negated: bool


class Iteration(enum.Enum):
    """The two ends of a repeat's body. `re` leaves a loop after an iteration that read nothing."""

    BEGIN = enum.auto()
    END = enum.auto()  # Its targets are the next iteration, and what follows the loop.


Test: TypeAlias = Classes | Anchor | Look | Iteration | None


class Program:
    """An NFA. A node passes its test, if it has one, and goes to its targets, preferred first."""

    def __init__(self, tree: Tree, *, ordered: bool = False) -> None:
        """`ordered` says that it matters which match is preferred, and not just that one exists."""
        self._ordered = ordered
        leaves = list(_leaves(tree))
        self.alphabet = Alphabet(chars for chars, _ in leaves)
        watched = sorted({self.alphabet.classes(chars) for chars, tested in leaves if tested})
        # The sets of classes that anchors and look-arounds tell apart.
        self.kinds = [k for k, _ in charset.partition((w, None) for w in [EVERY, *watched])]

        self.tests: list[Test] = [None]
        self.targets: list[list[int]] = [[]]
        self.anchors: set[Anchor] = set()
        self.looks: dict[LookAround, Look] = {}
        self.start = self._compile(self._over_classes(tree), MATCH)

    def _over_classes(self, tree: Tree) -> Tree:
        """The tree over classes. A repeat would otherwise look up a large set for every copy."""
        match tree:
            case int():
                return self.alphabet.classes(tree)
            case Anchor(assertion, chars):
                anchor = Anchor(assertion, self.alphabet.classes(chars))
                self.anchors.add(anchor)
                return anchor
            case Sequence(parts) | Choice(parts):
                return type(tree)(tuple([self._over_classes(part) for part in parts]))
            case LookAround(body, behind, negated):
                return LookAround(self._over_classes(body), behind, negated)
        return Repeat(self._over_classes(tree.body), tree.least, tree.most, tree.lazy)

    def _add(self, test: Test, *targets: int) -> int:
        self.tests.append(test)
        self.targets.append(list(targets))
        check_states(len(self.tests))
        return len(self.tests) - 1

    def _compile(self, tree: Tree, following: int) -> int:
        """The node that matches `tree` and goes on to `following`."""
        spend(3)
        match tree:
            case int() | Anchor():
                return self._add(tree, following)
            case LookAround():
                return self._add(self._look(tree), following)
            case Choice(options):
                return self._add(None, *(self._compile(option, following) for option in options))
            case Sequence(parts):
                for part in reversed(parts):
                    following = self._compile(part, following)
                return following
        return self._repeat(tree, following)

    def _look(self, tree: LookAround) -> Look:
        spend(sum(1 for _ in _leaves(tree)))
        if tree not in self.looks:
            # A look-behind runs from the start of the text, and holds wherever its body ends.
            body = Sequence((Repeat(EVERY, 0, None), tree.body)) if tree.behind else tree.body
            self.looks[tree] = Look(self._compile(body, MATCH), tree.behind, tree.negated)
        return self.looks[tree]

    def _repeat(self, tree: Repeat, following: int) -> int:
        may_be_empty = self._ordered and width(tree.body)[0] == 0

        def options(again: int) -> list[int]:
            """Where to go for one more iteration and then `again`, or to stop."""
            if may_be_empty:
                end = self._add(Iteration.END, again, following)
                body = self._add(Iteration.BEGIN, self._compile(tree.body, end))
            else:
                body = self._compile(tree.body, again)
            return [following, body] if tree.lazy else [body, following]

        least, node = tree.least, following
        if tree.most is None:
            node = self._add(None)
            self.targets[node] = options(node)
            if least and not may_be_empty:  # The loop's body serves as the last required copy.
                least, node = least - 1, self.targets[node][tree.lazy]
        else:
            for _ in range(tree.most - least):
                node = self._add(None, *options(node))
        for _ in range(least):
            node = self._compile(tree.body, node)
        return node


def _leaves(tree: Tree) -> Iterator[tuple[CharSet, bool]]:
    """Each set of characters, and whether an anchor or a look-around tests it."""
    pending = [(tree, False)]
    while pending:
        node, tested = pending.pop()
        match node:
            case int():
                yield node, tested
            case Anchor(_, chars):
                yield chars, True
            case Sequence(parts) | Choice(parts):
                pending += [(part, tested) for part in parts]
            case Repeat(body) | LookAround(body):
                pending.append((body, tested or isinstance(node, LookAround)))
