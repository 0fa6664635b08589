"""A norm's derivative: a linear map of the tangents, whose transpose is the backward kernel."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad

from jaxkern._core.primitive import Core, Groups, Kernel
from jaxkern._ops.norm.arithmetic import Options, measure, rounded, weighted
from jaxkern._ops.summands import arithmetic_dtype

# How finely a device's rows may be divided to sum the parameters' gradients.
_MIN_VECTORS_IN_A_PART = 4
_MAX_PARTS = 1056  # eight blocks on each of an H100's multiprocessors
_MAX_PARTIAL_SUMS = 2**21


class _Normalised(NamedTuple):
    value: jax.Array
    inverse_deviation: jax.Array
    center: bool

    def jacobian_times(self, vector: jax.Array) -> jax.Array:
        """The Jacobian is symmetric, so this serves tangents and cotangents."""
        along = self.value * (vector * self.value).mean(0, keepdims=True)
        if self.center:
            along += vector.mean(0, keepdims=True)
        return (vector - along) * self.inverse_deviation


def _normalise(total: jax.Array, statistics: jax.Array | None, options: Options) -> _Normalised:
    total = total.astype(arithmetic_dtype(total.dtype))
    mean, inverse = measure(total, options) if statistics is None else statistics.T
    return _Normalised((total - mean[None]) * inverse[None], inverse[None], options.center)


class _Wanted(NamedTuple):
    """The gradients that a backward call writes."""

    x_dtype: np.dtype[Any]
    residual: bool
    weight: bool
    bias: bool
    parameter_dtype: np.dtype[Any]


def _backward_reference(
    total: jax.Array,
    statistics: jax.Array | None,
    weight: jax.Array | None,
    dy: jax.Array,
    dsum: jax.Array | None,
    *,
    options: Options,
    wanted: _Wanted,
    summed_rank: int,
) -> list[jax.Array | None]:
    normalised = _normalise(total, statistics, options)
    scaled = dy.astype(normalised.value.dtype) * options.out_scale
    change = normalised.jacobian_times(weighted(scaled, weight, options))
    if dsum is not None:
        change += dsum.astype(change.dtype)
    return [
        (change * options.x_scale).astype(wanted.x_dtype),
        (change * options.residual_scale).astype(total.dtype) if wanted.residual else None,
        (scaled * rounded(normalised.value, options.round_to)).sum(1) if wanted.weight else None,
        scaled.sum(1) if wanted.bias else None,
    ]


def _backward_results(total: Core, *_: Any, wanted: _Wanted, **params: Any) -> list[Core | None]:
    parameter = Core(total.shape[:1], wanted.parameter_dtype)
    return [
        Core(total.shape, wanted.x_dtype),
        total if wanted.residual else None,
        parameter if wanted.weight else None,
        parameter if wanted.bias else None,
    ]


def _workspace(total: Core, *_: Any, groups: Groups, wanted: _Wanted, **params: Any) -> list[Core]:
    width, inner = total.shape
    parts = -(-groups.size * inner // _MIN_VECTORS_IN_A_PART)
    for limit in (_MAX_PARTS, _MAX_PARTIAL_SUMS // width):
        parts = jax.core.min_dim(parts, limit // groups.number)
    shape = (jax.core.max_dim(parts, 1), 2, width if wanted.weight or wanted.bias else 0)
    return [Core(shape, arithmetic_dtype(total.dtype))]


def _attributes(*, options: Options, groups: Groups, **_: Any) -> dict[str, Any]:
    """The handler checks its shard against `group_rows`, unless that is 0."""
    rows = 0 if jax.export.is_symbolic_dim(groups.size) else groups.size
    return {**options.attributes(), "group_rows": rows}


_backward = Kernel(
    name="norm_backward",
    reference=_backward_reference,
    core_ranks=(2, 2, 1, 2, 2),
    shared=(2,),
    gathered=(1, 2),
    results=_backward_results,
    summed=(2, 3),
    saved=(1,),
    workspace=_workspace,
    attributes=_attributes,
)


def _tangent_reference(
    total: jax.Array,
    statistics: jax.Array | None,
    weight: jax.Array | None,
    dx: jax.Array | None,
    dresidual: jax.Array | None,
    dweight: jax.Array | None,
    dbias: jax.Array | None,
    *,
    options: Options,
    y_dtype: np.dtype[Any],
    with_sum: bool,
) -> list[jax.Array | None]:
    normalised = _normalise(total, statistics, options)
    wide = normalised.value.dtype
    dy = dsum = jnp.zeros_like(normalised.value)
    if dx is not None:
        dsum += dx.astype(wide) * options.x_scale
    if dresidual is not None:
        dsum += dresidual.astype(wide) * options.residual_scale
    if dx is not None or dresidual is not None:
        dy += weighted(normalised.jacobian_times(dsum), weight, options)
    if dweight is not None:
        dy += rounded(normalised.value, options.round_to) * dweight.astype(wide)[:, None]
    if dbias is not None:
        dy += dbias.astype(wide)[:, None]
    return [
        (dy * options.out_scale).astype(y_dtype),
        dsum.astype(total.dtype) if with_sum else None,
    ]


def _transpose(
    cotangents: Sequence[jax.Array | None],
    total: jax.Array,
    statistics: jax.Array,
    weight: jax.Array | None,
    *tangents: Any,
    options: Options,
    **_: Any,
) -> list[jax.Array | None]:
    dy, dsum = cotangents
    types = [t.aval if ad.is_undefined_primal(t) else None for t in tangents]
    wide = arithmetic_dtype(total.dtype)
    # Each summand's gradient is the sum's in some dtype and scale. Equal ones are written once.
    summands = [
        None if aval is None else (aval.dtype, scale)
        for aval, scale in zip(types[:2], (options.x_scale, options.residual_scale), strict=True)
    ]
    written = list(dict.fromkeys(filter(None, summands)))
    if dy is None:
        scaled = [
            (dsum.astype(wide) * summand[1]).astype(summand[0])
            if summand and dsum is not None
            else None
            for summand in summands
        ]
        return [None, None, None, *scaled, None, None]
    if dy.dtype != total.dtype and dy.dtype.itemsize == total.dtype.itemsize:
        dy = dy.astype(wide)  # no kernel has both f16 and bf16

    # vmap can give the parameters different numbers of batch axes. The kernel keeps the most.
    kept_rank = max((a.ndim - 1 for a in (weight, *types[2:]) if a is not None), default=0)
    exact = {(aval.ndim - 1, aval.dtype) for aval in types[2:] if aval is not None}
    parameter_dtype = next((dtype for _, dtype in exact if exact == {(kept_rank, dtype)}), wide)
    x_dtype, x_scale = written[0] if written else (total.dtype, 1.0)
    *changes, dweight, dbias = _backward(
        total,
        statistics,
        weight,
        dy,
        dsum,
        options=options._replace(x_scale=x_scale),
        wanted=_Wanted(
            x_dtype, len(written) == 2, types[2] is not None, types[3] is not None, parameter_dtype
        ),
        summed_rank=total.ndim - 2 - kept_rank,
    )

    def of_parameter(gradient: jax.Array, aval: Any) -> jax.Array:
        extra_axes = tuple(range(aval.ndim - 1, kept_rank))
        return (gradient.sum(extra_axes) if extra_axes else gradient).astype(aval.dtype)

    return [
        *[None] * 3,
        *(changes[written.index(summand)] if summand else None for summand in summands),
        *(
            None if aval is None else of_parameter(gradient, aval)
            for gradient, aval in zip((dweight, dbias), types[2:], strict=True)
        ),
    ]


tangent = Kernel(
    name="norm_tangent",
    reference=_tangent_reference,
    core_ranks=(2, 2, 1, 2, 2, 1, 1),
    shared=(2, 5, 6),
    results=lambda total, *_, options, y_dtype, with_sum: [
        Core(total.shape, y_dtype),
        total if with_sum else None,
    ],
    saved=(1,),
    transpose=_transpose,
)
