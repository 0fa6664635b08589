"""The front end for a user's own automaton over bytes."""

from typing import Any

import numpy as np
import numpy.typing as npt

from jaxkern.grammar._limits import GrammarError, check_states, spend
from jaxkern.grammar._nfa import NFA


def translate(transitions: npt.ArrayLike, accepting: npt.ArrayLike, start: int) -> NFA:
    table, ends = _checked(transitions, accepting, start)
    # Neighbouring bytes with one target are a run, and the runs with one target are an edge.
    starts_run = np.ones(table.shape, np.bool_)
    np.not_equal(table[:, 1:], table[:, :-1], out=starts_run[:, 1:])
    spend(4 * len(table) + int(np.count_nonzero(starts_run)) // 2)
    nfa = NFA()
    first = nfa.add_states(len(table))
    nfa.add_epsilon(nfa.start, first + start)
    for state, (row, is_start) in enumerate(zip(table, starts_run, strict=True), start=first):
        edges: dict[int, int] = {}
        (runs,) = is_start.nonzero()
        lows = runs.tolist()
        for low, high, to in zip(lows, [*lows[1:], 256], row[runs].tolist(), strict=True):
            if to >= 0:
                edges[first + to] = edges.get(first + to, 0) | (1 << high) - (1 << low)
        spend(len(edges))
        nfa.edges[state] = tuple(zip(edges.values(), edges, strict=True))
    for state in np.flatnonzero(ends).tolist():
        nfa.add_epsilon(first + state, nfa.end)
    return nfa


def _as_array(name: str, value: npt.ArrayLike) -> npt.NDArray[Any]:
    try:
        return np.asarray(value)
    except ValueError as error:
        raise GrammarError(f"from_dfa: {name} is not an array: {error}") from None


def _checked(
    transitions: npt.ArrayLike, accepting: npt.ArrayLike, start: int
) -> tuple[npt.NDArray[np.integer], npt.NDArray[np.bool_]]:
    if isinstance(transitions, list | tuple):
        check_states(len(transitions))
        spend(10 * len(transitions))
    table, ends = _as_array("transitions", transitions), _as_array("accepting", accepting)
    if table.ndim != 2 or table.shape[1] != 256 or not len(table) or table.dtype.kind not in "iu":
        raise GrammarError(
            f"from_dfa: transitions must be int[S, 256] with S >= 1, got {table.dtype}"
            f"{list(table.shape)}"
        )
    size = len(table)
    check_states(size)
    if ends.shape != (size,) or ends.dtype != np.bool_:
        raise GrammarError(
            f"from_dfa: accepting must be bool[{size}], got {ends.dtype}{list(ends.shape)}"
        )
    if not 0 <= start < size:
        raise GrammarError(f"from_dfa: start must be a state from 0 to {size - 1}, got {start}")
    if table.min() < -1 or table.max() >= size:
        state, byte = divmod(int(np.argmax((table < -1) | (table >= size))), 256)
        raise GrammarError(
            f"from_dfa: transitions[{state}, {byte}] is {table[state, byte]}, but must be -1 or a "
            f"state from 0 to {size - 1}"
        )
    return table, ends
