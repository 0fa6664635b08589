"""The subset construction: from a regex's NFA to its Language.

A state of the DFA is a set of threads, as in a Pike VM, and what assertions need to know of the
text so far. Its ε-closure is taken once for each kind of character that may come next, which
settles every anchor.

A look-ahead cannot be settled on the spot. The thread goes on with a condition: the threads of the
look-ahead's body, which read the same text until one of them matches or none is left. In
`(?!ab)a.`, the thread after `a` has the condition "not `b` next". A look-behind's threads run from
the start of the text, so their result is ready wherever it is needed.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeAlias

from jaxkern.grammar._frontends.regex.thompson import MATCH, Iteration, Look, Program
from jaxkern.grammar._frontends.regex.tree import Anchor, Assertion, Regex, Repeat, Sequence
from jaxkern.grammar._limits import MAX_STATES, spend
from jaxkern.grammar._regular import charset, languages
from jaxkern.grammar._regular.alphabet import Classes
from jaxkern.grammar._regular.charset import EVERY
from jaxkern.grammar._regular.languages import Language

_NO_CHARACTER = 0  # Before the text, or after it.
# A thread is a node in its low bits, and above them the number of its set of conditions.
Thread: TypeAlias = int
NODE = (1 << MAX_STATES.bit_length()) - 1
_EMPTY_TEXT_HAS_NON_BOUNDARY = bool(re.fullmatch(r"\B", ""))  # Python 3.14 changed this.


class _Condition(NamedTuple):
    """Holds if one of the threads matches a prefix of the rest of the text, or if none does."""

    threads: frozenset[Thread]
    negated: bool


class History(NamedTuple):
    """What assertions need to know of the text before a position."""

    previous: Classes
    behind: tuple[frozenset[Thread], ...]  # The threads of each look-behind.


def language_of(regex: Regex) -> Language:
    search = regex.ecma
    program = Program(Sequence((Repeat(EVERY, 0, None), regex.tree)) if search else regex.tree)
    machine = Machine(program, ecma=regex.ecma)
    State: TypeAlias = tuple[frozenset[Thread], History]

    def follow(state: State) -> Iterator[tuple[Classes, State]]:
        threads, history = state
        for position in machine.positions(history):
            moves, matches = position.closure(threads)
            if search and MATCH in matches:
                yield position.next, (frozenset([MATCH]), machine.no_history)
                continue
            if search:
                moves += [(position.next, match) for match in matches]
            for classes, targets in charset.partition(moves):
                yield classes, (frozenset(targets), position.next_history)

    def accepts(state: State) -> bool:
        threads, history = state
        return bool(machine.end(history).closure(threads)[1])

    start = (frozenset([program.start]), machine.no_history)
    return program.alphabet.over_characters(languages.explore(start, follow, accepts))


class Machine:
    """What the positions of one program share."""

    def __init__(self, program: Program, *, ecma: bool) -> None:
        self.program = program
        self.empty_text_has_non_boundary = ecma or _EMPTY_TEXT_HAS_NON_BOUNDARY
        self.behind = [look for look in program.looks.values() if look.behind]
        ends = (Assertion.END, Assertion.LINE_END)
        self._watched = {chars for assertion, chars in program.anchors if assertion not in ends}
        self.no_history = History(
            _NO_CHARACTER, tuple(frozenset([look.start]) for look in self.behind)
        )
        self._positions: dict[History, list[Position]] = {}
        self._conditions: list[frozenset[_Condition]] = [frozenset()]
        self._numbers = {self._conditions[0]: 0}

    def positions(self, history: History) -> list[Position]:
        """One for each kind of next character."""
        return self._positions_after(history)[1:]

    def end(self, history: History) -> Position:
        return self._positions_after(history)[0]

    def _positions_after(self, history: History) -> list[Position]:
        if history not in self._positions:
            kinds = [_NO_CHARACTER, *self.program.kinds]
            self._positions[history] = [Position(self, history, kind) for kind in kinds]
        return self._positions[history]

    def alike(self, previous: Classes) -> Classes:
        """The classes that no anchor can tell from the previous character."""
        alike = EVERY if self._watched else _NO_CHARACTER
        for chars in self._watched:
            alike &= chars if chars & previous else ~chars
        return alike

    def conditions_of(self, thread: Thread) -> frozenset[_Condition]:
        return self._conditions[thread >> NODE.bit_length()]

    def with_conditions(self, thread: Thread, conditions: frozenset[_Condition]) -> Thread:
        spend(4 + 2 * len(conditions))
        number = self._numbers.setdefault(conditions, len(self._conditions))
        if number == len(self._conditions):
            self._conditions.append(conditions)
        return number << NODE.bit_length() | thread & NODE


class Position:
    """A place between two characters, where every anchor is settled."""

    def __init__(self, machine: Machine, history: History, next: Classes) -> None:
        self._machine, self._history, self.next = machine, history, next
        spend(10 + len(machine.program.anchors))
        self._passing = {anchor for anchor in machine.program.anchors if self._passes(anchor)}
        self._advanced: dict[_Condition, _Condition | bool] = {}
        # Inner look-behinds come first, so each one's result is here before another needs it.
        self._behind: dict[Look, _Condition | bool] = {}
        behind = []
        for look, threads in zip(machine.behind, history.behind, strict=True):
            moves, matches = self.closure(threads)
            self._behind[look] = _settled(matches, matches, look.negated)
            behind.append(frozenset(target for _, target in moves))
        self.next_history = History(machine.alike(next), tuple(behind))

    def _passes(self, anchor: Anchor) -> bool:
        previous, next, watched = self._history.previous, self.next, anchor.chars
        match anchor.assertion:
            case Assertion.START | Assertion.LINE_START:
                return previous == _NO_CHARACTER or bool(previous & watched)
            case Assertion.END | Assertion.LINE_END:
                return next == _NO_CHARACTER or bool(next & watched)
            case Assertion.WORD_BOUNDARY:
                return bool(previous & watched) != bool(next & watched)
        if previous == next == _NO_CHARACTER:
            return self._machine.empty_text_has_non_boundary
        return bool(previous & watched) == bool(next & watched)

    def closure(
        self, threads: Iterable[Thread]
    ) -> tuple[list[tuple[Classes, Thread]], list[Thread]]:
        """The moves on the next character, and the threads that match before it.

        The conditions of both have read that character already.
        """
        tests, targets = self._machine.program.tests, self._machine.program.targets
        pending = list(threads)
        if self._machine.program.looks:
            pending = self.advanced(pending)
        seen = set(pending)
        moves, matches = [], []
        for thread in pending:
            node = thread & NODE
            test = tests[node]
            if isinstance(test, int):
                if classes := test & self.next:
                    moves.append((classes, thread - node + targets[node][0]))
                continue
            if node == MATCH:
                matches.append(thread)
            elif test is not None:
                if (passed := self.passed(thread, test)) is None:
                    continue
                thread = passed
            for target in targets[node]:
                if (following := thread - node + target) not in seen:
                    seen.add(following)
                    pending.append(following)
        spend(4 + 3 * len(pending) // 2)
        return moves, matches

    def advanced(self, threads: Iterable[Thread]) -> list[Thread]:
        """The threads whose conditions can still hold once they have read the next character."""
        kept = []
        for thread in threads:
            if thread > NODE:
                results = set(map(self._advance, self._machine.conditions_of(thread)))
                if False in results:
                    continue
                left = frozenset(result for result in results if not isinstance(result, bool))
                thread = self._machine.with_conditions(thread, left)
            kept.append(thread)
        return kept

    def passed(self, thread: Thread, test: Anchor | Look | Iteration) -> Thread | None:
        """The thread with any condition that the test adds, or None if the test fails."""
        if isinstance(test, Iteration):
            return thread
        if isinstance(test, Anchor):
            return thread if test in self._passing else None
        if test.behind:
            result = self._behind[test]
        else:
            result = self._advance(_Condition(frozenset([test.start]), test.negated))
        if isinstance(result, bool):
            return thread if result else None
        return self._machine.with_conditions(thread, self._machine.conditions_of(thread) | {result})

    def _advance(self, condition: _Condition) -> _Condition | bool:
        spend(2)
        if condition not in self._advanced:
            moves, matches = self.closure(condition.threads)
            threads = matches + [target for _, target in moves]
            self._advanced[condition] = _settled(threads, matches, condition.negated)
        return self._advanced[condition]


def _settled(threads: list[Thread], matches: list[Thread], negated: bool) -> _Condition | bool:
    """The condition on `threads`, or its outcome if that is known."""
    if MATCH in matches:
        return not negated
    return _Condition(frozenset(threads), negated) if threads else negated
