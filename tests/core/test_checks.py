"""Numbers past a dtype's range, NumPy's integers, and symbolic sizes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk
from support.helpers import assert_agree

LOGITS = np.arange(8, dtype="float32").reshape(2, 4)


@pytest.mark.parametrize(
    "top_k",
    [[2**40, 1], (2**70, 1), [-(2**70), 1], np.array([2**32 + 1, 1]), [np.uint64(2**63), 1]],
    ids=str,
)
def test_a_top_k_past_int32_keeps_every_token(top_k):
    assert np.isfinite(jk.log_probs(LOGITS, top_k=top_k)).sum(-1).tolist() == [4, 1]


@pytest.mark.parametrize("temperature", [2**40, [2**40] * 2, np.int64(2**32)], ids=str)
def test_a_temperature_past_int32_is_not_wrapped_round(temperature):
    np.testing.assert_allclose(jk.log_probs(LOGITS, temperature=temperature), np.log(0.25), 1e-6)


def test_positions_past_int32_in_a_list():
    hidden, rows = LOGITS[None], -LOGITS[:1]
    assert_agree(jk.splice(hidden, rows, [2**32]), hidden)
    merged = jk.merge_embeddings(hidden, rows, np.array([[True, False]]), offset=[2**32])
    assert np.isnan(merged).all(-1).tolist() == [[True, False]]


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: jk.log_probs(LOGITS, temperature=10**400), "log_probs: temperature .* too large"),
        (lambda: jk.log_probs(LOGITS, top_p=[2**40, 1]), r"log_probs: top_p must lie in \[0, 1\]"),
        (lambda: jk.log_probs(LOGITS, bitmask=[[2**31], [1]]), "log_probs: bitmask .* too large"),
        (lambda: jk.rms_norm(LOGITS, eps=10**400), "rms_norm: eps must be finite"),
    ],
)
def test_a_number_that_is_too_large_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_numpy_integers_are_whole_numbers():
    one = np.int64(1)
    assert_agree(jk.rms_norm(LOGITS, axis=one, eps=one), jk.rms_norm(LOGITS, axis=1, eps=1))
    assert_agree(jk.splice(LOGITS, LOGITS[:1], one), LOGITS[[0, 0]])
    assert_agree(jk.log_probs(LOGITS, top_k=np.int8(2)), jk.log_probs(LOGITS, top_k=2))


def test_static_integers():
    for one in (np.uint8(1), jnp.int32(1)):
        assert jk.TokenHistory.start([0], one).vocab_size == 1
    assert_agree(jk.top_k(LOGITS, True), jk.top_k(LOGITS, 1))
    for wrong in (True, 1.0):
        with pytest.raises(TypeError, match="start: vocab_size must be a static integer"):
            jk.TokenHistory.start([0], wrong)


def export_for(shape, function, constraints=()):
    spec = jax.ShapeDtypeStruct(
        jax.export.symbolic_shape(shape, constraints=constraints), "float32"
    )
    kernels = [
        jax.export.DisabledSafetyCheck.custom_call(f"jaxkern_{k}") for k in ("sample", "splice")
    ]
    return jax.export.export(jax.jit(function), disabled_checks=kernels)(spec)


@pytest.mark.parametrize("module", [jk, jk.reference], ids=["kernel", "reference"])
@pytest.mark.parametrize(
    "call, message, constraint",
    [
        (lambda m, x: m.log_probs(x, top_k=2), "log_probs: logits .* got v", "v <= 100"),
        (lambda m, x: m.sample(jax.random.key(0), x), "sample: logits .* got v", "v <= 100"),
        (lambda m, x: m.splice(x, jnp.ones_like(x[:1]), 1), "splice: start .* in t", "t >= 2"),
    ],
    ids=["log_probs", "sample", "splice"],
)
def test_a_symbolic_size_needs_a_constraint(module, call, message, constraint):
    with pytest.raises(ValueError, match=f"{message}.* constraints"):
        export_for("t, v", lambda x: call(module, x))
    exported = export_for("t, v", lambda x: call(module, x), [constraint])
    assert_agree(exported.call(LOGITS), call(jk, LOGITS))
