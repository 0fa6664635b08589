from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxkern as jk
from support.helpers import (
    LOGIT_DTYPES,
    assert_same,
    at_the_end,
    huge,
    jit_calling,
    normal,
    pack_bits,
    run,
    run_in,
)
from support.oracles.sample import kept_set, probabilities

KEY = jax.random.key(0)
both = pytest.mark.parametrize("module", [jk, jk.reference], ids=["kernel", "reference"])
FILTERS = [{}, {"top_k": 40, "top_p": 0.9}, {"top_k": 400}, {"top_p": 0.8, "temperature": 1.5}]
each_filter = pytest.mark.parametrize("settings", FILTERS, ids=str)


def draw(module, key, logits, **settings):
    results = run_in(module, "sample", partial(module.sample, **settings), key, logits)
    return jax.tree.map(np.asarray, results)


def log_probs(module, logits, **settings):
    return run_in(module, "sample", partial(module.log_probs, **settings), logits)


def draw_many(row, count, **settings):
    def sample(key, row):
        return jk.sample(key, jnp.broadcast_to(row, (count, len(row))), **settings)

    return np.asarray(run("sample", sample, KEY, row))


def assert_frequencies(tokens, p):
    counts = np.bincount(tokens, minlength=len(p))
    assert not counts[p == 0].any()
    # Runs of rare tokens share a cell, so that each expects enough draws.
    cells = np.unique((np.cumsum(p) * len(tokens) // 20)[p > 0], return_inverse=True)[1]
    observed, expected = (np.bincount(cells, x[p > 0]) for x in (counts, p * len(tokens)))
    assert stats.chisquare(observed, expected).pvalue > 1e-3


@pytest.mark.parametrize("dtype", LOGIT_DTYPES)
@each_filter
def test_frequencies(rng, dtype, settings):
    row = normal(rng, 1500, dtype, scale=2)
    p = probabilities(row, kept_set(row, **settings), settings.get("temperature", 1))
    assert_frequencies(draw_many(row, 20_000, **settings), p)


def test_equal_bf16_logits_are_uniform():
    assert_frequencies(draw_many(np.ones(4096, jnp.bfloat16), 20_000), np.full(4096, 1 / 4096))


def test_a_long_flat_tail_is_drawn():
    row = np.full(131_072, -12, jnp.bfloat16)
    row[0] = 0
    assert_frequencies(draw_many(row, 600), probabilities(row, True))


def test_top_p_keeps_the_token_that_crosses_it():
    tokens = draw_many(np.log([0.4, 0.3, 0.2, 0.1]).astype("float32"), 70_000, top_p=0.8)
    assert_frequencies(tokens, np.array([4, 3, 2, 0]) / 9)


def test_all_mass_on_one_token_with_a_huge_top_k():
    assert (draw_many(np.array([-np.inf, 0, -np.inf], "float32"), 100, top_k=2**30) == 1).all()


@each_filter
def test_infinite_logits_share_all_the_mass(rng, settings):
    row = normal(rng, 2000)
    row[[3, 700, 1999]] = np.inf
    p = (row == np.inf) / 3
    assert_frequencies(draw_many(row, 3000, **settings), p)
    for module in (jk, jk.reference):
        np.testing.assert_allclose(np.exp(log_probs(module, row, **settings)), p, rtol=1e-6)


@pytest.mark.parametrize("distance", [1, 2, 32])
def test_rows_are_independent(distance):
    tokens = draw_many(np.zeros(8, "float32"), 64_000).reshape(-1, 2, distance)
    table = stats.contingency.crosstab(tokens[:, 0].ravel(), tokens[:, 1].ravel()).count
    assert stats.chi2_contingency(table).pvalue > 1e-3


@pytest.mark.parametrize("settings", [*FILTERS, {"temperature": 0}], ids=str)
def test_a_row_gives_the_same_token_alone_and_in_a_batch(rng, settings):
    logits, keys = normal(rng, (256, 40_000), scale=3), jax.random.split(KEY, 256)
    sample = partial(jk.sample, **settings, return_logprob=True)
    together = np.array(run("sample", sample, keys, logits))
    alone = jit_calling("sample", sample, keys[0], logits[0])
    for row in range(0, 256, 8):
        np.testing.assert_array_equal(alone(keys[row], logits[row]), together[:, row])
    np.testing.assert_array_equal(run("sample", sample, keys[:32], logits[:32]), together[:, :32])
    np.testing.assert_array_equal(run("sample", sample, KEY, logits), together)


@each_filter
def test_the_reference_gives_the_same_tokens(rng, settings):
    logits = normal(rng, (4, 16, 3000), scale=3)
    assert_same(draw(jk, KEY, logits, **settings), draw(jk.reference, KEY, logits, **settings))


@pytest.mark.parametrize("make_key", [jax.random.PRNGKey, partial(jax.random.key, impl="rbg")])
def test_other_kinds_of_key(make_key):
    keys, logits = jax.random.split(make_key(1), 16), jnp.zeros((16, 1000))
    tokens = draw(jk, keys, logits)
    assert len(set(tokens)) > 12
    assert_same(draw(jk, make_key(1), logits), tokens)
    assert jk.sample(keys[5], logits[5]) == tokens[5]


@pytest.mark.parametrize("partitionable", [True, False])
def test_one_key_means_its_split(partitionable):
    logits = jnp.zeros((3, 5, 1000))
    with jax.threefry_partitionable(partitionable):
        assert_same(draw(jk, KEY, logits), draw(jk, jax.random.split(KEY, (3, 5)), logits))


@pytest.mark.parametrize("temperature, size", [(0.0, 300_000), (0.7, 300_000), (0.7, 50_257)])
def test_static_and_traced_settings_give_the_same_tokens(rng, temperature, size):
    logits = normal(rng, (64, size), "bfloat16")
    settings = {"temperature": temperature, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
    traced = run("sample", lambda x, settings: jk.sample(KEY, x, **settings), logits, settings)
    assert_same(traced, draw(jk, KEY, logits, **settings))


def test_a_mapped_scalar_setting_serves_all_its_rows(rng):
    logits, temperatures = normal(rng, (5, 7, 1000)), np.linspace(0, 2, 5, dtype="float32")
    keys = jax.random.split(KEY, (5, 7))
    mapped = jax.vmap(lambda keys, logits, t: jk.sample(keys, logits, temperature=t))
    expected = draw(jk, keys, logits, temperature=np.repeat(temperatures[:, None], 7, 1))
    assert_same(run("sample", mapped, keys, logits, temperatures), expected)


@pytest.mark.parametrize("settings", FILTERS, ids=str)
def test_workspace_is_far_below_the_logits(settings):
    logits = jnp.zeros((8, 32_000), "bfloat16")
    compiled = jit_calling("sample", partial(jk.sample, **settings), KEY, logits)
    assert compiled.memory_analysis().temp_size_in_bytes < logits.nbytes / 50


@both
@pytest.mark.parametrize("dtype", LOGIT_DTYPES)
def test_greedy_takes_the_lowest_id(rng, module, dtype):
    logits = np.minimum(np.round(normal(rng, (8, 70_001))), 0).astype(jnp.dtype(dtype))
    allowed = rng.random(logits.shape) < 0.001
    settings = {"temperature": 0, "bitmask": pack_bits(allowed)}
    tokens, logprobs = draw(module, KEY, logits, **settings, return_logprob=True)
    np.testing.assert_array_equal(tokens, np.where(allowed, logits, -np.inf).argmax(-1))
    assert not logprobs.any()
    one_hot = np.arange(70_001) == tokens[:, None]
    np.testing.assert_array_equal(np.exp(log_probs(module, logits, **settings)), one_hot)


@both
@each_filter
def test_a_row_with_no_token_leaves_the_others_alone(rng, module, settings):
    clean, allowed = normal(rng, (6, 3000)), np.ones((6, 3000), bool)
    allowed[5, 9] = False
    expected = draw(module, KEY, clean, bitmask=pack_bits(allowed), **settings)
    assert (expected >= 0).all()
    logits = clean.copy()
    logits[0], logits[1], logits[2, 2999], logits[5, 9] = np.nan, -np.inf, -np.nan, np.nan
    allowed[3] = False
    settings = {**settings, "bitmask": pack_bits(allowed)}
    tokens, logprobs = draw(module, KEY, logits, **settings, return_logprob=True)
    np.testing.assert_array_equal(tokens, [-1, -1, -1, -1, *expected[4:]])
    np.testing.assert_array_equal(np.isnan(logprobs), tokens < 0)
    np.testing.assert_array_equal(
        np.isnan(log_probs(module, logits, **settings)).all(-1), tokens < 0
    )


@both
def test_traced_settings_mix_in_a_batch_and_invalid_ones_give_no_token(rng, module):
    logits = np.broadcast_to(normal(rng, 900), (10, 900))
    settings = {
        "temperature": np.array([0, 1e-30, 1e30, np.nan, -1, 1, 1, 1, 1, 1]),
        "top_p": np.array([1, 1, 0, 1, 1, np.nan, 1.5, -0.1, 1, 1]),
        "min_p": np.array([0, 0, 0, 0, 0, 0, 0, 0, np.nan, 2]),
    }
    tokens = run_in(module, "sample", lambda x, s: module.sample(KEY, x, **s), logits, settings)
    np.testing.assert_array_equal(tokens, [logits[0].argmax()] * 3 + [-1] * 7)


def test_logits_past_a_short_mask_are_never_drawn():
    logits = np.broadcast_to(np.arange(151_936, dtype="float32"), (2, 151_936))
    bitmask = pack_bits(np.ones((2, 151_669), bool))
    assert (draw(jk, KEY, logits, bitmask=bitmask, top_k=1) == 151_668).all()


def test_none_turns_a_filter_off(rng):
    logits, off = normal(rng, (4, 100)), {"top_k": None, "top_p": None, "min_p": None}
    assert_same(run("sample", partial(jk.sample, **off), KEY, logits), jk.sample(KEY, logits))
    assert_same(jk.log_probs(logits, **off), jk.log_probs(logits))


def test_an_empty_batch():
    assert jk.sample(KEY, jnp.ones((0, 3, 5)), top_k=2).shape == (0, 3)
    assert jk.log_probs(jnp.ones((0, 5)), top_p=0.5).shape == (0, 5)


@huge
@pytest.mark.parametrize("size", [512, 50_257, 2**19])
def test_past_two_to_the_31_elements(rng, size):
    def every_path(logits, bitmask, keys, temperature, top_k, top_p):
        plain = {"bitmask": bitmask, "temperature": temperature}
        return [
            jk.sample(keys, logits, bitmask=bitmask, temperature=0),
            jk.sample(keys, logits, **plain),
            jk.sample(keys, logits, **plain, top_k=top_k, top_p=top_p),
            jk.log_probs(logits, **plain, top_k=top_k, top_p=top_p),
        ]

    rows = normal(rng, (4, size), "bfloat16", scale=3), pack_bits(rng.random((4, size)) < 0.9)
    settings = map(np.array, ([0, 1, 1, 0.7], [0, 40, 400, 0], [1, 0.9, 1, 0.8]))
    args = *rows, jax.random.key_data(jax.random.split(KEY, 4)), *settings
    found = run("sample", partial(at_the_end, every_path), *args)
    jax.tree.map(assert_same, found, run("sample", every_path, *args))


@pytest.mark.parametrize(
    "arguments, error, message",
    [
        ({"temperature": -1}, ValueError, "temperature must be finite and at least 0, got -1"),
        ({"temperature": np.array([1, np.nan])}, ValueError, "temperature .* got nan"),
        ({"temperature": None}, TypeError, "temperature must be an array"),
        ({"top_p": 1.5}, ValueError, r"top_p must lie in \[0, 1\], got 1.5"),
        ({"min_p": -0.1}, ValueError, r"min_p must lie in \[0, 1\]"),
        ({"top_k": 2.5}, TypeError, "top_k must have a dtype of kind integer"),
        ({"top_k": np.ones(3, "i")}, ValueError, r"top_k must have shape \(\) or \(2,\), got \(3,"),
        ({"bitmask": np.ones(1, "i")}, ValueError, "bitmask must have the logits' batch shape"),
        (
            {"logits": np.ones((2, 0), "f")},
            ValueError,
            "logits must have 1 to 1048576 tokens, got 0",
        ),
        ({"logits": np.ones(2**20 + 1, "f")}, ValueError, "logits must have 1 to 1048576 tokens"),
        ({"key": 0}, TypeError, "key must come from jax.random.key"),
        ({"key": np.ones((3, 2), "uint32")}, ValueError, r"key must have shape \(\) or \(2,\)"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=f"sample: {message}"):
        jk.sample(**{"key": KEY, "logits": jnp.ones((2, 5)), **arguments})
