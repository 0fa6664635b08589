"""Learns how XLA splits an axis, which under Auto mesh axes it decides only after lowering.

XLA partitions a reduction by starting every shard from the initial value. So a sum of zeros that
starts from 1, over a probe that is sharded like the axis, counts the shards. The count folds to a
constant after partitioning, and whatever a `select` on it leaves out is removed, collectives too.

`custom_partitioning` could ask directly, but it puts a pointer in the program, which defeats the
compilation cache and `jax.export`.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.extend.mlir.dialects import sdy
from jax.interpreters import mlir


def count_shards(array: jax.Array, axis: int, devices: int) -> tuple[jax.Array, jax.Array]:
    """`array` unchanged, and the number of shards along `axis`. Use that array, or it counts 1."""
    # Two sums, because only the CPU folds an all-reduce of a scalar. Two terms on each shard,
    # because a sum of one ignores its initial value. Flipped, because Shardy gives each user of a
    # plain constant its own copy.
    probe = opaque(jnp.flip(opaque(jnp.zeros((2, 2, devices), jnp.int32), array), 1))
    row = jax.lax.pad(probe[0, 0], np.int32(0), [(0, array.shape[axis] - devices, 0)])
    never_chosen = jax.lax.broadcast_in_dim(row.astype(array.dtype), array.shape, (axis,))
    return tie(array, never_chosen), jax.lax.reduce(probe, np.int32(1), jax.lax.add, (1, 2))[0]


def tie(array: jax.Array, never_chosen: jax.Array) -> jax.Array:
    """`array`, through an operation by which shardings pass between the two."""
    return jax.lax.select(opaque(jnp.bool_(True), array), array, never_chosen)


def opaque(array: jax.Array, *traced: jax.Array) -> jax.Array:
    """An identity that hides a value and its sharding until XLA has partitioned the program.

    A constant needs any `traced` value beside it, or `ensure_compile_time_eval` would evaluate it.
    """
    return _opaque_p.bind(array, *traced)


def _lower_opaque(ctx: mlir.LoweringRuleContext, value: Any, *_: Any) -> list[Any]:
    if not jax.config.values.get("jax_use_shardy_partitioner", True):
        return [value]
    return [sdy.propagation_barrier(value, sdy.PropagationDirection.BACKWARD)]


_opaque_p = Primitive("jaxkern_opaque")
_opaque_p.def_abstract_eval(lambda aval, *_: aval)
mlir.register_lowering(_opaque_p, _lower_opaque)
