"""The op's signature and checks, and the dtypes in which the kernels take its arrays."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxkern._core import checks, precision
from jaxkern._core.sharding import explicit
from jaxkern._ops.norm.arithmetic import Options
from jaxkern._ops.norm.layout import check_keywords
from jaxkern._ops.norm_rope.kernels import forward
from jaxkern._ops.summands import Summands, arithmetic_dtype

_OP = "rms_norm_rope"
_MAX_WIDTH = 512  # what a warp holds


def _check_table(name: str, value: ArrayLike, x: jax.Array) -> jax.Array:
    table = checks.array_of_kind(_OP, name, value, jnp.floating)
    checks.min_rank(_OP, name, table, 1, "[..., pairs]")
    wanted = f"have one entry for each rotated pair, so at most half of x's {x.shape[-1]} features"
    got = f"{table.shape}. Of a table that holds each entry twice, pass one copy"
    checks.holds(_OP, name, wanted, got, lambda: 2 * table.shape[-1] <= x.shape[-1])
    lengths = zip(reversed(table.shape[:-1]), reversed(x.shape[:-1]), strict=False)
    if table.ndim > x.ndim or any(own not in (1, length) for own, length in lengths):
        raise ValueError(
            f"{_OP}: {name} must broadcast to {(*x.shape[:-1], table.shape[-1])}, got "
            f"{table.shape}. Give it an axis of length 1 where x has its heads"
        )
    return table


@functools.partial(jax.jit, static_argnames=("options", "interleaved", "out_dtype"), inline=True)
def _normalise_and_rotate(
    x: jax.Array,
    weight: jax.Array | None,
    cos: jax.Array,
    sin: jax.Array,
    options: Options,
    interleaved: bool,
    out_dtype: np.dtype[Any],
) -> jax.Array:
    # A kernel has f64 everywhere or nowhere.
    wide = arithmetic_dtype(x.dtype)
    readable = (wide,) if wide == jnp.float64 else checks.LOGIT_DTYPES
    # In shard_map, the gradient of a weight that the shards share is summed in the weight's dtype.
    if weight is not None and not (
        weight.dtype in readable and explicit.varying_axes(weight) >= explicit.varying_axes(x)
    ):
        weight = precision.cast(weight, wide)
    table_dtype = cos.dtype if cos.dtype == sin.dtype and cos.dtype in readable else wide
    cos, sin = (
        jax.lax.broadcast_to_rank(precision.cast(table, table_dtype), x.ndim)
        for table in jnp.broadcast_arrays(cos, sin)
    )
    (y,) = forward(
        x=x,
        weight=weight,
        cos=cos,
        sin=sin,
        options=options,
        interleaved=interleaved,
        y_dtype=out_dtype if out_dtype in readable else wide,
    )
    return y.astype(out_dtype)


def rms_norm_rope(
    x: ArrayLike,
    weight: ArrayLike | None,
    cos: ArrayLike,
    sin: ArrayLike,
    *,
    interleaved: bool = False,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    out_scale: float = 1.0,
    round_before_weight: bool = False,
    out_dtype: DTypeLike | None = None,
) -> jax.Array:
    """Returns `rms_norm(x, weight)`, with a rotary position embedding applied to it.

    This is the query and key norm of Qwen3, Gemma 3 and Flux. Each pair `(a, b)` of the first `R`
    features becomes `(a * cos - b * sin, b * cos + a * sin)`, and the other features are only
    normalised. The result is rounded once. The keywords that are not listed are `rms_norm`'s.

    Args:
        x: An f16, bf16, f32 or f64 array, whose last axis is a head of at most 512 features.
        weight: `[features]` in any float dtype, or None.
        cos: `[..., R / 2]` in any float dtype, which broadcasts against `x[..., :R / 2]`. For `x`
            of `[batch, tokens, heads, features]`, that may be `[tokens, 1, R / 2]`.
        sin: Like `cos`. If either is differentiated, that part of the derivative is plain JAX.
        interleaved: Pairs feature `2 * i` with `2 * i + 1`, as Flux does. By default feature `i`
            is paired with `i + R / 2`, as in transformers' `rotate_half`.
    """
    x = checks.array(_OP, "x", x, checks.FLOAT_DTYPES)
    checks.min_rank(_OP, "x", x, 1, "[..., features]")
    width = x.shape[-1]
    wanted = f"have 1 to {_MAX_WIDTH} features in its last axis, which is one head"
    checks.holds(_OP, "x", wanted, x.shape, lambda: 1 <= width <= _MAX_WIDTH)
    if weight is not None:
        weight = checks.array_of_kind(_OP, "weight", weight, jnp.floating)
        checks.shape(_OP, "weight", weight, (width,))
        weight = explicit.gather_core(weight, 1)
    cos, sin = _check_table("cos", cos, x), _check_table("sin", sin, x)
    if cos.shape[-1] != sin.shape[-1]:
        raise ValueError(f"{_OP}: sin must have cos's {cos.shape[-1]} pairs, got {sin.shape}")
    options, out_dtype = check_keywords(
        _OP,
        x,
        Summands(x, None, 1.0, 1.0),
        weight,
        center=False,
        eps=eps,
        weight_offset=weight_offset,
        out_scale=out_scale,
        round_before_weight=round_before_weight,
        out_dtype=out_dtype,
    )
    function = functools.partial(
        _normalise_and_rotate,
        options=options,
        interleaved=checks.static_bool(_OP, "interleaved", interleaved),
        out_dtype=out_dtype,
    )
    tables = (explicit.gather_core(table, 1) for table in (cos, sin))
    return explicit.call_with_any_core(function, 1, x, weight, *tables)
