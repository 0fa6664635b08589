"""The benchmarks' command keeps and merges results, and each baseline computes what its op does."""

import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import jsonschema
import numpy as np
import pytest

import jaxkern as jk
from benchmarks import baselines, decoder, decoder_model, plain_losses, plain_samplers
from support.helpers import run_in

# Stands in for three modules of benchmarks: one raises, one crashes, and one works.
WITH_FAULTS = """
import os, runpy, sys, types

def measure(then):
    from benchmarks.table import Table
    Table("Title", "op", "µs", "XLA µs", "% of copy").row("add", 1.23456, 250.4, 99)
    then()

for name, then in dict(streams=lambda: 1 / 0, scaling=lambda: os._exit(9), comparison=int).items():
    sys.modules[f"benchmarks.{name}"] = types.SimpleNamespace(main=lambda then=then: measure(then))
runpy.run_module("benchmarks", run_name="__main__")
"""
TINY = decoder_model.Config(2, 32, 4, 2, 64, vocabulary=257, positions=256)


def python(*arguments):
    root = Path(__file__).parents[1]
    return subprocess.run([sys.executable, *arguments], cwd=root, capture_output=True, text=True)


def test_results_outlive_failures_and_merge_with_another_run(tmp_path):
    first, merged = tmp_path / "first", tmp_path / "merged"
    run = python("-c", WITH_FAULTS, "streams", "scaling", "comparison", "--out", first)
    assert run.returncode == 1
    assert "ZeroDivisionError" in run.stderr
    assert "Failed: streams, scaling\n" in run.stderr
    saved = json.loads((first / "results.json").read_text())
    assert list(saved) == ["streams", "comparison"]
    assert saved["streams"][0]["rows"] == [["add", 1.23456, 250.4, 99]]

    other = tmp_path / "other.json"
    other.write_text(json.dumps({"norms.decoding": saved["streams"]}))
    assert python("-m", "benchmarks", "--load", first, other, "--out", merged).returncode == 0
    assert (merged / "results.md").read_text("utf-8").count("| add | 1.23 | 250 | 99.0 |") == 3
    assert (merged / "results.png").read_bytes().startswith(b"\x89PNG")


def test_each_section_has_its_own_process(tmp_path):
    script = """
import os, runpy, sys, types
report = lambda: print("process", os.getpid())
sys.modules["benchmarks.decoder"] = types.SimpleNamespace(batch_1=report, batch_32=report)
runpy.run_module("benchmarks", run_name="__main__")
"""
    lines = python("-c", script, "decoder", "--out", tmp_path).stdout.splitlines()
    assert len({line for line in lines if line.startswith("process")}) == 2


def test_an_unknown_section_is_named():
    assert "no section is named nrms" in python("-m", "benchmarks", "nrms").stderr


def test_both_decoders_compute_the_same_logits():
    weights, cache = decoder_model.random_weights(TINY), decoder_model.random_cache(TINY, 3)
    args = weights, jnp.arange(3), cache, 9
    ours, plain = (
        run_in(ops, "norm", partial(decoder_model.decode_step, TINY, ops), *args)[0]
        for ops in (jk, baselines)
    )
    assert 2 < plain.std() < 4
    assert np.linalg.norm(ours - plain) < 0.02 * np.linalg.norm(plain)


@pytest.mark.parametrize("op", ["rms_norm", "layer_norm", "add_rms_norm", "add_layer_norm"])
def test_the_plain_norms_and_their_gradients_match_the_ops(rng, op):
    summands = rng.normal(1, 1, (1 + ("add" in op), 3, 16, 5)).astype("float32")
    parameters = rng.normal(1, 1, (1 + ("layer" in op), 16)).astype("float32")

    def results_and_gradients(module):
        norm = partial(getattr(module, op), axis=1)
        results, pull_back = jax.vjp(norm, *summands, *parameters)
        return results, pull_back(jax.tree.map(jnp.cos, results))

    plain, ours = (jax.jit(partial(results_and_gradients, module))() for module in (baselines, jk))
    jk.assert_close(plain, ours, rtol=1e-4, atol=1e-4)


def test_the_plain_splice_matches_the_op(rng):
    hidden, embeddings = (rng.normal(size=(3, rows, 4)).astype("float32") for rows in (9, 2))
    np.testing.assert_array_equal(
        baselines.splice(hidden, embeddings, 5), jk.splice(hidden, embeddings, 5)
    )


@pytest.mark.parametrize("name", baselines.MERGES)
def test_each_plain_merge_matches_the_op(rng, name):
    mask = rng.random((3, 9)) < 0.4
    hidden = rng.normal(size=(3, 9, 4)).astype("float32")
    embeddings = rng.normal(size=(mask.sum() + 2, 4)).astype("float32")  # two are spare
    merged = jax.jit(baselines.MERGES[name])(hidden, embeddings, mask)
    np.testing.assert_array_equal(merged, jk.merge_embeddings(hidden, embeddings, mask))


@pytest.mark.parametrize("op", ["cross_entropy", "score_tokens"])
@pytest.mark.parametrize("prefix", ["", "tuned_"])
@pytest.mark.parametrize(
    "form", [plain_losses.whole, partial(plain_losses.in_chunks, chunk=4)], ids=["whole", "chunks"]
)
def test_the_plain_losses_and_their_gradients_match_the_ops(rng, op, prefix, form):
    hidden, weight = (rng.normal(size=shape).astype("float32") for shape in [(8, 5), (5, 30)])

    def results_and_gradients(function):
        results, pull_back = jax.vjp(lambda *layer: function(*layer, jnp.arange(8)), hidden, weight)
        return jax.tree.leaves((results, pull_back(jax.tree.map(jnp.cos, results))))

    functions = form(getattr(plain_losses, prefix + op)), plain_losses.whole(getattr(jk, op))
    with jax.default_matmul_precision("highest"):
        plain, ours = (jax.jit(partial(results_and_gradients, f))() for f in functions)
    jk.assert_close(plain, ours, rtol=1e-4, atol=1e-4)


def masked_logits(rng, shape):
    return np.where(rng.random(shape) < 0.95, rng.normal(0, 3, shape), -np.inf).astype("float32")


@pytest.mark.parametrize("top_k", [0, 50])
@pytest.mark.parametrize(
    "keep",
    [
        plain_samplers.filter_by_sorting,
        partial(plain_samplers.filter_by_bisection, ways=2),
        partial(plain_samplers.filter_by_bisection, ways=4),
    ],
    ids=["sort", "2-way", "4-way"],
)
def test_each_plain_filter_keeps_the_same_tokens_as_the_op(rng, keep, top_k):
    logits = masked_logits(rng, (4, 5000))
    logits[0, 7] = 60
    kept = jax.jit(keep, static_argnums=(1, 2))(logits, top_k, 0.9) > -np.inf
    np.testing.assert_array_equal(kept, jk.log_probs(logits, top_k=top_k, top_p=0.9) > -np.inf)


def test_the_two_stage_top_k_matches_lax(rng):
    logits = masked_logits(rng, (3, 10_000))
    logits[0, 130:170] += 20  # many of the largest in one block
    found = jax.jit(plain_samplers.two_stage_top_k, static_argnums=1)(logits, 50)
    np.testing.assert_array_equal(found, jax.lax.top_k(logits, 50))


@pytest.mark.parametrize(
    "top_k, top_p, sample",
    [
        pytest.param(*settings, sample, id=f"{settings} {name}")
        for settings in [(6, 0.8), (0, 0.8), (0, 1.0)]
        for name, sample in plain_samplers.candidates(*settings).items()
    ]
    + [pytest.param(6, 0.8, plain_samplers.by_sorting(6, 0.8), id="sort")],
)
def test_each_plain_sampler_draws_from_the_distribution_of_the_op(top_k, top_p, sample):
    draws, logits = 2000, np.full(300, -np.inf, "float32")
    logits[[3, 40, 127, 128, 200, 256, 290, 299]] = np.log([10, 25, 7, 20, 8, 15, 9, 6])
    tokens = jax.jit(sample)(jax.random.key(0), np.tile(logits, (draws, 1)))
    counts = np.bincount(tokens, minlength=len(logits))
    expected = draws * np.exp(jk.log_probs(logits, top_k=top_k, top_p=top_p))
    assert np.all(np.abs(counts - expected) <= 4 * np.sqrt(expected))


def test_the_guided_decoder_writes_records_and_never_idles():
    vocab = jk.Vocabulary([*(bytes([byte]) for byte in range(256)), None], stop_tokens=[256])
    guide = jk.Guide(vocab, [jk.Grammar.from_json_schema(decoder.SCHEMA)])
    config = TINY._replace(positions=1280)
    weights, cache = decoder_model.random_weights(config), decoder_model.random_cache(config, 1)
    generate = decoder.generator(config, jk, partial(jk.sample, top_p=decoder.TOP_P), 1280)
    tokens, state, _ = generate(weights, guide, jax.random.key(0), cache)
    assert not state.done.any()
    record, _ = json.JSONDecoder().raw_decode(vocab.decode(tokens[:, 0])[1:].lstrip())
    jsonschema.validate(record, decoder.SCHEMA["items"])
