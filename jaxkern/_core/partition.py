"""Keeps a kernel on its own shard when the batch axes are spread over devices."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.mlir import lower_with_sharding_in_types
from jax.interpreters import mlir
from jax.typing import DTypeLike

from jaxkern._core.shard_count import count_shards

_T = TypeVar("_T")


def _spec(array: jax.Array) -> tuple[Any, ...]:
    """The Explicit mesh axes that split each axis."""
    return tuple(jax.typeof(array).sharding.spec)


def varying_axes(array: jax.Array) -> frozenset[Any]:
    """The axes of `shard_map` along which `array` differs."""
    return jax.typeof(array).manual_axis_type.varying


def align_types(operands: Sequence[jax.Array], core_ranks: Sequence[int]) -> list[jax.Array]:
    """Gives the operands one sharding of the batch axes and, in `shard_map`, one variance."""
    ranks = [a.ndim - core_rank for a, core_rank in zip(operands, core_ranks, strict=True)]
    split = [(a, rank) for a, rank in zip(operands, ranks, strict=True) if any(_spec(a)[:rank])]
    varying = frozenset().union(*map(varying_axes, operands))
    aligned = []
    for operand, rank in zip(operands, ranks, strict=True):
        if split:
            leader, leader_rank = max(split, key=lambda pair: pair[1])
            batch = (*_spec(leader)[:leader_rank], *[None] * rank)[:rank]
            if batch != _spec(operand)[:rank]:
                spec = jax.P(*batch, *[None] * (operand.ndim - rank))
                operand = jax.reshard(operand, jax.typeof(leader).sharding.update(spec=spec))
        if missing := varying - varying_axes(operand):
            operand = jax.lax.pcast(operand, tuple(missing), to="varying")
        aligned.append(operand)
    return aligned


def splits_core(operand: jax.Array, core_rank: int) -> bool:
    """Whether an Explicit mesh axis splits an axis that the kernel needs whole."""
    return any(_spec(operand)[operand.ndim - core_rank :])


def gather_core(operand: jax.Array, core_rank: int) -> jax.Array:
    if not splits_core(operand, core_rank):
        return operand
    spec = jax.P(*_spec(operand)[: operand.ndim - core_rank], *[None] * core_rank)
    return jax.reshard(operand, jax.typeof(operand).sharding.update(spec=spec))


def leave_to_xla(
    reference: Callable[..., list[jax.Array]],
    operands: Sequence[jax.Array],
    results: Sequence[jax.core.ShapedArray],
) -> list[jax.Array]:
    """Runs `reference` under Auto axes: Explicit ones refuse to sort or scan a split axis."""
    first = jax.typeof(operands[0])
    specs = [(first if aval.shape == first.shape else aval).sharding.spec for aval in results]
    return _under_auto_axes(reference, operands, specs)


def call_with_any_core(function: Callable[..., _T], core_rank: int, *args: Any) -> _T:
    """Calls `function`, under Auto axes if an Explicit one splits a core and so forbids reshapes.

    Its results must be shaped like its first argument.
    """
    if not any(a.ndim == args[0].ndim and splits_core(a, core_rank) for a in jax.tree.leaves(args)):
        return function(*args)
    return _under_auto_axes(function, args, jax.P(*_spec(args[0])))


def _under_auto_axes(function: Callable[..., _T], args: Sequence[Any], out_specs: Any) -> _T:
    mesh = next(jax.typeof(a).sharding.mesh for a in jax.tree.leaves(args) if any(_spec(a)))
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(function, out_sharding=out_specs)(*args)


def with_batch_of(
    aval: jax.core.ShapedArray, batch_rank: int, core_shape: tuple[int, ...], dtype: DTypeLike
) -> jax.core.ShapedArray:
    """The type of a result whose batch axes are those of `aval`, sharded alike."""
    spec = jax.P(*tuple(aval.sharding.spec)[:batch_rank], *[None] * len(core_shape))
    return aval.update(
        shape=(*aval.shape[:batch_rank], *core_shape),
        dtype=jnp.dtype(dtype),
        weak_type=False,
        sharding=aval.sharding.update(spec=spec),
    )


def device_count(ctx: mlir.LoweringRuleContext) -> int:
    """Over how many devices XLA may spread the operation that is being lowered."""
    context: Any = ctx.module_context.axis_context
    if isinstance(context, mlir.ShardingContext):
        return context.num_devices
    sizes = context.mesh.shape
    return math.prod(size for axis, size in sizes.items() if axis not in context.manual_axes)


def has_auto_axes(avals: Sequence[Any]) -> bool:
    """Whether XLA may shard arrays in ways that their types do not show."""
    meshes = [aval.sharding.mesh for aval in avals if not aval.sharding.mesh.empty]
    return not meshes or any(mesh.auto_axes for mesh in meshes)


def call_on_shards(
    native: Callable[..., list[jax.Array]],
    batch_ranks: Sequence[int],
    slots: tuple[int, ...],
    *operands: jax.Array,
) -> list[jax.Array]:
    """Calls `native` in the form that XLA's partitioner can split.

    It splits the leading axes of every buffer alike, and replicates just the buffers that have
    too few axes. So unit batch axes are added until those are the shared operands. `slots` is the
    batch shape of the buffers that do not have an entry for each batch element.
    """
    rank = len(slots)
    replicated = [a.ndim for a, own in zip(operands, batch_ranks, strict=True) if own == 0]
    split_rank = max(rank, 2, *(ndim + 1 for ndim in replicated))  # an absent buffer has rank 1
    padded_rank = split_rank + 1  # JAX 0.11 gathers buffers that have no other axis
    padded = (*slots, *[1] * (padded_rank - rank))

    def spread(operand: jax.Array, own_rank: int) -> jax.Array:
        expanded = jnp.expand_dims(operand, range(own_rank, padded_rank))
        if own_rank == rank:
            return expanded
        return jnp.broadcast_to(expanded, (*padded, *operand.shape[own_rank:]))

    buffers = [spread(a, own) if own else a for a, own in zip(operands, batch_ranks, strict=True)]
    results = native(*buffers, partitioned_rank=split_rank, slots=padded)
    return [jnp.squeeze(result, range(rank, padded_rank)) for result in results]


def choose_by_sharding(
    kernel: Callable[..., list[jax.Array]],
    reference: Callable[..., list[jax.Array]],
    limits: Sequence[tuple[int, int, int]],
    devices: int,
    *operands: jax.Array,
) -> list[jax.Array]:
    """The kernel's results if XLA's shardings keep to `limits`, or else the reference's.

    A limit is `(operand, axis, n)`: the number of shards along that axis must divide `n`.
    """
    probed, fits = list(operands), jnp.bool_(True)
    for index, axis, limit in limits:
        probed[index], shards = count_shards(probed[index], axis, devices)
        fits &= jax.lax.rem(jnp.int32(limit), shards) == 0
    # Not a cond: XLA keeps one that holds a collective, even if its predicate is constant.
    return list(map(functools.partial(jax.lax.select, fits), kernel(*probed), reference(*operands)))


def lower_unsharded(
    function: Callable[..., Sequence[jax.Array]], ctx: mlir.LoweringRuleContext, *values: Any
) -> list[Any]:
    """Lowers `function`, traced without Explicit shardings, and puts those back on its results."""

    def plain(avals: Sequence[Any]) -> list[jax.core.ShapedArray]:
        return [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in avals]

    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        inner = ctx.replace(avals_in=plain(ctx.avals_in), avals_out=plain(ctx.avals_out))
        results = mlir.lower_fun(function)(inner, *values)
    return [
        lower_with_sharding_in_types(ctx, result, aval)
        for result, aval in zip(results, ctx.avals_out, strict=True)
    ]
