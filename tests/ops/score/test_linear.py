"""`linear_score_tokens` and `linear_cross_entropy`."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxkern as jk
from support.helpers import assert_agree, assert_same, f64, huge, jit_calling, normal, run, run_in
from support.oracles import score as oracle
from support.score import check_fused_loss, with_gradient

both = pytest.mark.parametrize("module", [jk, jk.reference], ids=["kernel", "reference"])
pytestmark = pytest.mark.usefixtures("exact_products")


def layer(rng, batch, width=16, vocabulary=101, dtype="float32", ignored=0.3):
    hidden = normal(rng, (*batch, width), dtype)
    weight = normal(rng, (width, vocabulary), dtype, scale=2 / width**0.5)
    labels = np.where(rng.random(batch) < ignored, -100, rng.integers(0, vocabulary, batch))
    return hidden, weight, labels.astype("int32")


def assert_near(actual, exact):
    jax.tree.map(partial(np.testing.assert_allclose, rtol=2e-5, atol=2e-5), actual, exact)


@pytest.mark.parametrize(
    "vocabulary, dtype, settings",
    [
        (1, "float32", {}),
        (37, "bfloat16", {"label_smoothing": 0.1, "with_bias": True}),
        (50_257, "bfloat16", {"z_loss": 1e-3}),
        (50_257, "float32", {"soft_cap": 6.0, "label_smoothing": 0.1, "with_bias": True}),
    ],
)
def test_the_kernel_that_finds_the_loss_and_its_gradient(rng, vocabulary, dtype, settings):
    check_fused_loss(rng, 5, vocabulary, dtype, **settings)


@both
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_cross_entropy(rng, module, reduction):
    hidden, weight, labels = layer(rng, (3, 11))
    bias, token_weights = normal(rng, 101), np.maximum(normal(rng, (3, 11), mean=1), 0)
    hidden[labels == -100] = np.nan
    settings = {"label_smoothing": 0.1, "z_loss": 0.01, "soft_cap": 5.0}
    cotangent = normal(rng, (3, 11)) if reduction == "none" else np.float32(0.7)

    def loss(hidden, weight, bias):
        keywords = {"token_weights": token_weights, "reduction": reduction, "chunk": 8, **settings}
        return module.linear_cross_entropy(hidden, weight, labels, bias=bias, **keywords)

    kernels = "score score_backward" if reduction == "none" else "cross_entropy"
    found = run_in(module, kernels, with_gradient(loss), cotangent, hidden, weight, bias)
    hidden = np.nan_to_num(hidden)
    factors = token_weights / (token_weights[labels != -100].sum() if reduction == "mean" else 1)
    logits = f64(hidden) @ weight + bias
    losses, dlogits = oracle.cross_entropy(logits, labels, factors * cotangent, **settings)
    exact = losses * factors if reduction == "none" else (losses * factors).sum()
    assert_near(found, (exact, oracle.through_layer(hidden, weight, dlogits)))


@both
@pytest.mark.parametrize("tied", [False, True], ids=["kernel layout", "tied"])
def test_scores(rng, module, tied):
    hidden, weight, tokens = layer(rng, (3, 11), ignored=0)
    bias, temperature = normal(rng, 101), 0.5 + rng.random((3, 11), "float32")
    cotangents = jk.TokenScores(*normal(rng, (3, 3, 11)) * (rng.random((3, 11)) < 0.6))

    def scores(hidden, stored, bias):
        settings = {"bias": bias, "temperature": temperature, "soft_cap": 5.0, "chunk": 8}
        return module.linear_score_tokens(hidden, stored.T if tied else stored, tokens, **settings)

    args = cotangents, hidden, weight.T if tied else weight, bias
    found, (dhidden, dstored, dbias) = run_in(
        module, "score score_backward", with_gradient(scores), *args
    )
    logits = f64(hidden) @ weight + bias
    exact, dlogits = oracle.scores(logits, tokens, cotangents, temperature, soft_cap=5.0)
    assert_near(tuple(found), exact)
    gradients = dhidden, dstored.T if tied else dstored, dbias
    assert_near(gradients, oracle.through_layer(hidden, weight, dlogits))


def test_any_number_of_tokens_that_count(rng):
    """They go in whole chunks of 512, and then in quarters."""
    hidden, weight, labels = layer(rng, (1200,), vocabulary=11, ignored=0)
    gradient = jax.value_and_grad(partial(jk.linear_cross_entropy, chunk=512), (0, 1))
    compiled = jit_calling("cross_entropy", gradient, hidden, weight, labels)
    for count in (0, 1, 128, 129, 256, 257, 512, 513, 768, 769, 1200):
        some = np.where(rng.permutation(1200) < count, labels, -100)
        losses, dlogits = oracle.cross_entropy(f64(hidden) @ weight, some, np.ones(1200))
        exact = losses.sum(), oracle.through_layer(hidden, weight, dlogits)[:2]
        found = jax.tree.map(partial(np.multiply, max(count, 1)), compiled(hidden, weight, some))
        assert_near(found, exact)


def test_with_no_label_to_ignore_the_host_knows_the_number_of_chunks(rng):
    hidden, weight, labels = layer(rng, (1200,), vocabulary=11, ignored=0)
    loss = partial(jk.linear_cross_entropy, chunk=512, ignore_index=None, reduction="sum")
    compiled = jit_calling(
        "cross_entropy", jax.value_and_grad(loss, (0, 1)), hidden, weight, labels
    )
    loops = re.findall(r" while\(.*", compiled.as_text())
    assert loops and all("known_trip_count" in loop for loop in loops)
    losses, dlogits = oracle.cross_entropy(f64(hidden) @ weight, labels, np.ones(1200))
    exact = losses.sum(), oracle.through_layer(hidden, weight, dlogits)[:2]
    assert_near(compiled(hidden, weight, labels), exact)
    assert np.isnan(compiled(hidden, weight, np.where(np.arange(1200) == 1100, -100, labels))[0])


def optax_loss(hidden, weight, labels):
    logits = (hidden @ weight).astype("float32")
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


@pytest.mark.parametrize(
    "tokens, vocabulary, dtype, scale",
    [(600, 5003, "bfloat16", 1), (100_000, 64, "bfloat16", 1), (4096, 2000, "float16", 2.0**14)],
)
def test_the_gradients_err_no_more_than_plain_jax(rng, tokens, vocabulary, dtype, scale):
    hidden, weight, labels = layer(rng, (tokens,), 32, vocabulary, dtype, ignored=0)
    losses, dlogits = oracle.cross_entropy(f64(hidden) @ f64(weight), labels, scale / tokens)
    exact = oracle.through_layer(hidden, weight, dlogits)[:2]

    def errors(module, loss):
        args = np.float32(scale), hidden, weight
        value, found = run_in(module, "", with_gradient(partial(loss, labels=labels)), *args)
        assert value == pytest.approx(losses.mean(), rel=1e-4)
        return np.array([np.linalg.norm(f64(a) - b) for a, b in zip(found, exact, strict=True)])

    def plain(hidden, weight, labels):
        with_rounded_logits = jax.lax.optimization_barrier(hidden @ weight).astype("float32")
        return optax.softmax_cross_entropy_with_integer_labels(with_rounded_logits, labels).mean()

    assert (errors(jk, jk.linear_cross_entropy) <= 1.05 * errors(optax, plain)).all()


def test_a_bad_label_gives_nan_and_no_labels_give_zero(rng):
    hidden, weight, labels = layer(rng, (5,), ignored=0)
    gradient = jax.value_and_grad(jk.linear_cross_entropy, (0, 1))
    compiled = jit_calling("cross_entropy", gradient, hidden, weight, labels)
    loss, (_, dweight) = compiled(hidden, weight, np.int32([1, 2, 101, 3, 4]))
    assert np.isnan(loss) and np.isnan(dweight).all()
    assert not any(map(np.any, jax.tree.leaves(compiled(hidden, weight, labels * 0 - 100))))
    assert not any(map(np.any, jax.tree.leaves(gradient(hidden[:0], weight, labels[:0]))))


def test_a_mask_for_weights_and_mixed_dtypes(rng):
    hidden, weight, labels = layer(rng, (9,), ignored=0)
    hidden, mask = hidden.astype("bfloat16"), np.arange(9) % 2 == 0

    def masked(hidden, weight):
        return jk.linear_cross_entropy(hidden, weight, labels, token_weights=mask)

    found = run("cross_entropy", jax.value_and_grad(masked, (0, 1)), hidden, weight)
    expected = jax.value_and_grad(optax_loss, 1)(hidden[mask], weight, labels[mask])
    assert_agree((found[0], found[1][1]), expected)
    assert found[1][0].dtype == "bfloat16"


def mean_log_prob(module, *args, **settings):
    return module.linear_score_tokens(*args, **settings).log_prob.mean()


def mean_loss(module, *args, **settings):
    return module.linear_cross_entropy(*args, **settings)


each_form = pytest.mark.parametrize("form", [mean_loss, mean_log_prob])


def compiled_gradient(form, argnums, tokens=512, tied=False, mapped=False):
    def loss(hidden, weight, labels):
        weight = weight.T if tied else weight
        of_batch = partial(form, jk, chunk=32)
        if mapped:
            return jax.vmap(of_batch, (0, None, 0))(hidden, weight, labels).sum()
        return of_batch(hidden, weight, labels)

    shapes = (8, tokens // 8, 64), (4096, 64) if tied else (64, 4096), (8, tokens // 8)
    args = map(jax.ShapeDtypeStruct, shapes, ["float32", "float32", "int32"])
    return jax.jit(jax.grad(loss, argnums)).lower(*args).compile()


def scratch(compiled):
    return compiled.memory_analysis().temp_size_in_bytes


@each_form
def test_scratch_memory_depends_on_the_chunk_alone(form):
    usual, weight_bytes = scratch(compiled_gradient(form, (0, 1))), 64 * 4096 * 4
    for variant in ({"tokens": 2048}, {"tied": True}, {"mapped": True}):
        assert scratch(compiled_gradient(form, (0, 1), **variant)) < usual + weight_bytes * 0.75


@pytest.mark.parametrize(
    "form, width, argnums, chunk",
    [
        (mean_loss, 2304, (0, 1), 2048),
        (mean_loss, 4096, (0, 1), 4096),
        (mean_loss, 4096, 0, 2048),
        (mean_log_prob, 1024, (0, 1), 2048),
        (mean_log_prob, 2304, (0, 1), 4096),
    ],
)
def test_the_default_chunk_grows_for_the_gradient_of_a_wide_weight(form, width, argnums, chunk):
    args = jnp.zeros((8192, width), "bfloat16"), jnp.zeros((width, 77), "bfloat16")
    traced = jax.jit(jax.grad(partial(form, jk), argnums)).trace(*args, jnp.zeros(8192, int))
    # Every accelerator has the same chunks, and a build without CUDA warns if asked for a GPU.
    text = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert max(map(int, re.findall(r"dot_general.*-> tensor<(\d+)x77xbf16>", text))) == chunk


@pytest.mark.parametrize("form, products", [(mean_loss, 3), (mean_log_prob, 4)])
def test_a_frozen_weight_saves_a_product(form, products):
    def count(argnums):
        def loss(*args):
            return form(jk, *args, chunk=4)

        args = jnp.zeros((9, 8)), jnp.zeros((8, 20)), jnp.zeros(9, int)
        text = jax.jit(jax.grad(loss, argnums)).lower(*args).as_text()
        return text.count("dot_general"), len(re.findall(r"-> tensor<8x20xf32>", text)) > 0

    assert count((0, 1)) == (products, True)
    assert count(0) == (products - 1, False)


def sum_of_squares(tree):
    return sum((leaf**2).sum() for leaf in jax.tree.leaves(tree))


TRANSFORMATIONS = {
    "gradient of vmap": lambda f: jax.grad(
        lambda h, w, y: sum_of_squares(jax.vmap(f, (0, None, 0))(h, w, y)), (0, 1)
    ),
    "per-example gradients": lambda f: jax.vmap(jax.grad(f, (0, 1)), (0, None, 0)),
    "an ensemble": lambda f: jax.grad(
        lambda h, w, y: sum_of_squares(jax.vmap(f, (None, 0, None))(h, jnp.stack([w, -w]), y)),
        (0, 1),
    ),
    "gradient of scan": lambda f: jax.grad(
        lambda h, w, y: sum_of_squares(jax.lax.map(lambda hy: f(hy[0], w, hy[1]), (h, y))), (0, 1)
    ),
    "gradient penalty": lambda f: jax.grad(
        lambda *args: sum_of_squares(jax.grad(f, (0, 1))(*args)), (0, 1)
    ),
    "jacfwd": lambda f: jax.jacfwd(f, 1),
}


@each_form
@pytest.mark.parametrize("transform", TRANSFORMATIONS.values(), ids=TRANSFORMATIONS)
def test_transformations(rng, form, transform):
    args = layer(rng, (3, 5), 4, 7, ignored=0)
    sign = 1 if form is mean_loss else -1
    expected = jax.jit(transform(lambda *args: sign * optax_loss(*args)))(*args)
    assert_agree(jax.jit(transform(partial(form, jk, chunk=4)))(*args), expected)


def test_an_export_with_a_symbolic_number_of_tokens(rng):
    hidden, weight, labels = layer(rng, (3, 7))
    gradient = jax.jit(jax.value_and_grad(partial(jk.linear_cross_entropy, chunk=8), (0, 1)))
    types = jax.export.symbolic_args_specs((hidden, weight, labels), ("b, t, _", None, "b, t"))
    checks = [jax.export.DisabledSafetyCheck.custom_call("jaxkern_cross_entropy")]
    exported = jax.export.export(gradient, disabled_checks=checks)(*types)
    for args in [(hidden, weight, labels), (hidden[:1, :2], weight, labels[:1, :2])]:
        assert_agree(run("cross_entropy", exported.call, *args), gradient(*args))


def test_gradients_repeat_bit_for_bit(rng):
    args = layer(rng, (700,), 64, 9001, "bfloat16")
    gradient = jax.jit(jax.grad(partial(jk.linear_cross_entropy, chunk=256), (0, 1)))
    jax.tree.map(assert_same, gradient(*args), gradient(*args))


@huge
def test_a_chunk_past_2_to_the_31_logits(rng):
    hidden, weight, labels = layer(rng, (2,), 8, 2**20 + 1, "bfloat16", ignored=0)
    hidden, labels = np.tile(hidden, (1030, 1)), np.tile(labels, 1030)
    gradient = jax.grad(partial(jk.linear_cross_entropy, chunk=2060, reduction="sum"))
    dhidden = f64(run("cross_entropy", gradient, hidden, weight, labels))
    _, dlogits = oracle.cross_entropy(f64(hidden[:2]) @ f64(weight), labels[:2], np.ones(2))
    np.testing.assert_allclose(dhidden[-2:], dlogits @ f64(weight).T, atol=0.05)


HIDDEN, WEIGHT, LABELS = np.zeros((2, 3), "float32"), np.zeros((3, 5), "float32"), np.zeros(2, int)


@pytest.mark.parametrize(
    "changes, error, message",
    [
        (
            {"weight": WEIGHT.T},
            ValueError,
            r"weight must have shape \(3, vocabulary\).*embedding.T",
        ),
        ({"hidden": LABELS}, TypeError, "hidden must have dtype"),
        ({"labels": LABELS[:1]}, ValueError, r"labels must have shape \(2,\)"),
        ({"bias": WEIGHT}, ValueError, r"bias must have shape \(5,\)"),
        ({"token_weights": np.ones(3)}, ValueError, r"token_weights must have shape \(2,\)"),
        ({"reduction": "avg"}, ValueError, "reduction must be"),
        ({"chunk": 0}, ValueError, "chunk must be None or at least 1"),
        ({"chunk": 2.5}, TypeError, "chunk must be a static int"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=f"linear_cross_entropy: {message}"):
        jk.linear_cross_entropy(**{"hidden": HIDDEN, "weight": WEIGHT, "labels": LABELS} | changes)
