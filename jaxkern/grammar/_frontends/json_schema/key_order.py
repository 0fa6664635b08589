"""Chooses how a schema's objects are to take their keys in any order.

A set in the frame holds 64 keys, and the branches of most unions can share one: see `unions`. An
object that can have no set takes a state for each set of its keys, if it has few. Any other keeps
its declared order, with a warning.
"""

import contextlib
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from jaxkern.grammar._limits import LimitError, allowance, metered, shown, steps_left

T = TypeVar("T")

SHARED_FRAME = "the same text may be read in another way, as in a union"  # For warnings.
FEW_KEYS = 2  # The sets of so few are always states, which is smaller and suits any frame.
_STEPS_FOR_A_STATE = 10  # About the least that it takes to compile a state of a schema's NFA.


class AnyOrder(NamedTuple):
    """The means that one attempt may use."""

    shares_sets: bool  # Whether the branches of a union may.
    keys_in_states: int  # The most keys for which an object may have a state for each set.


_EVERY_MEANS, CHEAP_MEANS = AnyOrder(True, 8), AnyOrder(False, 4)


def in_key_order(
    caller: str,
    place: str,
    key_order: object,
    build: Callable[[AnyOrder | None], tuple[T, list[str]]],
) -> tuple[T, list[str]]:
    """The best result of `build` within the compiler's limits, and its warnings.

    `build` takes None for the declared order. The first attempt at any order has a limit of steps
    to itself, so that a schema which compiles in the declared order is never refused in any.
    """
    if not isinstance(key_order, str) or key_order not in ("declared", "any"):
        raise ValueError(f"{caller}: key_order must be 'declared' or 'any', got {shown(key_order)}")
    if key_order == "any":
        with contextlib.suppress(LimitError), metered(place):
            return build(_EVERY_MEANS)
    with metered(place):
        # This comes before the last attempt, which could otherwise use up its steps and then fail.
        result, messages = build(None)
        if key_order == "declared":
            return result, messages
        with allowance(steps_left()):
            return build(CHEAP_MEANS)
    reason = "any order passes the compiler's limits"
    return result, [*messages, declared_order_warning(place, reason)]


def check_steps_for(states: int) -> None:
    """Gives up an attempt as soon as its NFA is too large to compile in the steps that are left."""
    if steps_left() < _STEPS_FOR_A_STATE * states:
        raise LimitError("the grammar is too large for its keys to come in any order")


def declared_order_warning(place: str, reason: str) -> str:
    return f"{place}: the keys keep their declared order, because {reason}"
