"""Turns a kernel's description into a JAX primitive.

Every operand is `[batch..., core...]`. A kernel is described for one batch element, and this
module supplies the rest: abstract evaluation, lowering, `vmap` and derivatives.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from jaxkern._core import native, partition
from jaxkern._core.call import Call, Core, Groups, given, restore

__all__ = ["Core", "Groups", "Kernel", "kernels_disabled", "reference_of"]

_P = ParamSpec("_P")
_T = TypeVar("_T")

# While true, kernels trace as their references. It is part of jit's cache key.
kernels_disabled = jax.make_user_context(False)


def reference_of(op: Callable[_P, _T]) -> Callable[_P, _T]:
    """`op`, with its signature and checks, in plain JAX."""

    @functools.wraps(op)
    def reference(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        with kernels_disabled(True):
            return op(*args, **kwargs)

    reference.__module__ = "jaxkern.reference"
    return reference


@dataclasses.dataclass(frozen=True, kw_only=True)
class Kernel:
    """A native kernel and its reference. Call it with its operands and static, hashable parameters.

    An optional operand or result is None in Python and an empty buffer in the handler. Calls with
    an empty operand go to the reference, so the handler never sees one.

    Attributes:
        name: The custom call is `jaxkern_<name>`.
        reference: `(*operands, **params)` to a sequence of results, for one batch element. It is
            the lowering where no kernel applies, and the source of derivatives.
        core_ranks: How many trailing axes of each operand are not batch axes, or a function of
            the parameters that says so.
        results: `(*operand cores, **params)` to the cores of the results.
        shared: Operands whose batch axes may be only a prefix of the call's, or none. `vmap` does
            not copy these. The others all have the whole batch shape.
        gathered: Operands that are gathered if a mesh splits their cores. If it splits the core
            of any other, the reference runs.
        in_place: For an operand, the result that takes over its buffer. The handler must still
            copy when the two pointers differ.
        workspace: Like `results`, for scratch memory that the handler gets as further results.
        attributes: `(**params)` to the handler's attributes. Floats arrive as `double` and
            integers as `int64_t`.
        summed: Results that are sums over the last batch axes, as many as the parameter
            `summed_rank` says. The reference gives one unrounded term. `workspace` is then for one
            group. It and `attributes` get the keyword `groups`.
        saved: Operands that only spare the reference some work. Derivatives pass None for them.
        jvp: `(operands, tangents, **params)` to the results and their tangents, in place of the
            reference's. A tangent of zero is None.
        transpose: `(cotangents, *operands, **params)` to the operands' cotangents. It makes this
            a linear map, which has no handler and always lowers to its reference.
        on_mesh: `(device count, batch shape, *operands, **params)` to the results, for the whole
            batch. It is the lowering on several devices, for a kernel that can split its cores.
    """

    name: str
    reference: Callable[..., Sequence[jax.Array | None]]
    core_ranks: Sequence[int] | Callable[..., Sequence[int]]
    results: Callable[..., Sequence[Core | None]]
    shared: Collection[int] = ()
    gathered: Collection[int] = ()
    in_place: Mapping[int, int] = dataclasses.field(default_factory=dict)
    workspace: Callable[..., Sequence[Core | None]] = lambda *cores, **params: ()
    attributes: Callable[..., Mapping[str, Any]] = dict
    summed: Collection[int] = ()
    saved: Collection[int] = ()
    jvp: Callable[..., tuple[Sequence[jax.Array | None], Sequence[jax.Array | None]]] | None = None
    transpose: Callable[..., Sequence[jax.Array | None]] | None = None
    on_mesh: Callable[..., list[jax.Array]] | None = None

    def __post_init__(self) -> None:
        if not self.transpose:
            native.require(self.target)
            jax.ffi.register_ffi_target_as_batch_partitionable(self.target)

    @property
    def target(self) -> str:
        return f"jaxkern_{self.name}"

    def __call__(self, *operands: jax.Array | None, **params: Any) -> list[Any]:
        present = tuple(operand is not None for operand in operands)
        call = Call(self, present, tuple(params.items()))
        arrays = partition.align_types(given(operands), call.core_ranks)
        needs_whole_cores = kernels_disabled.value or not self.on_mesh
        if needs_whole_cores and call.splits_a_core(arrays):
            types = _abstract_eval(*map(jax.typeof, arrays), call=call)
            results = partition.leave_to_xla(call.reference, arrays, types)
        elif kernels_disabled.value:
            results = call.reference(*call.gather(arrays))
        else:
            results = self._primitive.bind(*call.gather(arrays), call=call)
        return restore(results, [core is not None for core in call.result_cores(arrays)])

    @functools.cached_property
    def _primitive(self) -> Primitive:
        primitive = Primitive(self.target)
        primitive.multiple_results = True
        # Not jax.jit, which would recurse under disable_jit.
        primitive.def_impl(functools.partial(xla.apply_primitive, primitive))
        primitive.def_abstract_eval(_abstract_eval)
        mlir.register_lowering(primitive, functools.partial(_lower, None))
        if self.transpose:
            ad.primitive_transposes[primitive] = functools.partial(_transpose, self.transpose)
        else:
            for platform in ("cpu", "cuda"):
                mlir.register_lowering(primitive, functools.partial(_lower, platform), platform)
        batching.fancy_primitive_batchers[primitive] = functools.partial(_batch, primitive)
        ad.primitive_jvps[primitive] = (
            functools.partial(_own_jvp, self.jvp)
            if self.jvp
            else functools.partial(_jvp_by_reference, primitive)
        )
        return primitive

    def __hash__(self) -> int:
        return hash(self.name)


def _abstract_eval(*avals: jax.core.ShapedArray, call: Call) -> list[jax.core.ShapedArray]:
    ranks = call.batch_ranks(avals)
    widest = avals[ranks.index(max(ranks))]
    return [
        partition.with_batch_of(widest, max(ranks) - summed * call.summed_rank, *core)
        for core, summed in call.given_results(avals)
    ]


def _lower(platform: str | None, ctx: mlir.LoweringRuleContext, *values: Any, call: Call) -> Any:
    avals: Sequence[Any] = ctx.avals_in
    lengths = [length for aval in avals for length in aval.shape]
    devices = partition.device_count(ctx)
    function: Callable[..., list[jax.Array]]
    if 0 in lengths or platform is None or not native.serves(platform):
        function = call.reference
    elif devices == 1:
        function = call.native
    elif call.kernel.on_mesh:
        batch = call.batch_shape(avals)
        function = functools.partial(call.kernel.on_mesh, devices, batch, **call.params)
    elif any(map(jax.export.is_symbolic_dim, lengths)):
        function = call.reference  # a sharding rule needs sizes
    else:
        function = functools.partial(call.on_shards, devices, partition.has_auto_axes(avals))
    return partition.lower_unsharded(function, ctx, *values)


def _batch(
    primitive: Primitive,
    axis: Any,
    operands: Sequence[jax.Array],
    dims: Sequence[int | None],
    *,
    call: Call,
) -> tuple[list[jax.Array], list[int | None]]:
    if all(dim is None for dim in dims):
        results = primitive.bind(*operands, call=call)
        return results, [None] * len(results)
    batched = [
        operand
        if dim is None and position in call.kernel.shared and operand.ndim == core_rank
        else batching.bdim_at_front(operand, dim, axis.size, axis.explicit_mesh_axis)
        for operand, dim, position, core_rank in zip(
            operands, dims, call.positions, call.core_ranks, strict=True
        )
    ]
    results = primitive.bind(*batched, call=call)
    return results, [0] * len(results)


def _zero_like(array: jax.Array) -> ad.Zero:
    return ad.Zero(jax.typeof(array).to_tangent_aval())


def _nonzero(tangents: Iterable[Any]) -> list[jax.Array | None]:
    return [None if isinstance(tangent, ad.Zero) else tangent for tangent in tangents]


def _own_jvp(
    rule: Callable[..., Any], primals: Sequence[jax.Array], tangents: Sequence[Any], *, call: Call
) -> tuple[list[jax.Array], list[Any]]:
    results, changes = rule(
        restore(primals, call.present), restore(_nonzero(tangents), call.present), **call.params
    )
    return given(results), [
        _zero_like(result) if change is None else change
        for result, change in zip(results, changes, strict=True)
        if result is not None
    ]


def _transpose(
    rule: Callable[..., Any], cotangents: Sequence[Any], *operands: Any, call: Call
) -> list[jax.Array | None]:
    avals = [a.aval if ad.is_undefined_primal(a) else a for a in operands]
    incoming = restore(
        _nonzero(cotangents), [core is not None for core in call.result_cores(avals)]
    )
    results = rule(incoming, *restore(operands, call.present), **call.params)
    return [results[position] for position in call.positions]


def _jvp_by_reference(
    primitive: Primitive, primals: Sequence[jax.Array], tangents: Sequence[Any], *, call: Call
) -> tuple[list[jax.Array], list[Any]]:
    """The results come from the kernel and their tangents from the reference."""
    results = primitive.bind(*primals, call=call)
    moving = {i: tangent for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)}
    is_float = [jnp.issubdtype(result.dtype, jnp.inexact) for result in results]
    zeros = [_zero_like(result) for result in results]
    if not (moving and any(is_float)):
        return results, zeros

    def reference(moved: dict[int, jax.Array]) -> list[jax.Array]:
        operands = (moved.get(i, primal) for i, primal in enumerate(primals))
        return call.reference(*operands, without=call.kernel.saved)

    _, changes = jax.jvp(reference, ({i: primals[i] for i in moving},), (moving,))
    return results, [
        change if differentiable else zero
        for change, zero, differentiable in zip(changes, zeros, is_float, strict=True)
    ]
