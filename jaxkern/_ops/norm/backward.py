"""A norm's derivative: a linear map of the tangents, whose transpose is the backward kernel."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad

from jaxkern._core import Core, Groups, Kernel, Operand, Result, register
from jaxkern._core.precision import cast, rounded
from jaxkern._ops.norm.arithmetic import Options, measure, weighted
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


def _parameter_gradient(name: str, total: Core, wanted: _Wanted, **_: Any) -> Core | None:
    return Core(total.shape[:1], wanted.parameter_dtype) if getattr(wanted, name) else None


def _partial_sums(total: Core, groups: Groups, wanted: _Wanted, **_: Any) -> Core:
    width, inner = total.shape
    parts = -(-groups.size * inner // _MIN_VECTORS_IN_A_PART)
    for limit in (_MAX_PARTS, _MAX_PARTIAL_SUMS // width):
        parts = jax.core.min_dim(parts, limit // groups.number)
    shape = (jax.core.max_dim(parts, 1), 2, width if wanted.weight or wanted.bias else 0)
    return Core(shape, arithmetic_dtype(total.dtype))


def _attributes(*, options: Options, groups: Groups, **_: Any) -> dict[str, Any]:
    """The handler checks its shard against `group_rows`, unless that is 0."""
    rows = 0 if jax.export.is_symbolic_dim(groups.size) else groups.size
    return {**options.attributes(), "group_rows": rows}


_backward = register(
    Kernel(
        name="norm_backward",
        operands=[
            Operand("total", rank=2),
            Operand("statistics", rank=2, gathered=True, saved=True),
            Operand("weight", rank=1, shared=True, gathered=True),
            Operand("dy", rank=2),
            Operand("dsum", rank=2),
        ],
        results=[
            Result("dx", lambda total, wanted, **_: Core(total.shape, wanted.x_dtype)),
            Result("dresidual", lambda total, wanted, **_: total if wanted.residual else None),
            Result("dweight", functools.partial(_parameter_gradient, "weight"), summed=True),
            Result("dbias", functools.partial(_parameter_gradient, "bias"), summed=True),
        ],
        reference=_backward_reference,
        workspace=[Result("partial_sums", _partial_sums)],
        attributes=_attributes,
    )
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
    options: Options,
    **tangents: Any,
) -> dict[str, jax.Array]:
    dy, dsum = cotangents
    types = {name: t.aval for name, t in tangents.items() if ad.is_undefined_primal(t)}
    wide = arithmetic_dtype(total.dtype)
    # Each summand's gradient is the sum's, in some dtype and scale.
    scales = {"dx": options.x_scale, "dresidual": options.residual_scale}
    summands = {name: (types[name].dtype, scale) for name, scale in scales.items() if name in types}
    if dy is None:
        return {
            name: (cast(dsum, wide) * scale).astype(dtype)
            for name, (dtype, scale) in summands.items()
            if dsum is not None
        }
    if dy.dtype != total.dtype and dy.dtype.itemsize == total.dtype.itemsize:
        dy = cast(dy, wide)  # no kernel has both f16 and bf16

    # vmap can give the parameters different numbers of batch axes. The kernel keeps the most.
    parameters = {name: types[name] for name in ("dweight", "dbias") if name in types}
    kept_rank = max((a.ndim - 1 for a in jax.tree.leaves([weight, parameters])), default=0)
    exact = {(aval.ndim - 1, aval.dtype) for aval in parameters.values()}
    parameter_dtype = next((dtype for _, dtype in exact if exact == {(kept_rank, dtype)}), wide)
    written = list(dict.fromkeys(summands.values()))  # equal gradients are written once
    x_dtype, x_scale = written[0] if written else (total.dtype, 1.0)
    *changes, dweight, dbias = _backward(
        total=total,
        statistics=statistics,
        weight=weight,
        dy=dy,
        dsum=dsum,
        options=options._replace(x_scale=x_scale),
        wanted=_Wanted(
            x_dtype, len(written) == 2, "dweight" in types, "dbias" in types, parameter_dtype
        ),
        summed_rank=total.ndim - 2 - kept_rank,
    )

    def of_parameter(gradient: jax.Array, aval: Any) -> jax.Array:
        extra_axes = tuple(range(aval.ndim - 1, kept_rank))
        return (gradient.sum(extra_axes) if extra_axes else gradient).astype(aval.dtype)

    sums = {"dweight": dweight, "dbias": dbias}
    return {
        **{name: changes[written.index(summand)] for name, summand in summands.items()},
        **{name: of_parameter(sums[name], aval) for name, aval in parameters.items()},
    }


tangent = register(
    Kernel(
        name="norm_tangent",
        operands=[
            Operand("total", rank=2),
            Operand("statistics", rank=2, saved=True),
            Operand("weight", rank=1, shared=True),
            Operand("dx", rank=2),
            Operand("dresidual", rank=2),
            Operand("dweight", rank=1, shared=True),
            Operand("dbias", rank=1, shared=True),
        ],
        results=[
            Result("dy", lambda total, y_dtype, **_: Core(total.shape, y_dtype)),
            Result("dsum", lambda total, with_sum, **_: total if with_sum else None),
        ],
        reference=_tangent_reference,
        transpose=_transpose,
    )
)
