"""Pairs the leaves of two trees, and checks them. Each error names the path."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import keystr

from jaxkern._core import checks

KeyPath = tuple[Any, ...]
Leaf = jax.Array | np.ndarray[Any, Any]


class Names(NamedTuple):
    """Of the op and its two arguments."""

    op: str
    a: str = "a"
    b: str = "b"

    def both(self, path: KeyPath) -> str:
        return f"{self.op}: {self.a}{keystr(path)} and {self.b}{keystr(path)}"


class Pair(NamedTuple):
    """Host arrays stay NumPy's: without x64, JAX would narrow them and call 2**32 equal to 0."""

    path: KeyPath
    a: Leaf
    b: Leaf
    shape: tuple[int, ...]  # that they broadcast to


def pair_up(names: Names, a: Any, b: Any, broadcast: bool = True) -> tuple[list[Pair], Any]:
    """The pairs, and the structure that the trees share."""
    a_leaves, a_tree = jax.tree.flatten_with_path(a)
    b_leaves, b_tree = jax.tree.flatten(b)
    if a_tree != b_tree:  # type: ignore[operator]
        raise ValueError(
            f"{names.op}: {names.a} and {names.b} must have one structure, "
            f"but {_first_difference(names, (), a, b)}"
        )
    pairs = [
        _pair(names, path, x, y, broadcast) for (path, x), y in zip(a_leaves, b_leaves, strict=True)
    ]
    return pairs, a_tree


def _children(node: Any) -> tuple[dict[KeyPath, Any], Any]:
    children, tree = jax.tree.flatten_with_path(node, lambda child: child is not node)
    return {path: child for path, child in children if path}, tree


def _first_difference(names: Names, path: KeyPath, a: Any, b: Any) -> str | None:
    (a_children, a_node), (b_children, b_node) = _children(a), _children(b)
    if a_node == b_node:
        differences = (
            _first_difference(names, (*path, *key), child, b_children[key])
            for key, child in a_children.items()
        )
        return next(filter(None, differences), None)
    a_name, b_name = f"{names.a}{keystr(path)}", f"{names.b}{keystr(path)}"
    if type(a) is not type(b):
        a_type, b_type = type(a).__name__, type(b).__name__
        if a_type == b_type:
            a_type, b_type = f"{type(a).__module__}.{a_type}", f"{type(b).__module__}.{b_type}"
        return f"{a_name} is of type {a_type} and {b_name} of type {b_type}"
    unmatched = [
        f"{name}{keystr(key)}"
        for name, own, other in [(a_name, a_children, b_children), (b_name, b_children, a_children)]
        for key in own
        if key not in other
    ]
    if unmatched:
        more = f" and {len(unmatched) - 5} more" if len(unmatched) > 5 else ""
        return f"nothing corresponds to {', '.join(unmatched[:5])}{more}"
    return f"{a_name} is {a_node} and {b_name} is {b_node}"


def _pair(names: Names, path: KeyPath, a: Any, b: Any, broadcast: bool) -> Pair:
    a, b = _as_array(names.op, names.a, path, a, b), _as_array(names.op, names.b, path, b, a)
    if a.dtype == b.dtype and jnp.issubdtype(a.dtype, jax.dtypes.prng_key):
        a, b = (jax.random.key_data(jnp.asarray(keys)) for keys in (a, b))
    if not all(_holds_numbers(x.dtype) for x in (a, b)):
        raise TypeError(f"{names.both(path)} must hold numbers, got {a.dtype} and {b.dtype}")
    if a.shape == b.shape:
        return Pair(path, a, b, a.shape)
    if not broadcast:
        raise ValueError(f"{names.both(path)} must have one shape, got {a.shape} and {b.shape}")
    try:
        return Pair(path, a, b, jnp.broadcast_shapes(a.shape, b.shape))
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{names.both(path)} must have shapes that broadcast, got {a.shape} and {b.shape}"
        ) from error


def _holds_numbers(dtype: Any) -> bool:
    if dtype in (np.longdouble, np.clongdouble):
        return False
    return jnp.issubdtype(dtype, jnp.number) or dtype == jnp.bool_


def _as_array(op: str, name: str, path: KeyPath, value: Any, other: Any) -> Leaf:
    if isinstance(value, jax.Array):
        return value
    if type(value) in (bool, int, float, complex):
        return _number_beside(value, other)
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())
    return checks.array(op, f"{name}{keystr(path)}", value)


def _number_beside(value: complex, other: Any) -> Leaf:
    """Gives a Python number the dtype that loses nothing beside `other`."""
    dtype = getattr(other, "dtype", None)
    if not isinstance(dtype, np.dtype):
        return np.asarray(value)
    if jnp.issubdtype(dtype, jnp.inexact) and not isinstance(value, complex):
        return np.asarray(value, np.float32 if dtype.itemsize <= 4 else np.float64)
    if (
        isinstance(value, int)
        and dtype.kind in "iu"
        and np.iinfo(dtype).min <= value <= np.iinfo(dtype).max
    ):
        return np.asarray(value, dtype)
    return np.asarray(value)
