"""Makes arrays of two trees' leaves, and checks each pair. Every error names the path."""

import functools
import itertools
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import keystr

from jaxkern._core import checks
from jaxkern._ops.compare import torch_tensors, trees
from jaxkern._ops.compare.tolerances import Tolerances
from jaxkern._ops.compare.trees import KeyPath, Names

Leaf = jax.Array | np.ndarray[Any, Any]
_Number = int | float


class Pair(NamedTuple):
    """Host arrays stay NumPy's: without x64, JAX would narrow them and call 2**32 equal to 0."""

    path: KeyPath
    a: Leaf
    b: Leaf
    shape: tuple[int, ...]  # that they broadcast to


def pair_up(
    names: Names, a: Any, b: Any, tolerances: Tolerances, broadcast: bool = True
) -> tuple[list[Pair], Any]:
    """The pairs, and the structure of `a`. One error lists every missing leaf and wrong shape."""
    leaves, structure, problems = trees.match(names, a, b)
    if not problems:
        leaves, structure = _without_shared_functions(leaves, structure)
    pairs = []
    for path, x, y in leaves:
        try:
            x, y = _as_arrays(names, path, x, y, tolerances)
        except TypeError:
            if problems:
                continue  # it is reported once the structures and shapes agree
            raise
        shape = _common_shape(x.shape, y.shape, broadcast)
        if shape is None:
            wanted = "shapes that broadcast" if broadcast else "one shape"
            problems.append(f"{names.both(path)} must have {wanted}, got {x.shape} and {y.shape}")
        else:
            pairs.append(Pair(path, x, y, shape))
    if problems:
        raise ValueError(f"{names.op}: " + "\n".join(problems))
    return pairs, structure


def _without_shared_functions(
    leaves: list[tuple[KeyPath, Any, Any]], structure: Any
) -> tuple[list[tuple[KeyPath, Any, Any]], Any]:
    """An Equinox model holds its activations as leaves. The structure gets None in their place."""
    is_kept = [not (path and x is y and callable(x)) for path, x, y in leaves]
    if all(is_kept):
        return leaves, structure
    tree = structure.unflatten(kept or None for kept in is_kept)
    return list(itertools.compress(leaves, is_kept)), jax.tree.structure(tree)


def check_indexable(names: Names, pairs: Sequence[Pair]) -> None:
    for pair in pairs:
        if any(isinstance(length, int) and length >= 2**32 for length in pair.shape):
            raise ValueError(
                f"{names.op}: {names.both(pair.path)} must have axes shorter than 2**32, which a "
                f"uint32 can index, got {pair.shape}"
            )


def _common_shape(
    a: tuple[int, ...], b: tuple[int, ...], broadcast: bool
) -> tuple[int, ...] | None:
    if a == b:
        return a
    try:
        return jnp.broadcast_shapes(a, b) if broadcast else None
    except (TypeError, ValueError):
        return None


def _as_arrays(
    names: Names, path: KeyPath, a: Any, b: Any, tolerances: Tolerances
) -> tuple[Leaf, Leaf]:
    a = _array_or_number(names.op, names.a, path, a)
    b = _array_or_number(names.op, names.b, path, b)
    if isinstance(a, _Number):
        a = _number_beside(f"{names.op}: {names.a}{keystr(path)}", a, b, tolerances)
    if isinstance(b, _Number):
        b = _number_beside(f"{names.op}: {names.b}{keystr(path)}", b, a, tolerances)
    if a.dtype == b.dtype and _is_key(a.dtype):
        a, b = (jax.random.key_data(keys) for keys in (a, b))
    if not (_holds_numbers(a.dtype) and _holds_numbers(b.dtype)):
        raise TypeError(
            f"{names.op}: {names.both(path)} must hold numbers, got {a.dtype} and {b.dtype}"
        )
    return a, b


@functools.cache
def _is_key(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jax.dtypes.prng_key)


@functools.cache
def _holds_numbers(dtype: Any) -> bool:
    if dtype in (np.longdouble, np.clongdouble):
        return False
    return jnp.issubdtype(dtype, jnp.number) or dtype == jnp.bool_


def _array_or_number(op: str, name: str, path: KeyPath, value: Any) -> Leaf | _Number:
    """A Python int or float is left as it is, since its dtype depends on its partner."""
    if isinstance(value, jax.Array):
        return value
    if torch_tensors.is_tensor(value):
        try:
            return torch_tensors.to_numpy(value)
        except (TypeError, RuntimeError) as error:
            raise TypeError(
                f"{op}: {name}{keystr(path)} is a torch tensor that cannot be read: {error}"
            ) from error
    if hasattr(value, "__array__") or isinstance(value, complex):
        array = np.asarray(value)
        return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())
    if isinstance(value, _Number):
        return value
    if path and callable(value):
        raise TypeError(
            f"{op}: {name}{keystr(path)} must be an array, or the same function in both trees, got "
            f"{value!r}. `equinox.filter(model, equinox.is_array)` leaves functions out"
        )
    return checks.array(op, f"{name}{keystr(path)}", value)


def _number_beside(
    where: str, number: _Number, partner: Leaf | _Number, tolerances: Tolerances
) -> Leaf:
    """Gives a number its partner's dtype, or f32, where that is harmless. Else it has 64 bits."""
    dtype: Any = np.dtype(float) if isinstance(partner, float) else getattr(partner, "dtype", None)
    if dtype is not None and jnp.issubdtype(dtype, jnp.inexact):
        if isinstance(number, int) and abs(number) > sys.float_info.max:
            raise OverflowError(
                f"{where} must be within the range of f64, got an int of {number.bit_length()} bits"
            )
        is_narrow = dtype.itemsize <= 4 and tolerances.allow_rounding(number)
        return np.asarray(float(number), np.float32 if is_narrow else np.float64)
    if isinstance(number, float):
        return np.asarray(float(number))
    if not -(2**63) <= number < 2**64:
        raise TypeError(
            f"{where} must fit in 64 bits to be compared with integers, got an int of "
            f"{number.bit_length()} bits"
        )
    is_integer = isinstance(dtype, np.dtype) and dtype.kind in "iu"
    if is_integer and np.iinfo(dtype).min <= number <= np.iinfo(dtype).max:
        return np.asarray(number, dtype)
    return np.asarray(number)
