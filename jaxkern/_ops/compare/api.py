"""`allclose` and `compare`."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxkern._core import checks
from jaxkern._ops.compare import kernels, placement
from jaxkern._ops.compare.groups import call_by_group
from jaxkern._ops.compare.leaves import check_indexable, pair_up
from jaxkern._ops.compare.tolerances import Tolerances
from jaxkern._ops.compare.trees import Names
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


def allclose(
    a: Any, b: Any, rtol: ArrayLike = 1e-5, atol: ArrayLike = 1e-8, equal_nan: bool = False
) -> jax.Array:
    """Whether `|a - b| <= atol + rtol * |b|` everywhere, as a scalar bool array.

    Floats follow `numpy.isclose`, evaluated in f32 or wider. Integers and bools compare exactly,
    and an integer against a float as floats. It stops reading soon after a mismatch.

    Args:
        a: An array, a torch tensor or a number, or a pytree or mapping of them. 64-bit NumPy
            arrays and tensors keep their precision without x64.
        b: Leaves at the same paths. Each broadcasts against its partner, without a copy.
        rtol: A scalar, which may be traced.
        atol: A scalar, which may be traced.
        equal_nan: Whether NaN is close to NaN.
    """
    tolerances = Tolerances.check("allclose", rtol, atol)
    equal_nan = checks.static_bool("allclose", "equal_nan", equal_nan)
    pairs, _ = pair_up(Names("allclose"), a, b, tolerances)
    calls = call_by_group(kernels.allclose, pairs, tolerances, equal_nan)
    closes = [close for _, (close,) in calls]
    if placement.disagree(placement.committed_shardings(closes)):
        return jnp.array(all(closes))
    return functools.reduce(jnp.logical_and, closes) if closes else jnp.array(True)


def compare(
    a: Any, b: Any, rtol: ArrayLike = 1e-5, atol: ArrayLike = 1e-8, equal_nan: bool = False
) -> Any:
    """A `Comparison` in place of each leaf of `a`. The arguments are those of `allclose`.

    The results are measurements: their derivatives are zero.
    """
    names = Names("compare")
    tolerances = Tolerances.check(names.op, rtol, atol)
    equal_nan = checks.static_bool(names.op, "equal_nan", equal_nan)
    pairs, structure = pair_up(names, a, b, tolerances)
    check_indexable(names, pairs)
    found = {
        position: Comparison(*fields)
        for positions, results in call_by_group(kernels.compare, pairs, tolerances, equal_nan)
        for position, fields in zip(positions, results, strict=True)
    }
    return structure.unflatten(found[position] for position in range(len(pairs)))
