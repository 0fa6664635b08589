"""Emits an XLA FFI custom call. Unlike `jax.ffi.ffi_call`, it can tell XLA how to split it."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxkern._core.sharding.rule import partitioning_attributes
from jaxkern._version import __version__

_ABSENT = jax.ShapeDtypeStruct((0,), jnp.float32)


@dataclasses.dataclass(frozen=True, kw_only=True)
class CustomCall:
    """A call that is made while lowering. None stands for an empty buffer.

    Attributes:
        in_place: Pairs of an operand's position and that of the result which overwrites it.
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


def _lower(ctx: mlir.LoweringRuleContext, *values: Any, call: CustomCall) -> Any:
    hints = partitioning_attributes(ctx, call.partitioned_rank) if call.partitioned_rank else {}
    rule = jax.ffi.ffi_lowering(
        call.target, operand_output_aliases=dict(call.in_place), extra_attributes=hints
    )
    # An export holds the custom call, and the handler refuses one of another version.
    return rule(ctx, *values, **dict(call.attributes), version=__version__)


_custom_call_p = Primitive("jaxkern_custom_call")
_custom_call_p.multiple_results = True
_custom_call_p.def_abstract_eval(_abstract_eval)
mlir.register_lowering(_custom_call_p, _lower)
