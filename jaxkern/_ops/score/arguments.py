"""Checks the arguments of scores and losses."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxkern._core import checks, precision
from jaxkern._ops.score.scores import Loss
from jaxkern._ops.score.statistics import SKIPPED

_MAX_VOCABULARY = 2**30
_F32 = np.finfo(np.float32)


def check_vocabulary(op: str, name: str, size: int) -> int:
    wanted = f"have 1 to {_MAX_VOCABULARY} tokens"
    checks.holds(op, name, wanted, size, lambda: 1 <= size <= _MAX_VOCABULARY)
    return size


def check_layer(
    op: str, hidden: ArrayLike, weight: ArrayLike, bias: ArrayLike | None
) -> dict[str, Any]:
    """The product is in the dtype that `hidden @ weight` has, and the bias is added in f32."""
    hidden = checks.array(op, "hidden", hidden, checks.LOGIT_DTYPES)
    weight = checks.array(op, "weight", weight, checks.LOGIT_DTYPES)
    checks.min_rank(op, "hidden", hidden, 1, "[..., width]")
    if weight.ndim != 2 or weight.shape[0] != hidden.shape[-1]:
        is_transposed = weight.ndim == 2 and weight.shape[1] == hidden.shape[-1]
        raise ValueError(
            f"{op}: weight must have shape ({hidden.shape[-1]}, vocabulary), got {weight.shape}"
            + ". Pass an embedding table as `embedding.T`" * is_transposed
        )
    check_vocabulary(op, "weight", weight.shape[1])
    if bias is not None:
        bias = precision.cast(checks.array(op, "bias", bias, checks.LOGIT_DTYPES), jnp.float32)
        checks.shape(op, "bias", bias, weight.shape[1:])
    dtype = jnp.promote_types(hidden.dtype, weight.dtype)
    return {
        "hidden": precision.cast(hidden, dtype),
        "weight": precision.cast(weight, dtype),
        "bias": bias,
    }


def check_tokens(
    op: str, name: str, tokens: ArrayLike, batch: tuple[int, ...], vocabulary: int
) -> tuple[jax.Array, jax.Array]:
    """The ids, and which are in the vocabulary."""
    ids = checks.indices(op, name, tokens)
    checks.shape(op, name, ids, batch)
    return ids, (ids >= 0) & (ids < vocabulary)


def check_labels(
    op: str, labels: ArrayLike, ignore_index: Any, batch: tuple[int, ...], vocabulary: int
) -> tuple[jax.Array, jax.Array]:
    """The tokens for the kernels, and a factor for each loss: NaN for a bad label, and else 1."""
    ids, is_valid = check_tokens(op, "labels", labels, batch, vocabulary)
    is_ignored = jnp.zeros_like(is_valid)
    if ignore_index is not None:
        ignored = checks.static_int(op, "ignore_index", ignore_index, allow_bool=False)
        is_ignored = ids == checks.indices(op, "ignore_index", ignored)
    tokens = jnp.where(is_ignored, SKIPPED, jnp.where(is_valid, ids, -1))
    return tokens, jnp.where(is_ignored | is_valid, jnp.float32(1), jnp.nan)


def check_temperature(op: str, temperature: ArrayLike, tokens: jax.Array) -> jax.Array | None:
    """One for each row, and NaN where it is invalid. None stands for 1."""
    array = checks.real_array(op, "temperature", temperature)
    checks.shape(op, "temperature", array, (), tokens.shape)
    if (known := checks.static_values(temperature)) is not None:
        if (wrong := known[~((known >= _F32.smallest_normal) & (known <= _F32.max))]).size:
            raise ValueError(f"{op}: temperature must be finite and above 0, got {wrong[0]}")
        if (known == 1).all():
            return None
    array = precision.cast(array, jnp.float32)
    is_valid = (array >= _F32.smallest_normal) & (array <= _F32.max)
    # Unlike a broadcast, the sum is sharded as the tokens are.
    return jnp.where(is_valid, array, jnp.nan) + jnp.zeros_like(tokens, jnp.float32)


def check_token_weights(op: str, token_weights: ArrayLike, batch: tuple[int, ...]) -> jax.Array:
    is_mask = np.result_type(getattr(token_weights, "dtype", float)) == np.bool_
    weights = (checks.array if is_mask else checks.real_array)(op, "token_weights", token_weights)
    checks.shape(op, "token_weights", weights, batch)
    return precision.cast(weights, jnp.float32)


def check_soft_cap(op: str, soft_cap: Any) -> float | None:
    if soft_cap is None:
        return None
    cap = checks.static_float(op, "soft_cap", soft_cap)
    if not 1e-30 <= cap <= 1e30:
        raise ValueError(f"{op}: soft_cap must be None or lie in [1e-30, 1e30], got {soft_cap}")
    return cap


def check_loss(op: str, label_smoothing: Any, z_loss: Any) -> Loss:
    smoothing = checks.static_float(op, "label_smoothing", label_smoothing)
    if not 0 <= smoothing <= 1:
        raise ValueError(f"{op}: label_smoothing must lie in [0, 1], got {label_smoothing}")
    return Loss(smoothing, checks.static_float(op, "z_loss", z_loss, minimum=0))


def check_chunk(op: str, chunk: Any) -> int | None:
    if chunk is not None and checks.static_int(op, "chunk", chunk, allow_bool=False) < 1:
        raise ValueError(f"{op}: chunk must be None or at least 1, got {chunk}")
    return None if chunk is None else int(chunk)
