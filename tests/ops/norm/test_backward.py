"""The values that the backward kernels give."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk
from support.helpers import (
    FLOAT_DTYPES,
    assert_agree,
    assert_rounded,
    assert_same,
    f64,
    huge,
    jit_calling,
    needs_gpu,
    normal,
    run,
)
from support.norm import BOTH_KERNELS, EVERY_GRADIENT, check_gradients, fused, loss_of, other_axes
from support.oracles.norm import assert_norm, gradients, normalised

ON_CPU = jax.default_backend() == "cpu"


# Each way to hold a row on the GPU, with one row, a few, and more than its blocks take at once.
ROW_COUNTS = {
    1: (1, 5003), 7: (3, 40001), 8: (33, 40001), 24: (1, 20011), 80: (5, 20011),
    128: (1, 67, 20011), 768: (1, 13, 5003), 769: (7, 3001), 3584: (3,), 4096: (1, 19, 2203),
    4099: (2, 1301), 8192: (5, 1109), 16384: (1, 563), 20001: (3, 301), 40000: (2, 211),
    65536: (1, 139), 65537: (3, 71), 262144: (1, 37), 300000: (2, 23),
}  # fmt: skip
ROW_SHAPES = [
    (rows, width)
    for width, counts in ROW_COUNTS.items()
    for rows in ([max(n for n in counts if n * width <= 600_000)] if ON_CPU else counts)
]


@pytest.mark.parametrize("dtype, center", [("bfloat16", True), ("float32", False)])
@pytest.mark.parametrize("shape", ROW_SHAPES, ids=str)
def test_rows(rng, shape, dtype, center):
    check_gradients(rng, shape, dtype, center)


@needs_gpu
@pytest.mark.parametrize("y", ["bfloat16", "float32"])
@pytest.mark.parametrize("width", [128, 768, 769, 4096, 16384, 65536])
def test_many_rows_with_no_gradient_of_the_sum(rng, width, y):
    """These are fetched in other ways. The last burst is cut short by the end of the array."""
    shape, dtypes = (ROW_COUNTS[width][-1], width), ("bfloat16", None, "bfloat16", None)
    check_gradients(rng, shape, dtypes, False, return_sum=False, out_dtype=y)


@pytest.mark.parametrize(
    "dtypes, center",
    [
        (("float16",) * 4, True),
        (("float64",) * 4, True),
        (("float32",) * 4, True),
        (("bfloat16", None, "float32", None), False),
        (("bfloat16", "float32", "bfloat16", None), False),
        (("bfloat16", None, None, None), True),
    ],
    ids=str,
)
@pytest.mark.parametrize(
    "shape", [(7, 769), (3, 40001), *[(301, 128), (301, 3584), (5, 65536)] * (not ON_CPU)], ids=str
)
def test_rows_of_other_dtypes(rng, x64, shape, dtypes, center):
    check_gradients(rng, shape, dtypes, center, return_sum=dtypes[1] is not None)


@pytest.mark.parametrize("dtype, center", [("float16", False), ("float32", True)])
@other_axes
def test_axes(rng, shape, axis, dtype, center):
    check_gradients(rng, shape, dtype, center, axis=axis)


LAYOUTS = [((9, 200), -1), ((9, 77), -1), ((20, 16), 0)]
every_layout = pytest.mark.parametrize("shape, axis", LAYOUTS[: 1 if ON_CPU else None], ids=str)


@every_layout
@pytest.mark.parametrize("first, second", list(itertools.product(FLOAT_DTYPES, repeat=2)))
def test_dtype_pairs(rng, x64, shape, axis, first, second):
    scales = {"x_scale": 0.5, "residual_scale": -2.0}
    check_gradients(rng, shape, (first, second, first, first), True, axis=axis, **scales)
    check_gradients(rng, shape, (first, None, second, second), False, axis=axis, out_dtype=second)


@every_layout
@pytest.mark.parametrize(
    "dtypes, center, keywords",
    [
        (("bfloat16", None, None, None), True, {"eps": 0.5, "x_scale": 0.3}),
        (("bfloat16", None, "float32", "float32"), False, {"weight_offset": 1.0}),
        (("float16", "float32", "bfloat16", "float16"), True, {"out_scale": -0.25}),
        (("float32", "float32", None, "float32"), False, {"x_scale": 3, "residual_scale": 3}),
        (("float32", "float32", "float32", None), True, {"return_sum": False, "x_scale": 0}),
        (("float16", "float32", "float16", None), True, {"out_dtype": "bfloat16", "eps": 0}),
    ],
    ids=str,
)
def test_keywords(rng, shape, axis, dtypes, center, keywords):
    check_gradients(rng, shape, dtypes, center, axis=axis, **keywords)


@every_layout
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_weight_multiplied_the_rounded_value(rng, shape, axis, dtype):
    x, dy, weight = normal(rng, shape, dtype), normal(rng, shape), np.ones(shape[axis], "float32")
    norm = partial(jk.rms_norm, x, axis=axis, round_before_weight=True, out_dtype="float32")

    def value_and_gradient(weight):
        y, pull_back = jax.vjp(norm, weight)
        return y, *pull_back(dy)

    y, dweight = run(BOTH_KERNELS, value_and_gradient, weight)
    np.testing.assert_allclose(dweight, (f64(y) * dy).sum(axis + 1), atol=1e-5)


@pytest.mark.parametrize("shape, axis", [((0, 8), -1), ((2, 0, 8), -1), ((2, 8, 0), 1)])
def test_empty(shape, axis):
    x, weight = jnp.ones(shape, "bfloat16"), jnp.ones(8, "bfloat16")
    dx, _, *of_parameters = jax.jit(EVERY_GRADIENT(loss_of(jk, axis=axis)))(x, x, weight, weight)
    assert dx.shape == shape
    for gradient in of_parameters:
        assert_same(gradient, 0 * weight)


@pytest.mark.parametrize(
    "shape, axis", [((3001, 128), -1), ((301, 4099), -1), ((11, 65536), -1), ((37, 64, 200), 1)]
)
def test_identical_bits_over_repeats(rng, shape, axis):
    args = [jnp.asarray(normal(rng, s)) for s in (shape, shape, shape[axis], shape[axis])]
    compiled = jit_calling(BOTH_KERNELS, EVERY_GRADIENT(loss_of(jk, axis=axis)), *args)
    assert all(np.isfinite(gradient).all() for gradient in compiled(*args))
    assert len({b"".join(np.asarray(g).tobytes() for g in compiled(*args)) for _ in range(5)}) == 1


def test_a_weight_gradient_over_many_rows_is_summed_in_f32(rng):
    x = np.tile(normal(rng, 8, "bfloat16"), (100_000, 1))
    gradient = jax.grad(lambda *args: jk.layer_norm(*args).sum(), (1, 2))
    dweight, dbias = run(BOTH_KERNELS, gradient, x, x[0], x[0])
    assert_rounded(dweight, 100_000 * normalised(x[0], True), "bfloat16", slack=100)
    assert_rounded(dbias, np.full(8, 100_000.0), "bfloat16")


def test_the_incoming_gradient_is_not_overwritten(rng):
    x, dy = normal(rng, (2, 33, 64))

    def pull_back(module, x, dy):
        return jax.vjp(lambda x: x + module.rms_norm(jnp.tanh(module.rms_norm(x))), x)[1](dy)

    assert_agree(run(BOTH_KERNELS, partial(pull_back, jk), x, dy), pull_back(jk.reference, x, dy))


@pytest.mark.parametrize(
    "x, residual, center",
    [
        (np.array([40000, 40001, 40002, 40003], "float32"), None, True),
        (np.array([300, 300, 300, -300], "float16"), None, False),
        (np.full(4, 40000, "float16"), np.array([40000, 40000, 0, 80000], "float32"), True),
    ],
    ids=["large mean", "squares past f16", "sum past f16"],
)
def test_large_values(x, residual, center):
    dy = np.array([1000, -2000, 500, 4000], x.dtype)
    norm = partial(fused(center), residual=residual, return_sum=False)
    (dx,) = run(BOTH_KERNELS, lambda x: jax.vjp(norm, x)[1](dy), x)
    total = f64(x) + (0 if residual is None else residual)
    (exact, size), *_ = gradients(total, None, dy, None, center)
    assert_rounded(dx, exact, x.dtype, slack=1e-6 * size)


@pytest.mark.parametrize("width", [13, 64, 4099])
def test_a_nan_stays_in_its_row(rng, width):
    x, dy = normal(rng, (2, 6, width))
    x[1], dy[3] = np.nan, np.nan
    dx = np.asarray(run(BOTH_KERNELS, lambda x: jax.vjp(jk.layer_norm, x)[1](dy)[0], x))
    assert np.isnan(dx[[1, 3]]).all()
    (exact, _), *_ = gradients(x[::2], None, dy[::2], None, True)
    np.testing.assert_allclose(dx[::2], exact, atol=1e-5)


@huge
@pytest.mark.parametrize(
    "core",
    [(8, 1), (128, 1), (4096, 1), (4099, 1), (65536, 1), (300000, 1), (16, 64), (16, 49)],
    ids=str,
)
def test_past_two_to_the_31_elements(rng, core):
    """The first and last rows hold data, and the others zeros, which add nothing to any sum."""
    x, dy = normal(rng, (2, 2, *core), "bfloat16")
    weight, bias = normal(rng, (2, core[0]))

    def spread(ends):
        zeros = jnp.zeros((2**31 // ends[0].size + 2, *core), ends.dtype)
        return zeros.at[0].set(ends[0]).at[-1].set(ends[1])

    def at_the_ends(x, dy):
        y, pull_back = jax.vjp(partial(jk.layer_norm, axis=1), spread(x), weight, bias)
        dx, *of_parameters = pull_back(spread(dy))
        return *(jnp.stack([a[0], a[-1]]) for a in (y, dx)), *of_parameters

    y, *results = run(BOTH_KERNELS, at_the_ends, x, dy)
    assert_norm(y, x, weight, bias, True, axis=1, out_dtype="bfloat16")
    expected = gradients(x, weight, dy, None, True, axis=1)
    for actual, like, (exact, size) in zip(results, (x, weight, bias), expected, strict=True):
        assert_rounded(actual, exact, like.dtype, slack=4e-6 * size)
