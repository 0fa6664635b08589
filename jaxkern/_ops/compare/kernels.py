"""The kernels that read the pairs. Their operand `leaves` is `[a, b, a, b, ...]`, and the parameter
`ranks` has the rank of each pair.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxkern._core import Core, Kernel, Operand, Result, register
from jaxkern._ops.compare import handlers, reference, stacks
from jaxkern._ops.compare.mesh import Shards

_T = TypeVar("_T")


def _pairs(leaves: Sequence[_T]) -> Iterator[tuple[_T, _T]]:
    return zip(leaves[::2], leaves[1::2], strict=True)


def _all(closes: Iterable[jax.Array]) -> list[jax.Array]:
    return [functools.reduce(jnp.logical_and, closes)]


def _workspace(leaves: Sequence[Core], ranks: Sequence[int], **_: Any) -> Core:
    size = sum(math.prod(map(jax.core.max_dim, a.shape, b.shape)) for a, b in _pairs(leaves))
    return handlers.workspace(size, len(ranks))


def _register(
    of_pair: Callable[..., _T],
    of_shards: Callable[[Shards], _T],
    combine: Callable[[Iterable[_T]], list[jax.Array]],
    **fields: Any,
) -> Callable[..., list[Any]]:
    """Lowering happens outside the caller's x64 context, so each of these enters its own."""

    def pair_by_pair(
        leaves: Sequence[jax.Array],
        rtol: jax.Array,
        atol: jax.Array,
        ranks: Sequence[int],
        equal_nan: bool,
    ) -> list[jax.Array]:
        with reference.x64_if(reference.is_wide(rtol.dtype)):
            return combine(
                of_pair(a, b, rtol, atol, rank, equal_nan)
                for (a, b), rank in zip(_pairs(leaves), ranks, strict=True)
            )

    def on_mesh(
        devices: int,
        batch: tuple[int, ...],
        leaves: Sequence[jax.Array],
        rtol: jax.Array,
        atol: jax.Array,
        ranks: Sequence[int],
        equal_nan: bool,
    ) -> list[jax.Array]:
        """A call for each pair, since XLA gives all the buffers of a call one sharding."""

        def with_batch(x: jax.Array, rank: int) -> jax.Array:
            expanded = jnp.expand_dims(x, range(x.ndim - rank, len(batch)))
            return jnp.broadcast_to(expanded, (*batch, *x.shape[x.ndim - rank :]))

        with reference.x64_if(reference.is_wide(rtol.dtype)):
            rtol, atol = (with_batch(x, 0) if x.ndim else x for x in (rtol, atol))
            return combine(
                of_shards(
                    Shards(with_batch(a, n), with_batch(b, n), rtol, atol, n, equal_nan, devices)
                )
                for (a, b), n in zip(_pairs(leaves), ranks, strict=True)
            )

    return register(
        Kernel(
            operands=[
                Operand(
                    "leaves", rank=lambda ranks, **_: [n for n in ranks for _ in "ab"], shared=True
                ),
                Operand("rtol", rank=0, shared=True),
                Operand("atol", rank=0, shared=True),
            ],
            reference=pair_by_pair,
            on_mesh=on_mesh,
            attributes=lambda ranks, equal_nan, **_: handlers.attributes(ranks, equal_nan),
            **fields,
        )
    )


_allclose = _register(
    reference.allclose,
    Shards.allclose,
    _all,
    name="allclose",
    results=[Result("close", lambda **_: Core((), jnp.bool_))],
)

_summarise = _register(
    reference.summarise,
    Shards.summarise,
    stacks.stack,
    name="compare",
    results=[
        Result("stacks", lambda rtol, ranks, **_: handlers.compare_results(ranks, rtol.dtype))
    ],
    workspace=[Result("tiles", _workspace)],
)


# `call_by_group` takes any of these three. `error_dtype` is that of a `Comparison`'s errors.


def allclose(error_dtype: DTypeLike, **arguments: Any) -> list[jax.Array]:
    return _allclose(**arguments)


def summarise(error_dtype: DTypeLike, **arguments: Any) -> list[jax.Array]:
    """The stacks, with errors in the arithmetic's own dtype, for the host to take apart."""
    (fields,) = _summarise(**arguments)
    return fields


def compare(error_dtype: DTypeLike, ranks: Sequence[int], **arguments: Any) -> list[stacks.Fields]:
    mismatches, *errors, indices, _ = summarise(error_dtype, **arguments, ranks=ranks)
    errors = [error.astype(error_dtype) for error in errors]
    return stacks.unstack_by_kernel([mismatches, *errors, indices], ranks)
