"""The values and gradients of `rms_norm_rope`. tests/core has its transformations."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk
from benchmarks import norm_qwen3, norm_rope
from support.helpers import (
    FLOAT_DTYPES,
    assert_agree,
    assert_alike,
    assert_rounded,
    assert_same,
    f64,
    huge,
    jit_calling,
    needs_gpu,
    normal,
    run,
    run_in,
)
from support.launches import launching, multiprocessors
from support.norm import ROPE_KERNELS, check_rope, rope_arguments
from support.oracles.norm import rotated

both_pairings = pytest.mark.parametrize("interleaved", [False, True], ids=["halves", "interleaved"])
MIXED = ("bfloat16", "bfloat16", "float32")


def gradient_of(module, argnums=(0, 1), **keywords):
    return jax.grad(lambda *args: jnp.sin(module.rms_norm_rope(*args, **keywords)).sum(), argnums)


@both_pairings
@pytest.mark.parametrize(
    "width, pairs",
    [(32, 16), (72, 36), (512, 256), (511, 100), (3, 1)]
    + [(80, 16), (128, 64), (256, 32), (56, 8), (44, 12)] * (jax.default_backend() == "gpu"),
)
def test_widths(rng, width, pairs, interleaved):
    check_rope(rng, (2, 9, 11, width), (9, 1, pairs), MIXED, interleaved=interleaved)


def test_the_reference(rng):
    keywords = {"interleaved": True, "weight_offset": 1.0, "out_scale": 0.5}
    check_rope(rng, (3, 5, 21), (3, 1, 8), "float32", jk.reference, **keywords)


@pytest.mark.parametrize(
    "batch, table",
    [
        ((), ()),
        ((3, 10, 5), (5,)),
        ((3, 10, 5), (3, 1, 5)),
        ((3, 5, 10), (3, 5, 1)),
        ((3, 5, 2), (3, 5, 2)),
        ((3, 5, 2), ()),
        ((2, 3, 1, 4, 2, 5, 3), (2, 1, 1, 4, 1, 5, 1)),
        ((5, 701, 7), (701, 1)),
    ],
    ids=str,
)
def test_broadcasting(rng, batch, table):
    check_rope(rng, (*batch, 32), (*table, 16), "float32")


def test_the_tables_are_not_copied_for_each_head(rng):
    args = rope_arguments(rng, (4, 64, 8, 32), (64, 1, 16))
    forward = jit_calling("norm_rope", jk.rms_norm_rope, *args)
    assert forward.memory_analysis().temp_size_in_bytes < args[2].nbytes


@pytest.mark.parametrize(
    "dtypes, keywords",
    [
        (("float16",) * 3, {"weight_offset": 1.0, "out_dtype": "float32"}),
        (("float64",) * 3, {"interleaved": True}),
        (("float64", "bfloat16", "float32"), {"out_dtype": "float16"}),
        (("float32", "float64", "float64"), {"out_dtype": "bfloat16", "eps": 0}),
        (("bfloat16", "float32", "bfloat16"), {"out_dtype": "float32", "out_scale": -0.25}),
        (("bfloat16", None, "float16"), {"out_dtype": "float16", "eps": 0.5, "out_scale": 3}),
    ],
    ids=str,
)
def test_dtypes_and_keywords(rng, x64, dtypes, keywords):
    check_rope(rng, (5, 3, 48), (5, 1, 16), dtypes, **keywords)


HALVES = FLOAT_DTYPES[:2]
WITH_F32 = [("float32", "float32"), ("bfloat16", "float32"), ("float32", "bfloat16")]


@needs_gpu
@pytest.mark.parametrize(
    "x, y, pack",
    [(half, half, pack) for half in HALVES for pack in (8, 4, 1)]
    + [(*pair, pack) for pair in WITH_F32 for pack in (4, 1)]
    + [("float64", "float64", 1)],
)
def test_each_cuda_kernel(rng, x64, x, y, pack):
    """There are enough heads for whole batches, and for a block to take several."""
    tokens = 4 * multiprocessors() + 1
    with launching(f"NormaliseAndRotate<.*, {pack}, .>", f"DifferentiateHeads<.*, {pack}, .>"):
        check_rope(rng, (3, tokens, 11, 136), (tokens, 1, 16 + pack), (x, y, y), out_dtype=y)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_rounding_before_the_weight(rng, dtype):
    x, weight, cos, sin = rope_arguments(rng, (7, 3, 64), (7, 1, 32), (dtype, "float32", "float32"))
    dy, keywords = normal(rng, x.shape), {"round_before_weight": True, "out_dtype": "float32"}

    def both(weight):
        y, pull_back = jax.vjp(lambda w: jk.rms_norm_rope(x, w, cos, sin, **keywords), weight)
        unturned = jk.rms_norm_rope(x, None, np.ones_like(cos), 0 * sin, **keywords)
        return y, *pull_back(dy), unturned

    y, dweight, unit = run(ROPE_KERNELS, both, weight)
    assert_same(unit, unit.astype(dtype).astype("float32"))
    assert_alike(unit.astype(dtype), jk.rms_norm(x))
    np.testing.assert_allclose(y, rotated(f64(unit) * weight, cos, sin, False), atol=1e-5)
    expected = (rotated(dy, cos, -sin, False) * unit).sum((0, 1))
    np.testing.assert_allclose(dweight, expected, atol=1e-5)


@pytest.mark.parametrize("dtype, tolerance", [("float32", 1e-6), ("bfloat16", 2**-7)])
def test_qwen3s_arithmetic(rng, dtype, tolerance):
    """In transformers every step rounds, heads come before tokens, and the tables are doubled."""
    x, weight, cos, sin = rope_arguments(rng, (2, 4, 9, 128), (2, 1, 9, 64), dtype)
    wide = x.astype("float32")
    head = weight * (wide / np.sqrt(np.square(wide).mean(-1, keepdims=True) + 1e-6)).astype(dtype)
    turned = np.concatenate([-head[..., 64:], head[..., :64]], -1)
    expected = f64(head * np.tile(cos, 2) + turned * np.tile(sin, 2))
    y = run("norm_rope", partial(jk.rms_norm_rope, round_before_weight=True), x, weight, cos, sin)
    assert np.linalg.norm(f64(y) - expected) < tolerance * np.linalg.norm(expected)


@pytest.mark.parametrize("argnums", [0, (1, 2, 3)], ids=str)
def test_gradients_of_some_arguments(rng, argnums):
    args = rope_arguments(rng, (2, 5, 3, 40), (5, 1, 16))
    expected = jax.jit(gradient_of(jk.reference, argnums))(*args)
    assert_agree(run(ROPE_KERNELS, gradient_of(jk, argnums), *args), expected)


@pytest.mark.parametrize("axes", [(0, 0, None, None), (None, None, 0, 0)])
def test_a_gradient_for_each_example(rng, axes):
    args = rope_arguments(rng, (5, 3, 32), (5, 1, 16))
    args = [
        a if axis is None else np.stack([a, np.flip(a)]) for a, axis in zip(args, axes, strict=True)
    ]
    expected = jax.jit(jax.vmap(gradient_of(jk.reference), axes))(*args)
    assert_agree(run(ROPE_KERNELS, jax.vmap(gradient_of(jk), axes), *args), expected)


def test_identical_bits_over_repeats(rng):
    args = [jnp.asarray(a) for a in rope_arguments(rng, (901, 7, 64), (901, 1, 32))]
    compiled = jit_calling(ROPE_KERNELS, gradient_of(jk), *args)
    assert len({b"".join(np.asarray(g).tobytes() for g in compiled(*args)) for _ in range(5)}) == 1


def test_a_nan_stays_in_its_head_or_its_pair(rng):
    x, weight, cos, sin = rope_arguments(rng, (4, 3, 48), (4, 1, 16))
    x[1, 2, 5], cos[2, 0, 3] = np.nan, np.nan
    expected = np.zeros(x.shape, bool)
    expected[1, 2] = expected[2, :, 3] = expected[2, :, 19] = True
    assert_same(np.isnan(run("norm_rope", jk.rms_norm_rope, x, weight, cos, sin)), expected)


def test_no_tokens_and_no_pairs(rng):
    dx, dweight = jax.jit(gradient_of(jk))(*rope_arguments(rng, (0, 3, 32), (0, 1, 16)))
    assert dx.shape == (0, 3, 32) and not dweight.any()
    x, weight, *tables = rope_arguments(rng, (2, 32), (2, 0))
    assert_agree(jax.jit(jk.rms_norm_rope)(x, weight, *tables), jk.rms_norm(x, weight))


def test_a_gradient_with_symbolic_batch_axes(rng):
    args = rope_arguments(rng, (2, 5, 3, 32), (5, 1, 16))
    types = jax.export.symbolic_args_specs(args, ("b, t, h, _", "_", "t, _, _", "t, _, _"))
    allowed = [
        jax.export.DisabledSafetyCheck.custom_call(f"jaxkern_{k}") for k in ROPE_KERNELS.split()
    ]
    exported = jax.export.export(jax.jit(gradient_of(jk)), disabled_checks=allowed)(*types)
    assert_agree(run(ROPE_KERNELS, exported.call, *args), jax.jit(gradient_of(jk.reference))(*args))


@pytest.mark.parametrize(
    "changes, error, message",
    [
        ({"x": np.ones((5, 3, 32), int)}, TypeError, "x must have dtype"),
        ({"x": 1.0}, ValueError, "x must have shape"),
        ({"x": np.ones((5, 3, 520))}, ValueError, "x must have 1 to 512 features"),
        ({"weight": np.ones((3, 32))}, ValueError, r"weight must have shape \(32,\)"),
        ({"cos": np.ones((5, 1, 32))}, ValueError, "cos must have one entry .* pass one copy"),
        ({"cos": np.ones((5, 16))}, ValueError, "cos must broadcast to .* where x has its heads"),
        ({"sin": np.ones((1, 5, 1, 16))}, ValueError, "sin must broadcast"),
        ({"sin": np.ones((5, 1, 8))}, ValueError, "sin must have cos's 16 pairs"),
        ({"cos": np.ones(16, "complex64")}, TypeError, "cos must have a dtype of kind floating"),
        ({"interleaved": "yes"}, TypeError, "interleaved must be a static bool"),
        ({"weight": None, "weight_offset": 1}, ValueError, "weight_offset must be 0"),
    ],
)
def test_bad_arguments(rng, changes, error, message):
    arguments = zip(
        ("x", "weight", "cos", "sin"), rope_arguments(rng, (5, 3, 32), (5, 1, 16)), strict=True
    )
    with pytest.raises(error, match=f"rms_norm_rope: {message}"):
        jk.rms_norm_rope(**dict(arguments) | changes)


@huge
def test_past_two_to_the_31_elements(rng):
    """The first and last sequences hold data, and the others zeros, which add nothing to a sum."""
    x, weight, cos, sin = rope_arguments(
        rng, (2, 16, 4, 128), (16, 1, 64), ("bfloat16", "float32", "float32")
    )

    def results(x, spread):
        y, pull_back = jax.vjp(partial(jk.rms_norm_rope, cos=cos, sin=sin), spread(x), weight)
        dx, dweight = pull_back(spread(jnp.flip(x)))
        return *(jnp.stack([a[0], a[-1]]) for a in (y, dx)), dweight

    def spread(ends):
        zeros = jnp.zeros((2**31 // ends[0].size + 2, *ends.shape[1:]), ends.dtype)
        return zeros.at[0].set(ends[0]).at[-1].set(ends[1])

    far, near = (run(ROPE_KERNELS, partial(results, spread=s), x) for s in (spread, jnp.asarray))
    jax.tree.map(assert_alike, far, near)


@both_pairings
@pytest.mark.parametrize("rotate", norm_rope.ROTATIONS)
def test_the_benchmarks_plain_forms_match_the_op(rng, rotate, interleaved):
    args = rope_arguments(rng, (5, 3, 40), (5, 1, 16))
    plain = jax.jit(partial(norm_rope.plain, rotate, interleaved=interleaved))(*args)
    assert_agree(plain, jk.rms_norm_rope(*args, interleaved=interleaved))


@needs_gpu
def test_the_benchmarks_models_have_one_loss(rng):
    config = norm_qwen3.Config(1, 64, 2, 1, 64, 64, vocabulary=50, batch=2, tokens=64)
    shapes = norm_qwen3.weight_shapes(config)
    weights = jax.tree.map(lambda t: normal(rng, t.shape, t.dtype, 0.2, t.ndim == 1), shapes)
    args = weights, rng.integers(50, size=(2, 65), dtype="int32")
    ours, plain = (
        run_in(
            module, "norm_rope", partial(norm_qwen3.loss, config, norm_qwen3.Program(name)), *args
        )
        for module, name in [(jk, "jaxkern"), (None, "tuned JAX")]
    )
    assert_rounded(ours, f64(plain), "float32", slack=0.01)
