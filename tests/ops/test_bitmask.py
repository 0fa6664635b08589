from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk
from support.helpers import LOGIT_DTYPES, assert_same, at_the_end, huge, normal, pack_bits, run
from support.oracles.bitmask import masked


@pytest.mark.parametrize("dtype", LOGIT_DTYPES)
@pytest.mark.parametrize("shape", [(1,), (31,), (3, 32), (2, 3, 1000), (3, 50257), (70000, 8)])
def test_cleared_bits_become_minus_infinity(rng, shape, dtype):
    logits, allowed = normal(rng, shape, dtype), rng.random(shape) < 0.5
    logits[rng.random(shape) < 0.1] = np.nan
    args = logits, pack_bits(allowed)
    assert_same(run("apply_token_bitmask", jk.apply_token_bitmask, *args), masked(logits, allowed))
    assert_same(jax.jit(jk.reference.apply_token_bitmask)(*args), masked(logits, allowed))


@huge
@pytest.mark.parametrize("size", [4096, 4099])
def test_past_two_to_the_31_elements(rng, size):
    logits, allowed = normal(rng, (3, size), "bfloat16"), rng.random((3, size)) < 0.5
    last_rows = partial(at_the_end, jk.apply_token_bitmask)
    found = run("apply_token_bitmask", last_rows, logits, pack_bits(allowed))
    assert_same(found, masked(logits, allowed))


@pytest.mark.parametrize("mask_size", [151_669, 32, 160_000])
def test_padding_is_masked_and_spare_words_are_ignored(rng, mask_size):
    logits = normal(rng, (2, 151_936))
    bitmask = pack_bits(np.ones((2, mask_size), bool))
    expected = masked(logits, np.arange(151_936) < mask_size)
    assert_same(run("apply_token_bitmask", jk.apply_token_bitmask, logits, bitmask), expected)
    assert_same(jk.reference.apply_token_bitmask(logits, bitmask), expected)


@pytest.mark.parametrize("shape, words", [((0, 40), 2), ((2, 0), 0), ((2, 40), 0)])
def test_empty(shape, words):
    result = jk.apply_token_bitmask(jnp.ones(shape), jnp.ones((shape[0], words), "int32"))
    assert_same(result, np.full(shape, -np.inf, "float32"))


def test_masked_logits_get_no_gradient(rng):
    logits, allowed = normal(rng, (2, 70)), rng.random((2, 70)) < 0.5

    def loss(logits):
        return jax.nn.logsumexp(jk.apply_token_bitmask(logits, pack_bits(allowed)), -1).sum()

    gradient = run("apply_token_bitmask", jax.grad(loss), logits)
    np.testing.assert_allclose(gradient, jax.nn.softmax(masked(logits, allowed)), rtol=1e-5)


@pytest.mark.parametrize(
    "logits, bitmask, error, message",
    [
        (np.ones((2, 3, 8), "f"), np.ones((2, 1), "i"), ValueError, r"bitmask .*\[\.\.\., -1, :\]"),
        (np.ones((2, 8), "f"), np.ones((1, 1), "i"), ValueError, r"bitmask .* shape \(2,\)"),
        (np.ones(8, "f"), np.ones(8, bool), TypeError, "bitmask must have dtype int32, got bool"),
        (np.ones(8, "i"), np.ones(1, "i"), TypeError, "logits must have dtype"),
        (1.0, np.ones(1, "i"), ValueError, "logits must have shape"),
    ],
)
def test_bad_arguments(logits, bitmask, error, message):
    with pytest.raises(error, match=f"apply_token_bitmask: {message}"):
        jk.apply_token_bitmask(logits, bitmask)


def test_a_key_is_not_logits():
    with pytest.raises(TypeError, match=r"logits must have dtype .* got key<"):
        jk.apply_token_bitmask(jax.random.key(0), np.ones(1, "i"))


def test_an_entry_for_each_token_warns():
    with pytest.warns(UserWarning, match=r"a word for each of the 100 tokens.*jnp\.where"):
        jk.apply_token_bitmask(jnp.zeros((2, 100)), jnp.ones((2, 100), "int32"))
