"""Which match `re.match` finds, where a pattern has several: `a|ab` stops after the `a` of `ab`.

The threads are kept in order of preference, and a match drops the threads after it. Whether a match
wins may depend on the text after it, as `a+` stops only where no `a` follows. To ask about that,
`ending` marks the matches at one position, and the automaton reads on. At the end of the text, it
accepts if the first match in the order is a marked one.
"""

import functools
from typing import NamedTuple

from jaxkern.grammar._frontends.regex.subsets import (
    NODE,
    History,
    Machine,
    Position,
    Thread,
)
from jaxkern.grammar._frontends.regex.thompson import MATCH, Iteration, Program
from jaxkern.grammar._frontends.regex.tree import Tree
from jaxkern.grammar._limits import spend
from jaxkern.grammar._regular import charset
from jaxkern.grammar._regular.alphabet import Classes

# Two numbers that no node has, for threads that have matched.
_MARKED, _UNMARKED = NODE, NODE - 1


class State(NamedTuple):
    threads: tuple[Thread, ...]
    history: History
    marking: bool = False


class FirstMatch:
    """A deterministic automaton over the classes of `program`, in Python's dialect."""

    def __init__(self, tree: Tree) -> None:
        self.program = Program(tree, ordered=True)
        self._machine = Machine(self.program, ecma=False)
        self.no_history = self._machine.no_history
        self.follow, self.accepts = functools.cache(self._follow), functools.cache(self._accepts)

    def follow_history(self, history: History) -> list[tuple[Classes, History]]:
        """The moves on text that comes before the match."""
        return [(p.next, p.next_history) for p in self._machine.positions(history)]

    def start(self, history: History) -> State:
        return State((self.program.start,), history)

    def ending(self, state: State) -> State:
        """The state that accepts the texts before which the first match ends here."""
        return state._replace(marking=True)

    def _follow(self, state: State) -> list[tuple[Classes, State]]:
        following = []
        ended = state.marking or state.threads[-1] & NODE == _MARKED
        for position in self._machine.positions(state.history):
            for classes, threads in charset.partition(self._closure(state, position)):
                # Only a marked match can win, or a thread that may still become one.
                hopeful = [
                    index
                    for index, thread in enumerate(threads)
                    if (thread & NODE == _MARKED if ended else thread & NODE != _UNMARKED)
                ]
                if hopeful:
                    kept = threads[: hopeful[-1] + 1]
                    following.append((classes, State(kept, position.next_history)))
        return following

    def _accepts(self, state: State) -> bool:
        matches = self._closure(state, self._machine.end(state.history))
        return bool(matches) and matches[0][1] == _MARKED

    def _closure(self, state: State, position: Position) -> list[tuple[Classes, Thread]]:
        """The moves in order of preference. A thread that has matched moves on any character."""
        tests, targets = self.program.tests, self.program.targets
        # With each thread, the number of loops round it whose iteration has read nothing yet.
        pending = [(thread, 0) for thread in reversed(position.advanced(state.threads))]
        seen = set()
        moves: dict[tuple[Classes, Thread], None] = {}
        while pending:
            if (item := pending.pop()) in seen:
                continue
            seen.add(item)
            thread, empty = item
            node = thread & NODE
            if node in (MATCH, _MARKED, _UNMARKED):
                if node == MATCH:
                    thread += _MARKED if state.marking else _UNMARKED
                moves[position.next, thread] = None
                if thread <= NODE:  # It has no conditions, so nothing after it can win.
                    break
                continue
            test, onward = tests[node], targets[node]
            if isinstance(test, int):
                if classes := test & position.next:
                    moves[classes, thread - node + onward[0]] = None
                continue
            if test is Iteration.BEGIN:
                empty += 1
            elif test is Iteration.END:
                onward, empty = (onward[1:], empty - 1) if empty else (onward[:1], 0)
            elif test is not None:
                if (passed := position.passed(thread, test)) is None:
                    continue
                thread = passed
            pending += [(thread - node + target, empty) for target in reversed(onward)]
        spend(6 + 3 * len(seen))
        return list(moves)
