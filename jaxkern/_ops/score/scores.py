"""Scores and losses, from a row's statistics. JAX differentiates these few numbers itself."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxkern._ops.score.statistics import SKIPPED, Sums


class TokenScores(NamedTuple):
    """What a row of logits says of its token. Each is `f32[...]`, and is differentiable.

    Attributes:
        log_prob: The token's log-probability.
        entropy: That of the row's distribution, in nats.
        logsumexp: The logarithm of the softmax's denominator.
    """

    log_prob: jax.Array
    entropy: jax.Array
    logsumexp: jax.Array


def _rounding_error(a: jax.Array, b: jax.Array) -> jax.Array:
    """What `a - b` loses, by Knuth's TwoSum. A result that adds it back is rounded only once."""
    a, b = jax.lax.stop_gradient((a, b))
    rounded_b = a - (a - b)
    error = (a - (a - b + rounded_b)) + (rounded_b - b)
    return jnp.where(jnp.isfinite(error), error, 0)


@functools.partial(jax.jit, inline=True)
def token_scores(
    largest: jax.Array, sums: Sums, is_valid: jax.Array, temperature: jax.Array | None
) -> TokenScores:
    # A row with no allowed token is often padding, and must not put NaN in the gradient.
    is_empty = sums.exp_sum == 0
    exp_sum = jnp.where(is_empty, 1, sums.exp_sum)
    is_impossible = sums.chosen == -jnp.inf
    gap = jnp.where(is_impossible, 0, sums.chosen - largest)
    error, largest = _rounding_error(sums.chosen, largest), jnp.where(is_empty, 0, largest)
    if temperature is not None:
        gap, error, largest = gap / temperature, error / temperature, largest / temperature
    log_prob = gap + (error - jnp.log(exp_sum)) - jnp.where(is_impossible, jnp.inf, 0)
    return TokenScores(
        log_prob=jnp.where(is_valid & ~is_empty, log_prob, jnp.nan),
        entropy=jnp.where(is_empty, jnp.nan, jnp.log(exp_sum) - sums.moment / exp_sum),
        logsumexp=jnp.where(is_empty, -jnp.inf, largest + jnp.log(exp_sum)),
    )


class Loss(NamedTuple):
    """The static settings of a cross-entropy."""

    label_smoothing: float
    z_loss: float

    def of(self, largest: jax.Array, sums: Sums, vocabulary: int) -> jax.Array:
        """Each row's loss, which is 0 if the row was skipped."""
        log_sum = jnp.log(sums.exp_sum)
        share = 1 - self.label_smoothing
        loss = log_sum - share * _rounding_error(sums.chosen, largest)
        loss -= share * (sums.chosen - largest)
        if self.label_smoothing:
            loss -= self.label_smoothing * sums.shifted_sum / vocabulary
        return loss + self.z_loss * (largest + log_sum) ** 2 if self.z_loss else loss

    def cotangents(
        self, largest: jax.Array, sums: Sums, vocabulary: int, token_weights: jax.Array
    ) -> Sums:
        """The gradient of the weighted sum of the losses."""
        _, pull_back = jax.vjp(lambda sums: self.of(largest, sums, vocabulary), sums)
        return pull_back(token_weights)[0]


def without_weightless(tokens: jax.Array, token_weights: jax.Array) -> jax.Array:
    return jnp.where(token_weights == 0, SKIPPED, tokens)
