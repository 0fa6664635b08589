"""`generate`, against loops in NumPy and over `sample`."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax

import jaxkern as jk
from support.generation import (
    SIZE,
    STOP,
    TABLE,
    TOKENS,
    VOCABULARY,
    keys,
    logits_along,
    model,
    prefill,
    quick_jit,
    reasons_of,
    rows_of,
)
from support.helpers import f64, kernels_in, normal
from support.meshes import collectives_in_loops, compile_on, make_mesh

ROWS, LENGTH = 4, 12
FIRSTS = np.arange(ROWS, dtype=np.int32)
PATTERNS = ["(ab|c){3}", "[abc]*é"]
FREE = len(PATTERNS)  # the slot with no grammar


@pytest.fixture(scope="module")
def guide():
    return jk.Guide(VOCABULARY, [*map(jk.Grammar.from_regex, PATTERNS), None], capacity=1 << 14)


def generate(key, firsts, **arguments):
    return jk.generate(key, model, *prefill(firsts), **{"max_tokens": LENGTH, **arguments})


@pytest.fixture(scope="module")
def run(guide):
    """One compiled program, in which everything is given for each row."""
    defaults = {
        "seeds": FIRSTS,
        "firsts": FIRSTS,
        "slots": FREE,
        "budgets": LENGTH,
        "min_tokens": 0,
        "temperature": 1.0,
        "top_k": 0,
        "top_p": 1.0,
        "min_p": 0.0,
        "repetition_penalty": 1.0,
        "frequency_penalty": 0.0,
        "presence_penalty": 0.0,
        "stop": -1,
        "biased": -1,
        "bias": 0.0,
    }

    def program(guide, given):
        bias = given.pop("biased")[:, None], given.pop("bias")[:, None]
        sampling = jk.Sampling(*map(given.pop, jk.Sampling._fields[:-1]), bias)
        seeds, firsts, stop = map(given.pop, ["seeds", "firsts", "stop"])
        given |= {"prompt": firsts[:, None], "stop_tokens": stop[:, None], "logprobs": 3}
        return generate(keys(seeds), firsts, guide=guide, sampling=sampling, **given)

    def arrays(given):
        kinds = {name: np.asarray(value).dtype.kind + "4" for name, value in defaults.items()}
        return {name: np.full(ROWS, value, kinds[name]) for name, value in given.items()}

    compiled = quick_jit(program).lower(guide, arrays(defaults)).compile()
    assert kernels_in(compiled) == {"guide_bitmask", "sample", "guide_advance", "top_k"}
    return lambda guide=guide, **given: jax.device_get(compiled(guide, arrays(defaults | given)))


def test_greedy_rows_follow_the_penalties_and_the_bias(run):
    settings = {
        "repetition_penalty": [1, 3, 1, 1.5],
        "frequency_penalty": [0, 0, 0.7, 0.2],
        "presence_penalty": [0, 0, 0.4, -0.3],
        "biased": [-1, STOP, 2, 5],
        "bias": [0, -np.inf, -1, 2],
    }
    expected = []
    for first, (repetition, frequency, presence, biased, bias) in enumerate(
        zip(*settings.values(), strict=True)
    ):
        text = [0, first]
        while len(text) < LENGTH + 2 and text[-1] != STOP:
            logits = TABLE[text[-2], text[-1]] + np.where(np.arange(SIZE) == biased, bias, 0)
            scaled = np.where(logits > 0, logits / repetition, logits * repetition)
            logits = np.where(np.isin(np.arange(SIZE), text[1:]), scaled, logits)
            counts = np.bincount(text[2:], minlength=SIZE)
            text.append(int(np.argmax(logits - frequency * counts - presence * (counts > 0))))
        expected.append(text[2:])
    assert rows_of(run(temperature=0, **settings)) == expected
    assert all(a != b for a, b in zip(rows_of(run(temperature=0))[1:], expected[1:], strict=True))


def test_each_token_is_drawn_with_the_rows_key_and_its_position(run):
    settings = {"temperature": 1.3, "top_k": 9, "top_p": 0.9, "min_p": 0.1}
    rows = rows_of(run(**settings, biased=STOP, bias=-np.inf))
    logits = np.stack([logits_along(first, row) for first, row in enumerate(rows)])
    logits[..., STOP] = -np.inf
    step_keys = jax.vmap(jax.vmap(jax.random.fold_in, (None, 0)), (0, None))
    assert (
        jk.sample(step_keys(keys(FIRSTS), np.arange(LENGTH)), logits, **settings).tolist() == rows
    )


def test_a_row_does_not_depend_on_its_place_or_its_neighbours(run):
    own = {"seeds": 7, "firsts": 3, "slots": 1, "temperature": 1.5, "frequency_penalty": 0.5}
    others = [{**own, "seeds": 1, "slots": 0}, {**own, "firsts": 0, "temperature": np.nan}]
    first, second = (
        run(**{name: [row[name] for row in rows] for name in own})._replace(cache=None)
        for rows in ([own, *[others[0]] * 3], [others[1], others[0], own, others[1]])
    )
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a[0], b[2]), first, second)
    assert first.lengths[0] > 3


def test_the_loop_ends_with_its_last_row(run):
    result = run(budgets=[0, 1, 5, 3], biased=STOP, bias=-np.inf)
    assert [len(row) for row in rows_of(result)] == [0, 1, 5, 3]
    assert reasons_of(result) == ["LENGTH"] * ROWS
    last_read, steps = result.cache
    assert steps == 4
    assert last_read.tolist() == [0, 0, result.tokens[2, 3], 0]


def test_stop_tokens_end_their_own_rows(run):
    free = rows_of(run(biased=STOP, bias=-np.inf))
    stops = [free[0][4], -1, free[2][0], -1]
    result = run(stop=stops, biased=STOP, bias=[-np.inf, -np.inf, -np.inf, np.inf])
    assert rows_of(result) == [free[0][: free[0].index(stops[0]) + 1], free[1], free[2][:1], [STOP]]
    assert reasons_of(result) == ["STOP_TOKEN", "LENGTH", "STOP_TOKEN", "STOP_TOKEN"]


def test_no_row_stops_before_its_minimum(run):
    result = run(min_tokens=[0, 3, 20, 5], biased=[STOP] * 3 + [1], bias=50, stop=[-1] * 3 + [1])
    assert result.lengths.tolist() == [1, 4, LENGTH, 6]
    assert reasons_of(result) == ["STOP_TOKEN", "STOP_TOKEN", "LENGTH", "STOP_TOKEN"]


def test_texts_are_complete_and_a_steered_row_says_so(run):
    for seed in range(0, 40, ROWS):
        result = run(
            seeds=seed + FIRSTS, slots=[0, 1, 1, 1], budgets=[12, 6, 2, 1], biased=0, bias=1
        )
        *rows, stuck = rows_of(result)
        for row, slot in zip(rows, [0, 1, 1], strict=True):
            assert re.fullmatch(PATTERNS[slot], VOCABULARY.decode(row)) and row[-1] == STOP
        assert [reasons_of(result)[row] for row in (0, 2, 3)] == ["STOP_TOKEN", "LENGTH", "FAILED"]
        assert stuck == []


def test_a_new_grammar_runs_in_the_same_program(run, guide):
    result = run(guide.replace(0, jk.Grammar.from_choices(["cc"])), slots=0)
    assert {VOCABULARY.decode(row) for row in rows_of(result)} == {"cc"}


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("temperature", 1, -1),
        ("top_p", 0.9, np.nan),
        ("repetition_penalty", 1.2, 0),
        ("presence_penalty", 0.5, np.inf),
        ("biased", 1, SIZE),
        ("slots", 0, 9),
        ("budgets", 5, -1),
    ],
)
def test_a_bad_setting_fails_its_row_alone(run, name, good, bad):
    expected, result = rows_of(run(**{name: good})), run(**{name: [good, bad, good, good]})
    assert rows_of(result) == [expected[0], [], *expected[2:]]
    assert [reason == "FAILED" for reason in reasons_of(result)] == [False, True, False, False]


def test_logprobs_are_those_of_the_models_own_logits(run):
    result = run(slots=[0, 1, FREE, FREE], temperature=0.5, top_k=4, budgets=[12, 12, 4, 0])
    for first, row in enumerate(rows_of(result)):
        exact = log_softmax(logits_along(first, row).astype(np.float64), axis=-1)
        top = np.argsort(-exact)[:, :3]
        rest = LENGTH - len(row)
        chosen = np.pad(exact[range(len(row)), row], (0, rest))
        np.testing.assert_allclose(result.logprobs[first], chosen, atol=1e-5)
        assert result.top_tokens[first].tolist() == top.tolist() + [[-1] * 3] * rest
        likeliest = np.pad(np.take_along_axis(exact, top, 1), [(0, rest), (0, 0)])
        np.testing.assert_allclose(result.top_logprobs[first], likeliest, atol=1e-5)


def test_logprobs_of_computed_16_bit_logits_agree_with_each_other(rng):
    def first_step(hidden, scale):
        options = {"max_tokens": 1, "sampling": jk.Sampling(0.0), "logprobs": 1}
        logits = hidden * scale
        return logits, jk.generate(jax.random.key(0), model, logits, None, **options)

    logits, result = quick_jit(first_step)(*normal(rng, (2, ROWS, 1000), "bfloat16", 3))
    exact = log_softmax(f64(logits), axis=-1).max(-1)
    np.testing.assert_allclose(result.logprobs[:, 0], exact, atol=1e-5)
    np.testing.assert_array_equal(result.logprobs, result.top_logprobs[..., 0])


def test_the_plainest_call_gives_the_same_rows_with_the_sampler_alone(run):
    plain = quick_jit(functools.partial(generate, stop_tokens=STOP))
    compiled = plain.lower(keys(FIRSTS), FIRSTS).compile()
    assert kernels_in(compiled) == {"sample"}
    result = compiled(keys(FIRSTS), FIRSTS)
    assert (rows_of(result), reasons_of(result)) == (rows_of(run()), reasons_of(run()))
    assert result.logprobs is None


def test_the_reference_gives_the_same_rows_with_no_kernel(run):
    def reference(keys):
        given = {"max_tokens": LENGTH, "stop_tokens": STOP}
        return jk.reference.generate(keys, model, *prefill(FIRSTS), **given)

    compiled = quick_jit(reference).lower(keys(FIRSTS)).compile()
    assert not kernels_in(compiled)
    assert rows_of(compiled(keys(FIRSTS))) == rows_of(run())


def test_any_row_axes_and_a_limit_for_each(run):
    limits = np.array([[2, LENGTH], [0, 5]])
    grid = functools.partial(generate, max_tokens=limits, stop_tokens=STOP)
    result = quick_jit(grid)(keys(FIRSTS).reshape(2, 2), FIRSTS.reshape(2, 2))
    assert result.tokens.shape == (2, 2, LENGTH)
    assert rows_of(result) == rows_of(run(budgets=limits.ravel()))


def test_one_key_is_split_and_vmap_gives_the_same_rows(x64):
    def both(key):
        return generate(key, FIRSTS), jax.vmap(generate)(jax.random.split(key, ROWS), FIRSTS)

    together, mapped = quick_jit(both)(jax.random.PRNGKey(3))
    assert rows_of(together) == rows_of(mapped)
    assert (together.tokens.dtype, together.lengths.dtype) == (jnp.int32, jnp.int32)


@pytest.mark.parametrize("length", [0, 1])
def test_the_model_does_not_run_for_the_first_token(length):
    arguments = jax.random.key(0), lambda *_: pytest.fail("ran"), np.eye(3, dtype=np.float16), ()
    greedy = jk.Sampling(temperature=0)
    result = quick_jit(lambda: jk.generate(*arguments, max_tokens=length, sampling=greedy))()
    assert result.tokens.tolist() == [[row][:length] for row in range(3)]
    assert reasons_of(result) == ["LENGTH"] * 3


def test_a_nan_from_the_model_fails_its_row_and_keeps_its_tokens(run):
    def faulty(cache, tokens):
        logits, cache = model(cache, tokens)
        return logits.at[1, 0].add(jnp.where(cache[1] == 3, jnp.nan, 0)), cache

    result = jk.generate(
        keys(FIRSTS), faulty, *prefill(FIRSTS), max_tokens=LENGTH, stop_tokens=STOP
    )
    expected = rows_of(run())
    assert rows_of(result) == [expected[0], expected[1][:3], *expected[2:]]
    assert reasons_of(result)[1] == "FAILED"


def test_stop_strings_end_a_row_at_the_token_that_completes_them(guide, rng):
    def strings():
        sizes = rng.integers(1, 7, rng.integers(4))
        return ["".join(rng.choice(list("aabbcé"), size)) for size in sizes]

    stops = [strings() for _ in range(200)]
    firsts = np.arange(len(stops)) % SIZE

    @quick_jit
    def both(guide, key):
        stopped = generate(key, firsts, guide=guide, slots=FREE, stop_strings=stops)
        return generate(key, firsts, stop_tokens=STOP), stopped

    free, stopped = both(guide, jax.random.key(0))
    expected = []
    for row, reason, own in zip(rows_of(free), reasons_of(free), stops, strict=True):
        texts = [b"".join(TOKENS[t] or b"" for t in row[:end]) for end in range(len(row) + 1)]
        ends = [end for end, text in enumerate(texts) if any(s.encode() in text for s in own)]
        expected.append((row[: ends[0]], "STOP_STRING") if ends else (row, reason))
    assert list(zip(rows_of(stopped), reasons_of(stopped), strict=True)) == expected
    assert 50 < reasons_of(stopped).count("STOP_STRING") < 150


def with_everything(guide, seeds, firsts):
    settings = {"sampling": jk.Sampling(top_p=0.9, frequency_penalty=0.5), "logprobs": 3}
    given = {"guide": guide, "slots": 1, "stop_strings": ["cccccc"], "stop_tokens": [STOP]}
    return generate(keys(seeds), firsts, **settings, **given)._replace(cache=None)


def test_sharded_rows_give_the_same_tokens(guide, run):
    program, mesh = functools.partial(with_everything, guide), make_mesh("Auto", (2, 1))
    compiled, result = compile_on(mesh, program, [FIRSTS, FIRSTS], [jax.P("x")] * 2)
    assert rows_of(result) == rows_of(run(top_p=0.9, frequency_penalty=0.5, slots=1))
    assert collectives_in_loops(compiled) <= {"all-reduce"}  # of whether any row is running


@pytest.mark.parametrize("manual", [False, True])
def test_the_results_have_the_type_of_the_rows(guide, manual):
    program, spec = functools.partial(with_everything, guide), jax.P("x")
    with jax.set_mesh(make_mesh("Explicit", (2, 1))):
        program = jax.shard_map(program, out_specs=spec) if manual else program
        result = jax.eval_shape(program, *jax.device_put([FIRSTS, FIRSTS], spec))
    assert {leaf.sharding.spec[0] for leaf in jax.tree.leaves(result)} == {"x"}


def test_strict_promotion_and_a_symbolic_batch(guide):
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b"), jnp.int32)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        result = jax.eval_shape(with_everything, guide, rows, rows)
    assert result.top_tokens.shape == (*rows.shape, LENGTH, 3)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"max_tokens": -1}, ValueError, "max_tokens must be at least 0"),
        ({"max_tokens": 2**40}, ValueError, "max_tokens must be at most"),
        ({"max_tokens": 2.0}, TypeError, "max_tokens must have a dtype of kind integer"),
        ({"budgets": [1, 2]}, ValueError, r"budgets must have shape \(\) or \(4,\)"),
        ({"sampling": {"top_p": 0.9}}, TypeError, "sampling must be a jk.Sampling"),
        ({"sampling": jk.Sampling(top_p=2)}, ValueError, r"top_p must lie in \[0, 1\]"),
        ({"sampling": jk.Sampling(logit_bias={1: 2})}, TypeError, "logit_bias must be a pair"),
        ({"stop_tokens": [SIZE]}, ValueError, f"stop_tokens must be ids below {SIZE}"),
        ({"stop_tokens": "</s>"}, TypeError, "stop_tokens must hold integers"),
        ({"stop_strings": ["x"]}, ValueError, "stop_strings needs the vocabulary"),
        ({"stop_strings": [""]}, ValueError, "each of stop_strings must have 1 to 1024 bytes"),
        ({"stop_strings": ["x" * 1025]}, ValueError, "each of stop_strings must have 1 to"),
        ({"stop_strings": [b"x"]}, TypeError, "stop_strings must hold str"),
        ({"stop_strings": [["x"]]}, ValueError, "stop_strings must be .* a list for each row"),
        ({"min_tokens": 2}, ValueError, "min_tokens needs the vocabulary"),
        ({"slots": 1}, ValueError, "slots choose among a guide's grammars"),
        ({"guide": VOCABULARY}, TypeError, "guide must be a Guide"),
        ({"prompt": np.zeros((3, 2), int)}, ValueError, "prompt must have shape"),
        ({"logprobs": True}, TypeError, "logprobs must be a static int"),
        ({"logprobs": SIZE + 1}, ValueError, f"logprobs must be from 0 to {SIZE}"),
        ({"key": 0}, TypeError, "key must come from jax.random.key"),
        ({"step": lambda cache, _: cache}, TypeError, r"step must return \(logits, cache\)"),
        (
            {"step": lambda c, t: (jnp.zeros((4, 1, SIZE)), c)},
            ValueError,
            "step's logits must have the shape of logits, .* last position alone",
        ),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    given = {"key": jax.random.key(0), "step": model, "logits": TABLE[0, :ROWS], "cache": None}
    with pytest.raises(error, match=f"^generate: {message}"):
        jax.eval_shape(lambda: jk.generate(**{**given, "max_tokens": 3, **arguments}))


def carrying(cache, update):
    def step(cache, _):
        return TABLE[0, :ROWS], update(cache)

    key = jax.random.key(0)
    return jax.eval_shape(lambda: jk.generate(key, step, TABLE[0, :ROWS], cache, max_tokens=3))


@pytest.mark.parametrize(
    ("update", "message"),
    [
        (lambda c: {"k": jnp.tile(c["k"], 2)}, r"cache\['k'\], float16\[3\], got float16\[6\]"),
        (lambda c: {"k": c["k"].astype("float32")}, r"cache\['k'\], float16\[3\], got float32"),
        (lambda c: {**c, "v": c["k"]}, r"structure of cache, but it adds the array cache\['v'\]"),
        (lambda c: None, r"structure of cache, but it drops the array cache\['k'\]"),
    ],
)
def test_a_cache_that_changes_its_type_is_named(update, message):
    with pytest.raises(TypeError, match=f"^generate: step must keep .*{message}"):
        carrying({"k": np.zeros(3, np.float16)}, update)


def test_a_python_number_in_the_cache_takes_the_steps_dtype():
    assert carrying(0, lambda total: total + jnp.float16(1)).cache.dtype == jnp.float16


def test_a_traced_length_points_to_budgets():
    with pytest.raises(TypeError, match="pass traced limits as budgets"):
        jax.eval_shape(lambda n: generate(jax.random.key(0), FIRSTS, max_tokens=n), 3)
