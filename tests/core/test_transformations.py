"""Every op under JAX's transformations, against its reference."""

import inspect
import re

import jax
import numpy as np
import pytest

import jaxkern as jk
from support.cases import CASES, every_op, loss_of
from support.helpers import assert_agree, jit_calling, kernels_in, needs_gpu, run

differentiable_ops = pytest.mark.parametrize(
    "name", [name for name in CASES if name not in ("allclose", "compare")]
)


@every_op
def test_eager(case):
    expected = case.reference(*case.args)
    assert_agree(case.op(*case.args), expected)
    with jax.disable_jit():
        assert_agree(case.op(*case.args), expected)


@every_op
def test_the_reference_calls_no_kernel(case):
    jax.jit(case.op).lower(
        *case.args
    )  # what this leaves in jit's caches must not serve the reference
    assert not kernels_in(jax.jit(case.reference).lower(*case.args).compile())


@pytest.mark.parametrize("name", jk.reference.__all__)
def test_the_reference_has_the_same_signature(name):
    assert inspect.signature(getattr(jk.reference, name)) == inspect.signature(getattr(jk, name))


def stacked(array):
    return np.stack([array, np.flip(array), np.roll(array, 1)], -1)


@every_op
def test_scan(case):
    def scanned(function):
        return lambda *args: jax.lax.map(lambda xs: function(*xs), args)

    args = [np.moveaxis(stacked(a), -1, 0) for a in case.args]
    assert_agree(run(case.kernel, scanned(case.op), *args), scanned(case.reference)(*args))


@every_op
def test_vmap_over_each_argument(case):
    for mapped in range(len(case.args)):
        axes = [-1 if i == mapped else None for i in range(len(case.args))]
        args = [a if axis is None else stacked(a) for a, axis in zip(case.args, axes, strict=True)]
        expected = jax.jit(jax.vmap(case.reference, axes))(*args)
        assert_agree(run(case.kernel, jax.vmap(case.op, axes), *args), expected)


@every_op
@pytest.mark.parametrize("outer", [0, -1], ids=["first outside", "last outside"])
def test_nested_vmap(case, outer):
    args, axes = list(case.args), [[None] * len(case.args) for _ in range(2)]
    for level, index in enumerate([outer, -1 - outer]):
        args[index], axes[level][index] = stacked(args[index]), -1

    def nested(function):
        return jax.vmap(jax.vmap(function, axes[1]), axes[0])

    assert_agree(run(case.kernel, nested(case.op), *args), jax.jit(nested(case.reference))(*args))


DERIVATIVES = {
    "grad": jax.grad,
    "checkpoint": lambda loss: jax.grad(jax.checkpoint(loss)),
    "jvp": lambda loss: lambda at: jax.jvp(loss, (at,), (at,)),
    "hessian_product": lambda loss: lambda at: jax.jvp(jax.grad(loss), (at,), (at,)),
}


@differentiable_ops
@pytest.mark.parametrize("derivative", DERIVATIVES.values(), ids=DERIVATIVES)
def test_derivatives(name, derivative):
    case = CASES[name]
    loss, at = loss_of(case.op, case.args)
    expected = jax.jit(derivative(loss_of(case.reference, case.args)[0]))(at)
    assert_agree(run(case.kernel, derivative(loss), at), expected)


@needs_gpu
@every_op
def test_in_a_cuda_graph(case, tmp_path):
    options = {"xla_dump_to": str(tmp_path)}
    compiled = jit_calling(case.kernel, case.op, *case.args, compiler_options=options)
    (thunks,) = tmp_path.glob("*thunk_sequence_after_thunk_passes.txt")
    assert re.search(r"kCommandBuffer.*kCustomCall", thunks.read_text(), re.DOTALL)
    for args in (case.args, [np.flip(a) for a in case.args], case.args):  # recorded, then replayed
        assert_agree(compiled(*args), case.reference(*args))
