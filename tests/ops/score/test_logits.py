"""`score_tokens` and `cross_entropy`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxkern as jk
from support.helpers import (
    LOGIT_DTYPES,
    assert_agree,
    assert_same,
    at_the_end,
    f64,
    huge,
    normal,
    pack_bits,
    run,
    run_in,
)
from support.oracles import score as oracle
from support.score import assert_gradient, assert_values, check_scores, with_gradient

both = pytest.mark.parametrize("module", [jk, jk.reference], ids=["kernel", "reference"])
KERNELS = "score score_backward"


@pytest.mark.parametrize(
    "shape, dtype",
    [
        ((1,), "float32"),
        ((70, 2), "bfloat16"),
        ((2, 3, 33), "float16"),
        ((9, 1024), "float32"),
        ((5, 50_257), "bfloat16"),
        ((3, 151_936), "float16"),
        ((2, 1_100_003), "float32"),
    ],
)
def test_scores_of_any_vocabulary(rng, shape, dtype):
    check_scores(rng, normal(rng, shape, dtype, scale=3))


@both
@pytest.mark.parametrize("dtype", LOGIT_DTYPES)
def test_the_soft_cap_comes_before_the_bitmask_and_the_temperature(rng, module, dtype):
    logits = normal(rng, (4, 5003), dtype, scale=np.array([[0.1], [1], [3], [30]]))
    allowed = rng.random(logits.shape) < np.array([[0.5], [0.001], [0.9], [0.5]])
    temperature = np.float32([0.5, 1, 2, 0.7])
    check_scores(rng, logits, module, allowed, soft_cap=5.0, temperature=temperature)


@both
def test_large_and_infinite_logits(rng, module):
    logits = normal(rng, (6, 3000), scale=3)
    logits[0] += 1e6
    logits[1] = logits[1] * 1e4
    logits[2, :2900] = -np.inf
    logits[3, ::2] = -np.inf
    logits[4] = np.sort(logits[4]) * 10  # each block has a new maximum
    logits[5] -= 1e30
    check_scores(rng, logits, module)


@both
def test_the_lowest_finite_logit_is_a_mask_too(rng, module):
    logits = normal(rng, (2, 3000))
    is_masked = np.arange(3000) < 2000

    def scores(lowest):
        op = partial(module.score_tokens, tokens=[2500, 2999], temperature=0.5)
        cotangents = jk.TokenScores(*np.ones((3, 2), "float32"))
        return with_gradient(op)(cotangents, jnp.where(is_masked, lowest, logits))

    scores = jax.jit(scores)
    assert_agree(scores(np.finfo("float32").min), scores(np.float32(-np.inf)))


@both
@pytest.mark.parametrize(
    "dtype, settings",
    [
        ("bfloat16", {}),
        ("float16", {"label_smoothing": 0.1}),
        ("float32", {"label_smoothing": 0.2, "z_loss": 1e-3, "soft_cap": 8.0}),
    ],
)
def test_cross_entropy(rng, module, dtype, settings):
    logits = normal(rng, (2, 4, 2051), dtype, scale=3)
    labels = np.array([[0, 2050, -100, 7], [-100, 1000, 512, 31]])
    cotangent = normal(rng, labels.shape, scale=0.5)
    op = with_gradient(partial(module.cross_entropy, labels=labels, **settings))
    losses, (gradient,) = run_in(module, KERNELS, op, cotangent, logits)
    exact, exact_gradient = oracle.cross_entropy(logits, labels, cotangent, **settings)
    assert_values(losses, exact)
    assert_gradient(gradient, exact_gradient, dtype)


def test_smoothing_is_exact_far_from_zero(rng):
    logits, labels = normal(rng, (3, 9000), mean=1e5), np.arange(3)
    losses = run("score", partial(jk.cross_entropy, label_smoothing=0.5), logits, labels)
    assert_values(losses, oracle.cross_entropy(logits, labels, 1, label_smoothing=0.5)[0])


def optax_loss(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits.astype("float32"), labels)


@pytest.mark.parametrize(
    "shape, dtype, scale",
    [((64, 50_257), "float32", 3), ((64, 32_000), "bfloat16", 30), ((100_000, 50), "float32", 3)],
)
def test_the_error_is_no_larger_than_that_of_optax(rng, shape, dtype, scale):
    logits, labels = normal(rng, shape, dtype, scale=scale), rng.integers(0, shape[1], shape[0])
    ones = np.ones(len(labels), "float32")
    exact = oracle.cross_entropy(logits, labels, ones)

    def errors(module, loss):
        op = with_gradient(partial(loss, labels=labels))
        losses, (gradient,) = run_in(module, KERNELS, op, ones, logits)
        return np.array(
            [np.linalg.norm(f64(a) - b) for a, b in zip((losses, gradient), exact, strict=True)]
        )

    # The gradients take the same roundings, so either may be the further off by chance.
    assert (errors(jk, jk.cross_entropy) <= [1, 1.05] * errors(optax, optax_loss)).all()


def test_agreement_with_torch(rng):
    torch = pytest.importorskip("torch")
    logits, labels = normal(rng, (6, 301), scale=3), np.array([3, 0, 300, 0, 77, 5])
    settings = {"ignore_index": 0, "label_smoothing": 0.1}
    tensor = torch.tensor(logits, requires_grad=True)
    losses = torch.nn.functional.cross_entropy(
        tensor, torch.tensor(labels), reduction="none", **settings
    )
    losses.sum().backward()
    op = with_gradient(partial(jk.cross_entropy, labels=labels, **settings))
    found, (gradient,) = run(KERNELS, op, np.ones(6, "float32"), logits)
    jk.assert_close((found, gradient), (losses, tensor.grad), rtol=1e-5, atol=1e-6)


@both
def test_an_ignored_row_may_hold_anything_and_a_bad_label_gives_nan(rng, module):
    logits = normal(rng, (7, 100))
    logits[0], logits[1, 5], logits[5, 70] = np.nan, np.inf, -np.nan
    labels = np.array([-100, -100, 100, -1, -(2**31), 3, 3])
    op = with_gradient(partial(module.cross_entropy, labels=labels, z_loss=0.1, soft_cap=9))
    losses, (gradient,) = run_in(module, KERNELS, op, np.ones(7, "float32"), logits)
    assert not np.any(losses[:2]) and not np.any(gradient[:2])
    assert np.isnan(losses[2:6]).all() and np.isnan(gradient[2:6]).all()
    assert np.isfinite(losses[6]) and np.isfinite(gradient[6]).all()


@both
def test_rows_with_no_score_leave_the_gradient_finite_when_they_are_masked_out(rng, module):
    logits, allowed = normal(rng, (4, 70)), np.ones((4, 70), bool)
    allowed[1], allowed[2, 5] = False, False
    tokens = np.array([-1, 5, 5, 5])

    def loss(logits, temperature):
        scores = module.score_tokens(
            logits, tokens, temperature=temperature, bitmask=pack_bits(allowed)
        )
        return sum(jnp.where(np.arange(4) == 3, s, 0).sum() for s in scores), scores

    gradient = jax.grad(loss, (0, 1), has_aux=True)
    (dlogits, dtemperature), scores = run_in(module, KERNELS, gradient, logits, np.float32(0.9))
    np.testing.assert_array_equal(scores.log_prob[:3], [np.nan, np.nan, -np.inf])
    assert np.isnan(scores.entropy[1]) and scores.logsumexp[1] == -np.inf
    assert not np.any(dlogits[:3]) and np.all(dlogits[3]) and np.isfinite(dtemperature)


def test_scores_are_those_of_the_sampler(rng):
    logits, bitmask = normal(rng, (5, 999), scale=3), pack_bits(rng.random((5, 999)) < 0.3)
    settings = {"temperature": 0.7, "bitmask": bitmask[:, :20]}  # a short mask forbids the rest
    tokens, logprobs = jk.sample(jax.random.key(0), logits, return_logprob=True, **settings)
    scores = run("score", partial(jk.score_tokens, **settings), logits, tokens)
    np.testing.assert_allclose(scores.log_prob, logprobs, atol=1e-5)


def test_an_invalid_traced_temperature_fails_its_own_row(rng):
    temperature = jnp.array([0, -1, np.nan, np.inf, 1])
    scores = jk.score_tokens(normal(rng, (5, 9)), np.arange(5), temperature=temperature)
    assert np.isnan(scores).tolist() == [[True] * 4 + [False]] * 3


def test_no_tokens():
    op = with_gradient(partial(jk.cross_entropy, labels=np.zeros(0, int)))
    losses, (gradient,) = op(jnp.zeros(0), jnp.zeros((0, 5)))
    assert (losses.shape, gradient.shape) == ((0,), (0, 5))


def test_the_gradient_needs_no_array_of_f32_logits():
    logits, tokens = jax.ShapeDtypeStruct((64, 4096), "bfloat16"), np.arange(64)
    gradient = jax.grad(lambda logits: sum(jk.score_tokens(logits, tokens)).sum())
    compiled = jax.jit(gradient).lower(logits).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 64 * 4096 // 8


@huge
def test_past_2_to_the_31_logits(rng):
    logits, labels = normal(rng, (2, 50_257), "bfloat16", scale=3), np.int32([5, 50_256])

    def op(logits, labels):
        losses, pull_back = jax.vjp(partial(jk.cross_entropy, labels=labels), logits)
        return losses, pull_back(jnp.ones_like(losses))[0]

    losses, gradient = run(KERNELS, partial(at_the_end, op), logits, labels)
    exact, exact_gradient = oracle.cross_entropy(logits, labels, np.ones(2))
    assert_values(losses, exact)
    assert_gradient(gradient, exact_gradient, "bfloat16")


def test_gradients_repeat_bit_for_bit(rng):
    logits, tokens = normal(rng, (9, 70_001), "bfloat16", scale=3), np.arange(9)
    gradient = jax.jit(jax.grad(lambda x: sum(jk.score_tokens(x, tokens)).sum()))
    for _ in range(3):
        assert_same(gradient(logits), gradient(logits))


LOGITS, TOKENS = np.zeros((2, 5), "float32"), np.zeros(2, int)


@pytest.mark.parametrize(
    "op, args, settings, error, message",
    [
        ("score_tokens", (TOKENS, TOKENS), {}, TypeError, "logits must have dtype"),
        ("score_tokens", (LOGITS[:, :0], TOKENS), {}, ValueError, "logits must have 1 to"),
        ("score_tokens", (LOGITS, LOGITS[:, 0]), {}, TypeError, "tokens must have a dtype"),
        ("score_tokens", (LOGITS, TOKENS[:1]), {}, ValueError, r"tokens must have shape \(2,\)"),
        ("score_tokens", (LOGITS, TOKENS), {"temperature": 0}, ValueError, "temperature must be"),
        ("score_tokens", (LOGITS, TOKENS), {"soft_cap": 0}, ValueError, "soft_cap must be"),
        ("score_tokens", (LOGITS, TOKENS), {"bitmask": TOKENS}, ValueError, "bitmask must"),
        ("cross_entropy", (LOGITS, TOKENS), {"label_smoothing": 2}, ValueError, "label_smoothing"),
        ("cross_entropy", (LOGITS, TOKENS), {"z_loss": -1}, ValueError, "z_loss must be"),
        ("cross_entropy", (LOGITS, TOKENS), {"ignore_index": 0.5}, TypeError, "ignore_index must"),
    ],
)
def test_bad_arguments(op, args, settings, error, message):
    with pytest.raises(error, match=f"{op}: {message}"):
        getattr(jk, op)(*args, **settings)
