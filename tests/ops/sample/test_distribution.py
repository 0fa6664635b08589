from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk
from support.helpers import LOGIT_DTYPES, f64, jit_calling, normal, pack_bits, run, run_in
from support.logits import ROWS
from support.oracles.sample import assert_distribution, kept_set, probabilities

NAMES = ("temperature", "top_k", "top_p", "min_p")
SETTINGS = [
    (1.0, 0, 1.0, 0.0), (0.7, 1, 1.0, 0.0), (1.0, 50, 1.0, 0.0), (1.3, 50, 0.9, 0.0),
    (1.0, 256, 0.95, 0.001), (1.0, 257, 1.0, 0.0), (2.0, 20_000, 0.5, 0.0), (1.0, 2**30, 0.9, 0.0),
    (1.0, -1, 0.0, 0.0), (0.05, 0, 0.999, 0.0), (50.0, 0, 0.3, 0.0), (1.0, 0, 0.99999, 0.0),
    (0.8, 0, 1.0, 0.05), (1.0, 0, 1.0, 1.0), (1.0, 1000, 0.8, 0.2),
    (1.0, 0, 0.9, 0.001), (1.0, 0, 0.5, 0.2),
]  # fmt: skip


def log_probs_and_draws(module, logits, bitmask, *settings):
    keywords = dict(zip(NAMES, settings, strict=True), bitmask=bitmask)
    draws = module.sample(jax.random.key(0), logits, **keywords, return_logprob=True)
    return module.log_probs(logits, **keywords), *draws


def check_every_setting(module, rng, size, dtype, kinds, densities):
    columns = [np.array(column) for column in zip(*SETTINGS, strict=True)]
    shape, function = (len(SETTINGS), size), None
    for kind in kinds:
        for density in densities:
            logits = np.broadcast_to(ROWS[kind](rng, size).astype(jnp.dtype(dtype)), shape)
            allowed = rng.random(size) < density
            allowed[size // 3] = True
            args = logits, pack_bits(np.broadcast_to(allowed, shape)), *columns
            kernel = "sample" if module is jk else ""
            function = function or jit_calling(kernel, partial(log_probs_and_draws, module), *args)
            masked = np.where(allowed, f64(logits[0]), -np.inf)
            results = map(np.asarray, function(*args))
            for settings, log_probs, token, logprob in zip(SETTINGS, *results, strict=True):
                assert_distribution(log_probs, masked, *settings)
                assert logprob > -np.inf
                np.testing.assert_allclose(logprob, log_probs[token], rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("dtype", LOGIT_DTYPES)
@pytest.mark.parametrize("size", [1, 2, 33, 512, 1001, 32_000])
def test_kept_sets(rng, size, dtype):
    check_every_setting(jk, rng, size, dtype, ROWS, [1, 0.5, 0.002])


@pytest.mark.parametrize(
    "size, dtype, kinds",
    [
        (50_257, "float16", ["normal", "ties"]),
        (151_936, "float32", ["normal", "flat", "sorted"]),
        (262_144, "bfloat16", ["normal", "equal"]),
        (1_048_576, "float32", ["normal"]),
        (1_048_575, "bfloat16", ["ties"]),
    ],
)
def test_kept_sets_of_large_vocabularies(rng, size, dtype, kinds):
    check_every_setting(jk, rng, size, dtype, kinds, [0.9])


@pytest.mark.parametrize("size, dtype", [(1, "float32"), (1001, "bfloat16"), (32_000, "float32")])
def test_kept_sets_of_the_reference(rng, size, dtype):
    check_every_setting(jk.reference, rng, size, dtype, ROWS, [0.5])


def test_a_long_flat_tail_keeps_its_mass():
    logits = np.full(131_072, -12, jnp.bfloat16)
    logits[0] = 0
    tail = 131_071 * np.exp(-12)
    for top_p in (1.0, 0.9):
        log_probs = run("sample", partial(jk.log_probs, top_p=top_p), logits)
        assert np.exp(f64(log_probs)[1:]).sum() == pytest.approx(tail / (1 + tail), rel=1e-5)


@pytest.mark.parametrize(
    "settings", [(0.7, 50, 0.9, 0.0), (1.5, 0, 0.8, 0.0), (1.0, 300, 0.99, 0.02)]
)
def test_agrees_with_the_logits_processors_of_transformers(rng, settings):
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    temperature, top_k, top_p, min_p = settings
    logits = normal(rng, (16, 2000), scale=3)
    warpers = [transformers.TemperatureLogitsWarper(temperature)]
    warpers += [transformers.TopKLogitsWarper(top_k)] if top_k else []
    warpers += [transformers.TopPLogitsWarper(top_p), transformers.MinPLogitsWarper(min_p)]
    scores = torch.from_numpy(f64(logits))
    for warper in warpers:
        scores = warper(None, scores)
    log_probs = run(
        "sample", partial(jk.log_probs, **dict(zip(NAMES, settings, strict=True))), logits
    )
    np.testing.assert_allclose(log_probs, scores.log_softmax(-1).numpy(), atol=1e-5)


def test_masks_made_by_llguidance(rng):
    llguidance = pytest.importorskip("llguidance")
    masks = pytest.importorskip("llguidance.numpy")
    tokenizer = llguidance.LLTokenizer("byte")
    matcher = llguidance.LLMatcher(tokenizer, llguidance.LLMatcher.grammar_from_regex("[0-9a-c]+"))
    bitmask = masks.allocate_token_bitmask(1, tokenizer.vocab_size)
    masks.fill_next_token_bitmask(matcher, bitmask, 0)
    log_probs = run("sample", partial(jk.log_probs, bitmask=bitmask), normal(rng, (1, 384)))
    assert bytes(np.flatnonzero(log_probs[0] > -np.inf).tolist()) == b"0123456789abc"


@pytest.mark.parametrize("module", [jk, jk.reference], ids=["kernel", "reference"])
def test_derivatives_hold_the_kept_set_fixed(rng, module):
    logits, cotangent = normal(rng, (2, 100), scale=2)
    logits[7] = -np.inf
    settings = {"temperature": 0.5, "top_k": 30, "top_p": 0.95}
    kept = kept_set(logits, **settings)
    p = probabilities(logits, kept, 0.5)

    def loss(logits):
        return jnp.sum(module.log_probs(logits, **settings) * cotangent, where=kept)

    total = cotangent[kept].sum()
    gradient, hessian = run_in(
        module, "sample", lambda x: (jax.grad(loss)(x), jax.hessian(loss)(x)), logits
    )
    np.testing.assert_allclose(gradient, 2 * (kept * cotangent - total * p), atol=1e-5)
    np.testing.assert_allclose(hessian, -4 * total * (np.diag(p) - np.outer(p, p)), atol=1e-5)

    def drawn(logits):
        return module.sample(jax.random.key(0), logits, **settings, return_logprob=True)[::-1]

    gradient, token = run_in(module, "sample", jax.grad(drawn, has_aux=True), logits)
    np.testing.assert_allclose(gradient, 2 * ((np.arange(100) == token) - p), atol=1e-5)


def test_the_gradient_is_that_of_the_token_that_was_drawn(rng):
    """With so many boundaries, the kernel and the reference draw apart in some of these rows."""
    logits = normal(rng, (64, 100_000), scale=0.1)

    def drawn(logits):
        tokens, logprobs = jk.sample(jax.random.key(0), logits, top_p=0.99, return_logprob=True)
        return logprobs.sum(), tokens

    gradient, tokens = run("sample", jax.grad(drawn, has_aux=True), logits)
    np.testing.assert_array_equal(gradient.argmax(-1), tokens)


@pytest.mark.parametrize(
    "log_probability",
    [
        lambda m, x: m.log_probs(x, top_k=5, top_p=0.9),
        lambda m, x: m.sample(jax.random.key(0), x, top_p=0.9, return_logprob=True)[1],
    ],
    ids=["log_probs", "sample"],
)
def test_a_gradient_does_not_sort(rng, log_probability):
    def sorts(module):
        loss = jax.value_and_grad(lambda x: log_probability(module, x).max())
        # Before compiling, since on a GPU XLA may then turn a sort into a call of CUB.
        return "stablehlo.sort" in jax.jit(loss).lower(normal(rng, (2, 100))).as_text()

    assert sorts(jk.reference)
    assert not sorts(jk)
