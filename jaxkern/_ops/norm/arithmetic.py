"""What the norms' references share. A batch element is `[width, inner]`, normalised on axis 0."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._core.checks import FLOAT_DTYPES


class Options(NamedTuple):
    x_scale: float
    residual_scale: float
    eps: float
    weight_offset: float
    out_scale: float
    center: bool
    round_to: np.dtype[Any]  # of the normalised value; the arithmetic dtype leaves it alone

    def attributes(self) -> dict[str, Any]:
        return {**self._asdict(), "round_to": FLOAT_DTYPES.index(self.round_to)}


def measure(total: jax.Array, options: Options) -> tuple[jax.Array, jax.Array]:
    """Each vector's mean, which is zero for an RMS norm, and its inverse deviation."""
    mean = _mean(total) if options.center else jnp.zeros(total.shape[1], total.dtype)
    return mean, jax.lax.rsqrt(_mean(jnp.square(total - mean[None])) + options.eps)


def _mean(values: jax.Array) -> jax.Array:
    # On the CPU, JAX 0.10 sums any axis but the last in order, which costs a wide row two digits.
    return values.squeeze(1).mean(keepdims=True) if values.shape[1] == 1 else values.mean(0)


def weighted(value: jax.Array, weight: jax.Array | None, options: Options) -> jax.Array:
    if weight is None:
        return value
    return value * (weight.astype(value.dtype)[:, None] + options.weight_offset)
