"""The forward kernel and its twin. A batch element is `[width, inner]`, normalised on axis 0."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxkern._checks import FLOAT_DTYPES
from jaxkern._primitive import Core, Kernel
from jaxkern._summands import scaled_sum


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


def _rounded(value: jax.Array, dtype: np.dtype[Any]) -> jax.Array:
    """`value` with the precision of `dtype`. XLA would drop a bare cast there and back."""
    if dtype == value.dtype:
        return value
    kept = jax.lax.reduce_precision(value, jnp.finfo(value.dtype).nexp, jnp.finfo(dtype).nmant)
    return kept.astype(dtype).astype(value.dtype)


def _normalise(
    total: jax.Array, weight: jax.Array | None, bias: jax.Array | None, options: Options
) -> jax.Array:
    centred = total - total.mean(0, keepdims=True) if options.center else total
    inverse = jax.lax.rsqrt(jnp.square(centred).mean(0, keepdims=True) + options.eps)
    y = _rounded(centred * inverse, options.round_to)
    if weight is not None:
        y *= weight.astype(y.dtype)[:, None] + options.weight_offset
    if bias is not None:
        y += bias.astype(y.dtype)[:, None]
    return y * options.out_scale


def _twin(
    x: jax.Array,
    residual: jax.Array | None,
    weight: jax.Array | None,
    bias: jax.Array | None,
    *,
    options: Options,
    y_dtype: np.dtype[Any],
    with_sum: bool,
) -> list[jax.Array | None]:
    sum_dtype = x.dtype if residual is None else residual.dtype
    total = scaled_sum(x, residual, options.x_scale, options.residual_scale)
    if residual is not None or options.x_scale != 1:
        total = _rounded(total, sum_dtype)
    y = _normalise(total, weight, bias, options)
    return [y.astype(y_dtype), total.astype(sum_dtype) if with_sum else None]


def _results(
    x: Core, residual: Core | None, *_: Any, options: Options, y_dtype: DTypeLike, with_sum: bool
) -> list[Core | None]:
    return [Core(x.shape, y_dtype), (residual or x) if with_sum else None]


forward = Kernel(
    name="norm",
    twin=_twin,
    core_ranks=(2, 2, 1, 1),
    shared=(2, 3),
    results=_results,
    attributes=lambda options, **_: options.attributes(),
)
