"""Lowers a kernel's `loop`, so that each device loops over its own batch elements.

Say `hidden` is `[8, 512, H]`, and a mesh splits its first axis 4 ways. XLA cannot partition a loop
over the 4,096 tokens. So they are reshaped to 4 *groups* of 1,024, `[4, 1024, H]`, and a step of
the loop takes some tokens of every group. XLA splits the groups' axis, and a device works on one
group. A sum over the tokens is kept for each group, and XLA adds those up once, after the loop.

Under Auto axes the number of shards is not known while lowering. The program then holds a loop for
each way in which the mesh could split the batch, and `shard_count.py` has XLA drop all but one.

The loop takes a `Grouping` first. Each of its operands is `[groups..., elements, core...]`, or
`[groups..., core...]` if it is shared. It returns results of the first form, and sums, unrounded,
of the second.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.interpreters import mlir

from jaxkern._core.call import Call
from jaxkern._core.sharding import lowering
from jaxkern._core.sharding.shard_count import count_shards, one_way

Split = tuple[int, ...]
"""The number of shards along each batch axis that a loop runs over."""


class Grouping(NamedTuple):
    """What a loop is told.

    Attributes:
        shape: The lengths of the axes of groups. `vmap` makes such axes too, if it maps a shared
            operand or a sum. A shared operand may have only the first few.
        platform: "cpu", "cuda", or None for any other.
        transposed: The operands that the program makes by a transpose. XLA folds a transpose into
            a matrix product only if both are inside the loop, and otherwise makes a copy.
    """

    shape: tuple[int, ...]
    platform: str | None
    transposed: frozenset[str]

    def each(self, function: Callable[..., Any], ranks: Any = None) -> Callable[..., Any]:
        """`function(own, shared)`, for all groups at once. Both are trees of arrays. `ranks` is a
        tree that says how many axes of groups each array of `shared` has.
        """
        for axis in reversed(range(len(self.shape))):
            shared_axes = jax.tree.map(lambda rank, axis=axis: 0 if axis < rank else None, ranks)
            function = jax.vmap(function, (0, shared_axes))
        return function


def loop_of(
    call: Call, platform: str | None, ctx: mlir.LoweringRuleContext, values: Sequence[Any]
) -> Callable[..., list[jax.Array]]:
    """The function that the call lowers to."""
    operands = zip(call.operands, values, strict=True)
    transposed = frozenset(operand.name for operand, value in operands if _is_transpose(value))
    devices = lowering.device_count(ctx)
    splits = _possible_splits(call, devices, ctx.avals_in)
    grouping = Grouping((), platform, transposed)
    return functools.partial(_call_for_each_split, call, grouping, splits, devices)


def _is_transpose(value: Any) -> bool:
    source = getattr(value.owner, "operation", None)  # an argument's owner is a block
    if source is not None and source.name == "sdy.sharding_constraint":
        return _is_transpose(source.operands[0])
    return source is not None and source.name == "stablehlo.transpose"


def _call_for_each_split(
    call: Call, grouping: Grouping, splits: Sequence[Split], devices: int, *arrays: jax.Array
) -> list[jax.Array]:
    if len(splits) == 1:
        return _call_in_groups(call, grouping, splits[0], arrays)

    leader, counts = arrays[0], []
    for axis, choices in enumerate(zip(*splits, strict=True), call.outer_rank(arrays)):
        count: jax.Array | int = 1
        if max(choices) > 1:
            leader, count = count_shards(leader, axis, devices)
        counts.append(count)
    # The loops that XLA will drop must not sway the shardings of the rest of the program.
    inputs = [one_way(array, "FORWARD") for array in (leader, *arrays[1:])]
    results = _call_in_groups(call, grouping, splits[0], inputs)  # it serves uneven shards too
    for split in splits[1:]:
        fits = functools.reduce(jnp.logical_and, map(jnp.equal, counts, split))
        in_groups = _call_in_groups(call, grouping, split, inputs)
        results = [jax.lax.select(fits, *pair) for pair in zip(in_groups, results, strict=True)]
    return results


def _possible_splits(call: Call, devices: int, avals: Sequence[Any]) -> list[Split]:
    """The one that splits nothing comes first."""
    axes = slice(call.outer_rank(avals), len(call.batch_shape(avals)))
    lengths, sharding = avals[0].shape[axes], avals[0].sharding
    if devices == 1 or any(jax.export.is_symbolic_dim(n) for aval in avals for n in aval.shape):
        return [(1,) * len(lengths)]
    sizes = sharding.mesh.shape
    if not lowering.has_auto_axes(avals):
        named = map(jax.tree.leaves, tuple(sharding.spec)[axes])
        return [tuple(math.prod(sizes[name] for name in names) for names in named)]

    # Each factor of the device count splits one of the axes, or none.
    factors = [size for name, size in sizes.items() if name not in sharding.mesh.manual_axes]
    splits = {(1,) * len(lengths)}
    for factor in factors or _prime_factors(devices):
        splits |= {
            (*split[:axis], split[axis] * factor, *split[axis + 1 :])
            for split, (axis, length) in itertools.product(splits, enumerate(lengths))
            if length % (split[axis] * factor) == 0
        }
    return sorted(splits)


def _prime_factors(number: int) -> list[int]:
    smallest = next((factor for factor in range(2, number + 1) if number % factor == 0), None)
    return [smallest, *_prime_factors(number // smallest)] if smallest else []


def _call_in_groups(
    call: Call, grouping: Grouping, split: Split, arrays: Sequence[jax.Array]
) -> list[jax.Array]:
    assert call.kernel.loop
    batch, outer_rank = call.batch_shape(arrays), call.outer_rank(arrays)
    outer, inner = batch[:outer_rank], batch[outer_rank:]
    shard = tuple(length // count for length, count in zip(inner, split, strict=True))
    groups = (*outer, *[math.prod(split)] * (math.prod(split) > 1))
    # [B, T] becomes [B's shards, the rest of B, T's shards, the rest of T], and then the shards'
    # axes move to the front.
    rests = range(outer_rank + 1, outer_rank + 2 * len(inner), 2)
    last = range(len(batch), len(batch) + len(inner))

    def grouped(array: jax.Array) -> jax.Array:
        core = array.shape[len(batch) :]
        paired = array.reshape(*outer, *itertools.chain(*zip(split, shard, strict=True)), *core)
        return jnp.moveaxis(paired, rests, last).reshape(*groups, math.prod(shard), *core)

    def ungrouped(array: jax.Array) -> jax.Array:
        core = array.shape[len(groups) + 1 :]
        paired = jnp.moveaxis(array.reshape((*outer, *split, *shard, *core)), last, rests)
        return paired.reshape((*batch, *core))

    operands = call.by_name(
        array if operand.shared else grouped(array)
        for array, operand in zip(arrays, call.operands, strict=True)
    )
    results = call.kernel.loop(grouping._replace(shape=groups), **operands, **call.params)
    return [
        value.sum(range(outer_rank, len(groups))).astype(core.dtype)
        if result.summed
        else ungrouped(value)
        for value, (result, core) in zip(
            jax.tree.leaves(results), call.flat_results(arrays), strict=True
        )
    ]
