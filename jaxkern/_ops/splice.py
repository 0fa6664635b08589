"""Writes embeddings into a sequence of hidden states, at a position or where a mask says."""

import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxkern._core import checks
from jaxkern._core.primitive import Core, Kernel

_MAX_ROWS = 2**31 - 1  # positions are int32


def _splice_reference(
    hidden: jax.Array, embeddings: jax.Array, start: jax.Array
) -> list[jax.Array]:
    tokens, rows = hidden.shape[0], embeddings.shape[0]
    # Unsigned, so that a position before the start wraps to one past the end, and is dropped.
    positions = start.astype(jnp.uint32) + jnp.arange(rows, dtype=jnp.uint32)
    positions = jnp.minimum(positions, jnp.uint32(tokens)).astype(jnp.int32)
    return [hidden.at[positions].set(embeddings, mode="drop") if tokens and rows else hidden]


def _merge_reference(
    hidden: jax.Array, embeddings: jax.Array, mask: jax.Array, offset: jax.Array, **_: Any
) -> list[jax.Array]:
    rows = embeddings.shape[0]
    before = jnp.cumsum(mask.ravel(), dtype=jnp.int32).reshape(mask.shape) - 1
    index = offset + before  # an overflow is negative too
    found = (index >= 0) & (index < rows)
    taken = embeddings.at[index].get(mode="clip") if rows else hidden
    return [jnp.where(mask[..., None], jnp.where(found[..., None], taken, jnp.nan), hidden)]


_splice = Kernel(
    name="splice",
    reference=_splice_reference,
    core_ranks=(2, 2, 0),
    shared=(1, 2),
    gathered=(1,),
    results=lambda hidden, *_: [hidden],
    in_place={0: 0},
)

_merge = Kernel(
    name="merge_embeddings",
    reference=_merge_reference,
    core_ranks=lambda token_rank, **_: (token_rank + 1, 2, token_rank, 0),
    shared=(1, 3),
    gathered=(1,),
    results=lambda hidden, *_, **params: [hidden],
    in_place={0: 0},
    workspace=lambda hidden, *_, **params: [Core((math.prod(hidden.shape[:-1]) + 1,), jnp.int32)],
)


def _check_rows(op: str, name: str, rows: Any) -> None:
    if isinstance(rows, int) and rows > _MAX_ROWS:
        raise ValueError(f"{op}: {name} must have at most {_MAX_ROWS} rows, got {rows}")


def _check_embeddings(op: str, hidden: jax.Array, embeddings: ArrayLike) -> jax.Array:
    """`[N, H]` or `[..., N, H]`, cast to `hidden`'s dtype."""
    embeddings = checks.array(op, "embeddings", embeddings)
    checks.min_rank(op, "hidden", hidden, 2, "[..., T, H]")
    checks.min_rank(op, "embeddings", embeddings, 2, "[..., N, H]")
    core = (embeddings.shape[-2], hidden.shape[-1])
    checks.shape(op, "embeddings", embeddings, (*hidden.shape[:-2], *core), core)
    _check_rows(op, "hidden", hidden.shape[-2])
    _check_rows(op, "embeddings", embeddings.shape[-2])
    return embeddings.astype(hidden.dtype)


def _check_per_sequence(op: str, name: str, value: ArrayLike, hidden: jax.Array) -> jax.Array:
    indices = checks.indices(op, name, value)
    checks.shape(op, name, indices, (), hidden.shape[:-2])
    return indices


def splice(hidden: ArrayLike, embeddings: ArrayLike, start: ArrayLike) -> jax.Array:
    """Returns `hidden` with rows `start` to `start + N` replaced by `embeddings`.

    It works in place when `hidden` is donated or not used again.

    Args:
        hidden: `[..., T, H]`.
        embeddings: `[..., N, H]`, or `[N, H]` for the same rows in every sequence. They are cast
            to `hidden`'s dtype.
        start: An int, which must leave room for all the rows. Or an integer array, scalar or
            `[...]`: rows that fall outside `[0, T)` are then dropped, never shifted.
    """
    hidden = checks.array("splice", "hidden", hidden)
    if hidden.dtype != bool and jax.dtypes.itemsize_bits(hidden.dtype) < 8:
        raise TypeError(f"splice: hidden must have a dtype of whole bytes, got {hidden.dtype}")
    embeddings = _check_embeddings("splice", hidden, embeddings)
    starts = _check_per_sequence("splice", "start", start, hidden)
    tokens, rows = hidden.shape[-2], embeddings.shape[-2]
    if isinstance(start, numbers.Integral) and not 0 <= int(start) <= tokens - rows:
        raise ValueError(
            f"splice: start must be at least 0 and leave room for {rows} rows in {tokens}, "
            f"got {start}"
        )
    (result,) = _splice(hidden, embeddings, starts)
    return result


def merge_embeddings(
    hidden: ArrayLike, embeddings: ArrayLike, mask: ArrayLike, *, offset: ArrayLike = 0
) -> jax.Array:
    """Returns `hidden` with embedding `offset + k` at the k-th true position of `mask`.

    Spare embeddings are ignored. A position whose index is outside `[0, N)` becomes NaN, so that
    a shortage cannot pass unseen. It works in place when `hidden` is donated or not used again.

    Args:
        hidden: `[..., T, H]` in f16, bf16, f32 or f64.
        embeddings: `[N, H]`, consumed across the whole batch, or `[..., N, H]`, consumed by each
            sequence. They are cast to `hidden`'s dtype.
        mask: `bool[..., T]`.
        offset: The first embedding to use; it may be traced. As `int[...]` it gives each sequence
            its own start, in `[N, H]` embeddings too.
    """
    op = "merge_embeddings"
    hidden = checks.array(op, "hidden", hidden, checks.FLOAT_DTYPES)
    embeddings = _check_embeddings(op, hidden, embeddings)
    mask = checks.array(op, "mask", mask, [jnp.bool_])
    checks.shape(op, "mask", mask, hidden.shape[:-1])
    offsets = _check_per_sequence(op, "offset", offset, hidden)

    # Flat embeddings make the batch one long sequence. A reshape would cost XLA a copy of `hidden`.
    token_rank = mask.ndim if embeddings.ndim == 2 and offsets.ndim == 0 else 1
    _check_rows(op, "hidden", math.prod(mask.shape[-token_rank:]))
    nans = np.full(8 // hidden.dtype.itemsize, np.nan, hidden.dtype).view(np.int64).item()
    (result,) = _merge(hidden, embeddings, mask, offsets, token_rank=token_rank, nan_bytes=nans)
    return result
