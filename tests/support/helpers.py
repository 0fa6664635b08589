"""What the tests of every op share."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk

LOGIT_DTYPES = ["float16", "bfloat16", "float32"]
FLOAT_DTYPES = [*LOGIT_DTYPES, "float64"]

needs_gpu = pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU")


def huge(test):
    """Marks a test that takes much of a large GPU's memory. One worker runs all of these."""
    memory = (jax.devices()[0].memory_stats() or {}).get("bytes_limit", 0)
    skip = pytest.mark.skipif(memory < 28 << 30, reason="needs a GPU of 40 GB")
    return pytest.mark.xdist_group("huge")(skip(test))


def at_the_end(function, *arrays):
    """`function`'s results for `arrays`, when rows of zeros put the first past 2^31 elements."""
    before = 2**31 // arrays[0][0].size + 1
    padded = [jnp.pad(a, [(before, 0), *[(0, 0)] * (a.ndim - 1)]) for a in arrays]
    return jax.tree.map(lambda a: a[before:], jax.lax.optimization_barrier(function(*padded)))


def kernels_in(compiled):
    """The names of the jaxkern kernels that a compiled program calls."""
    return set(re.findall(r'custom_call_target="jaxkern_(\w+)"', compiled.as_text()))


def jit_calling(kernels, function, *args, **jit_options):
    """Compiles `function` for `args`, and checks that the program calls these kernels."""
    compiled = jax.jit(function, **jit_options).lower(*args).compile()
    assert set(kernels.split()) <= kernels_in(compiled)
    return compiled


def run(kernels, function, *args, **jit_options):
    """`function(*args)` under jit. `kernels` names those that must run, with spaces between."""
    return jit_calling(kernels, function, *args, **jit_options)(*args)


def run_in(module, kernels, function, *args):
    """As `run` if `module` is jaxkern. For plain JAX, such as `jk.reference`, no kernel runs."""
    compiled = jit_calling(kernels if module is jk else "", function, *args)
    assert module is jk or not kernels_in(compiled)
    return compiled(*args)


def normal(rng, shape, dtype="float32", scale=1.0, mean=0.0):
    return (mean + scale * rng.standard_normal(shape)).astype(jnp.dtype(dtype))


def f64(array):
    return np.asarray(array).astype(np.float64)


def assert_rounded(actual, exact, dtype, slack=0.0):
    """`actual` is float64 `exact` rounded to `dtype`, give or take an absolute `slack`."""
    assert actual.dtype == jnp.dtype(dtype)
    assert actual.shape == exact.shape
    info = jnp.finfo(dtype)
    bound = float(info.eps) / 2 * np.abs(exact) + float(info.smallest_subnormal) + slack
    excess = np.abs(f64(actual) - exact) - bound
    assert (excess <= 0).all(), f"{np.sum(~(excess <= 0))} values are off, by up to {excess.max()}"


def assert_same(actual, expected):
    """Equal values (NaN included), shapes and dtypes."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_array_equal(f64(actual), f64(expected))


def assert_alike(actual, expected):
    """Two results of f32 (or f64) arithmetic rounded once, which may fall a last place apart."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    last_place = float(jnp.finfo(expected.dtype).eps)
    slack = 1e-12 if expected.dtype == jnp.float64 else 1e-5
    np.testing.assert_allclose(
        f64(actual), f64(expected), rtol=last_place + slack, atol=slack, equal_nan=False
    )


def assert_agree(actual, expected):
    """Two trees of f32 results that differ by rounding alone."""

    def check(a, b):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4, strict=True)

    jax.tree.map(check, actual, expected)


def pack_bits(allowed):
    """bool[..., V] as a token bitmask."""
    padding = [(0, 0)] * (allowed.ndim - 1) + [(0, -allowed.shape[-1] % 32)]
    return np.packbits(np.pad(allowed, padding), axis=-1, bitorder="little").view(np.int32)
