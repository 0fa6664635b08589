"""Checks the sampler's arguments."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxkern._core import checks, precision
from jaxkern._ops.bitmask import check_bitmask, check_logits

MAX_VOCABULARY = 2**20
_LARGEST_TEMPERATURE = float(np.finfo(np.float32).max)


class Settings(NamedTuple):
    """None where a setting is known to change nothing."""

    temperature: jax.Array | None
    top_k: jax.Array | None
    top_p: jax.Array | None
    min_p: jax.Array | None


def _check_float(
    op: str, name: str, value: ArrayLike, batch: tuple[int, ...], *, off: float, most: float
) -> jax.Array | None:
    setting = checks.real_array(op, name, value)
    checks.shape(op, name, setting, (), batch)
    if (known := checks.static_values(value)) is not None:
        if (wrong := known[~((known >= 0) & (known <= most))]).size:
            wanted = "lie in [0, 1]" if most == 1 else "be finite and at least 0"
            raise ValueError(f"{op}: {name} must {wanted}, got {wrong[0]}")
        if (known == off).all():
            return None
    return precision.cast(setting, jnp.float32)


def _check_top_k(op: str, value: ArrayLike, batch: tuple[int, ...]) -> jax.Array | None:
    top_k = checks.indices(op, "top_k", value)
    checks.shape(op, "top_k", top_k, (), batch)
    return None if checks.is_static(value) and (np.asarray(value) <= 0).all() else top_k


def check_arguments(
    op: str,
    logits: ArrayLike,
    bitmask: ArrayLike | None,
    temperature: ArrayLike,
    top_k: ArrayLike | None,
    top_p: ArrayLike | None,
    min_p: ArrayLike | None,
) -> tuple[jax.Array, jax.Array | None, Settings]:
    logits = check_logits(op, logits)
    batch, size = logits.shape[:-1], logits.shape[-1]
    wanted = f"have 1 to {MAX_VOCABULARY} tokens"
    checks.holds(op, "logits", wanted, size, lambda: 1 <= size <= MAX_VOCABULARY)
    settings = Settings(
        _check_float(op, "temperature", temperature, batch, off=1, most=_LARGEST_TEMPERATURE),
        None if top_k is None else _check_top_k(op, top_k, batch),
        None if top_p is None else _check_float(op, "top_p", top_p, batch, off=1, most=1),
        None if min_p is None else _check_float(op, "min_p", min_p, batch, off=0, most=1),
    )
    return logits, None if bitmask is None else check_bitmask(op, bitmask, logits), settings


def check_key(key: ArrayLike, batch: tuple[int, ...]) -> jax.Array:
    """A typed key, scalar or one for each row."""
    keys = checks.array("sample", "key", key)
    if not jnp.issubdtype(keys.dtype, jax.dtypes.prng_key):
        try:
            keys = jax.random.wrap_key_data(keys)
        except TypeError as error:
            raise TypeError(
                f"sample: key must come from jax.random.key or PRNGKey, got {jax.typeof(keys)}"
            ) from error
    checks.shape("sample", "key", keys, (), batch)
    return keys
