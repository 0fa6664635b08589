"""Writes embeddings into a sequence of hidden states, at a position or where a mask says."""

import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxkern._core import Core, Kernel, Operand, Result, checks, precision, register

_MAX_ROWS = 2**31 - 1  # positions are int32


def _splice_reference(
    hidden: jax.Array, embeddings: jax.Array, start: jax.Array
) -> list[jax.Array]:
    if 0 in (hidden.shape[0], embeddings.shape[0]):
        return [hidden]
    # A position that overflows is negative, and so is dropped like one before the start.
    positions = start + jnp.arange(embeddings.shape[0], dtype=jnp.int32)
    rows = hidden.at[positions]
    return [rows.set(embeddings, mode="drop", unique_indices=True, wrap_negative_indices=False)]


def _merge_reference(
    hidden: jax.Array, embeddings: jax.Array, mask: jax.Array, offset: jax.Array, **_: Any
) -> list[jax.Array]:
    rows = embeddings.shape[0]
    before = jnp.cumsum(mask.ravel(), dtype=jnp.int32).reshape(mask.shape) - 1
    index = offset + before  # an overflow is negative too
    found = (index >= 0) & (index < rows)
    taken = embeddings.at[index].get(mode="clip") if rows else hidden
    return [jnp.where(mask[..., None], jnp.where(found[..., None], taken, jnp.nan), hidden)]


def _merge_attributes(hidden: Core, token_rank: int, **_: Any) -> dict[str, int]:
    """The kernel copies bytes, so it is told what eight bytes of NaNs look like."""
    nans = np.full(8 // jnp.dtype(hidden.dtype).itemsize, np.nan, hidden.dtype)
    return {"token_rank": token_rank, "nan_bytes": nans.view(np.int64).item()}


_EMBEDDINGS = Operand("embeddings", rank=2, shared=True, gathered=True)
_RESULT = Result("result", lambda hidden, **_: hidden, overwrites="hidden")

_splice = register(
    Kernel(
        name="splice",
        operands=[Operand("hidden", rank=2), _EMBEDDINGS, Operand("start", rank=0, shared=True)],
        results=[_RESULT],
        reference=_splice_reference,
    )
)

_merge = register(
    Kernel(
        name="merge_embeddings",
        operands=[
            Operand("hidden", rank=lambda token_rank: token_rank + 1),
            _EMBEDDINGS,
            Operand("mask", rank=lambda token_rank: token_rank),
            Operand("offset", rank=0, shared=True),
        ],
        results=[_RESULT],
        reference=_merge_reference,
        workspace=[
            Result(
                "positions",
                lambda mask, **_: Core((math.prod(mask.shape) + 1,), jnp.int32),
            )
        ],
        attributes=_merge_attributes,
    )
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
    return precision.cast(embeddings, hidden.dtype)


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
    if isinstance(start, numbers.Integral):
        wanted = f"be at least 0 and leave room for {rows} rows in {tokens}"
        checks.holds("splice", "start", wanted, start, lambda: 0 <= int(start) <= tokens - rows)
    (result,) = _splice(hidden=hidden, embeddings=embeddings, start=starts)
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
    (result,) = _merge(
        hidden=hidden, embeddings=embeddings, mask=mask, offset=offsets, token_rank=token_rank
    )
    return result
