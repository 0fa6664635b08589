"""The CUDA kernels for wide rows of 16-bit floats. Older GPUs take the general ones."""

import contextlib
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk
from support.helpers import assert_rounded, assert_same, jit_calling, needs_gpu, normal, run
from support.launches import recording
from support.norm import BOTH_KERNELS
from support.oracles.norm import assert_norm, gradients

pytestmark = needs_gpu

FORWARD, BACKWARD = "pipeline::Normalise<.*>", "pipeline::Differentiate<.*>"


@contextlib.contextmanager
def in_pipelines(*kernels):
    with recording() as launches:
        yield
    if launches.compiled_for_hopper:
        launches.assert_has(*kernels)


def both_passes(x, weight, bias, dy, center=True, **keywords):
    norm = partial(jk.layer_norm if center else jk.rms_norm, **keywords)
    y, pull_back = jax.vjp(norm, x, weight, bias)
    return y, *pull_back(dy)


def arguments(rng, shape, dtype="bfloat16", weight="bfloat16", bias="bfloat16"):
    parameters = [d and normal(rng, (*shape[:-2], shape[-1]), d) for d in (weight, bias)]
    return normal(rng, shape, dtype, mean=0.5), *parameters, normal(rng, shape, dtype)


def assert_both_passes(results, x, weight, bias, dy, center=True, **keywords):
    y, *changes = results
    assert_norm(y, x, weight, bias, center, out_dtype=x.dtype, **keywords)
    expected = gradients(x, weight, dy, None, center, **keywords)
    for actual, like, (exact, size) in zip(changes, (x, weight, bias), expected, strict=True):
        if like is not None:
            assert_rounded(actual, exact, like.dtype, 16 * jnp.finfo("float32").eps * size)


# Rows of 8, 4, 2 and 1 offsets in a pack. A cluster has one row, or more than it has stages, and
# meets one offset or several. The last is the widest that an H100 takes.
@pytest.mark.parametrize(
    "shape",
    [(1031, 16_385), (33, 42_002), (203, 43_004), (139, 65_536), (43, 100_003), (37, 245_775)],
    ids=str,
)
def test_shapes(rng, shape):
    args = arguments(rng, shape)
    with in_pipelines(FORWARD, BACKWARD):
        assert_both_passes(run(BOTH_KERNELS, both_passes, *args), *args)


# On an H100 a step takes two of these rows. A cluster has an odd or an even number of each offset,
# and at most one or more than it has stages.
@pytest.mark.parametrize("shape", [(32, 122_899), (93, 163_842), (131, 151_936)], ids=str)
def test_two_rows_in_a_step(rng, shape):
    args = arguments(rng, shape)
    with in_pipelines(FORWARD, BACKWARD):
        assert_both_passes(run(BOTH_KERNELS, both_passes, *args), *args)


@pytest.mark.parametrize("shape", [(1, 16_385), (5, 40_001), (3, 140_001)], ids=str)
def test_fewer_rows_than_offsets(rng, shape):
    """Only the backward pass takes these."""
    args = arguments(rng, shape)
    with in_pipelines(BACKWARD):
        assert_both_passes(run(BOTH_KERNELS, both_passes, *args), *args)


@pytest.mark.parametrize(
    "dtypes, keywords",
    [
        (("float16", "float32", "float32"), {"weight_offset": 1.0, "out_scale": -0.25}),
        (("bfloat16", "bfloat16", None), {"center": False}),
        (("float16", None, "float16"), {"eps": 0.5}),
        (("bfloat16", None, None), {}),
    ],
    ids=str,
)
def test_options(rng, dtypes, keywords):
    args = arguments(rng, (101, 41_001), *dtypes)
    with in_pipelines(FORWARD, BACKWARD):
        results = run(BOTH_KERNELS, partial(both_passes, **keywords), *args)
        assert_both_passes(results, *args, **keywords)


def test_each_group_of_rows_has_its_own_parameters(rng):
    args = arguments(rng, (3, 35, 41_001))
    with in_pipelines(FORWARD, BACKWARD):
        results = run(BOTH_KERNELS, jax.vmap(both_passes), *args)
        for group in range(3):
            assert_both_passes([r[group] for r in results], *(a[group] for a in args))


@pytest.mark.parametrize("width", [41_001, 123_001])
def test_a_row_of_nans_reaches_no_other(rng, width):
    x, weight, bias, dy = arguments(rng, (151, width))
    clean = run(BOTH_KERNELS, both_passes, x, weight, bias, dy)
    is_nan = np.arange(151) % 3 == 1
    x[is_nan] = dy[is_nan] = np.nan
    with in_pipelines(FORWARD, BACKWARD):
        results = run(BOTH_KERNELS, both_passes, x, weight, bias, dy)
        for result, expected in zip(results[:2], clean[:2], strict=True):
            assert_same(np.asarray(result)[~is_nan], np.asarray(expected)[~is_nan])


def test_identical_bits_over_repeats(rng):
    args = jax.device_put(arguments(rng, (203, 65_537), "bfloat16", "float32", "float32"))
    with in_pipelines(FORWARD, BACKWARD):
        compiled = jit_calling(BOTH_KERNELS, both_passes, *args)
        repeats = {b"".join(np.asarray(r).tobytes() for r in compiled(*args)) for _ in range(5)}
    assert len(repeats) == 1
