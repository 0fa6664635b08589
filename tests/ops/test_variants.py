"""Small calls that between them launch every variant of the CUDA kernels.

Each test checks which kernel ran. The sanitizers run these first. Group norm, the rotary embedding,
top-k and penalties keep theirs with their other tests.
A new template argument or launch rule needs a case here.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk
from support.guide import reference_advance, reference_bitmask, vocabulary
from support.helpers import (
    LOGIT_DTYPES,
    assert_same,
    jit_calling,
    needs_gpu,
    normal,
    pack_bits,
    run,
)
from support.launches import launching, multiprocessors, recording, tracing_sampler
from support.logits import ROWS
from support.norm import check_gradients
from support.oracles.bitmask import masked
from support.oracles.norm import assert_norm
from support.oracles.sample import assert_distribution
from support.oracles.splice import check_merge, check_splice
from support.score import check_fused_loss, check_scores

pytestmark = needs_gpu

HALVES = ["float16", "bfloat16"]
SUMMANDS = [(x, s) for x in HALVES for s in (x, "float32")] + [("float32",) * 2, ("float64",) * 2]
# Of x, the residual and the parameters.
NORM_DTYPES = [(x, s, p) for x, s in SUMMANDS for p in ([x, "float32"] if x in HALVES else [x])]


def pack_size(dtype):
    return 16 // jnp.dtype(dtype).itemsize


def check_norm(rng, shape, dtypes, center=True, axis=-1, x_scale=1.0):
    x, residual = normal(rng, shape, dtypes[0]), normal(rng, shape, dtypes[1])
    weight, bias = normal(rng, (2, shape[axis]), dtypes[2])
    bias = bias if center else None

    def both(x, residual, weight, bias):
        norm = jk.add_layer_norm if center else jk.add_rms_norm
        total = jk.residual_add(x, residual, x_scale=x_scale)
        return norm(x, residual, weight, bias, axis=axis, x_scale=x_scale), total

    (y, total), added = run("norm residual_add", both, x, residual, weight, bias)
    assert_same(total, added)
    assert_norm(y, total, weight, bias, center, axis=axis, out_dtype=x.dtype)


@pytest.mark.parametrize("dtypes", NORM_DTYPES, ids="-".join)
@pytest.mark.parametrize("center", [True, False], ids=["layer", "rms"])
def test_few_rows(rng, x64, dtypes, center):
    for packs, variant in [(100, "1, 4"), (200, "1, 8"), (400, "2, 8"), (900, "4, 8")]:
        kernel = f"NormaliseFewRows<.*, {variant}, {str(center).lower()}>"
        with launching("NormaliseInBlocks<.*>" if "float64" in dtypes else kernel, "Add<.*>"):
            check_norm(rng, (3, packs * pack_size(dtypes[0])), dtypes, center)


@pytest.mark.parametrize("dtypes", NORM_DTYPES, ids="-".join)
@pytest.mark.parametrize(
    "rows_per_multiprocessor, packs, remainder, variant",
    [
        (0, 9, 0, "1, false"),
        (68, 8, 0, "2, false"),
        (11, 96, 0, "3, false"),
        (0, 1100, 0, "4, false"),
        (0, 25, 1, "4, true"),
    ],
    ids=["holds 1", "holds 2", "holds 3", "holds 4", "ragged"],
)
def test_rows(rng, x64, dtypes, rows_per_multiprocessor, packs, remainder, variant):
    """A scale keeps these from the kernel for few rows."""
    rows = rows_per_multiprocessor * multiprocessors() + 5
    with launching(f"NormaliseInBlocks<.*, {variant}>"):
        check_norm(rng, (rows, packs * pack_size(dtypes[1]) + remainder), dtypes, x_scale=0.5)


@pytest.mark.parametrize("dtypes", NORM_DTYPES, ids="-".join)
@pytest.mark.parametrize("remainder, ragged", [(0, "false"), (1, "true")])
def test_wide_rows(rng, x64, dtypes, remainder, ragged):
    with recording() as launches:
        check_norm(rng, (3, 4200 * pack_size(dtypes[1]) + remainder), dtypes, x_scale=0.5)
    if launches.compiled_for_hopper:
        launches.assert_has(f"NormaliseInClusters<.*, {ragged}>", in_clusters=True)
    else:
        launches.assert_has("NormaliseColumns<.*, 1>")


@pytest.mark.parametrize("x, residual", SUMMANDS)
def test_columns(rng, x64, x, residual):
    for inner, pack in [(7, 1), (24, pack_size(residual))]:
        with launching(f"NormaliseColumns<.*, {pack}>"):
            check_norm(rng, (2, 37, inner), (x, residual, x), axis=-2)


@pytest.mark.parametrize("total, y", sorted({*SUMMANDS, *(pair[::-1] for pair in SUMMANDS)}))
@pytest.mark.parametrize(
    "shape, axis, kernel",
    [
        ((9, 200), -1, "DifferentiateRows<.*>"),
        ((2, 37, 7), -2, "DifferentiateColumns<.*, 1>"),
        ((2, 37, 24), -2, "DifferentiateColumns<.*, [248]>"),
    ],
    ids=["rows", "columns", "packed columns"],
)
def test_backward(rng, x64, total, y, shape, axis, kernel):
    with launching(kernel, "AddParts<.*>"):
        check_gradients(rng, shape, total, True, axis=axis, out_dtype=y)


@pytest.mark.parametrize(
    "shape, return_sum, in_clusters",
    [((3, 20_001), True, True), ((7, 12_288), False, False), ((7, 32_768), False, True)],
    ids=["ragged in a cluster", "one stage in a block", "one stage in a cluster"],
)
def test_backward_wide_rows(rng, shape, return_sum, in_clusters):
    with recording() as launches:
        check_gradients(rng, shape, "bfloat16", True, return_sum=return_sum)
    if launches.compiled_for_hopper:
        launches.assert_has("DifferentiateRows<.*>", in_clusters=in_clusters)
    elif in_clusters:
        launches.assert_has("DifferentiateColumns<.*, 1>")


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("width", [41_001, 123_001])  # an H100 takes one row a step, and two
def test_pipelines(rng, dtype, width):
    with recording() as launches:
        check_gradients(rng, (35, width), (dtype, None, dtype, dtype), True, return_sum=False)
        x, weight = normal(rng, (35, width), dtype), normal(rng, width, "float32")
        y = run("norm", jk.layer_norm, x, weight)
        assert_norm(y, x, weight, None, True, out_dtype=dtype)
    if launches.compiled_for_hopper:
        kernels = "pipeline::Normalise<.*>", "pipeline::Differentiate<.*>"
        launches.assert_has(*kernels, in_clusters=True)


@pytest.mark.parametrize("word_bytes", [1, 2, 4, 8, 16])
def test_copies(rng, word_bytes):
    hidden, embeddings = normal(rng, (2, 2, 9, 3 * word_bytes), "int8", scale=20)
    with launching(f"CopyRows<SpliceParams, {word_bytes}>"):
        check_splice(hidden, embeddings, np.array([-2, 3], "int32"))
    hidden, embeddings = normal(rng, (2, 2, 9, 3 * word_bytes // 2), "float16")
    with launching("ListPositions", f"CopyRows<MergeParams, {max(word_bytes, 2)}>"):
        check_merge(hidden, embeddings, rng.random((2, 9)) < 0.5)


@pytest.mark.parametrize("dtype", LOGIT_DTYPES)
@pytest.mark.parametrize("size", [1001, 1000])
def test_bitmasks(rng, dtype, size):
    logits, allowed = normal(rng, (3, size), dtype), rng.random((3, size)) < 0.5
    with launching(f"ApplyBitmask<.*, {1 if size % 2 else pack_size(dtype)}>"):
        result = run("apply_token_bitmask", jk.apply_token_bitmask, logits, pack_bits(allowed))
        assert_same(result, masked(logits, allowed))


@pytest.mark.parametrize(
    "guides, rows, kernels",
    [
        (1, 2, ["MaskTokens", "AdvanceRows<false>"]),
        (1, 5, ["PlanMasks<false>", "WalkRuns<false>", "AdvanceRows<false>"]),
        (2, 5, ["PlanMasks<true>", "WalkRuns<true>", "AdvanceRows<true>"]),
    ],
    ids=["few rows", "many rows", "many guides"],
)
def test_guides(rng, guides, rows, kernels):
    def guide_with(key):
        properties = {key: {"type": "string", "maxLength": 5}, "kids": {"$ref": "#"}}
        schema = {"type": "object", "properties": properties, "required": [key]}
        grammar = jk.Grammar.from_json_schema(schema, key_order="any", extra_properties=True)
        return jk.Guide(vocabulary(300), [grammar], capacity=1 << 16)

    def step(bitmask, advance, guide, state, scores):
        mask = bitmask(guide, state)
        tokens = jnp.argmax(jk.reference.apply_token_bitmask(scores, mask), axis=-1)
        return mask, advance(guide, state, tokens)

    ours = partial(step, jk.Guide.bitmask, jk.Guide.advance)
    reference = partial(step, reference_bitmask, reference_advance)
    each = [guide_with(key) for key in ("name", "the key")[:guides]]
    budgets = 16 + 2 * np.arange(rows)
    starts = [(one, one.start(np.zeros(rows, int), max_tokens=budgets)) for one in each]
    guide, state = starts[0]
    if guides > 1:
        guide, state = jax.tree.map(lambda *leaves: jnp.stack(leaves), *starts)
        ours, reference = jax.vmap(ours), jax.vmap(reference)
    scores = normal(rng, (budgets.max(), *state.status.shape, vocabulary(300).size))
    cpu = jax.devices("cpu")[0]  # on a GPU, the reference's loops wait for the host at each turn
    with launching(*(f"guide::{kernel}" for kernel in kernels)):
        compiled = jit_calling("guide_bitmask guide_advance", ours, guide, state, scores[0])
        reference = jax.jit(reference)
        for of_step in scores:
            expected = reference(*jax.device_put((guide, state, of_step), cpu))
            mask, state = compiled(guide, state, of_step)
            jax.tree.map(assert_same, (mask, state), expected)
    assert (state.status == jk.Status.FINISHED).all()


@pytest.mark.parametrize("dtype", LOGIT_DTYPES)
@pytest.mark.parametrize(
    "size, settings, kernel",
    [
        (5001, {"temperature": 0}, "DrawFromSummaries<.*, true, 4>"),
        (5001, {}, "DrawFromSummaries<.*, false, 1>"),
        (270_001, {}, "DrawFromSummaries<.*, false, 4>"),
        (500, {}, "SampleInClusters<.*, Untraced>"),
        (20_001, {"top_k": 5}, "SampleInClusters<.*, Untraced>"),
        (20_001, {"top_p": 0.9}, "SampleInClusters<.*, Untraced>"),
        (20_001, {"min_p": 0.1}, "SampleInClusters<.*, Untraced>"),
    ],
    ids=["greedy", "unfiltered", "long", "one segment", "top_k", "top_p", "min_p"],
)
def test_samplers(rng, dtype, size, settings, kernel):
    logits = normal(rng, (2, size), dtype)
    logits[0, 7] = logits[1, -1] = 60
    with launching(kernel):
        tokens = run("sample", partial(jk.sample, **settings), jax.random.key(0), logits)
        assert tokens.tolist() == [7, size - 1]


@pytest.mark.parametrize("blocks", [1, 2])
def test_penalized_blocks_on_a_multiprocessor(rng, blocks):
    rows = 3 + (blocks - 1) * multiprocessors()
    ids = rng.integers(0, 5001, (rows, 1), np.int32)
    bias = ids, np.full(ids.shape, 60, np.float32)

    def sample(key, logits, bias):
        return jk.sample(key, logits, top_k=5, logit_bias=bias)

    with launching(f"SampleInClusters<PenalizedReader<float>, {blocks}, Untraced>"):
        tokens = run("sample", sample, jax.random.key(0), normal(rng, (rows, 5001)), bias)
        assert tokens.tolist() == ids[:, 0].tolist()


@pytest.mark.parametrize(
    "kind, top_k, path",
    [
        ("normal", 5, "shortlist"),
        ("nearly equal", 5, "shortlist overflow, radix select"),
        ("normal", 300, "radix select"),
        ("normal", 0, "window"),
        ("nearly equal", 0, "crowded window, radix select"),
        ("two levels", 0, "misplaced window, radix select"),
    ],
)
@pytest.mark.parametrize("size", [5001, 20_001], ids=["block", "cluster"])
def test_each_way_to_a_cut(rng, size, kind, top_k, path):
    logits = ROWS[kind](rng, size).astype("float32")

    def log_probs(kernel):
        with recording() as launches:
            result = np.asarray(
                run("sample", partial(jk.log_probs, top_k=top_k, top_p=0.9), logits)
            )
        launches.assert_has(kernel, in_clusters=size > 5001 and launches.compiled_for_hopper)
        return result

    untraced = log_probs("SampleInClusters<RowReader<float>, 2, Untraced>")
    assert_distribution(untraced, logits, top_k=top_k, top_p=0.9)
    with tracing_sampler() as steps:
        traced = log_probs("SampleInClusters<RowReader<float>, 2, Traced>")
    assert ", ".join(steps) == path, f"the sampler took {steps}"
    assert_distribution(traced, logits, top_k=top_k, top_p=0.9)


@pytest.mark.parametrize("dtype, arithmetic", [("float32", "float"), ("float64", "double")])
@pytest.mark.parametrize("leaves, table", [(2, "4"), (5, r"\d\d+")], ids=["few", "many"])
def test_comparisons(rng, x64, dtype, arithmetic, leaves, table):
    a = list(normal(rng, (leaves, 9001), dtype))
    b = [*a[:-1], np.where(np.arange(9001) == 9000, 100, a[-1])]
    kernels = ["SummariseTiles", "MergeTiles", "Unstack", "FindMismatch"]
    with launching(f"Probe<{arithmetic}>", *(f"{k}<{arithmetic}, {table}>" for k in kernels)):
        found, close = run(
            "compare allclose", lambda *ab: (jk.compare(*ab), jk.allclose(*ab)), a, b
        )
        assert [one.mismatches for one in found] == [0] * (leaves - 1) + [1]
        assert not close


@pytest.mark.parametrize("dtype", LOGIT_DTYPES)
def test_allclose_of_one_dense_pair(rng, dtype):
    a = normal(rng, (20_000,), dtype)
    b = np.where(np.arange(20_000) == 19_999, 100, a).astype(a.dtype)
    with launching("FindMismatchDense<.*>"):
        assert run("allclose", jk.allclose, a, a.copy())
        assert not run("allclose", jk.allclose, a, b)


@pytest.mark.parametrize("dtype", LOGIT_DTYPES)
@pytest.mark.parametrize("settings, is_plain", [({}, "true"), ({"soft_cap": 4.0}, "false")])
@pytest.mark.parametrize("size", [77, 3001, 70_001], ids=["warp", "block", "cluster"])
def test_scores(rng, dtype, settings, is_plain, size):
    kernels = [f"{name}<.*, {is_plain}>" for name in ("SumLogits", "CrossEntropyGradient")]
    with recording() as launches:
        check_scores(rng, normal(rng, (3, size), dtype, scale=3), **settings)
        if dtype == "float16":  # whose summed loss takes the other two kernels
            kernels.pop()
        else:
            check_fused_loss(rng, 3, size, dtype, with_bias=bool(settings), **settings)
    launches.assert_has(f"ScoreGradient<.*, {is_plain}>")
    launches.assert_has(*kernels, in_clusters=size > 3001 and launches.compiled_for_hopper)
