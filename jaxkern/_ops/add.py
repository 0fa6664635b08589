"""The residual add."""

import jax
from jax.typing import ArrayLike

from jaxkern._core import checks
from jaxkern._core.primitive import Kernel
from jaxkern._ops.summands import check_summands, scaled_sum

_kernel = Kernel(
    name="residual_add",
    reference=lambda x, residual, **scales: [
        scaled_sum(x, residual, **scales).astype(residual.dtype)
    ],
    core_ranks=(0, 0),
    results=lambda x, residual, **scales: [residual],
)


def residual_add(
    x: ArrayLike, residual: ArrayLike | None, *, x_scale: float = 1.0, residual_scale: float = 1.0
) -> jax.Array:
    """Returns `x_scale * x + residual_scale * residual`, rounded once to the promoted dtype.

    Args:
        x: An f16, bf16, f32 or f64 array.
        residual: An array of the same shape and any of those dtypes. None gives `x_scale * x`.
        x_scale: A static factor.
        residual_scale: A static factor.
    """
    x = checks.array("residual_add", "x", x, checks.FLOAT_DTYPES)
    summands = check_summands("residual_add", x, residual, x_scale, residual_scale)
    if summands.residual is None:
        return scaled_sum(*summands).astype(x.dtype)
    (total,) = _kernel(
        summands.x,
        summands.residual,
        x_scale=summands.x_scale,
        residual_scale=summands.residual_scale,
    )
    return total
