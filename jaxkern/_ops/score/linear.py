"""The statistics of `hidden @ weight + bias` for each token, a chunk of tokens at a time.

The backward pass computes each chunk's logits again, so a gradient takes four matrix products.
Each reference here holds all the logits.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jaxkern._core import Core, Kernel, Operand, Result, register
from jaxkern._core.sharding.groups import Grouping
from jaxkern._ops.score import kernels, statistics
from jaxkern._ops.score.chunks import for_each_chunk
from jaxkern._ops.score.kernels import COTANGENTS
from jaxkern._ops.score.layer import Layer
from jaxkern._ops.score.statistics import SKIPPED, Rows, Sums

LAYER_OPERANDS = [
    Operand("hidden", rank=1),
    Operand("weight", rank=2, shared=True),
    Operand("bias", rank=1, shared=True),
    Operand("tokens", rank=0),
]
DIFFERENTIABLE = ("hidden", "weight", "bias")
_OPERANDS = [*LAYER_OPERANDS, Operand("temperature", rank=0)]
_LARGEST = Operand("largest", rank=0)


class Options(NamedTuple):
    soft_cap: float | None
    chunk: int | None
    precision: str | None  # JAX's default for matrix products, as it was while tracing
    may_skip: bool  # whether any token can be SKIPPED


def _all_rows(operands: Mapping[str, Any], options: Options) -> Rows:
    return Layer(operands["weight"], operands["bias"]).rows(operands, options.precision)


def gradient_results(weight_dtype: Any = None) -> list[Result]:
    def result(name: str) -> Result:
        def core(wanted: Sequence[str], **operands: Any) -> Core | None:
            if name not in wanted:
                return None
            dtype = weight_dtype if name == "weight" and weight_dtype else operands[name].dtype
            return Core(operands[name].shape, dtype)

        return Result(f"d{name}", core, sharded_like=name, summed=name != "hidden")

    return [result(name) for name in DIFFERENTIABLE]


def _sums_of_some(operands: Mapping[str, Any], options: Options) -> Any:
    """The sums as a function of a dict of some operands."""
    return lambda changed: _all_rows({**operands, **changed}, options).sums(
        operands["largest"], options.soft_cap
    )


def _backward_reference(
    options: Options, wanted: Sequence[str], summed_rank: int, **operands: Any
) -> list[jax.Array | None]:
    gradients = kernels.pull_back(
        _sums_of_some(operands, options),
        {name: operands[name] for name in wanted},
        [operands[name] for name in COTANGENTS],
    )
    return [gradients.get(name) for name in DIFFERENTIABLE]


def _backward_loop(
    grouping: Grouping,
    weight: jax.Array,
    bias: jax.Array | None,
    options: Options,
    wanted: Sequence[str],
    summed_rank: int,
    **per_token: Any,
) -> list[jax.Array | None]:
    def step(chunk: dict[str, Any], layer: Layer) -> Any:
        (dlogits,) = kernels.backward(
            **layer.rows(chunk, options.precision)._asdict(),
            **{name: chunk[name] for name in ("largest", *COTANGENTS)},
            soft_cap=options.soft_cap,
            in_place=True,
        )
        return layer.gradients(chunk["hidden"], dlogits, wanted, options.precision)

    # A loss that masks out some tokens, such as a prompt's, gives them no cotangent.
    cotangents = [per_token[name] for name in COTANGENTS if per_token[name] is not None]
    matters = (jnp.stack(cotangents) != 0).any(0)
    per_token["tokens"] = jnp.where(matters, per_token["tokens"], SKIPPED)
    # A chunk's logits may take as much memory as the f32 sum of the weight's gradient.
    room = 2 * weight.shape[-2] if "weight" in wanted else 0
    dhidden, dlayer = for_each_chunk(
        step, grouping, options.chunk, per_token, Layer(weight, bias), may_skip=True, room=room
    )
    return [dhidden, dlayer.weight, dlayer.bias]


_backward = register(
    Kernel(
        name="linear_score_backward",
        operands=[*_OPERANDS, _LARGEST, *(Operand(name, rank=0) for name in COTANGENTS)],
        results=gradient_results(),
        reference=_backward_reference,
        loop=_backward_loop,
    )
)


def _tangent_reference(options: Options, **operands: Any) -> Sums:
    tangents = {n: operands[f"d{n}"] for n in DIFFERENTIABLE if operands[f"d{n}"] is not None}
    primals = {name: operands[name] for name in tangents}
    return jax.jvp(_sums_of_some(operands, options), (primals,), (tangents,))[1]


def _tangent_loop(
    grouping: Grouping,
    weight: jax.Array,
    bias: jax.Array | None,
    dweight: jax.Array | None,
    dbias: jax.Array | None,
    options: Options,
    **per_token: Any,
) -> Sums:
    def step(chunk: dict[str, Any], layer: Layer, dlayer: Layer) -> Any:
        if layer.axes != "hv":
            layer, dlayer = layer.transposed(), dlayer.transposed()
        parameters = {"weight": layer.weight, "bias": layer.bias}
        changes = {"dweight": dlayer.weight, "dbias": dlayer.bias}
        return _tangent_reference(options, **chunk, **parameters, **changes), None

    layers = Layer(weight, bias), Layer(dweight, dbias)
    return for_each_chunk(
        step, grouping, options.chunk, per_token, *layers, may_skip=options.may_skip
    )[0]


def _transpose(
    cotangents: Sequence[jax.Array | None], options: Options, **operands: Any
) -> dict[str, jax.Array]:
    tangents = {name: operands.pop(f"d{name}") for name in DIFFERENTIABLE}
    types = {name: t.aval for name, t in tangents.items() if ad.is_undefined_primal(t)}
    # vmap can give the parameters different numbers of batch axes. The sums keep the most.
    core_ranks = {"weight": 2, "bias": 1}
    kept_rank = max(
        array.ndim - rank
        for name, rank in core_ranks.items()
        for array in (operands[name], types.get(name))
        if array is not None
    )
    gradients = _backward(
        **operands,
        **dict(zip(COTANGENTS, cotangents, strict=True)),
        options=options,
        wanted=tuple(types),
        summed_rank=operands["tokens"].ndim - kept_rank,
    )
    return {
        f"d{name}": gradient.sum(range(types[name].ndim - core_ranks[name], kept_rank))
        if name in core_ranks
        else gradient
        for name, gradient in zip(DIFFERENTIABLE, gradients, strict=True)
        if name in types
    }


_tangent = register(
    Kernel(
        name="linear_score_tangent",
        operands=[
            *_OPERANDS,
            _LARGEST,
            Operand("dhidden", rank=1),
            Operand("dweight", rank=2, shared=True),
            Operand("dbias", rank=1, shared=True),
        ],
        results=kernels.numbers(*COTANGENTS),
        reference=_tangent_reference,
        transpose=_transpose,
        loop=_tangent_loop,
    )
)


def _second_moment_reference(options: Options, **operands: Any) -> list[jax.Array]:
    return [_all_rows(operands, options).second_moment(operands["largest"], options.soft_cap)]


def _second_moment_loop(
    grouping: Grouping,
    weight: jax.Array,
    bias: jax.Array | None,
    options: Options,
    **per_token: Any,
) -> list[jax.Array]:
    def step(chunk: dict[str, Any], layer: Layer) -> Any:
        rows = layer.rows(chunk, options.precision)
        return [rows.second_moment(chunk["largest"], options.soft_cap)], None

    return for_each_chunk(
        step, grouping, options.chunk, per_token, Layer(weight, bias), may_skip=False
    )[0]


_second_moment = register(
    Kernel(
        name="linear_second_moment",
        operands=[*_OPERANDS, _LARGEST],
        results=kernels.numbers("second_moment"),
        reference=_second_moment_reference,
        loop=_second_moment_loop,
    )
)


def reference(options: Options, **operands: Any) -> list[jax.Array]:
    rows = _all_rows(operands, options)
    largest = rows.largest(options.soft_cap)
    return [largest, *rows.sums(largest, options.soft_cap)]


def loop(
    grouping: Grouping,
    weight: jax.Array,
    bias: jax.Array | None,
    options: Options,
    **per_token: Any,
) -> list[jax.Array]:
    def step(chunk: dict[str, Any], layer: Layer) -> Any:
        rows = layer.rows(chunk, options.precision)
        return kernels.forward(**rows._asdict(), soft_cap=options.soft_cap), None

    (largest, exp_sum, *others), _ = for_each_chunk(
        step, grouping, options.chunk, per_token, Layer(weight, bias), may_skip=options.may_skip
    )
    return [largest, jnp.where(per_token["tokens"] == SKIPPED, 1, exp_sum), *others]


def _jvp(
    operands: Mapping[str, Any], tangents: Mapping[str, jax.Array | None], options: Options
) -> tuple[list[jax.Array], list[jax.Array | None]]:
    largest, *sums = forward(**operands, options=options)
    changes = Sums(None, None, None, None)
    if any(tangents[name] is not None for name in DIFFERENTIABLE):
        named = {f"d{name}": tangents[name] for name in DIFFERENTIABLE}
        changes = Sums(*_tangent(**operands, largest=largest, **named, options=options))
    if (dtemperature := tangents["temperature"]) is not None:
        (second_moment,) = _second_moment(**operands, largest=largest, options=options)
        changes = statistics.with_temperature_tangent(
            changes, Sums(*sums), second_moment, dtemperature / operands["temperature"]
        )
    return [largest, *sums], [None, *changes]


forward = register(
    Kernel(
        name="linear_score",
        operands=_OPERANDS,
        results=kernels.STATISTICS,
        reference=reference,
        jvp=_jvp,
        loop=loop,
    )
)
