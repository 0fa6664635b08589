"""What differentiating a norm saves and writes, and how it composes with transformations."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import jaxkern as jk
from support.helpers import assert_agree, assert_same, jit_calling, kernels_in, normal, run
from support.norm import BOTH_KERNELS, EVERY_GRADIENT, both_norms, fused, loss_of
from support.oracles.norm import gradients


def operands(rng, shape=(3, 5, 24), dtype="float32"):
    return [normal(rng, s, dtype) for s in (shape, shape, shape[-1], shape[-1])]


def assert_as_the_reference(transform, *args, **keywords):
    expected = jax.jit(transform(loss_of(jk.reference, **keywords)))(*args)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(expected))  # NaNs would agree
    assert_agree(run(BOTH_KERNELS, transform(loss_of(jk, **keywords)), *args), expected)


def backward_results(function, *args):
    """The types of what the program's one backward call writes, its workspace aside."""
    text = jax.jit(function).lower(*args).as_text()
    (results,) = re.findall(r"@jaxkern_norm_backward\(.* -> \((.*)\)", text)
    return [t for t in re.findall(r"tensor<(\w+)>", results)[:-1] if t != "0xf32"]


@pytest.mark.parametrize(
    "argnums, count",
    [((0,), 1), ((1,), 1), ((2,), 2), ((3,), 2), ((0, 1), 2), ((1, 3), 2), ((0, 1, 2, 3), 4)],
)
def test_only_the_wanted_gradients_are_written(rng, argnums, count):
    args, gradient = operands(rng), partial(jax.grad, argnums=argnums)
    assert_as_the_reference(gradient, *args, residual_scale=2)
    assert len(backward_results(gradient(loss_of(jk, residual_scale=2)), *args)) == count


def test_equal_gradients_are_written_once_and_none_needs_a_cast(rng):
    written = backward_results(EVERY_GRADIENT(loss_of(jk)), *operands(rng, dtype="bfloat16"))
    assert written == ["3x5x24x1xbf16", "24xbf16", "24xbf16"]


def test_a_gradient_of_the_sum_alone_needs_no_kernel(rng):
    gradient = EVERY_GRADIENT(lambda *args: jk.add_rms_norm(*args, x_scale=3)[1].sum())
    args = operands(rng)
    compiled = jax.jit(gradient).lower(*args).compile()
    assert "norm_backward" not in kernels_in(compiled)
    for actual, like, value in zip(compiled(*args), args, (3, 1, 0, 0), strict=True):
        assert_same(actual, np.full_like(like, value))


@pytest.mark.parametrize("with_residual", [False, True])
def test_what_is_saved(rng, with_residual):
    x, residual, weight, bias = operands(rng, (6, 40), "bfloat16")
    norm = partial(jk.add_layer_norm, return_sum=False)
    _, pull_back = jax.vjp(norm, x, residual if with_residual else None, weight, bias)
    saved = sorted((a.size, a.dtype.name) for a in jax.tree.leaves(pull_back))
    assert saved == [(6 * 2, "float32"), (40, "bfloat16"), (6 * 40, "bfloat16")]


def test_an_input_that_is_the_sum_is_not_copied(rng):
    text = jax.jit(lambda x: jax.vjp(jk.rms_norm, x)).lower(normal(rng, (6, 40))).as_text()
    assert re.search(r"@jaxkern_norm\(.* -> \(\S+, tensor<0xf32>, tensor<6x1x2xf32>\)", text)


@both_norms
@pytest.mark.parametrize("axis", [-1, 0])
def test_second_order(rng, x64, center, axis):
    keywords = {"x_scale": 0.7, "weight_offset": 1, "out_scale": 1.5, "axis": axis}
    norm = jax.jit(partial(fused(center), **keywords))
    args = operands(rng, (6, 6), "float64")
    jit_calling(BOTH_KERNELS, jax.grad(lambda *args: norm(*args)[0].sum()), *args)
    check_grads(norm, args, order=2)


def scanned(loss):
    def total(x, residual, weight, bias):
        def step(carry, rows):
            return carry + loss(*rows, weight * (1 + carry / 100), bias), None

        return jax.lax.scan(step, 0.0, (x, residual))[0]

    return total


def squared_gradient(loss):
    return lambda *args: sum(jnp.square(g).mean() for g in EVERY_GRADIENT(loss)(*args))


def transposed_linearization(loss):
    return lambda *args: jax.linear_transpose(jax.linearize(loss, *args)[1], *args)(np.float32(1))


TRANSFORMS = {
    "checkpoint": lambda loss: EVERY_GRADIENT(jax.checkpoint(loss)),
    "scan": lambda loss: EVERY_GRADIENT(scanned(loss)),
    "checkpoint_in_scan": lambda loss: EVERY_GRADIENT(scanned(jax.checkpoint(loss))),
    "hessian": lambda loss: lambda *a: (jax.hessian(loss, (0, 2, 3))(*a), jax.grad(loss)(*a)),
    "gradient_penalty": lambda loss: EVERY_GRADIENT(squared_gradient(loss)),
    "gradient_penalty_of_scan": lambda loss: EVERY_GRADIENT(squared_gradient(scanned(loss))),
    "linearize": transposed_linearization,
    "grad_of_jvp": lambda loss: EVERY_GRADIENT(lambda *args: jax.jvp(loss, args, args)[1]),
    "per_example": lambda loss: jax.vmap(EVERY_GRADIENT(loss), (0, 0, None, None)),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_transformations(rng, transform):
    assert_as_the_reference(transform, *operands(rng, (3, 2, 8)))


@pytest.mark.parametrize("grad_inside", [True, False], ids=["vmap of grad", "grad of vmap"])
@pytest.mark.parametrize("argnums", [(0,), (0, 1, 2, 3)], ids=["x", "all"])
@pytest.mark.parametrize(
    "levels",
    [[(2, 3)], [(0, 1, 2)], [(3,)], [(2,), (0, 1)], [(0, 3), (2,)]],
    ids=str,
)
def test_vmap_over_parameters(rng, levels, argnums, grad_inside):
    """Each level of `vmap`, from the inside out, maps these arguments."""
    args = operands(rng, (37, 24))
    for size, mapped in enumerate(levels, 2):
        args = [normal(rng, (size, *a.shape)) if i in mapped else a for i, a in enumerate(args)]

    def nest(function):
        for mapped in levels:
            function = jax.vmap(function, [0 if i in mapped else None for i in range(4)])
        return function

    def transform(loss):
        if grad_inside:
            return nest(jax.grad(loss, argnums))
        return jax.grad(lambda *args: nest(loss)(*args).sum(), argnums)

    assert_as_the_reference(transform, *args)


@pytest.mark.parametrize(
    "shape, axis",
    [((1301, 3, 128), -1), ((5, 7, 4099), -1), ((3, 2, 40000), -1), ((5, 3, 9, 40), 1)],
)
def test_per_example_gradients_with_their_own_weights(rng, shape, axis):
    x, dy = normal(rng, (2, *shape))
    weights = normal(rng, (shape[0], shape[1:][axis]))

    def pull_back(x, weight, dy):
        return jax.vjp(partial(jk.layer_norm, axis=axis), x, weight)[1](dy)

    dx, dweights = map(np.asarray, run(BOTH_KERNELS, jax.vmap(pull_back), x, weights, dy))
    for i in range(shape[0]):
        (change, _), (dweight, _), _ = gradients(x[i], weights[i], dy[i], None, True, axis=axis)
        np.testing.assert_allclose(dx[i], change, atol=2e-5)
        np.testing.assert_allclose(dweights[i], dweight, atol=5e-5)


def test_eager(rng):
    args = operands(rng)
    expected = EVERY_GRADIENT(loss_of(jk.reference))(*args)
    assert_agree(EVERY_GRADIENT(loss_of(jk))(*args), expected)
    with jax.disable_jit():
        assert_agree(EVERY_GRADIENT(loss_of(jk))(*args), expected)


def test_the_reference_is_the_backward_pass_on_other_platforms(rng, monkeypatch):
    args, keywords = operands(rng), {"x_scale": 2, "weight_offset": 1, "out_scale": 3}
    monkeypatch.setattr("jaxkern._core.native.serves", lambda platform: False)
    compiled = jax.jit(EVERY_GRADIENT(loss_of(jk, **keywords))).lower(*args).compile()
    jax.clear_caches()
    assert not kernels_in(compiled)
    assert_agree(compiled(*args), EVERY_GRADIENT(loss_of(jk.reference, **keywords))(*args))
