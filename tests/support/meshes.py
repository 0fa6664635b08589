"""Compiles programs for a mesh of CPU devices, and reads what they call and communicate."""

import math
import re
from typing import NamedTuple

import jax
from jax.sharding import AxisType, NamedSharding

_COLLECTIVE = (
    r"= (.*?) (all-gather|all-reduce|all-to-all|reduce-scatter|collective-\w+)(?:-done)?\("
)


class Collective(NamedTuple):
    kind: str
    dtype: str
    size: int


def collectives_in(compiled):
    """One for each array that a device receives. A `-start` would list its operands too."""
    return [
        Collective(kind, dtype, math.prod(int(n) for n in re.findall(r"\d+", shape)))
        for results, kind in re.findall(_COLLECTIVE, compiled.as_text())
        for dtype, shape in re.findall(r"(\w+)\[([\d,]*)\]", results)
    ]


def collectives_in_loops(compiled):
    """Their kinds, by where they run. One that XLA moves out of a loop keeps it in its name."""
    called_computations, _ = compiled.as_text().split("\nENTRY ")
    return {kind for _, kind in re.findall(_COLLECTIVE, called_computations)}


def bytes_received(compiled):
    bits = {"pred": 8}
    return sum(
        c.size * (bits.get(c.dtype) or int(re.sub(r"\D", "", c.dtype))) // 8
        for c in collectives_in(compiled)
    )


def first_operand_size(compiled, kernel):
    """The number of elements that `kernel` gets in its first operand on one device."""
    call = rf'"jaxkern_{kernel}", operand_layout_constraints={{\w+\[([\d,]*)\]'
    return math.prod(int(n) for n in re.search(call, compiled.as_text())[1].split(","))


def make_mesh(kind, shape=(4, 2)):
    axis_type = AxisType.Explicit if kind == "Explicit" else AxisType.Auto
    devices = jax.devices("cpu")[: math.prod(shape)]
    return jax.make_mesh(shape, ("x", "y"), (axis_type,) * 2, devices=devices)


def compile_on(mesh, function, args, specs):
    """The compiled program, and its results for `args` sharded by `specs`."""
    args = [jax.device_put(a, NamedSharding(mesh, s)) for a, s in zip(args, specs, strict=True)]
    with jax.set_mesh(mesh):
        compiled = jax.jit(function).lower(*args).compile()
    return compiled, compiled(*args)
