"""The summaries of many pairs as one array for each field, and as each pair's own again.

XLA's compile time is quadratic in a call's results, and a `Comparison` has four. So one call
compares the pairs and stacks their summaries, and other calls, which only copy, unstack them.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxkern._core import Core, Kernel, Operand, Result, register
from jaxkern._ops.compare import handlers, reference

Fields = tuple[Any, ...]  # of a `Comparison`

_ALL_FIELDS = (0, 1, 2, 3)
_FEW_PAIRS = 100  # up to which the quadratic cost is too small to matter


def stack(summaries: Iterable[reference.Summary]) -> list[jax.Array]:
    *scalars, indices, excesses = zip(*summaries, strict=True)
    stacks = [jnp.stack(field, -1) for field in scalars]
    indexed = [index for index in indices if index.shape[-1]] or [
        jnp.zeros_like(stacks[0][..., :1])
    ]
    return [*stacks, jnp.concatenate(indexed, -1), jnp.stack(excesses, -1)]


def unstack(stacks: Sequence[Any], ranks: Sequence[int]) -> list[Fields]:
    """The stacks may be NumPy's, and leave out the excesses."""
    *scalars, indices = stacks
    starts = list(itertools.accumulate(ranks, initial=0))
    with reference.x64_if(reference.is_wide(*(x.dtype for x in scalars))):
        return [
            (*(x[..., pair] for x in scalars), indices[..., starts[pair] : starts[pair + 1]])
            for pair in range(len(ranks))
        ]


def _slices(
    stacks: Sequence[jax.Array], ranks: Sequence[int], fields: Sequence[int]
) -> list[jax.Array]:
    return [of_pair[field] for of_pair in unstack(stacks, ranks) for field in fields]


def _results(stacks: Sequence[Core], ranks: Sequence[int], fields: Sequence[int]) -> list[Core]:
    return handlers.unstack_results(ranks, fields, stacks[1].dtype)


def _attributes(ranks: Sequence[int], fields: Sequence[int], **_: Any) -> dict[str, str]:
    return {"ranks": handlers.digits(ranks), "fields": handlers.digits(fields)}


_unstack = register(
    Kernel(
        name="compare_unstack",
        exported_as="compare",
        operands=[Operand("stacks", rank=lambda **_: [1] * 4)],
        results=[Result("values", _results)],
        reference=_slices,
        attributes=_attributes,
        on_mesh=lambda devices, batch, **arguments: _slices(**arguments),
    )
)


def unstack_by_kernel(stacks: Sequence[jax.Array], ranks: Sequence[int]) -> list[Fields]:
    """XLA would take seconds to compile hundreds of slices."""
    if len(ranks) == 1:
        return unstack(stacks, ranks)  # mere reshapes

    def call(*fields: int) -> list[jax.Array]:
        return _unstack(stacks=stacks, ranks=ranks, fields=fields)[0]

    # A call's quadratic cost vanishes if its results are all of the program's, as when `compare`
    # is alone. That is not so beside a scalar, whose empty index XLA replaces with a constant, and
    # seldom so for a full call, which is part of a larger tree.
    may_be_whole_program = all(ranks) and len(ranks) < handlers.PAIRS_PER_LAUNCH
    if may_be_whole_program or len(ranks) <= _FEW_PAIRS:
        values = call(*_ALL_FIELDS)
        return [tuple(values[i : i + len(stacks)]) for i in range(0, len(values), len(stacks))]
    # With a call for each field, a program holds no buffers for the fields that it ignores.
    return list(zip(*map(call, _ALL_FIELDS), strict=True))
