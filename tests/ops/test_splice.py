from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk
from support.helpers import FLOAT_DTYPES, assert_same, at_the_end, huge, jit_calling, normal, run
from support.oracles.splice import check_merge, check_splice, merged, spliced

INT32_MAX = 2**31 - 1


@pytest.mark.parametrize("dtype", [*FLOAT_DTYPES, "int8"])
@pytest.mark.parametrize("width", [1, 6, 576, 5000])
def test_splice_dtypes_and_widths(rng, x64, dtype, width):
    hidden, embeddings = (normal(rng, (2, rows, width), dtype, scale=20) for rows in (40, 17))
    check_splice(hidden, embeddings, np.array([3, 23]))


@pytest.mark.parametrize("start", [-INT32_MAX - 1, -5, -2, 0, 8, 10, INT32_MAX])
def test_rows_outside_are_dropped_and_never_shifted(rng, start):
    check_splice(normal(rng, (10, 4)), normal(rng, (5, 4)), np.array(start, "int32"))


def test_splice_shares_embeddings_or_a_start_and_casts(rng):
    hidden = normal(rng, (2, 3, 10, 4), "bfloat16")
    check_splice(hidden, normal(rng, (12, 4)), rng.integers(-12, 12, (2, 3), "int32"))
    check_splice(hidden, normal(rng, (2, 3, 4, 4), "float16"), np.array(5, "uint8"))


@pytest.mark.parametrize("start", [np.array(2**32 + 1), np.array(2**32 - 1, "uint32")])
def test_a_start_past_int32_does_not_wrap_round(start):
    result = run("splice", partial(jk.splice, start=start), jnp.zeros((4, 2)), jnp.ones((2, 2)))
    assert_same(result, jnp.zeros((4, 2)))


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@pytest.mark.parametrize("width", [1, 6, 576])
@pytest.mark.parametrize("rows", [5, 200], ids=["shortage", "padding"])
def test_merge_dtypes_and_widths(rng, x64, dtype, width, rows):
    hidden, embeddings = normal(rng, (3, 37, width), dtype), normal(rng, (rows, width))
    check_merge(hidden, embeddings, rng.random((3, 37)) < 0.4)


@pytest.mark.parametrize("embeddings_shape", [(60, 8), (2, 3, 9, 8)], ids=["flat", "per sequence"])
@pytest.mark.parametrize("offset", [0, 4, -3, INT32_MAX, [[0, 9, 55], [-2, 1, 100]]], ids=str)
def test_merge_layouts_and_offsets(rng, embeddings_shape, offset):
    hidden, mask = normal(rng, (2, 3, 21, 8)), rng.random((2, 3, 21)) < 0.4
    check_merge(hidden, normal(rng, embeddings_shape), mask, np.array(offset, "int32"))


def test_separator_tokens_between_image_positions_stay(rng):
    mask = np.array([0, 1, 1, 0, 1, 1, 0, 0], bool)
    hidden, embeddings = normal(rng, (8, 4)), normal(rng, (4, 4))
    result = np.asarray(run("merge_embeddings", jk.merge_embeddings, hidden, embeddings, mask))
    assert_same(result[mask], embeddings)
    assert_same(result[~mask], hidden[~mask])


def test_chunked_prefill_equals_one_merge(rng):
    hidden, embeddings, mask = (
        normal(rng, (4, 16, 8)),
        normal(rng, (64, 8)),
        rng.random((4, 16)) < 0.5,
    )

    def step(offset, chunk):
        result = jk.merge_embeddings(chunk[0], embeddings, chunk[1], offset=offset)
        return offset + chunk[1].sum(), result

    _, chunks = run("merge_embeddings", lambda *xs: jax.lax.scan(step, 0, xs), hidden, mask)
    assert_same(chunks, merged(hidden, embeddings, mask))


@pytest.mark.parametrize(
    "shape, density", [((146_000,), 0.9), ((3, 70_001), 0.01), ((70_000, 2), 0.5)]
)
def test_long_prompts_and_many_sequences(rng, shape, density):
    hidden, mask = normal(rng, (*shape, 2)), rng.random(shape) < density
    check_merge(hidden, normal(rng, (*shape[:-1], mask.sum(-1).max(), 2)), mask)


@pytest.mark.parametrize(
    "kernel, op, where",
    [
        ("splice", jk.splice, np.int32(7)),
        ("merge_embeddings", jk.merge_embeddings, np.arange(146_000)[None] % 10 == 0),
    ],
)
def test_a_donated_buffer_is_reused_with_workspace_per_token(kernel, op, where):
    hidden, embeddings = jnp.zeros((1, 146_000, 64)), jnp.ones((14_600, 64))
    compiled = jit_calling(kernel, op, hidden, embeddings, where, donate_argnums=0)
    assert compiled.memory_analysis().temp_size_in_bytes <= 8 * 146_000
    address = hidden.unsafe_buffer_pointer()
    result = compiled(hidden, embeddings, where)
    assert result.unsafe_buffer_pointer() == address
    assert result.sum() == embeddings.size


def test_a_live_input_is_not_changed():
    hidden = jnp.zeros((4, 2))
    result, same = run("splice", lambda h: (jk.splice(h, jnp.ones((2, 2)), 1), h + 0), hidden)
    assert (result.sum(), same.sum(), hidden.sum()) == (4, 0, 0)


@pytest.mark.parametrize(
    "shape, rows", [((2, 5, 3), 0), ((0, 5, 3), 2), ((2, 0, 3), 0), ((2, 5, 0), 2)]
)
def test_empty(rng, shape, rows):
    hidden, embeddings = normal(rng, shape), normal(rng, (rows, shape[-1]))
    mask = np.ones(shape[:-1], bool)
    assert_same(jk.splice(hidden, embeddings, 0), hidden)
    assert_same(jk.merge_embeddings(hidden, embeddings, mask), merged(hidden, embeddings, mask))


@pytest.mark.parametrize(
    "kernel, op",
    [
        ("splice", partial(jk.splice, start=np.array(2))),
        ("merge_embeddings", partial(jk.merge_embeddings, mask=np.array([0, 0, 1, 1], bool))),
    ],
)
def test_gradients_follow_the_rows(rng, kernel, op):
    hidden, embeddings, cotangent = normal(rng, (4, 3)), normal(rng, (3, 3)), normal(rng, (4, 3))
    loss = jax.value_and_grad(lambda *args: jnp.vdot(op(*args), cotangent), (0, 1))
    _, (d_hidden, d_embeddings) = run(kernel, loss, hidden, embeddings)
    assert_same(d_hidden, np.concatenate([cotangent[:2], np.zeros((2, 3), "float32")]))
    assert_same(d_embeddings, np.concatenate([cotangent[2:], np.zeros((1, 3), "float32")]))


@huge
@pytest.mark.parametrize("width", [4096, 4100, 4098, 4099], ids=["16", "8", "4", "2 bytes a copy"])
def test_past_two_to_the_31_elements_in_one_sequence(rng, width):
    tokens, embeddings = 2**19 + 8, normal(rng, (4, width), "bfloat16")

    def last_rows(embeddings):
        hidden = jk.splice(jnp.zeros((tokens, width), "bfloat16"), embeddings, tokens - 8)
        return jk.merge_embeddings(hidden, embeddings, jnp.arange(tokens) >= tokens - 4)[-8:]

    assert_same(run("splice merge_embeddings", last_rows, embeddings), np.tile(embeddings, (2, 1)))


@huge
def test_past_two_to_the_31_elements_copied_by_bytes(rng):
    hidden, embeddings = (normal(rng, (2, rows, 4099), "int8", scale=20) for rows in (3, 2))
    found = run("splice", partial(at_the_end, partial(jk.splice, start=1)), hidden, embeddings)
    assert_same(found, spliced(hidden, embeddings, 1))


@huge
def test_past_two_to_the_31_elements_of_embeddings(rng):
    def both(embeddings, hidden, mask):
        return jk.merge_embeddings(jk.splice(hidden, embeddings, 1), embeddings, mask)

    args = *(normal(rng, (2, rows, 4096), "bfloat16") for rows in (2, 3)), np.eye(2, 3, dtype=bool)
    found = run("splice merge_embeddings", partial(at_the_end, both), *args)
    assert_same(found, run("splice merge_embeddings", both, *args))


@pytest.mark.parametrize(
    "arguments, error, message",
    [
        ({"start": -1}, ValueError, "start must be at least 0 .* got -1"),
        ({"start": 4}, ValueError, "start .* room for 2 rows in 5, got 4"),
        ({"start": 2**40}, ValueError, "start .* room for 2 rows in 5"),
        ({"start": 1.0}, TypeError, "start must have a dtype of kind integer, got float32"),
        ({"start": np.zeros(2, "i")}, ValueError, r"start must have shape \(\) or \(3,\)"),
        ({"embeddings": np.ones((3, 2, 5), "f")}, ValueError, r"embeddings .* \(3, 2, 4\) or"),
        ({"embeddings": np.ones((1, 2, 4), "f")}, ValueError, r"embeddings .* got \(1, 2, 4\)"),
        ({"hidden": np.ones(4, "f")}, ValueError, r"hidden must have shape \[\.\.\., T, H\]"),
    ],
)
def test_bad_splice(arguments, error, message):
    valid = {"hidden": jnp.ones((3, 5, 4)), "embeddings": jnp.ones((2, 4)), "start": 3}
    with pytest.raises(error, match=f"splice: {message}"):
        jk.splice(**{**valid, **arguments})


@pytest.mark.parametrize(
    "arguments, error, message",
    [
        ({"mask": np.ones((3, 5), "i")}, TypeError, "mask must have dtype bool, got int32"),
        ({"mask": np.ones(5, bool)}, ValueError, r"mask must have shape \(3, 5\), got \(5,\)"),
        ({"offset": np.zeros(5, "i")}, ValueError, r"offset must have shape \(\) or \(3,\)"),
        ({"hidden": np.ones((3, 5, 4), "i")}, TypeError, "hidden must have dtype float16"),
    ],
)
def test_bad_merge(arguments, error, message):
    valid = {
        "hidden": jnp.ones((3, 5, 4)),
        "embeddings": jnp.ones((2, 4)),
        "mask": np.ones((3, 5), bool),
    }
    with pytest.raises(error, match=f"merge_embeddings: {message}"):
        jk.merge_embeddings(**{**valid, **arguments})
