"""The weighted sum of the cross-entropies of `hidden @ weight + bias`.

The cotangent of a sum is one number, which can be applied afterwards. So the JVP finds the whole
gradient as it finds the loss, and no logit is computed twice: three matrix products in all.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxkern._core import Core, Kernel, Operand, Result, register
from jaxkern._core.sharding.groups import Grouping
from jaxkern._ops.score import kernels, linear
from jaxkern._ops.score.chunks import for_each_chunk
from jaxkern._ops.score.layer import Layer
from jaxkern._ops.score.linear import DIFFERENTIABLE, Options
from jaxkern._ops.score.scores import Loss, without_weightless
from jaxkern._ops.score.statistics import Sums

_OPERANDS = [*linear.LAYER_OPERANDS, Operand("token_weights", rank=0)]
_TOTAL = Result("total", lambda **_: Core((), jnp.float32), summed=True)


def _losses(statistics: Sequence[jax.Array], weight: jax.Array, loss: Loss) -> jax.Array:
    largest, *sums = statistics[:5]
    return loss.of(largest, Sums(*sums), weight.shape[-1])


def _weighted(losses: jax.Array, token_weights: jax.Array) -> jax.Array:
    """A token of no weight adds nothing, even if its loss is infinite."""
    return jnp.where((token_weights == 0) & ~jnp.isfinite(losses), 0, losses) * token_weights


def _total_and_losses(options: Options, loss: Loss, **operands: Any) -> tuple[jax.Array, jax.Array]:
    losses = _losses(linear.reference(options, **operands), operands["weight"], loss)
    return _weighted(losses, operands["token_weights"]).sum(), losses


def _gradient_reference(wanted: Sequence[str], **arguments: Any) -> list[jax.Array | None]:
    at = {name: arguments[name] for name in DIFFERENTIABLE if name in wanted}
    (total, losses), gradients = jax.value_and_grad(
        lambda changed: _total_and_losses(**arguments | changed), has_aux=True
    )(at)
    if "weight" in wanted:
        gradients["weight"] = gradients["weight"].astype(jnp.float32)
    dweights = losses if "token_weights" in wanted else None
    return [total, *map(gradients.get, DIFFERENTIABLE), dweights]


def _gradient_loop(
    grouping: Grouping,
    weight: jax.Array,
    bias: jax.Array | None,
    options: Options,
    loss: Loss,
    wanted: Sequence[str],
    summed_rank: int,
    **per_token: Any,
) -> list[jax.Array | None]:
    def step(chunk: dict[str, Any], layer: Layer) -> Any:
        rows = layer.rows(chunk, options.precision)
        *statistics, dlogits = kernels.cross_entropy(
            logits=rows.logits,
            bias=rows.bias,
            tokens=rows.tokens,
            token_weights=chunk["token_weights"],
            soft_cap=options.soft_cap,
            loss=loss,
        )
        dhidden, dlayer = layer.gradients(chunk["hidden"], dlogits, wanted, options.precision)
        return (_losses(statistics, weight, loss), dhidden), dlayer

    token_weights = per_token["token_weights"]
    if "token_weights" not in wanted:
        per_token["tokens"] = without_weightless(per_token["tokens"], token_weights)
    # Logits that are no larger than the weight can borrow the memory of its final gradient.
    room = weight.shape[-2] if "weight" in wanted else 0
    layer = Layer(weight, bias)
    (losses, dhidden), dlayer = for_each_chunk(
        step, grouping, options.chunk, per_token, layer, may_skip=options.may_skip, room=room
    )
    dweights = losses if "token_weights" in wanted else None
    return [_weighted(losses, token_weights).sum(-1), dhidden, dlayer.weight, dlayer.bias, dweights]


_gradient = register(
    Kernel(
        name="linear_cross_entropy_gradient",
        operands=_OPERANDS,
        results=[
            _TOTAL,
            *linear.gradient_results(weight_dtype=jnp.float32),
            Result(
                "dtoken_weights",
                lambda token_weights, wanted, **_: (
                    token_weights if "token_weights" in wanted else None
                ),
            ),
        ],
        reference=_gradient_reference,
        loop=_gradient_loop,
    )
)


def by_token(
    token_weights: jax.Array, options: Options, loss: Loss, summed_rank: int, **operands: Any
) -> jax.Array:
    """The same sum, with a gradient that computes the logits again."""
    statistics = linear.forward(**operands, temperature=None, options=options)
    losses = _losses(statistics, operands["weight"], loss)
    return _weighted(losses, token_weights).sum(range(-summed_rank, 0))


def _jvp(
    operands: Mapping[str, Any], tangents: Mapping[str, jax.Array | None], **params: Any
) -> tuple[list[jax.Array], list[jax.Array]]:
    changes = {name: tangent for name, tangent in tangents.items() if tangent is not None}
    kept_rank = operands["tokens"].ndim - params["summed_rank"]
    if "weight" in changes and operands["weight"].ndim - 2 < kept_rank:
        # Under vmap each sum has its own cotangent, and would need its own gradient of the weight.
        at = {name: operands[name] for name in changes}
        total, change = jax.jvp(
            lambda changed: by_token(**{**operands, **changed}, **params), (at,), (changes,)
        )
        return [total], [change]

    total, *gradients = _gradient(**operands, **params, wanted=tuple(changes))

    def along(name: str, gradient: jax.Array) -> jax.Array:
        change = changes[name].astype(jnp.float32)
        if missing := gradient.ndim - change.ndim:  # it is shared by the last batch axes
            change = jnp.expand_dims(change, range(kept_rank - missing, kept_rank))
        return (gradient.astype(jnp.float32) * change).sum(range(kept_rank, gradient.ndim))

    named = zip((*DIFFERENTIABLE, "token_weights"), gradients, strict=True)
    first, *others = (along(name, gradient) for name, gradient in named if name in changes)
    return [total], [sum(others, first)]


def _loop(
    grouping: Grouping, token_weights: jax.Array, loss: Loss, summed_rank: int, **others: Any
) -> list[jax.Array]:
    others["tokens"] = without_weightless(others["tokens"], token_weights)
    losses = _losses(linear.loop(grouping, **others), others["weight"], loss)
    return [_weighted(losses, token_weights).sum(-1)]


total = register(
    Kernel(
        name="linear_cross_entropy",
        operands=_OPERANDS,
        results=[_TOTAL],
        reference=lambda **arguments: _total_and_losses(**arguments)[:1],
        jvp=_jvp,
        loop=_loop,
    )
)
