"""Whether arrays are close."""

import contextlib
import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxkern import _checks
from jaxkern._primitive import Core, Kernel

_MAX_BROADCAST_RANK = 8  # of the kernel, after it has merged the axes that broadcast alike


def _is_exact(array: jax.Array) -> bool:
    return not jnp.issubdtype(array.dtype, jnp.inexact)


def _comparison_dtype(a: jax.Array, b: jax.Array) -> np.dtype[Any]:
    """f32 or wider, and complex if an operand is."""
    is_complex = jnp.iscomplexobj(a) or jnp.iscomplexobj(b)
    if any(x.dtype.itemsize >= (16 if jnp.iscomplexobj(x) else 8) for x in (a, b)):
        return jnp.dtype(jnp.complex128 if is_complex else jnp.float64)
    return jnp.dtype(jnp.complex64 if is_complex else jnp.float32)


def _integers_equal(a: jax.Array, b: jax.Array) -> jax.Array:
    """Exact for any pair, where promotion would wrap round or go to floats."""
    bits = max(32, 8 * a.dtype.itemsize, 8 * b.dtype.itemsize)
    unsigned = jnp.dtype(f"uint{bits}")
    return (a.astype(unsigned) == b.astype(unsigned)) & ((a < 0) == (b < 0))


def _twin(
    a: jax.Array, b: jax.Array, rtol: jax.Array, atol: jax.Array, *, rank: int, equal_nan: bool
) -> list[jax.Array]:
    if _is_exact(a) and _is_exact(b):
        return [jnp.all(_integers_equal(a, b))]
    dtype = _comparison_dtype(a, b)
    a, b = a.astype(dtype), b.astype(dtype)
    close = ((jnp.abs(a - b) <= atol + rtol * jnp.abs(b)) & jnp.isfinite(b)) | (a == b)
    return [jnp.all(close | (jnp.isnan(a) & jnp.isnan(b)) if equal_nan else close)]


_kernel = Kernel(
    name="allclose",
    twin=_twin,
    core_ranks=lambda rank, equal_nan: (rank, rank, 0, 0),
    shared=(0, 1, 2, 3),
    results=lambda *_, rank, equal_nan: [Core((), jnp.bool_)],
)


def _has_kernel(a: jax.Array, b: jax.Array) -> bool:
    if _is_exact(a):
        typed = a.dtype == b.dtype and a.dtype.kind in "biu"
    else:
        narrow = a.dtype in _checks.LOGIT_DTYPES and b.dtype in _checks.LOGIT_DTYPES
        typed = narrow or a.dtype == b.dtype == jnp.float64
    moving = [(m != 1, n != 1) for m, n in zip(a.shape, b.shape, strict=True) if (m, n) != (1, 1)]
    return typed and len(list(itertools.groupby(moving))) <= _MAX_BROADCAST_RANK


@functools.partial(jax.jit, static_argnums=4, inline=True)
def _arrays_close(
    a: jax.Array, b: jax.Array, rtol: ArrayLike, atol: ArrayLike, equal_nan: bool
) -> jax.Array:
    rank = max(a.ndim, b.ndim)
    a, b = (jnp.expand_dims(x, range(rank - x.ndim)) for x in (a, b))
    real = (
        jnp.float32 if _is_exact(a) and _is_exact(b) else jnp.finfo(_comparison_dtype(a, b)).dtype
    )
    compare = _kernel if _has_kernel(a, b) else _twin
    tolerances = (jnp.asarray(tolerance, real) for tolerance in (rtol, atol))
    (close,) = compare(a, b, *tolerances, rank=rank, equal_nan=equal_nan)
    return close


def _as_host_array(value: Any, other: Any) -> Any:
    """Gives a Python number the dtype that loses nothing beside `other`."""
    if type(value) not in (int, float, complex):
        return value
    dtype = np.dtype(getattr(other, "dtype", type(value)))
    if jnp.issubdtype(dtype, jnp.inexact) and not isinstance(value, complex):
        return np.asarray(value, np.float32 if dtype.itemsize <= 4 else np.float64)
    if (
        isinstance(value, int)
        and dtype.kind in "iu"
        and np.iinfo(dtype).min <= value <= np.iinfo(dtype).max
    ):
        return np.asarray(value, dtype)
    return np.asarray(value)


def _leaves_close(path: str, a: Any, b: Any, rtol: Any, atol: Any, equal_nan: bool) -> jax.Array:
    a, b = _as_host_array(a, b), _as_host_array(b, a)
    # Without x64, JAX would narrow a 64-bit array, and call 2**32 equal to 0.
    dtypes = [x.dtype for x in (a, b) if isinstance(getattr(x, "dtype", None), np.dtype)]
    would_narrow = any(jax.dtypes.canonicalize_dtype(dtype) != dtype for dtype in dtypes)
    with jax.enable_x64(True) if would_narrow else contextlib.nullcontext():
        a, b = _checks.array("allclose", f"a{path}", a), _checks.array("allclose", f"b{path}", b)
        if any(jnp.issubdtype(x.dtype, jax.dtypes.extended) for x in (a, b)):
            raise TypeError(
                f"allclose: a{path} and b{path} must hold numbers, got {a.dtype} and {b.dtype}"
            )
        try:
            jnp.broadcast_shapes(a.shape, b.shape)
        except ValueError as error:
            raise ValueError(
                f"allclose: a{path} and b{path} must have shapes that broadcast, "
                f"got {a.shape} and {b.shape}"
            ) from error
        return _arrays_close(a, b, rtol, atol, equal_nan)


def _check_tolerance(name: str, value: ArrayLike) -> ArrayLike:
    _checks.shape("allclose", name, _checks.real_array("allclose", name, value), ())
    if isinstance(value, jax.Array):
        return value
    if not float(value) >= 0:  # type: ignore[arg-type]
        raise ValueError(f"allclose: {name} must be at least 0, got {value}")
    return float(value)  # type: ignore[arg-type]


def allclose(
    a: Any, b: Any, rtol: ArrayLike = 1e-5, atol: ArrayLike = 1e-8, equal_nan: bool = False
) -> jax.Array:
    """Whether `|a - b| <= atol + rtol * |b|` everywhere, as a scalar bool array.

    Floats follow `numpy.isclose`, evaluated in f32 or wider. Integers and bools compare exactly,
    and an integer against a float as floats. It stops reading soon after a mismatch.

    Args:
        a: An array, or a pytree of arrays. 64-bit NumPy arrays keep their precision without x64.
        b: The same structure. Each leaf broadcasts against its partner, without a copy.
        rtol: A scalar, which may be traced.
        atol: A scalar, which may be traced.
        equal_nan: Whether NaN is close to NaN.
    """
    rtol, atol = _check_tolerance("rtol", rtol), _check_tolerance("atol", atol)
    equal_nan = _checks.static_bool("allclose", "equal_nan", equal_nan)
    a_leaves, a_tree = jax.tree.flatten_with_path(a)
    b_leaves, b_tree = jax.tree.flatten(b)
    if a_tree != b_tree:  # type: ignore[operator]
        raise ValueError(f"allclose: a and b must have one structure, got {a_tree} and {b_tree}")
    results = [
        _leaves_close(jax.tree_util.keystr(path), x, y, rtol, atol, equal_nan)
        for (path, x), y in zip(a_leaves, b_leaves, strict=True)
    ]
    return functools.reduce(jnp.logical_and, results) if results else jnp.array(True)
