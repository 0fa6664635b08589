"""The norms, the splice and the merge in plain JAX, for XLA to compile."""

import functools

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

SAVED = "saved"
"""Names what a norm's backward pass is best given: the statistics, and the sum."""


def _saved(value: jax.Array) -> jax.Array:
    return checkpoint_name(value, SAVED)


def _along(parameter: jax.Array, x: jax.Array, axis: int) -> jax.Array:
    return parameter.astype(jnp.float32).reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))


def rms_norm(x: jax.Array, weight: jax.Array, *, axis: int = -1) -> jax.Array:
    wide = x.astype(jnp.float32)
    inverse = jax.lax.rsqrt(_saved(jnp.square(wide).mean(axis, keepdims=True)) + 1e-6)
    return (wide * inverse * _along(weight, x, axis)).astype(x.dtype)


def layer_norm(x: jax.Array, weight: jax.Array, bias: jax.Array, *, axis: int = -1) -> jax.Array:
    wide = x.astype(jnp.float32)
    centred = wide - _saved(wide.mean(axis, keepdims=True))
    inverse = jax.lax.rsqrt(_saved(jnp.square(centred).mean(axis, keepdims=True)) + 1e-5)
    return (centred * inverse * _along(weight, x, axis) + _along(bias, x, axis)).astype(x.dtype)


def add_rms_norm(
    x: jax.Array, residual: jax.Array, weight: jax.Array, *, axis: int = -1
) -> tuple[jax.Array, jax.Array]:
    total = _saved(x + residual)
    return rms_norm(total, weight, axis=axis), total


def add_layer_norm(
    x: jax.Array, residual: jax.Array, weight: jax.Array, bias: jax.Array, *, axis: int = -1
) -> tuple[jax.Array, jax.Array]:
    total = _saved(x + residual)
    return layer_norm(total, weight, bias, axis=axis), total


def splice(hidden: jax.Array, embeddings: jax.Array, start: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_slice_in_dim(hidden, embeddings, start, axis=1)


def _scatter(
    hidden: jax.Array, embeddings: jax.Array, mask: jax.Array, *, flatten: bool, unique: bool
) -> jax.Array:
    count = len(embeddings)
    if unique:
        # Promised unique indices, XLA needs no atomic stores. So each spare embedding gets its own
        # position past the end.
        ranks = jnp.where(mask.ravel(), jnp.cumsum(mask) - 1, count)
        rows = (mask.size + jnp.arange(count)).at[ranks].set(jnp.arange(mask.size), mode="drop")
    else:
        rows = jnp.flatnonzero(mask, size=count, fill_value=mask.size)
    if flatten:
        target = hidden.reshape(mask.size, -1).at[rows]
    else:
        target = hidden.at[jnp.divmod(rows, mask.shape[1])]
    return target.set(embeddings, mode="drop", unique_indices=unique).reshape(hidden.shape)


def _gather(hidden: jax.Array, embeddings: jax.Array, mask: jax.Array) -> jax.Array:
    ranks = jnp.cumsum(mask).reshape(mask.shape) - 1
    return jnp.where(mask[..., None], jnp.take(embeddings, ranks, axis=0, mode="clip"), hidden)


MERGES = {
    f"scatter on {indices}{promise}": functools.partial(_scatter, flatten=flatten, unique=unique)
    for flatten, indices in ((False, "two indices"), (True, "flattened rows"))
    for unique, promise in ((False, ""), (True, ", unique_indices"))
} | {"gather and select": _gather}
"""Ways to write `merge_embeddings` of `[batch, tokens, width]` and `[rows, width]`."""
