"""Checks of scores and losses against float64."""

from functools import partial

import jax
import numpy as np

import jaxkern as jk
from support.helpers import assert_rounded, f64, normal, pack_bits, run_in
from support.oracles import score as oracle


def with_gradient(function):
    """From a cotangent and the arguments to the results and the arguments' gradients."""

    def both(cotangent, *args):
        results, pull_back = jax.vjp(function, *args)
        return results, pull_back(cotangent)

    return both


def assert_values(actual, exact):
    assert (actual.dtype, actual.shape) == ("float32", exact.shape)
    np.testing.assert_allclose(actual, exact, rtol=5e-7, atol=5e-6)


def assert_gradient(actual, exact, dtype):
    """An f32 probability is right to about 1e-6 of itself, and the largest is at most 1."""
    assert_rounded(actual, exact, dtype, slack=1e-5 * np.abs(exact) + 3e-6)


def check_scores(rng, logits, module=jk, allowed=None, **settings):
    batch = logits.shape[:-1]
    possible = np.isfinite(f64(logits)) & (True if allowed is None else allowed)
    tokens = (rng.random(logits.shape) * possible).argmax(-1)
    cotangents = jk.TokenScores(*normal(rng, (3, *batch), scale=0.5))
    bitmask = None if allowed is None else pack_bits(allowed)
    op = partial(module.score_tokens, tokens=tokens, bitmask=bitmask, **settings)
    found, (gradient,) = run_in(
        module, "score score_backward", with_gradient(op), cotangents, logits
    )
    allowed = True if allowed is None else allowed
    exact, exact_gradient = oracle.scores(logits, tokens, cotangents, allowed=allowed, **settings)
    jax.tree.map(assert_values, tuple(found), exact)
    assert_gradient(gradient, exact_gradient, logits.dtype)


def check_fused_loss(rng, tokens, vocabulary, dtype, with_bias=False, **settings):
    """The kernel of a summed `linear_cross_entropy`. With an identity for `hidden`, the logits are
    the weight's rows, and their gradient is the weight's.
    """
    hidden, weight = np.eye(tokens, dtype=dtype), normal(rng, (tokens, vocabulary), dtype, scale=3)
    bias = normal(rng, vocabulary) if with_bias else None
    labels = np.where(np.arange(tokens) == 1, -100, rng.integers(0, vocabulary, tokens))

    def loss(weight):
        with jax.default_matmul_precision("highest"):
            return jk.linear_cross_entropy(
                hidden, weight, labels, bias=bias, reduction="sum", **settings
            )

    total, gradient = run_in(jk, "cross_entropy", jax.value_and_grad(loss), weight)
    logits = f64(weight) + (0 if bias is None else bias)
    losses, exact = oracle.cross_entropy(logits, labels, np.ones(tokens), **settings)
    np.testing.assert_allclose(total, losses.sum(), rtol=1e-6, atol=1e-6)
    assert_gradient(gradient, exact, dtype)
