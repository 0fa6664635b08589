"""The residual add."""

import jax
from jax.typing import ArrayLike

from jaxkern._core import Kernel, Operand, Result, checks, precision, register
from jaxkern._ops.summands import check_summands, scaled_sum


def _reference(
    x: jax.Array, residual: jax.Array, x_scale: float, residual_scale: float
) -> list[jax.Array]:
    return [scaled_sum(x, residual, x_scale, residual_scale).astype(residual.dtype)]


_kernel = register(
    Kernel(
        name="residual_add",
        operands=[Operand("x", rank=0), Operand("residual", rank=0)],
        results=[Result("sum", lambda residual, **_: residual)],
        reference=_reference,
        attributes=lambda x_scale, residual_scale, **_: {
            "x_scale": x_scale,
            "residual_scale": residual_scale,
        },
    )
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
        return scaled_sum(precision.as_stored(x), *summands[1:]).astype(x.dtype)
    (total,) = _kernel(**summands._asdict())
    return total
