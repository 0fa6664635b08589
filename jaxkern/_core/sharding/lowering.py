"""What a lowering rule can tell about the mesh, and how it sets Explicit shardings aside."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.mlir import lower_with_sharding_in_types
from jax.interpreters import mlir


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
