"""The two kernels. Their operands are `a, b, a, b, ..., rtol, atol`, with a rank for each pair."""

import functools
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jaxkern._core.primitive import Core, Kernel
from jaxkern._ops.compare import handlers, reference, stacks
from jaxkern._ops.compare.mesh import Shards

_T = TypeVar("_T")


def _pairs(operands: Sequence[_T]) -> Iterator[tuple[_T, _T]]:
    return zip(operands[:-2:2], operands[1:-2:2], strict=True)


def _all(verdicts: Iterable[jax.Array]) -> list[jax.Array]:
    return [functools.reduce(jnp.logical_and, verdicts)]


def _core_ranks(ranks: Sequence[int], equal_nan: bool) -> list[int]:
    return [rank for rank in (*ranks, 0) for _ in range(2)]


def _workspace(*cores: Core, ranks: Sequence[int], equal_nan: bool) -> list[Core]:
    size = sum(math.prod(map(jax.core.max_dim, a.shape, b.shape)) for a, b in _pairs(cores))
    return [handlers.workspace(size, len(ranks))]


def _describe(
    of_pair: Callable[..., _T],
    of_shards: Callable[[Shards], _T],
    combine: Callable[[Iterable[_T]], list[jax.Array]],
    **fields: Any,
) -> Kernel:
    """Lowering happens outside the caller's x64 context, so each of these enters its own."""

    def pair_by_pair(
        *operands: jax.Array, ranks: Sequence[int], equal_nan: bool
    ) -> list[jax.Array]:
        rtol, atol = operands[-2:]
        with reference.x64_if(reference.is_wide(rtol.dtype)):
            return combine(
                of_pair(a, b, rtol, atol, rank, equal_nan)
                for (a, b), rank in zip(_pairs(operands), ranks, strict=True)
            )

    def on_mesh(
        devices: int,
        batch: tuple[int, ...],
        *operands: jax.Array,
        ranks: Sequence[int],
        equal_nan: bool,
    ) -> list[jax.Array]:
        """A call for each pair, since XLA gives all the buffers of a call one sharding."""

        def with_batch(x: jax.Array, rank: int) -> jax.Array:
            expanded = jnp.expand_dims(x, range(x.ndim - rank, len(batch)))
            return jnp.broadcast_to(expanded, (*batch, *x.shape[x.ndim - rank :]))

        with reference.x64_if(reference.is_wide(operands[-1].dtype)):
            rtol, atol = (with_batch(x, 0) if x.ndim else x for x in operands[-2:])
            return combine(
                of_shards(
                    Shards(with_batch(a, n), with_batch(b, n), rtol, atol, n, equal_nan, devices)
                )
                for (a, b), n in zip(_pairs(operands), ranks, strict=True)
            )

    return Kernel(
        reference=pair_by_pair,
        on_mesh=on_mesh,
        core_ranks=_core_ranks,
        shared=range(sys.maxsize),
        attributes=handlers.attributes,
        **fields,
    )


allclose = _describe(
    reference.allclose,
    Shards.allclose,
    _all,
    name="allclose",
    results=lambda *_, **__: [Core((), jnp.bool_)],
)

summarise = _describe(
    reference.summarise,
    Shards.summarise,
    stacks.stack,
    name="compare",
    results=lambda *cores, ranks, equal_nan: handlers.compare_results(ranks, cores[-1].dtype),
    workspace=_workspace,
)


def compare(*operands: jax.Array, ranks: Sequence[int], equal_nan: bool) -> list[stacks.Fields]:
    *fields, _ = summarise(*operands, ranks=ranks, equal_nan=equal_nan)
    return stacks.unstack_by_kernel(fields, ranks)
