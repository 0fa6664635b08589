"""Trace-time checks. Each error names the op, the argument, what came and what was wanted."""

import contextlib
import math
import numbers
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

LOGIT_DTYPES = (jnp.float16, jnp.bfloat16, jnp.float32)
FLOAT_DTYPES = (*LOGIT_DTYPES, jnp.float64)


def _names(dtypes: Sequence[DTypeLike]) -> str:
    return ", ".join(jnp.dtype(option).name for option in dtypes)


def array(op: str, name: str, value: Any, dtypes: Sequence[DTypeLike] = ()) -> jax.Array:
    """`value` as an array, of one of `dtypes` if any are given."""
    try:
        result = jnp.asarray(value)
    except OverflowError as error:
        raise ValueError(f"{op}: {name} holds a number too large for its dtype") from error
    except (TypeError, ValueError) as error:
        raise TypeError(f"{op}: {name} must be an array, got {type(value).__name__}") from error
    if dtypes and result.dtype not in dtypes:
        raise TypeError(f"{op}: {name} must have dtype {_names(dtypes)}, got {result.dtype}")
    return result


def array_of_kind(op: str, name: str, value: Any, kind: type) -> jax.Array:
    """`value` as an array whose dtype is of `kind`, such as `jnp.floating`."""
    result = array(op, name, value)
    if not jnp.issubdtype(result.dtype, kind):
        raise TypeError(
            f"{op}: {name} must have a dtype of kind {kind.__name__}, got {result.dtype}"
        )
    return result


def real_array(op: str, name: str, value: Any) -> jax.Array:
    """Integers from the host become floats, since JAX would wrap them round or refuse them."""

    def as_float(leaf: Any) -> Any:
        if type(leaf) is int and abs(leaf) <= sys.float_info.max:
            return float(leaf)
        is_integer = isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind in "iu"
        return leaf.astype(np.float64) if is_integer else leaf

    result = array(op, name, jax.tree.map(as_float, value))
    if not jnp.isdtype(result.dtype, ("integral", "real floating")):
        raise TypeError(f"{op}: {name} must be a real number, got {result.dtype}")
    return result


def dtype(op: str, name: str, value: Any, dtypes: Sequence[DTypeLike]) -> np.dtype[Any]:
    wanted = _names(dtypes)
    try:
        result = jnp.dtype(value)
    except TypeError as error:
        raise TypeError(f"{op}: {name} must be a dtype ({wanted}), got {value!r}") from error
    if result not in dtypes:
        raise TypeError(f"{op}: {name} must have dtype {wanted}, got {result}")
    return result


def shape(op: str, name: str, value: jax.Array, *shapes: tuple[int, ...]) -> None:
    if value.shape not in shapes:
        wanted = " or ".join(map(str, dict.fromkeys(shapes)))
        raise ValueError(f"{op}: {name} must have shape {wanted}, got {value.shape}")


def min_rank(op: str, name: str, value: jax.Array, rank: int, axes: str) -> None:
    if value.ndim < rank:
        raise ValueError(f"{op}: {name} must have shape {axes}, got {value.shape}")


def is_static(value: Any) -> bool:
    """A JAX array is not, so that it is treated alike inside and outside jit. Nor is a symbolic
    size.
    """
    leaves = jax.tree.leaves(value)
    return not any(isinstance(x, jax.Array) or jax.export.is_symbolic_dim(x) for x in leaves)


def static_values(value: Any) -> np.ndarray[Any, Any] | None:
    return np.asarray(value, np.float64) if is_static(value) else None


def static_float(op: str, name: str, value: Any, minimum: float = -math.inf) -> float:
    """A finite number that is known while tracing."""
    is_concrete_scalar = (
        not isinstance(value, jax.core.Tracer)
        and getattr(value, "shape", None) == ()
        and jnp.isdtype(value.dtype, ("integral", "real floating"))
    )
    if not (isinstance(value, numbers.Real) or is_concrete_scalar):
        raise TypeError(f"{op}: {name} must be a static number, got {value!r}")
    too_large = isinstance(value, int) and abs(value) > sys.float_info.max
    if too_large or not (math.isfinite(value) and value >= minimum):
        bound = f" and at least {minimum}" if minimum > -math.inf else ""
        raise ValueError(f"{op}: {name} must be finite{bound}, got {value}")
    return float(value)


def static_int(op: str, name: str, value: Any, *, allow_bool: bool = True) -> int:
    """An integer that is known while tracing. By default a bool is one, as it is for JAX's axes."""
    if allow_bool or not isinstance(value, bool):
        with contextlib.suppress(TypeError):
            return operator.index(value)
    raise TypeError(f"{op}: {name} must be a static integer, got {value!r}")


def static_bool(op: str, name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{op}: {name} must be a static bool, got {value!r}")
    return bool(value)


def holds(op: str, name: str, wanted: str, got: Any, condition: Callable[[], bool]) -> None:
    """Checks a condition on sizes. For symbolic ones it must follow from their constraints."""
    try:
        if condition():
            return
        advice = ""
    except jax.errors.InconclusiveDimensionOperation:
        advice = ". Make the size static, or give jax.export.symbolic_shape constraints that say so"
    raise ValueError(f"{op}: {name} must {wanted}, got {got}{advice}")


def indices(op: str, name: str, value: Any) -> jax.Array:
    """Integers as int32. Values that do not fit saturate, where a cast would wrap them round."""
    low, high = jnp.iinfo(jnp.int32).min, jnp.iinfo(jnp.int32).max

    def saturate(leaf: Any) -> Any:
        if isinstance(leaf, bool | np.bool_ | str | bytes | bytearray | memoryview):
            raise TypeError(f"{op}: {name} must hold integers, got {type(leaf).__name__}")
        if isinstance(leaf, int | np.integer):  # in a list, a NumPy integer would impose its dtype
            return min(max(int(leaf), low), high)
        if not jnp.issubdtype(getattr(leaf, "dtype", bool), jnp.integer):
            return leaf
        if (limits := jnp.iinfo(leaf.dtype)).max <= high:
            return leaf
        clip = jnp.clip if isinstance(leaf, jax.Array) else np.clip
        return clip(leaf, max(low, limits.min), high).astype(jnp.int32)

    value = jax.tree.map(saturate, list(value) if isinstance(value, range) else value)
    if isinstance(value, list | tuple) and not jax.tree.leaves(value):
        return jnp.zeros(np.shape(value), jnp.int32)  # NumPy would make floats of an empty list
    return array_of_kind(op, name, value, jnp.integer).astype(jnp.int32)
