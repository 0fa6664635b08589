"""The sums over a row of logits that scores and losses are made of, in plain JAX.

Each function takes any batch axes. A row's logits get the bias, the soft cap and the bitmask, and
then `shifted = (logit - largest) / temperature`.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._core import precision
from jaxkern._ops.bitmask import mask_row

SKIPPED = np.int32(-(2**31))
"""A row with this token is not read, and has no gradient. It has the statistics of one 0."""

_LOWEST = jnp.finfo(jnp.float32).min
_LOWEST_SHIFTED = -200.0  # its exponential is 0


class Sums(NamedTuple):
    """No score depends on which `largest` these are relative to. So derivatives hold that fixed."""

    exp_sum: Any  # of exp(shifted)
    moment: Any  # of shifted * exp(shifted)
    shifted_sum: Any
    chosen: Any  # the token's logit, or 0 if the token is not in the row


class Rows(NamedTuple):
    """The operands that every kernel of scores starts with. The optional ones may be None."""

    logits: jax.Array
    bias: jax.Array | None
    bitmask: jax.Array | None
    tokens: jax.Array
    temperature: jax.Array | None

    def final_logits(self, soft_cap: float | None) -> jax.Array:
        logits = precision.cast(self.logits, jnp.float32)
        if self.bias is not None:
            logits += jnp.expand_dims(self.bias, range(self.bias.ndim - 1, logits.ndim - 1))
        logits = jnp.where((self.tokens == SKIPPED)[..., None], 0, logits)
        if soft_cap:
            logits = soft_cap * jnp.tanh(logits / soft_cap)
        if self.bitmask is None:
            return logits
        return jnp.vectorize(mask_row, signature="(v),(w)->(v)")(logits, self.bitmask)

    def largest(self, soft_cap: float | None) -> jax.Array:
        return jax.lax.stop_gradient(self.final_logits(soft_cap)).max(-1, initial=_LOWEST)

    def sums(self, largest: jax.Array, soft_cap: float | None) -> Sums:
        logits = self.final_logits(soft_cap)
        shifted = self._shifted(logits, largest)
        is_token = jnp.arange(logits.shape[-1]) == self.tokens[..., None].astype(jnp.int32)
        exps = jnp.exp(shifted)
        return Sums(
            exp_sum=jnp.where(self.tokens == SKIPPED, 1, exps.sum(-1)),
            moment=(exps * shifted).sum(-1),
            shifted_sum=self._divided(logits - largest[..., None]).sum(-1),
            chosen=jnp.where(is_token, logits, 0).sum(-1),
        )

    def second_moment(self, largest: jax.Array, soft_cap: float | None) -> jax.Array:
        """The sum of `shifted**2 * exp(shifted)`."""
        shifted = self._shifted(self.final_logits(soft_cap), largest)
        return (jnp.exp(shifted) * shifted**2).sum(-1)

    def _shifted(self, logits: jax.Array, largest: jax.Array) -> jax.Array:
        """No infinity reaches the arithmetic, so derivatives stay finite."""
        gaps = logits - largest[..., None]
        is_lost = self._divided(jax.lax.stop_gradient(gaps)) < _LOWEST_SHIFTED
        return jnp.where(is_lost, _LOWEST_SHIFTED, self._divided(jnp.where(is_lost, 0, gaps)))

    def _divided(self, gaps: jax.Array) -> jax.Array:
        return gaps if self.temperature is None else gaps / self.temperature[..., None]


def merge(largest: jax.Array, sums: Sums, rows: Rows) -> tuple[jax.Array, Sums]:
    """The statistics of whole `rows`, from those of their equal parts along the last axis."""
    overall = largest.max(-1)
    shifts = rows._shifted(largest, overall)
    part_size = rows.logits.shape[-1] // largest.shape[-1]
    shifted_sums = sums.shifted_sum + part_size * rows._divided(largest - overall[..., None])
    return overall, Sums(
        exp_sum=jnp.where(rows.tokens == SKIPPED, 1, (jnp.exp(shifts) * sums.exp_sum).sum(-1)),
        moment=(jnp.exp(shifts) * (sums.moment + shifts * sums.exp_sum)).sum(-1),
        shifted_sum=shifted_sums.sum(-1),
        chosen=sums.chosen.sum(-1),
    )


def with_temperature_tangent(
    tangents: Sums, sums: Sums, second_moment: jax.Array, relative_change: jax.Array
) -> Sums:
    """Adds the effect of a change in the temperature, given as a fraction of the temperature.

    `shifted_sum` is only used at a temperature of 1, and may be infinite, so it is left out.
    """
    dexp_sum = -sums.moment * relative_change
    dmoment = -(sums.moment + second_moment) * relative_change
    if tangents.exp_sum is not None:
        dexp_sum, dmoment = dexp_sum + tangents.exp_sum, dmoment + tangents.moment
    return tangents._replace(exp_sum=dexp_sum, moment=dmoment)
