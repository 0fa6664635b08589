import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk
from support.helpers import (
    FLOAT_DTYPES,
    assert_rounded,
    assert_same,
    at_the_end,
    f64,
    huge,
    normal,
    run,
)


@pytest.mark.parametrize("x_dtype, residual_dtype", list(itertools.product(FLOAT_DTYPES, repeat=2)))
def test_rounds_once_to_the_promoted_dtype(rng, x64, x_dtype, residual_dtype):
    x, residual = normal(rng, (7, 769), x_dtype), normal(rng, (7, 769), residual_dtype)
    scales = {"x_scale": 0.3, "residual_scale": -1.7}
    dtype = jnp.promote_types(x_dtype, residual_dtype)
    exact = 0.3 * f64(x) - 1.7 * f64(residual)
    eps = np.finfo("float64" if dtype == "float64" else "float32").eps
    slack = 2 * eps * (0.3 * np.abs(f64(x)) + 1.7 * np.abs(f64(residual)))
    total = run("residual_add", partial(jk.residual_add, **scales), x, residual)
    assert_rounded(total, exact, dtype, slack)
    assert_rounded(jk.reference.residual_add(x, residual, **scales), exact, dtype, slack)


@pytest.mark.parametrize("shape", [(), (1,), (7,), (8,), (3, 5, 17), (1_000_003,)])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_shapes(rng, shape, dtype):
    x, residual = (np.asarray(normal(rng, shape), jnp.dtype(dtype)) for _ in range(2))
    assert_same(run("residual_add", jk.residual_add, x, residual), x + residual)


@pytest.mark.parametrize("shape", [(0,), (3, 0), (0, 4)])
def test_empty(shape):
    assert jax.jit(jk.residual_add)(jnp.ones(shape), jnp.ones(shape)).shape == shape


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_16_bit_value_rounds_as_in_numpy(rng, dtype):
    x = np.arange(1 << 16, dtype=np.uint16).view(jnp.dtype(dtype))
    residual = rng.permutation(x)
    with np.errstate(all="ignore"):
        expected = (x.astype("float32") * 0.75 + residual.astype("float32")).astype(x.dtype)
        # The CPU flushes subnormal f32 values to zero.
        comparable = np.all([~(np.abs(f64(a)) < 1e-37) for a in (x, residual, expected)], axis=0)
        total = run("residual_add", partial(jk.residual_add, x_scale=0.75), x, residual)
        assert_same(np.asarray(total)[comparable], expected[comparable])


def test_no_residual():
    assert_same(
        jk.residual_add(jnp.ones(3, "bfloat16"), None, x_scale=2), jnp.full(3, 2, "bfloat16")
    )


def test_gradients_have_the_dtypes_of_their_arrays(rng):
    x, residual = normal(rng, 5, "bfloat16"), normal(rng, 5)
    loss = lambda *args: jk.residual_add(*args, x_scale=2, residual_scale=3).sum()  # noqa: E731
    _, (dx, dresidual) = run("residual_add", jax.value_and_grad(loss, (0, 1)), x, residual)
    assert_same(dx, jnp.full(5, 2, "bfloat16"))
    assert_same(dresidual, jnp.full(5, 3, "float32"))


@pytest.mark.parametrize(
    "arguments, error, message",
    [
        ({"residual": np.ones(4, "float32")}, ValueError, r"residual must have shape \(3,\), got"),
        ({"x": np.ones(3, "int32")}, TypeError, "x must have dtype float16.* got int32"),
        ({"x": "text"}, TypeError, "x must be an array, got str"),
        ({"x_scale": np.nan}, ValueError, "x_scale must be finite, got nan"),
        ({"x_scale": np.ones(3)}, TypeError, "x_scale must be a static number"),
    ],
)
def test_bad_arguments(arguments, error, message):
    for op in (jk.residual_add, jk.reference.residual_add):
        with pytest.raises(error, match=f"residual_add: {message}"):
            op(**{"x": jnp.ones(3), "residual": jnp.ones(3), **arguments})


def test_a_traced_scale_is_refused():
    with pytest.raises(TypeError, match="residual_add: x_scale must be a static number"):
        jax.jit(lambda x, scale: jk.residual_add(x, x, x_scale=scale))(jnp.ones(3), 2.0)


@huge
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_past_two_to_the_31_elements(rng, dtype):
    """The length is odd, so both loops run there: that over packs, and that over elements."""
    x, residual = normal(rng, (7, 13), "bfloat16"), normal(rng, (7, 13), dtype)
    found = run("residual_add", partial(at_the_end, jk.residual_add), x, residual)
    assert_same(found, x + residual)
