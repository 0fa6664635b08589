"""The forward kernel and its twin. A batch element is `[width, inner]`, normalised on axis 0."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._checks import FLOAT_DTYPES
from jaxkern._primitive import Core, Kernel
from jaxkern._summands import arithmetic_dtype, scaled_sum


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


def rounded(value: jax.Array, dtype: np.dtype[Any]) -> jax.Array:
    """`value` with the precision of `dtype`. XLA would drop a bare cast there and back."""
    if dtype == value.dtype:
        return value
    kept = jax.lax.reduce_precision(value, jnp.finfo(value.dtype).nexp, jnp.finfo(dtype).nmant)
    return kept.astype(dtype).astype(value.dtype)


def normalise(
    total: jax.Array, weight: jax.Array | None, bias: jax.Array | None, options: Options
) -> tuple[jax.Array, jax.Array]:
    """`y` and the statistics, from a sum in the arithmetic dtype."""
    mean = total.mean(0, keepdims=True) if options.center else jnp.zeros_like(total[:1])
    centred = total - mean if options.center else total
    inverse = jax.lax.rsqrt(jnp.square(centred).mean(0, keepdims=True) + options.eps)
    y = rounded(centred * inverse, options.round_to)
    if weight is not None:
        y *= weight.astype(y.dtype)[:, None] + options.weight_offset
    if bias is not None:
        y += bias.astype(y.dtype)[:, None]
    return y * options.out_scale, jnp.stack([mean[0], inverse[0]], -1)


def _twin(
    x: jax.Array,
    residual: jax.Array | None,
    weight: jax.Array | None,
    bias: jax.Array | None,
    *,
    options: Options,
    y_dtype: np.dtype[Any],
    with_sum: bool,
    with_statistics: bool,
) -> list[jax.Array | None]:
    sum_dtype = x.dtype if residual is None else residual.dtype
    total = scaled_sum(x, residual, options.x_scale, options.residual_scale)
    if residual is not None or options.x_scale != 1:
        total = rounded(total, sum_dtype)
    y, statistics = normalise(total, weight, bias, options)
    return [
        y.astype(y_dtype),
        total.astype(sum_dtype) if with_sum else None,
        statistics if with_statistics else None,
    ]


def _results(
    x: Core,
    residual: Core | None,
    *_: Core | None,
    options: Options,
    y_dtype: np.dtype[Any],
    with_sum: bool,
    with_statistics: bool,
) -> list[Core | None]:
    return [
        Core(x.shape, y_dtype),
        (residual or x) if with_sum else None,
        Core((x.shape[1], 2), arithmetic_dtype(x.dtype)) if with_statistics else None,
    ]


forward = Kernel(
    name="norm",
    twin=_twin,
    core_ranks=(2, 2, 1, 1),
    shared=(2, 3),
    results=_results,
    attributes=lambda options, **_: options.attributes(),
)
