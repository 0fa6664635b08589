"""The four norms' signatures."""

from typing import Any

import jax
from jax.typing import ArrayLike, DTypeLike

from jaxkern._ops.norm.layout import Axis, norm


def layer_norm(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    axis: Axis = -1,
    eps: float = 1e-5,
    weight_offset: float = 0.0,
    out_scale: float = 1.0,
    round_before_weight: bool = False,
    out_dtype: DTypeLike | None = None,
) -> jax.Array:
    """Returns `out_scale * (normalised * (weight + weight_offset) + bias)`.

    Arithmetic is f32, or f64 for f64. The variance is biased, and is taken about the mean. All
    keywords are static.

    Args:
        x: An f16, bf16, f32 or f64 array.
        weight: Has the shape of the normalised axes in ascending order, in any float dtype.
        bias: Like `weight`.
        axis: The axis or axes to normalise.
        eps: Added to the variance.
        weight_offset: Added to `weight`, which must then be given. Gemma uses 1.
        out_scale: Multiplies the result.
        round_before_weight: Rounds the normalised value to `x`'s dtype first, as Llama does.
        out_dtype: The result's dtype; by default `x`'s.
    """
    return norm(
        "layer_norm",
        x,
        None,
        weight,
        bias,
        center=True,
        axis=axis,
        eps=eps,
        weight_offset=weight_offset,
        out_scale=out_scale,
        round_before_weight=round_before_weight,
        out_dtype=out_dtype,
    )


def rms_norm(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    axis: Axis = -1,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    out_scale: float = 1.0,
    round_before_weight: bool = False,
    out_dtype: DTypeLike | None = None,
) -> jax.Array:
    """`layer_norm` with no mean subtracted: `normalised = x / sqrt(mean(x * x) + eps)`."""
    return norm(
        "rms_norm",
        x,
        None,
        weight,
        bias,
        center=False,
        axis=axis,
        eps=eps,
        weight_offset=weight_offset,
        out_scale=out_scale,
        round_before_weight=round_before_weight,
        out_dtype=out_dtype,
    )


def add_layer_norm(
    x: ArrayLike,
    residual: ArrayLike | None,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    x_scale: float = 1.0,
    residual_scale: float = 1.0,
    return_sum: bool = True,
    axis: Axis = -1,
    eps: float = 1e-5,
    weight_offset: float = 0.0,
    out_scale: float = 1.0,
    round_before_weight: bool = False,
    out_dtype: DTypeLike | None = None,
) -> Any:
    """Returns `(y, s)`: `s = residual_add(x, residual, ...)` and `y = layer_norm(s, ...)`.

    `s` is rounded to the promoted dtype of `x` and `residual`, and `y` is the norm of that rounded
    value, by default in `x`'s dtype. With `return_sum=False` it returns `y` alone, and only a
    gradient makes it write `s`.
    """
    return norm(
        "add_layer_norm",
        x,
        residual,
        weight,
        bias,
        center=True,
        axis=axis,
        eps=eps,
        weight_offset=weight_offset,
        out_scale=out_scale,
        round_before_weight=round_before_weight,
        out_dtype=out_dtype,
        x_scale=x_scale,
        residual_scale=residual_scale,
        return_sum=return_sum,
    )


def add_rms_norm(
    x: ArrayLike,
    residual: ArrayLike | None,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    x_scale: float = 1.0,
    residual_scale: float = 1.0,
    return_sum: bool = True,
    axis: Axis = -1,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    out_scale: float = 1.0,
    round_before_weight: bool = False,
    out_dtype: DTypeLike | None = None,
) -> Any:
    """`add_layer_norm` with `rms_norm` as the norm."""
    return norm(
        "add_rms_norm",
        x,
        residual,
        weight,
        bias,
        center=False,
        axis=axis,
        eps=eps,
        weight_offset=weight_offset,
        out_scale=out_scale,
        round_before_weight=round_before_weight,
        out_dtype=out_dtype,
        x_scale=x_scale,
        residual_scale=residual_scale,
        return_sum=return_sum,
    )
