"""`allclose` and `compare`."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxkern._core import checks
from jaxkern._ops.compare import kernels
from jaxkern._ops.compare.groups import Tolerance, call_by_group
from jaxkern._ops.compare.leaves import Names, Pair, pair_up
from jaxkern._serialization import versioned_pickles


@versioned_pickles
class Comparison(NamedTuple):
    """How one array differs from another. An empty one gives zeros.

    The errors are taken over all elements. They are f32, or with x64 f64 if either array has 64
    bits. An infinity that does not match counts as an infinite error, and such a NaN as NaN.

    Attributes:
        mismatches: How many elements are not close, as a uint32 that saturates.
        max_abs_error: The largest `|a - b|`.
        max_rel_error: The largest `|a - b| / |b|`, where 0 / 0 is 0.
        worst_index: A uint32 for each axis: where `|a - b| - (atol + rtol * |b|)` is largest, or
            for integers `|a - b|`. Non-finite mismatches come first, and ties go to the lowest.
    """

    mismatches: jax.Array
    max_abs_error: jax.Array
    max_rel_error: jax.Array
    worst_index: jax.Array


jax.export.register_namedtuple_serialization(Comparison, serialized_name="jaxkern.Comparison")


def check_tolerance(op: str, name: str, value: ArrayLike) -> Tolerance:
    if type(value) is not float:
        checks.shape(op, name, checks.real_array(op, name, value), ())
    if isinstance(value, jax.Array):
        return value
    if not float(value) >= 0:  # type: ignore[arg-type]
        raise ValueError(f"{op}: {name} must be at least 0, got {value}")
    return float(value)  # type: ignore[arg-type]


def _check_settings(
    op: str, rtol: ArrayLike, atol: ArrayLike, equal_nan: bool
) -> tuple[Tolerance, Tolerance, bool]:
    return (
        check_tolerance(op, "rtol", rtol),
        check_tolerance(op, "atol", atol),
        checks.static_bool(op, "equal_nan", equal_nan),
    )


def check_indexable(names: Names, pairs: Sequence[Pair]) -> None:
    for pair in pairs:
        if any(isinstance(length, int) and length >= 2**32 for length in pair.shape):
            raise ValueError(
                f"{names.both(pair.path)} must have axes shorter than 2**32, which a uint32 can "
                f"index, got {pair.shape}"
            )


def _canonical(error: jax.Array) -> jax.Array:
    """Without x64, JAX warns of every use of an f64 array."""
    dtype = jax.dtypes.canonicalize_dtype(error.dtype)
    return error if error.dtype == dtype else jax.lax.convert_element_type(error, dtype)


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
    settings = _check_settings("allclose", rtol, atol, equal_nan)
    pairs, _ = pair_up(Names("allclose"), a, b)
    verdicts = [close for _, (close,) in call_by_group(kernels.allclose, pairs, *settings)]
    return functools.reduce(jnp.logical_and, verdicts) if verdicts else jnp.array(True)


def compare(
    a: Any, b: Any, rtol: ArrayLike = 1e-5, atol: ArrayLike = 1e-8, equal_nan: bool = False
) -> Any:
    """A `Comparison` in place of each leaf. The arguments are those of `allclose`.

    The results are measurements: their derivatives are zero.
    """
    names = Names("compare")
    settings = _check_settings(names.op, rtol, atol, equal_nan)
    pairs, tree = pair_up(names, a, b)
    check_indexable(names, pairs)
    found = {
        position: Comparison(mismatches, _canonical(error), _canonical(relative), index)
        for positions, results in call_by_group(kernels.compare, pairs, *settings)
        for position, (mismatches, error, relative, index) in zip(positions, results, strict=True)
    }
    return tree.unflatten(found[position] for position in range(len(pairs)))
