"""The kernels over logits that exist: the statistics, their gradient, and both at once."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxkern._core import Core, Kernel, Operand, Result, register
from jaxkern._ops.score import parts, statistics
from jaxkern._ops.score.scores import Loss
from jaxkern._ops.score.statistics import Rows, Sums

_ROWS = [
    Operand("logits", rank=1),
    Operand("bias", rank=1, shared=True, gathered=True),
    Operand("bitmask", rank=1, gathered=True),
    Operand("tokens", rank=0),
    Operand("temperature", rank=0),
]
COTANGENTS = [f"d{name}" for name in Sums._fields]


def numbers(*names: str) -> list[Result]:
    return [Result(name, lambda **_: Core((), jnp.float32)) for name in names]


STATISTICS = numbers("largest", *Sums._fields)


def _rows(operands: Mapping[str, Any]) -> Rows:
    return Rows._make(map(operands.get, Rows._fields))


def _attributes(soft_cap: float | None, **_: Any) -> dict[str, float]:
    return {"soft_cap": soft_cap or 0.0}


def pull_back(sums_of: Callable[..., Sums], at: Any, cotangents: Sequence[Any]) -> Any:
    """The gradient of `sums_of(at)`. A cotangent of None is zero."""

    def used(at: Any) -> list[jax.Array | None]:
        return [None if c is None else s for s, c in zip(sums_of(at), cotangents, strict=True)]

    return jax.vjp(used, at)[1](list(cotangents))[0]


def _backward_reference(
    largest: jax.Array, soft_cap: float | None, **operands: Any
) -> list[jax.Array]:
    rows = _rows(operands)

    def sums_of(logits: jax.Array) -> Sums:
        return rows._replace(logits=logits).sums(largest, soft_cap)

    return [pull_back(sums_of, rows.logits, [operands[name] for name in COTANGENTS])]


def _backward_in_parts(
    kernel: Callable[..., Any], count: int, soft_cap: float | None, in_place: bool, **operands: Any
) -> list[jax.Array]:
    (dlogits,) = kernel(
        **parts.divide(_rows(operands), count)._asdict(),
        **{name: parts.for_each_part(operands[name], count) for name in ("largest", *COTANGENTS)},
        soft_cap=soft_cap,
        in_place=in_place,
    )
    return [dlogits.reshape(operands["logits"].shape)]


backward = register(
    Kernel(
        name="score_backward",
        operands=[*_ROWS, *(Operand(name, rank=0) for name in ("largest", *COTANGENTS))],
        results=[
            Result(
                "dlogits",
                lambda logits, **_: logits,
                # XLA would first copy logits that are still in use, such as an argument's.
                overwrites=lambda in_place, **_: "logits" if in_place else None,
                sharded_like="logits",
            )
        ],
        reference=_backward_reference,
        attributes=_attributes,
        in_parts=_backward_in_parts,
    )
)


def _tangent_reference(
    largest: jax.Array, dlogits: jax.Array, soft_cap: float | None, **operands: Any
) -> Sums:
    rows = _rows(operands)

    def sums_of(logits: jax.Array) -> Sums:
        return rows._replace(logits=logits).sums(largest, soft_cap)

    return jax.jvp(sums_of, (rows.logits,), (dlogits,))[1]


def _transpose(
    cotangents: Sequence[jax.Array | None], dlogits: Any, **others: Any
) -> dict[str, jax.Array]:
    (gradient,) = backward(
        **others, **dict(zip(COTANGENTS, cotangents, strict=True)), in_place=False
    )
    return {"dlogits": gradient}


_tangent = register(
    Kernel(
        name="score_tangent",
        operands=[*_ROWS, Operand("largest", rank=0), Operand("dlogits", rank=1)],
        results=numbers(*COTANGENTS),
        reference=_tangent_reference,
        transpose=_transpose,
    )
)


def _reference(soft_cap: float | None, **operands: Any) -> list[jax.Array]:
    rows = _rows(operands)
    largest = rows.largest(soft_cap)
    return [largest, *rows.sums(largest, soft_cap)]


def _in_parts(
    kernel: Callable[..., Any], count: int, soft_cap: float | None, **operands: Any
) -> list[jax.Array]:
    rows = _rows(operands)
    largest, *sums = kernel(**parts.divide(rows, count)._asdict(), soft_cap=soft_cap)
    return jax.tree.leaves(statistics.merge(largest, Sums(*sums), rows))


def _jvp(
    operands: Mapping[str, Any], tangents: Mapping[str, jax.Array | None], soft_cap: float | None
) -> tuple[list[jax.Array], list[jax.Array | None]]:
    """The bias gets no tangent here: only the loops pass one, and they are not differentiated."""
    # Without the barrier, XLA could compute the logits again for plain JAX, and round them
    # differently.
    rows = _rows(operands)._replace(logits=jax.lax.optimization_barrier(operands["logits"]))
    largest, *sums = forward(**rows._asdict(), soft_cap=soft_cap)
    changes = Sums(None, None, None, None)
    if tangents["logits"] is not None:
        changes = Sums(
            *_tangent(
                **rows._asdict(), largest=largest, dlogits=tangents["logits"], soft_cap=soft_cap
            )
        )
    if (dtemperature := tangents["temperature"]) is not None:
        changes = statistics.with_temperature_tangent(
            changes,
            Sums(*sums),
            rows.second_moment(largest, soft_cap),
            dtemperature / operands["temperature"],
        )
    return [largest, *sums], [None, *changes]


forward = register(
    Kernel(
        name="score",
        operands=_ROWS,
        results=STATISTICS,
        reference=_reference,
        attributes=_attributes,
        jvp=_jvp,
        in_parts=_in_parts,
    )
)


def _in_two_passes(
    first: Callable[..., Any],
    second: Callable[..., Any],
    token_weights: jax.Array,
    soft_cap: float | None,
    loss: Loss,
    **operands: Any,
) -> list[jax.Array | None]:
    rows = _rows(operands)
    largest, *sums = first(**rows._asdict(), soft_cap=soft_cap)
    cotangents = loss.cotangents(largest, Sums(*sums), rows.logits.shape[-1], token_weights)
    (dlogits,) = second(
        **rows._asdict(),
        largest=largest,
        **dict(zip(COTANGENTS, cotangents._replace(moment=None), strict=True)),
        soft_cap=soft_cap,
        in_place=True,
    )
    return [largest, *Sums(*sums)._replace(moment=None), dlogits]


cross_entropy = register(
    Kernel(
        name="cross_entropy",
        operands=[
            Operand("logits", rank=1),
            Operand("bias", rank=1, shared=True, gathered=True),
            Operand("tokens", rank=0),
            Operand("token_weights", rank=0),
        ],
        results=[
            *numbers("largest", "exp_sum"),
            Result("moment", lambda **_: None),  # no loss needs it
            *numbers("shifted_sum", "chosen"),
            Result("dlogits", lambda logits, **_: logits, overwrites="logits"),
        ],
        reference=lambda **operands: _in_two_passes(_reference, _backward_reference, **operands),
        attributes=lambda loss, **others: _attributes(**others) | loss._asdict(),
        in_parts=lambda _, __, **operands: _in_two_passes(forward, backward, **operands),
    )
)
"""The statistics, and in place of the logits, the gradient of their weighted cross-entropy."""
