"""Lets leaves lie on different devices or meshes, although one program can use only one."""

import contextlib
from collections.abc import Hashable, Iterable
from typing import Any

import jax

from jaxkern._ops.compare.leaves import Leaf, Pair


def _committed_sharding(value: Any) -> Any:
    """None for a value that JAX moves by itself."""
    is_concrete = isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)
    return value.sharding if is_concrete and value.committed else None


def _devices(sharding: Any) -> Hashable:
    """Equal for arrays that one program can take together."""
    if isinstance(sharding, jax.NamedSharding):
        return sharding.mesh
    return None if sharding is None else frozenset(sharding.device_set)


def committed_shardings(values: Iterable[Any]) -> set[Any]:
    return set(map(_committed_sharding, values)) - {None}


def disagree(shardings: set[Any]) -> bool:
    """Whether the shardings and the mesh of `jax.set_mesh` span more than one set of devices."""
    if not shardings:
        return False
    try:
        current = jax.sharding.get_mesh()
    except ValueError:
        return False  # under a transformation, where JAX places the values
    places = set(map(_devices, shardings))
    return len(places if current.empty else places | {current}) > 1


def leave_mesh_if(needed: bool) -> contextlib.AbstractContextManager[Any]:
    return jax.set_mesh(None) if needed else contextlib.nullcontext()


def _anchor(pair: Pair) -> Any:
    """The leaf that stays. It is the one on more devices, which may be too large for fewer."""

    def preference(leaf: Leaf) -> tuple[int, bool]:
        sharding = _committed_sharding(leaf)
        devices = () if sharding is None else sharding.device_set
        return len(devices), any(device.platform != "cpu" for device in devices)

    return max(pair.a, pair.b, key=preference)


def devices_of(pair: Pair) -> Hashable:
    """Where the pair is compared."""
    return _devices(_committed_sharding(_anchor(pair)))


def bring_together(pair: Pair) -> list[Leaf]:
    """The pair's leaves, both on `devices_of(pair)`."""
    anchor = _anchor(pair)

    def moved(leaf: Leaf) -> Leaf:
        sharding = _committed_sharding(leaf)
        if sharding is None or _devices(sharding) == _devices(anchor.sharding):
            return leaf
        if leaf.shape != anchor.shape and isinstance(anchor.sharding, jax.NamedSharding):
            return jax.device_put(leaf, anchor.sharding.update(spec=jax.P()))
        return jax.device_put(leaf, anchor.sharding)

    return [moved(pair.a), moved(pair.b)]
