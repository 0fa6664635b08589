"""One row's log-probabilities, once its cut is known."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

_SMALLEST_TEMPERATURE = jnp.finfo(jnp.float32).smallest_normal


class Distribution(NamedTuple):
    """All are NaN for a row that has no token."""

    cut: jax.Array  # the logits from here up are kept
    largest: jax.Array
    log_total: jax.Array  # of the kept weights, where the largest logit weighs 1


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


def row_log_probs(
    logits: jax.Array, temperature: jax.Array, token: jax.Array, distribution: Distribution
) -> jax.Array:
    """From masked f32 logits. `token` matters only if it is -1 or the row is greedy."""
    terms = log_weights(logits, temperature, distribution.cut, distribution.largest)
    log_total = jnp.where(token < 0, 0, distribution.log_total)
    spread = jnp.where(terms > -jnp.inf, terms - _known_logsumexp(terms, log_total), -jnp.inf)
    single = jnp.where(jnp.arange(logits.shape[0]) == token, jnp.float32(0), -jnp.inf)
    return jnp.where(token < 0, jnp.nan, jnp.where(is_greedy(temperature), single, spread))
