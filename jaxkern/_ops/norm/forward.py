"""The forward kernel, its reference and its JVP."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxkern._core.primitive import Core, Kernel
from jaxkern._ops.norm.arithmetic import Options, measure, rounded, weighted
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


def _results(
    x: Core,
    residual: Core | None,
    *_: Any,
    options: Options,
    y_dtype: DTypeLike,
    with_sum: bool,
    with_statistics: bool,
) -> list[Core | None]:
    return [
        Core(x.shape, y_dtype),
        (residual or x) if with_sum else None,
        Core((x.shape[1], 2), arithmetic_dtype(x.dtype)) if with_statistics else None,
    ]


def _jvp(
    operands: Sequence[Any],
    tangents: Sequence[jax.Array | None],
    *,
    options: Options,
    y_dtype: np.dtype[Any],
    with_sum: bool,
    with_statistics: bool,
) -> tuple[list[jax.Array | None], list[jax.Array | None]]:
    """The statistics get no tangent: whatever reads them takes its derivatives from the sum."""
    x, residual, weight, _ = operands
    x_is_the_sum = residual is None and options.x_scale == 1
    y, total, statistics = forward(
        *operands,
        options=options,
        y_dtype=y_dtype,
        with_sum=with_sum or not x_is_the_sum,
        with_statistics=True,
    )
    dy, dsum = tangent(
        x if x_is_the_sum else total,
        statistics,
        weight,
        *tangents,
        options=options,
        y_dtype=y_dtype,
        with_sum=with_sum and any(summand is not None for summand in tangents[:2]),
    )
    results = [y, total if with_sum else None, statistics if with_statistics else None]
    return results, [dy, dsum, None]


forward = Kernel(
    name="norm",
    reference=_reference,
    core_ranks=(2, 2, 1, 1),
    shared=(2, 3),
    gathered=(2, 3),
    results=_results,
    attributes=lambda options, **_: options.attributes(),
    jvp=_jvp,
)
