"""The scaled sum that the residual add and the fused norms share."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxkern._core import checks, precision


def arithmetic_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    return jnp.dtype(jnp.float64 if dtype == jnp.float64 else jnp.float32)


def scaled_sum(
    x: jax.Array, residual: jax.Array | None, x_scale: float, residual_scale: float
) -> jax.Array:
    """The reference of the kernels' sum, before it is rounded."""
    wide = arithmetic_dtype(x.dtype)
    total = x.astype(wide) * x_scale
    return total if residual is None else total + residual.astype(wide) * residual_scale


class Summands(NamedTuple):
    """`residual` has the sum's dtype. `x` has it too, or is a 16-bit float beside f32."""

    x: jax.Array
    residual: jax.Array | None
    x_scale: float
    residual_scale: float


def check_summands(
    op: str, x: jax.Array, residual: ArrayLike | None, x_scale: float, residual_scale: float
) -> Summands:
    """Checks the arguments, and swaps or widens the arrays into a pair that has a kernel."""
    x_scale = checks.static_float(op, "x_scale", x_scale)
    residual_scale = checks.static_float(op, "residual_scale", residual_scale)
    if residual is None:
        return Summands(x, None, x_scale, residual_scale)
    other = checks.array(op, "residual", residual, checks.FLOAT_DTYPES)
    checks.shape(op, "residual", other, x.shape)
    if x.dtype.itemsize > other.dtype.itemsize:
        x, other, x_scale, residual_scale = other, x, residual_scale, x_scale
    if x.dtype != other.dtype:
        other = precision.cast(other, arithmetic_dtype(other.dtype))
        x = precision.cast(x, other.dtype) if other.dtype == jnp.float64 else x
    return Summands(x, other, x_scale, residual_scale)
