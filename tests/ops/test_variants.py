"""Small calls that between them launch every variant of the CUDA kernels but the guide's.

The sanitizers run these first. A new template argument or launch rule needs a case here.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk
from support.helpers import LOGIT_DTYPES, assert_same, needs_gpu, normal, pack_bits, run
from support.logits import ROWS
from support.norm import check_gradients
from support.oracles.bitmask import masked
from support.oracles.norm import assert_norm
from support.oracles.sample import assert_distribution
from support.oracles.splice import check_merge, check_splice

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
    for packs in (100, 200, 400, 900):
        check_norm(rng, (3, packs * pack_size(dtypes[0])), dtypes, center)


@pytest.mark.parametrize("dtypes", NORM_DTYPES, ids="-".join)
@pytest.mark.parametrize(
    "rows, packs, loose",
    [(5, 9, 0), (9001, 8, 0), (1501, 96, 0), (3, 1100, 0), (5, 25, 1), (3, 4200, 0), (3, 4200, 1)],
    ids=["holds 1", "holds 2", "holds 3", "holds 4", "ragged", "wide", "wide and ragged"],
)
def test_rows(rng, x64, dtypes, rows, packs, loose):
    """A scale keeps these from the kernel for few rows."""
    check_norm(rng, (rows, packs * pack_size(dtypes[1]) + loose), dtypes, x_scale=0.5)


@pytest.mark.parametrize("x, residual", SUMMANDS)
def test_columns(rng, x64, x, residual):
    for inner in (7, 24):
        check_norm(rng, (2, 37, inner), (x, residual, x), axis=-2)


@pytest.mark.parametrize("total, y", sorted({*SUMMANDS, *(pair[::-1] for pair in SUMMANDS)}))
@pytest.mark.parametrize("shape, axis", [((9, 200), -1), ((2, 37, 7), -2), ((2, 37, 24), -2)])
def test_backward(rng, x64, total, y, shape, axis):
    check_gradients(rng, shape, total, True, axis=axis, out_dtype=y)


def test_backward_in_a_cluster(rng):
    check_gradients(rng, (3, 20_001), "bfloat16", True)


@pytest.mark.parametrize("width", [12_288, 32_768], ids=["block", "cluster"])
def test_backward_refilling_its_one_stage(rng, width):
    check_gradients(rng, (7, width), "bfloat16", True, return_sum=False)


@pytest.mark.parametrize("row_bytes", [3, 6, 12, 24, 48])
def test_copies(rng, row_bytes):
    hidden, embeddings = normal(rng, (2, 2, 9, row_bytes), "int8", scale=20)
    check_splice(hidden, embeddings, np.array([-2, 3], "int32"))
    hidden, embeddings = normal(rng, (2, 2, 9, row_bytes // 2), "float16")
    check_merge(hidden, embeddings, rng.random((2, 9)) < 0.5)


@pytest.mark.parametrize("dtype", LOGIT_DTYPES)
@pytest.mark.parametrize("size", [1001, 1000])
def test_bitmasks(rng, dtype, size):
    logits, allowed = normal(rng, (3, size), dtype), rng.random((3, size)) < 0.5
    result = run("apply_token_bitmask", jk.apply_token_bitmask, logits, pack_bits(allowed))
    assert_same(result, masked(logits, allowed))


@pytest.mark.parametrize("dtype", LOGIT_DTYPES)
@pytest.mark.parametrize(
    "size, settings",
    [(5001, {"temperature": 0}), (5001, {}), (270_001, {}), (20_001, {"top_p": 0.9})],
    ids=["greedy", "unfiltered", "long", "filtered"],
)
def test_samplers(rng, dtype, size, settings):
    logits = normal(rng, (2, size), dtype)
    logits[0, 7] = logits[1, -1] = 60
    tokens = run("sample", partial(jk.sample, **settings), jax.random.key(0), logits)
    assert tokens.tolist() == [7, size - 1]


@pytest.mark.parametrize(
    "kind, top_k",
    [("normal", 20), ("normal", 300), ("normal", 0), ("flat", 0), ("two levels", 0)],
    ids=["shortlist", "histograms", "window", "crowded window", "misplaced window"],
)
@pytest.mark.parametrize("size", [5001, 20_001], ids=["block", "cluster"])
def test_each_way_to_a_cut(rng, size, kind, top_k):
    logits = ROWS[kind](rng, size).astype("float32")
    log_probs = run("sample", partial(jk.log_probs, top_k=top_k, top_p=0.9), logits)
    assert_distribution(log_probs, logits, top_k=top_k, top_p=0.9)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("leaves", [2, 5], ids=["few", "many"])
def test_comparisons(rng, x64, dtype, leaves):
    a = list(normal(rng, (leaves, 9001), dtype))
    b = [*a[:-1], np.where(np.arange(9001) == 9000, 100, a[-1])]
    found, close = run("compare allclose", lambda *ab: (jk.compare(*ab), jk.allclose(*ab)), a, b)
    assert [one.mismatches for one in found] == [0] * (leaves - 1) + [1]
    assert not close


@pytest.mark.parametrize("dtype", LOGIT_DTYPES)
def test_allclose_of_one_dense_pair(rng, dtype):
    a = normal(rng, (20_000,), dtype)
    b = np.where(np.arange(20_000) == 19_999, 100, a).astype(a.dtype)
    assert run("allclose", jk.allclose, a, a.copy())
    assert not run("allclose", jk.allclose, a, b)
