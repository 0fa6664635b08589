"""A row's log-probabilities, once its cut is known."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxkern._core import precision
from jaxkern._ops.bitmask import mask_row

_SMALLEST_TEMPERATURE = jnp.finfo(jnp.float32).smallest_normal


class Distribution(NamedTuple):
    """All are NaN for a row that has no token."""

    cut: jax.Array  # the logits from here up are kept
    largest: jax.Array
    log_total: jax.Array  # of the kept weights, where the largest logit weighs 1


def masked_f32(logits: jax.Array, bitmask: jax.Array | None) -> jax.Array:
    return precision.cast(logits if bitmask is None else mask_row(logits, bitmask), jnp.float32)


def is_greedy(temperature: jax.Array) -> jax.Array:
    return temperature < _SMALLEST_TEMPERATURE


def log_weights(
    logits: jax.Array, temperature: jax.Array, cut: jax.Array, largest: jax.Array
) -> jax.Array:
    """-inf where cut. No infinity reaches the arithmetic, so gradients stay finite."""
    kept = logits >= cut
    gaps = jnp.where(kept & jnp.isfinite(largest), logits - largest, 0)
    return jnp.where(kept, gaps / jnp.where(is_greedy(temperature), 1, temperature), -jnp.inf)


@jax.custom_jvp
def _known_logsumexp(terms: jax.Array, value: jax.Array) -> jax.Array:
    """`logsumexp(terms)`, which the kernel has found to be `value`."""
    return value


@_known_logsumexp.defjvp
def _known_logsumexp_jvp(
    primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    value = _known_logsumexp(*primals)
    return value, jnp.sum(jnp.exp(primals[0] - value) * tangents[0])


def _row_log_probs(
    logits: jax.Array,
    bitmask: jax.Array | None,
    temperature: jax.Array,
    token: jax.Array,
    found: jax.Array,
) -> jax.Array:
    logits, distribution = masked_f32(logits, bitmask), Distribution(*found)
    terms = log_weights(logits, temperature, distribution.cut, distribution.largest)
    log_total = jnp.where(token < 0, 0, distribution.log_total)
    spread = jnp.where(terms > -jnp.inf, terms - _known_logsumexp(terms, log_total), -jnp.inf)
    single = jnp.where(jnp.arange(logits.shape[0]) == token, jnp.float32(0), -jnp.inf)
    return jnp.where(token < 0, jnp.nan, jnp.where(is_greedy(temperature), single, spread))


def apply_distributions(
    logits: jax.Array,
    bitmask: jax.Array | None,
    temperature: jax.Array | None,
    tokens: jax.Array,
    distributions: jax.Array,
) -> jax.Array:
    """Each row's log-probabilities, from the `Distribution` that the kernel found for it.

    A row's token matters only if it is -1 or the row is greedy. `temperature` may have only the
    first few batch axes.
    """
    temperature = jnp.float32(1) if temperature is None else temperature
    of_rows: Callable[..., jax.Array] = _row_log_probs
    for axis in reversed(range(tokens.ndim)):
        of_rows = jax.vmap(of_rows, (0, 0, 0 if axis < temperature.ndim else None, 0, 0))
    return of_rows(logits, bitmask, temperature, tokens, distributions)
