"""What scores and losses compile to when tokens, the vocabulary or the weight are sharded."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import jaxkern as jk
from support.helpers import assert_agree, kernels_in, normal, pack_bits
from support.meshes import (
    collectives_in,
    collectives_in_loops,
    compile_on,
    first_operand_size,
    make_mesh,
)

auto_and_explicit = pytest.mark.parametrize("kind", ["Auto", "Explicit"])
pytestmark = pytest.mark.usefixtures("exact_products")

BATCH, LENGTH, WIDTH, VOCABULARY, CHUNK = 8, 6, 20, 344, 5
COUNT = BATCH * LENGTH
_rng = np.random.default_rng(0)
HIDDEN = normal(_rng, (BATCH, LENGTH, WIDTH))
WEIGHT, BIAS = normal(_rng, (WIDTH, VOCABULARY), scale=0.3), normal(_rng, VOCABULARY)
LOGITS = HIDDEN @ WEIGHT
ALLOWED = _rng.random(LOGITS.shape) < 0.5
TOKENS = (_rng.random(LOGITS.shape) * ALLOWED).argmax(-1).astype("int32")
LABELS = np.where(_rng.random(TOKENS.shape) < 0.3, -100, TOKENS)


def loss(module, hidden, weight, bias, tokens):
    return module.linear_cross_entropy(
        hidden, weight, tokens, bias=bias, chunk=CHUNK, label_smoothing=0.1, z_loss=0.01
    )


def scores(module, hidden, weight, bias, tokens):
    found = module.linear_score_tokens(
        hidden, weight, jnp.abs(tokens), bias=bias, chunk=CHUNK, temperature=0.8
    )
    return sum(jnp.sin(score) for score in found).mean()


def tied(module, hidden, embedding, bias, tokens):
    return loss(module, hidden, embedding.T, bias, tokens)


def compile_gradient(kind, op, specs, args=(HIDDEN, WEIGHT, BIAS, LABELS), shape=(4, 2)):
    """The program, once its results have matched the reference's on one device."""

    def gradient(module, *args):
        return jax.value_and_grad(partial(op, module), (0, 1, 2))(*args)

    compiled, results = compile_on(make_mesh(kind, shape), partial(gradient, jk), args, specs)
    assert_agree(results, jax.jit(partial(gradient, jk.reference))(*args))
    return compiled


def logits_of_a_chunk(compiled):
    kernel = "cross_entropy" if "cross_entropy" in kernels_in(compiled) else "score_backward"
    return first_operand_size(compiled, kernel)


@auto_and_explicit
@pytest.mark.parametrize("op, spec", [(loss, P("x", "y")), (scores, P("x"))])
def test_each_device_chunks_its_own_tokens_and_the_gradient_is_reduced_once(kind, op, spec):
    compiled = compile_gradient(kind, op, (spec, P(), P(), spec))
    assert logits_of_a_chunk(compiled) == CHUNK * VOCABULARY
    assert not collectives_in_loops(compiled)
    assert sorted(c for c in collectives_in(compiled) if c.size > 1) == [
        ("all-reduce", "f32", VOCABULARY),
        ("all-reduce", "f32", WEIGHT.size),
    ]


@auto_and_explicit
@pytest.mark.parametrize("op, tokens", [(loss, P()), (scores, P("x"))])
def test_a_sharded_vocabulary_reduces_only_numbers_and_the_gradient_of_hidden(kind, op, tokens):
    compiled = compile_gradient(kind, op, (tokens, P(None, "y"), P("y"), tokens))
    assert logits_of_a_chunk(compiled) == CHUNK * VOCABULARY // 2
    assert {c.kind for c in collectives_in(compiled)} == {"all-reduce"}
    of_parameters = {VOCABULARY // 2, WEIGHT.size // 2} if tokens else set()
    sizes = {c.size for c in collectives_in(compiled)}
    assert sizes == {1, CHUNK, CHUNK * WIDTH} - (set() if tokens else {1}) | of_parameters


@auto_and_explicit
def test_tied_embeddings_with_a_sharded_vocabulary(kind):
    args = HIDDEN, WEIGHT.T, BIAS, LABELS
    compiled = compile_gradient(kind, tied, (P("x"), P("y"), P("y"), P("x")), args)
    assert logits_of_a_chunk(compiled) == CHUNK * VOCABULARY // 2
    assert {c.kind for c in collectives_in(compiled)} == {"all-reduce"}


@pytest.mark.parametrize(
    "kind, op, weight",
    [
        ("Auto", loss, P("x")),
        ("Auto", scores, P("x", "y")),
        ("Explicit", loss, P("x", "y")),
        ("Explicit", loss, P(None, "x")),
        ("Explicit", scores, P(None, ("x", "y"))),
    ],
)
def test_a_weight_on_the_mesh_axis_of_the_tokens_is_gathered_once(kind, op, weight):
    compiled = compile_gradient(kind, op, (P("x"), weight, P(), P("x")))
    is_split = "y" in jax.tree.leaves(tuple(weight))
    assert logits_of_a_chunk(compiled) == CHUNK * VOCABULARY // (1 + is_split)
    assert collectives_in_loops(compiled) == ({"all-reduce"} if is_split else set())


def test_auto_axes_are_right_with_the_vocabulary_on_the_mesh_axis_of_the_tokens():
    compiled = compile_gradient("Auto", loss, (P("x"), P(None, "x"), P(), P("x")), shape=(2, 1))
    assert "jaxkern_" in compiled.as_text()


def test_shards_of_unequal_size():
    def uneven(module, hidden, weight, bias, tokens):
        if module is jk:
            hidden = jax.lax.with_sharding_constraint(hidden, P(None, "x"))
            weight = jax.lax.with_sharding_constraint(weight, P(None, "y"))
        return loss(module, hidden, weight, bias, tokens)

    args = HIDDEN, WEIGHT[:, :-1], BIAS[:-1], np.minimum(LABELS, VOCABULARY - 2)
    compile_gradient("Auto", uneven, [P()] * 4, args)


@pytest.mark.parametrize("kind, axes, shards", [("Auto", "y", 2), ("Explicit", ("x", "y"), 8)])
def test_the_kernels_run_on_each_shard_of_ready_logits(kind, axes, shards):
    """A shard starts inside a word of the bitmask."""

    def gradient(module, logits, bitmask):
        def total(logits):
            found = module.score_tokens(logits, TOKENS, bitmask=bitmask, temperature=0.7)
            losses = module.cross_entropy(logits, LABELS, label_smoothing=0.1, soft_cap=4)
            return sum(jnp.sin(value) for value in (*found, losses)).mean()

        return jax.value_and_grad(total)(logits)

    args, specs = (LOGITS, pack_bits(ALLOWED)), (P(None, None, axes), P())
    compiled, results = compile_on(make_mesh(kind), partial(gradient, jk), args, specs)
    for kernel in ("score", "score_backward"):
        assert first_operand_size(compiled, kernel) == LOGITS.size // shards
    assert {(c.kind, c.size) for c in collectives_in(compiled)} == {("all-reduce", COUNT)}
    assert_agree(results, jax.jit(partial(gradient, jk.reference))(*args))


@auto_and_explicit
def test_unfiltered_log_probs_gathers_no_logits(kind):
    op = partial(jk.log_probs, temperature=0.7)
    compiled, result = compile_on(make_mesh(kind), op, [LOGITS], [P(None, None, "y")])
    assert max(c.size for c in collectives_in(compiled)) <= 2 * COUNT
    assert_agree(result, op(LOGITS))
