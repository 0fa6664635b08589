"""Sorts pairs into groups that one call can take, and makes the calls."""

import collections
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._core.sharding import explicit
from jaxkern._core.switch import kernels_disabled
from jaxkern._ops.compare import handlers, reference
from jaxkern._ops.compare.leaves import Leaf, Pair

Tolerance = jax.Array | float
_Op = Callable[..., list[Any]]


class _Group(NamedTuple):
    """What the pairs of one call have in common."""

    is_wide: bool
    has_kernel: bool
    varying: frozenset[Any]  # in `shard_map`; a call's results vary as any of its operands do


def _group_of(pair: Pair) -> _Group:
    dtypes = {pair.a.dtype, pair.b.dtype}
    traced = [x for x in (pair.a, pair.b) if isinstance(x, jax.core.Tracer)]
    return _Group(
        reference.is_wide(*dtypes),
        dtypes <= handlers.DTYPES and len(pair.shape) <= handlers.MAX_RANK and 0 not in pair.shape,
        frozenset().union(*map(explicit.varying_axes, traced)),
    )


@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def _call(
    op: _Op, equal_nan: bool, rtol: jax.Array, atol: jax.Array, pairs: list[list[jax.Array]]
) -> list[Any]:
    ranks = tuple(max(a.ndim, b.ndim) for a, b in pairs)
    leaves = [
        x if x.ndim == rank else jnp.expand_dims(x, range(rank - x.ndim))
        for pair, rank in zip(pairs, ranks, strict=True)
        for x in pair
    ]
    return op(leaves=leaves, rtol=rtol, atol=atol, ranks=ranks, equal_nan=equal_nan)


def call_by_group(
    op: _Op, pairs: Sequence[Pair], rtol: Tolerance, atol: Tolerance, equal_nan: bool
) -> Iterator[tuple[list[int], list[Any]]]:
    """The positions of each call's pairs, and its results."""
    groups = collections.defaultdict(list)
    for position, pair in enumerate(pairs):
        groups[_group_of(pair)].append(position)
    for group, positions in groups.items():
        real = np.float64 if group.is_wide else np.float32
        leaves: list[list[Leaf]] = [[pairs[i].a, pairs[i].b] for i in positions]
        with (
            reference.x64_if(group.is_wide),
            kernels_disabled(kernels_disabled.value or not group.has_kernel),
        ):
            tolerances = (real(x) if isinstance(x, float) else x.astype(real) for x in (rtol, atol))
            results = _call(op, equal_nan, *tolerances, leaves)
        yield positions, results
