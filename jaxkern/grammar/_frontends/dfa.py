"""The front end for a user's own automaton over bytes."""

import operator
from typing import SupportsIndex

import numpy as np
import numpy.typing as npt

from jaxkern.grammar._limits import GrammarError, check_states, spend
from jaxkern.grammar._nfa import NFA


def translate(transitions: npt.ArrayLike, accepting: npt.ArrayLike, start: SupportsIndex) -> NFA:
    transitions, accepting, start = _checked(transitions, accepting, start)
    nfa = NFA()
    first = nfa.add_states(len(transitions))
    nfa.add_epsilon(nfa.start, first + start)
    for state, row in enumerate(transitions):
        edges: dict[int, int] = {}
        runs = [0, *(np.flatnonzero(row[1:] != row[:-1]) + 1).tolist()]
        for low, high, to in zip(runs, [*runs[1:], 256], row[runs].tolist(), strict=True):
            if to >= 0:
                edges[first + to] = edges.get(first + to, 0) | (1 << high) - (1 << low)
        spend(4 + len(runs) // 2)
        nfa.edges[first + state] = [(symbols, to) for to, symbols in edges.items()]
    for state in np.flatnonzero(accepting).tolist():
        nfa.add_epsilon(first + state, nfa.end)
    return nfa


def _checked(
    transitions: npt.ArrayLike, accepting: npt.ArrayLike, start: SupportsIndex
) -> tuple[npt.NDArray[np.integer], npt.NDArray[np.bool_], int]:
    table, ends, first = np.asarray(transitions), np.asarray(accepting), operator.index(start)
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
    if not 0 <= first < size:
        raise GrammarError(f"from_dfa: start must be a state from 0 to {size - 1}, got {first}")
    for state, byte in np.argwhere((table < -1) | (table >= size))[:1]:
        raise GrammarError(
            f"from_dfa: transitions[{state}, {byte}] is {table[state, byte]}, but must be -1 or a "
            f"state from 0 to {size - 1}"
        )
    return table, ends, first
