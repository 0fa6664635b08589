"""The forward kernel, its reference and its JVP."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._core import Core, Kernel, Operand, Result, register
from jaxkern._core.precision import rounded
from jaxkern._ops.norm.arithmetic import Options, measure, weighted
from jaxkern._ops.norm.backward import tangent
from jaxkern._ops.summands import arithmetic_dtype, scaled_sum


def _reference(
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
    mean, inverse = measure(total, options)
    y = weighted(rounded((total - mean[None]) * inverse[None], options.round_to), weight, options)
    if bias is not None:
        y += bias.astype(y.dtype)[:, None]
    return [
        (y * options.out_scale).astype(y_dtype),
        total.astype(sum_dtype) if with_sum else None,
        jnp.stack([mean, inverse], -1) if with_statistics else None,
    ]


def _jvp(
    operands: Mapping[str, Any],
    tangents: Mapping[str, jax.Array | None],
    *,
    options: Options,
    y_dtype: np.dtype[Any],
    with_sum: bool,
    with_statistics: bool,
) -> tuple[list[jax.Array | None], list[jax.Array | None]]:
    """The statistics get no tangent: whatever reads them takes its derivatives from the sum."""
    x_is_the_sum = operands["residual"] is None and options.x_scale == 1
    y, total, statistics = forward(
        **operands,
        options=options,
        y_dtype=y_dtype,
        with_sum=with_sum or not x_is_the_sum,
        with_statistics=True,
    )
    dy, dsum = tangent(
        total=operands["x"] if x_is_the_sum else total,
        statistics=statistics,
        weight=operands["weight"],
        dx=tangents["x"],
        dresidual=tangents["residual"],
        dweight=tangents["weight"],
        dbias=tangents["bias"],
        options=options,
        y_dtype=y_dtype,
        with_sum=with_sum and any(tangents[name] is not None for name in ("x", "residual")),
    )
    results = [y, total if with_sum else None, statistics if with_statistics else None]
    return results, [dy, dsum, None]


def _statistics(x: Core, with_statistics: bool, **_: Any) -> Core | None:
    """Each vector's mean and inverse deviation."""
    return Core((x.shape[1], 2), arithmetic_dtype(x.dtype)) if with_statistics else None


forward = register(
    Kernel(
        name="norm",
        operands=[
            Operand("x", rank=2),
            Operand("residual", rank=2),
            Operand("weight", rank=1, shared=True, gathered=True),
            Operand("bias", rank=1, shared=True, gathered=True),
        ],
        results=[
            Result("y", lambda x, y_dtype, **_: Core(x.shape, y_dtype)),
            Result("sum", lambda x, residual, with_sum, **_: (residual or x) if with_sum else None),
            Result("statistics", _statistics),
        ],
        reference=_reference,
        attributes=lambda options, **_: options.attributes(),
        jvp=_jvp,
    )
)
