"""The compiler's error, and the limits that keep its time and memory bounded."""

import contextlib
import contextvars
import gc
from collections.abc import Iterator


class GrammarError(ValueError):
    """A grammar is malformed, cannot be enforced, matches nothing, or is past a limit."""

    __module__ = "jaxkern"


class UnenforceableError(GrammarError):
    """Something is well formed, but an automaton cannot hold a text to it."""


class LimitError(GrammarError):
    """A grammar is too large. No part of the compiler catches this to try another way."""


MAX_STATES = 250_000
MAX_SHORTEST_TEXT = 1 << 20
# A row nests freely to FREE_DEPTH frames, and past that only as its shortest way out demands.
FREE_DEPTH = 40
MAX_DEPTH = 2 * FREE_DEPTH
# A step is about a microsecond. Counting steps, not seconds, refuses the same input everywhere.
MAX_STEPS = 3_000_000
STEPS_AT_ONCE = 1000  # A tight loop saves up this many, as a call of `spend` costs about a step.

_steps_left: contextvars.ContextVar[list[int]] = contextvars.ContextVar("steps_left")


@contextlib.contextmanager
def metered() -> Iterator[None]:
    """Gives the enclosed compilation MAX_STEPS to spend."""
    token = _steps_left.set([MAX_STEPS])
    # A compilation makes many objects and few cycles, so collections would only take its time.
    collects = gc.isenabled()
    gc.disable()
    try:
        yield
    except RecursionError:
        raise LimitError("the grammar's references nest past Python's recursion limit") from None
    finally:
        _steps_left.reset(token)
        if collects:
            gc.enable()


def spend(steps: int) -> None:
    left = _steps_left.get()
    left[0] -= steps
    if left[0] < 0:
        raise LimitError(
            f"the grammar is too complex: building its states passed the limit of {MAX_STEPS:,} "
            "compiler steps"
        )


def check_states(count: int) -> None:
    if count > MAX_STATES:
        raise LimitError(f"the grammar is too large: it passes the limit of {MAX_STATES:,} states")
