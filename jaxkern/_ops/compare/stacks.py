"""The summaries of many pairs as one array for each field, and as each pair's own again.

XLA's compile time is quadratic in a call's results, and a `Comparison` has four. So one call
compares all the pairs and stacks what it finds, and others take the stacks apart.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxkern._core import Kernel, Operand, Result, register
from jaxkern._ops.compare import handlers, reference

Fields = tuple[Any, ...]  # of a `Comparison`

# The quadratic cost vanishes if a call's results are all of the program's, as in `compare` alone or
# under its own `jit`. One call is chosen where that may be so. Inside a larger program it then
# takes up to half as long again to compile.
_PAIRS_IN_A_CALL = 100
_MOST_PAIRS_IN_THE_ONLY_CALL = 360


def stack(summaries: Iterable[reference.Summary]) -> list[jax.Array]:
    *scalars, indices, excesses = zip(*summaries, strict=True)
    stacks = [jnp.stack(field, -1) for field in scalars]
    indexed = [index for index in indices if index.shape[-1]] or [
        jnp.zeros_like(stacks[0][..., :1])
    ]
    return [*stacks, jnp.concatenate(indexed, -1), jnp.stack(excesses, -1)]


def unstack(stacks: Sequence[Any], ranks: Sequence[int], first: int = 0) -> list[Fields]:
    """Of the pairs from `first` on. The stacks may be NumPy's, and leave out the excesses."""
    *scalars, indices = stacks
    starts = list(itertools.accumulate(ranks, initial=0))
    with reference.x64_if(reference.is_wide(*(x.dtype for x in scalars))):
        return [
            (*(x[..., pair] for x in scalars), indices[..., starts[pair] : starts[pair + 1]])
            for pair in range(first, len(ranks))
        ]


def _slices(stacks: Sequence[jax.Array], ranks: Sequence[int], first: int) -> list[jax.Array]:
    return list(itertools.chain(*unstack(stacks, ranks, first)))


_unstack = register(
    Kernel(
        name="compare_unstack",
        exported_as="compare",
        operands=[Operand("stacks", rank=lambda **_: [1] * 4)],
        results=[
            Result(
                "fields",
                lambda stacks, ranks, first: handlers.unstack_results(
                    ranks[first:], stacks[1].dtype
                ),
            )
        ],
        reference=_slices,
        attributes=lambda ranks, first, **_: {"ranks": handlers.rank_digits(ranks), "first": first},
        on_mesh=lambda devices, batch, **arguments: _slices(**arguments),
    )
)


def unstack_by_kernel(stacks: Sequence[jax.Array], ranks: Sequence[int]) -> list[Fields]:
    """XLA would take seconds to compile hundreds of slices."""
    if len(ranks) == 1:
        return unstack(stacks, ranks)  # mere reshapes
    may_be_all = all(ranks)  # XLA replaces a scalar's empty index with a constant
    is_one_call = may_be_all and len(ranks) <= _MOST_PAIRS_IN_THE_ONLY_CALL
    step = len(ranks) if is_one_call else _PAIRS_IN_A_CALL
    fields = [
        field
        for first in range(0, len(ranks), step)
        for field in _unstack(stacks=stacks, ranks=ranks[: first + step], first=first)[0]
    ]
    return [tuple(fields[i : i + len(stacks)]) for i in range(0, len(fields), len(stacks))]
