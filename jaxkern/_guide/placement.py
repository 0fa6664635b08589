"""Keeps an updated guide or state on the devices where the old one was.

Under `jax.set_mesh`, JAX puts every result on the mesh. An array's mesh is part of its type, so a
guide that moved there would recompile each function that takes it.
"""

import contextlib
from typing import Any

import jax


def mesh_of(array: Any) -> contextlib.AbstractContextManager[Any]:
    """A context whose mesh is that of `array`, or none if it lies on a single device."""
    if isinstance(array, jax.core.Tracer):
        return contextlib.nullcontext()
    mesh = getattr(getattr(array, "sharding", None), "mesh", None)
    try:
        return jax.set_mesh(mesh)
    except ValueError:  # A traced function closes over `array`, and there the mesh cannot change.
        return contextlib.nullcontext()


def like(old: Any, new: jax.Array) -> jax.Array:
    """`new` with exactly the sharding of `old`. XLA may choose another, or spell it otherwise."""
    if isinstance(new, jax.core.Tracer) or not getattr(old, "committed", False):
        return new
    return jax.device_put(new, old.sharding)
