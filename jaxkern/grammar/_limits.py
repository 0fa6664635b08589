"""The compiler's errors, and the limits that keep its time and memory bounded.

Every loop whose length depends on the input calls `spend`, in proportion to the time that it takes
or the memory that it keeps, whichever is more.
"""

from __future__ import annotations

import collections
import contextlib
import contextvars
import functools
import reprlib
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

Key = TypeVar("Key", bound=Hashable)
T = TypeVar("T")


class GrammarError(ValueError):
    """A grammar is malformed, cannot be enforced, matches nothing, or is past a limit."""

    __module__ = "jaxkern"


class UnenforceableError(GrammarError):
    """Something is well formed, but an automaton cannot hold a text to it."""


class LimitError(GrammarError):
    """A grammar is too large. To try another way after this, the compiler sets an `allowance`."""

    has_place = False

    def at(self, place: str) -> LimitError:
        """Starts the message with `place`, unless it has a more exact one already."""
        if place and not self.has_place:
            self.args, self.has_place = (f"{place}: {self}",), True
        return self


MAX_STATES = 250_000
MAX_SHORTEST_TEXT = 1 << 20
# A row nests freely to FREE_DEPTH frames, and past that only as its shortest completion demands.
FREE_DEPTH = 40
MAX_DEPTH = 2 * FREE_DEPTH
DEFAULT_CAPACITY = 2 << 20  # Table bytes. Where the compiler has a choice, it stays within this.
# A step is about a microsecond, or 128 bytes. Unlike a clock, steps are the same on every machine.
MAX_STEPS = 3_000_000
STEPS_AT_ONCE = 1000  # A tight loop saves up this many, as a call of `spend` costs about a step.

_steps_left: contextvars.ContextVar[list[int]] = contextvars.ContextVar("steps_left")


@contextlib.contextmanager
def metered(place: str = "", times: int = 1) -> Iterator[None]:
    """Gives the enclosed compilation `times` MAX_STEPS to spend. `place` names its whole input."""
    token = _steps_left.set([times * MAX_STEPS])
    try:
        with located(place):
            yield
    finally:
        _steps_left.reset(token)


class located:
    """Names `place` in the error for a limit that is passed inside. The innermost place wins.

    It is entered for every subschema, where `contextlib.contextmanager` would be too slow.
    """

    def __init__(self, place: str) -> None:
        self._place = place

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, LimitError):
            error.at(self._place)
        elif isinstance(error, RecursionError):
            message = "the grammar's references nest past Python's recursion limit"
            raise LimitError(message).at(self._place) from None


def spend(steps: int) -> None:
    left = _steps_left.get()
    left[0] -= steps
    if left[0] < 0:
        raise LimitError(
            f"the grammar is too complex: building its states passed the limit of {MAX_STEPS:,} "
            "compiler steps"
        )


def steps_left() -> int:
    return _steps_left.get()[0]


@contextlib.contextmanager
def allowance(steps: int) -> Iterator[None]:
    """Runs an optional attempt, which is abandoned at any limit, or once it has spent `steps`."""
    left = _steps_left.get()
    saved = max(left[0] - steps, 0)
    left[0] -= saved
    try:
        with contextlib.suppress(LimitError):
            yield
    finally:
        left[0] += saved


def check_states(count: int) -> None:
    if count > MAX_STATES:
        raise LimitError(f"the grammar is too large: it passes the limit of {MAX_STATES:,} states")


class _Cache:
    """The most recently used results of every `cached` function, up to MAX_STEPS' worth in all."""

    def __init__(self) -> None:
        # With their steps, the least recently used first.
        self._results: collections.OrderedDict[Hashable, tuple[Any, int]]
        self._results = collections.OrderedDict()
        self._steps = 0
        self._lock = threading.Lock()

    def call(self, function: Callable[[Key], T], argument: Key) -> T:
        key = (function, argument)
        with self._lock:
            if key in self._results:
                self._results.move_to_end(key)
                return self._results[key][0]
        left = _steps_left.get()
        before = left[0]
        result = function(argument)
        with self._lock:
            if key not in self._results:
                self._results[key] = (result, before - left[0])
                self._steps += before - left[0]
            while self._steps > MAX_STEPS:
                _, (_, steps) = self._results.popitem(last=False)
                self._steps -= steps
        return result


_cache = _Cache()


def cached(function: Callable[[Key], T]) -> Callable[[Key], T]:
    """As `functools.lru_cache`, for results of which one can take hundreds of megabytes."""
    return functools.partial(_cache.call, function)


_abbreviator = reprlib.Repr()
_abbreviator.maxlevel, _abbreviator.maxstring, _abbreviator.maxother = 2, 100, 100


def shown(value: object) -> str:
    """A `repr` for error messages, which stays short and quick however large the value is."""
    return _abbreviator.repr(value)
