"""The rule that tells Shardy, XLA's partitioner, how a custom call may be split."""

from typing import Any

from jax.interpreters import mlir


def partitioning_attributes(ctx: mlir.LoweringRuleContext, rank: int) -> dict[str, Any]:
    """Lets XLA split the first `rank` axes of the custom call that is being lowered."""
    # It takes both: the rule propagates shardings, and the frontend attribute splits the call.
    return {
        "sdy.sharding_rule": mlir.ir.Attribute.parse(_sharding_rule(ctx, rank)),
        "mhlo.frontend_attributes": mlir.ir_attribute({"num_batch_dims": str(rank)}),
    }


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
