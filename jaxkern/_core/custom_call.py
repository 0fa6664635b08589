"""Emits an XLA FFI custom call. Unlike `jax.ffi.ffi_call`, it can tell XLA how to split it."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import mlir

_ABSENT = jax.ShapeDtypeStruct((0,), jnp.float32)


@dataclasses.dataclass(frozen=True, kw_only=True)
class CustomCall:
    """A call that is made while lowering. None stands for an empty buffer.

    Attributes:
        partitioned_rank: XLA may split this many leading axes. Every buffer of that rank or more
            must have them, perhaps in multiples; one of lower rank is replicated.
    """

    target: str
    results: tuple[jax.ShapeDtypeStruct | None, ...]
    in_place: tuple[tuple[int, int], ...]
    attributes: tuple[tuple[str, Any], ...]
    partitioned_rank: int

    def __call__(self, *operands: jax.Array | None) -> list[jax.Array | None]:
        # On a GPU, XLA turns a slice before the call, or an update after it, into a pointer into
        # the whole array, even where a result then overlaps an operand. A barrier prevents that.
        buffers = [jnp.zeros_like(_ABSENT) if a is None else a for a in operands]
        overwritten = dict(self.in_place)
        overwritten_dtypes = {buffers[position].dtype for position in overwritten}
        for position, buffer in enumerate(buffers):
            if position not in overwritten and buffer.dtype in overwritten_dtypes:
                buffers[position] = jax.lax.optimization_barrier(buffer)

        read = {(a.shape, a.dtype) for a in operands if a is not None and a.ndim}

        def kept_apart(result: jax.Array) -> jax.Array:
            could_overlap = (result.shape, result.dtype) in read
            return jax.lax.optimization_barrier(result) if could_overlap else result

        results = zip(self.results, _custom_call_p.bind(*buffers, call=self), strict=True)
        return [None if spec is None else kept_apart(result) for spec, result in results]


def _abstract_eval(*_: Any, call: CustomCall) -> list[jax.core.ShapedArray]:
    specs = [_ABSENT if spec is None else spec for spec in call.results]
    return [jax.core.ShapedArray(spec.shape, spec.dtype) for spec in specs]


def _factor_name(index: int) -> str:
    """Shardy's names for the factors of a rule: i to z, then z_1, z_2 and so on."""
    return chr(ord("i") + index) if index < 18 else f"z_{index - 17}"


def _sharding_rule(ctx: mlir.LoweringRuleContext, rank: int) -> str:
    """The leading `rank` axes go together, and every other axis must be whole."""
    avals: list[Any] = [*ctx.avals_in, *ctx.avals_out]
    sizes = [min(aval.shape[axis] for aval in avals if aval.ndim >= rank) for axis in range(rank)]

    def whole_axis(length: int) -> str:
        sizes.append(length)
        return _factor_name(len(sizes) - 1)

    def leading(axis: int, length: int) -> str:
        if length == sizes[axis]:
            return _factor_name(axis)
        return _factor_name(axis) * (sizes[axis] > 1) + whole_axis(length // sizes[axis])

    def factors(aval: Any) -> str:
        shared = rank if aval.ndim >= rank else 0
        axes = [*map(leading, range(shared), aval.shape), *map(whole_axis, aval.shape[shared:])]
        return f"[{','.join(axes)}]"

    operands, results = (",".join(map(factors, side)) for side in (ctx.avals_in, ctx.avals_out))
    named_sizes = ",".join(f"{_factor_name(i)}={size}" for i, size in enumerate(sizes))
    whole = ",".join(map(_factor_name, range(rank, len(sizes))))
    replication = f" need_replication={{{whole}}}" if whole else ""
    return (
        f"#sdy.op_sharding_rule<({operands})->({results}) {{{named_sizes}}}{replication}, custom>"
    )


def _lower(ctx: mlir.LoweringRuleContext, *values: Any, call: CustomCall) -> Any:
    hints = {}
    if rank := call.partitioned_rank:
        # It takes both: the rule propagates shardings, and the attribute splits the call.
        hints = {
            "sdy.sharding_rule": mlir.ir.Attribute.parse(_sharding_rule(ctx, rank)),
            "mhlo.frontend_attributes": mlir.ir_attribute({"num_batch_dims": str(rank)}),
        }
    rule = jax.ffi.ffi_lowering(
        call.target, operand_output_aliases=dict(call.in_place), extra_attributes=hints
    )
    return rule(ctx, *values, **dict(call.attributes))


_custom_call_p = Primitive("jaxkern_custom_call")
_custom_call_p.multiple_results = True
_custom_call_p.def_abstract_eval(_abstract_eval)
mlir.register_lowering(_custom_call_p, _lower)
