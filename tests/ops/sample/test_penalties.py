"""Logit bias, the three penalties, and the history that they read."""

import pickle
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk
from support.helpers import (
    LOGIT_DTYPES,
    assert_agree,
    assert_same,
    f64,
    kernels_in,
    needs_gpu,
    normal,
    pack_bits,
    run,
    run_in,
)
from support.launches import launching
from support.oracles.sample import assert_distribution, penalized

KEY = jax.random.key(0)
ROWS = 4
PENALTIES = {
    "repetition_penalty": np.array([2, 0.5, 4, 1], "float32"),
    "frequency_penalty": np.array([2**-9, 0.25, 0, -0.5], "float32"),
    "presence_penalty": np.array([2**-10, 0, 1.5, 0.125], "float32"),
}
both_modules = pytest.mark.parametrize("module", [jk, jk.reference], ids=["kernel", "reference"])


class Rows:
    """Penalties that are sums of a few powers of two keep f32 exact, and leave 16 bits behind."""

    def __init__(self, rng, size, dtype, biases=45):
        self.logits = (np.round(normal(rng, (ROWS, size), scale=2) * 256) / 256).astype(dtype)
        self.allowed = (rng.random((ROWS, size)) < 0.9) | (np.arange(size) == 0)
        likeliest = np.argsort(-f64(self.logits))[:, :40]
        chosen = np.take_along_axis(likeliest, rng.integers(0, min(size, 40), (ROWS, 90)), -1)
        anywhere = rng.integers(-1, size, (ROWS, 60 + biases))
        # Neighbouring ids share a lane on the GPU.
        run_of_ids = np.broadcast_to(np.arange(-20, 20) % size, (ROWS, 40))
        self.prompt = np.hstack([chosen[:, :20], anywhere[:, :30]])
        self.output = np.hstack([chosen[:, 20:60], anywhere[:, 30:60], run_of_ids, run_of_ids])
        ids = np.hstack([chosen[:, 60:], anywhere[:, 60:]])[:, :biases].astype("int32")
        self.bias = ids, (rng.integers(-2048, 2048, ids.shape) / 1024).astype("float32")
        self.settings = PENALTIES | {
            "history": jk.TokenHistory.start(self.prompt, size).add(self.output),
            "logit_bias": self.bias,
            "bitmask": pack_bits(self.allowed),
        }

    def expected(self):
        rows = zip(self.logits, self.prompt, self.output, *PENALTIES.values(), strict=True)
        biases = zip(*self.bias, strict=True)
        exact = np.array([penalized(*row, bias) for row, bias in zip(rows, biases, strict=True)])
        assert (exact.astype("float32") == exact).all()
        return np.where(self.allowed, exact, -np.inf).astype("float32")


FILTERS = {
    "temperature": np.array([0.8, 1, 0, 1.2], "float32"),
    "top_k": np.array([7, 0, 0, 300], "int32"),
    "top_p": np.array([1, 0.8, 1, 0.9], "float32"),
}


def check_draws(rows, **filters):
    """Drawing with penalties gives just what drawing from the penalized logits does."""
    keys = jax.random.split(KEY, (8, ROWS))

    def draw(logits, settings):
        sample = partial(jk.sample, **settings, **filters, return_logprob=True)
        return jax.lax.map(lambda key: sample(key, logits), keys)

    actual = run("sample", draw, rows.logits, rows.settings)
    jax.tree.map(assert_same, actual, run("sample", draw, rows.expected(), {}))


@pytest.mark.parametrize("size, dtype", [(1, "float32"), (1301, "bfloat16"), (5000, "float16")])
def test_draws_are_those_of_the_penalized_logits(rng, size, dtype):
    check_draws(Rows(rng, size, jnp.dtype(dtype)), **FILTERS)


@needs_gpu
@pytest.mark.parametrize("dtype", LOGIT_DTYPES)
@pytest.mark.parametrize(
    "size, biases, filters, kernel",
    [
        (5001, 300, {"temperature": 0}, "SummariseSegments<PenalizedReader<.*, true>"),
        (5000, 512, {}, "DrawFromSummaries<PenalizedReader<.*, false, 1>"),
        (20_001, 300, FILTERS, "SampleInClusters<PenalizedReader<.*>"),
        (270_000, 45, {}, "Penalize<.*>"),
    ],
    ids=["greedy", "unfiltered", "filtered", "long"],
)
def test_each_cuda_kernel(rng, dtype, size, biases, filters, kernel):
    with launching(kernel):
        check_draws(Rows(rng, size, jnp.dtype(dtype), biases), **filters)


@needs_gpu
@pytest.mark.parametrize("dtype", LOGIT_DTYPES)
def test_a_real_vocabulary(rng, dtype):
    """It is apart from the variants, since racecheck takes minutes over it."""
    with launching("SampleInClusters<PenalizedReader<.*>"):
        check_draws(Rows(rng, 151_936, jnp.dtype(dtype), 300), **FILTERS)


def test_a_long_list_of_biases_is_added_beforehand(rng):
    check_draws(Rows(rng, 1301, jnp.bfloat16, biases=513))


def test_a_short_one_is_fused(rng):
    rows = Rows(rng, 1301, jnp.bfloat16)
    compiled = jax.jit(jk.sample).lower(KEY, rows.logits, **rows.settings).compile()
    assert kernels_in(compiled) == {"sample"}
    assert "f32[4,1301]" not in compiled.as_text()


@both_modules
def test_log_probs_of_16_bit_logits_is_exact(rng, module):
    rows, filters = Rows(rng, 1301, jnp.bfloat16), {"top_k": 25, "top_p": 0.95}
    op = lambda logits, settings: module.log_probs(logits, **settings, **filters)  # noqa: E731
    actual = run_in(module, "penalize sample", op, rows.logits, rows.settings)
    for row, logits in zip(actual, rows.expected(), strict=True):
        assert_distribution(row, logits, **filters)


@both_modules
@pytest.mark.parametrize("name", ["repetition", "frequency", "presence"])
def test_each_penalty_alone(rng, module, name):
    logits, prompt, output = normal(rng, 9, scale=2), [0, 1, 2, -1], [2, 3, 3, 3, 8]
    history = jk.TokenHistory.start(prompt, 9).add(output)
    actual = module.log_probs(logits, history=history, **{f"{name}_penalty": 1.3})
    assert_distribution(actual, penalized(logits, prompt, output, **{name: 1.3}))


def test_a_penalized_logit_ties_as_its_quotient_does():
    """In f32, 5.25 times the reciprocal of 1.75 is not 3."""
    logits = jnp.array([[3, 5.25], [5.25, 3]], jnp.float16)
    history = jk.TokenHistory.start([[1], [0]], 2)
    log_probs = jk.log_probs(logits, top_k=1, history=history, repetition_penalty=1.75)
    np.testing.assert_allclose(np.exp(log_probs), 0.5, rtol=1e-6)


def test_the_results_are_those_of_transformers(rng):
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    logits, tokens = normal(rng, (3, 700), scale=3), rng.integers(0, 700, (3, 400))
    bias = {5: 2.5, 77: -3.0, 699: -np.inf}
    processors = transformers.LogitsProcessorList(
        [
            transformers.SequenceBiasLogitsProcessor({(id,): value for id, value in bias.items()}),
            transformers.RepetitionPenaltyLogitsProcessor(1.3),
            transformers.TopKLogitsWarper(50),
        ]
    )
    expected = processors(torch.tensor(tokens), torch.tensor(logits)).log_softmax(-1)
    actual = jk.log_probs(
        logits,
        top_k=50,
        history=jk.TokenHistory.start(tokens[:, :380], 700).add(tokens[:, 380:]),
        repetition_penalty=1.3,
        logit_bias=(list(bias), list(bias.values())),
    )
    np.testing.assert_allclose(actual, expected.numpy(), atol=1e-5)


@both_modules
def test_infinite_biases_ban_and_force_but_never_unmask(module):
    logits = jnp.tile(jnp.array([3, 2, -jnp.inf, 0, 1]), (3, 1))
    bias = [[0, -1], [3, -1], [2, 4]], [[-np.inf, 9], [np.inf, 9], [np.inf, np.inf]]
    bitmask = jnp.full((3, 1), 0b01111, jnp.int32)
    tokens = module.sample(KEY, logits, temperature=0, logit_bias=bias, bitmask=bitmask)
    assert tokens.tolist() == [1, 3, 0]


@both_modules
def test_an_invalid_setting_fails_its_row_alone(rng, module):
    settings = {name: np.ones(9, "float32") for name in PENALTIES}
    settings["repetition_penalty"][1:4] = 0, -1, np.nan
    settings["frequency_penalty"][4], settings["presence_penalty"][5] = np.inf, np.nan
    ids, values = np.full((9, 1), 5, "int32"), np.ones((9, 1), "float32")
    ids[6], ids[7], values[8] = 600, -2, np.nan
    settings |= {
        "logit_bias": (ids, values),
        "history": jk.TokenHistory.start(np.zeros((9, 0), int), 600),
        "bitmask": pack_bits(np.tile(np.arange(600) > 0, (9, 1))),
    }

    def both(logits, settings):
        return module.sample(KEY, logits, **settings), module.log_probs(logits, **settings)

    tokens, log_probs = run_in(module, "sample penalize", both, normal(rng, (9, 600)), settings)
    assert tokens[0] > 0 and (tokens[1:] == -1).all()
    assert not np.isnan(log_probs[0]).any() and np.isnan(log_probs[1:]).all()


def test_gradients_reach_the_logits_the_bias_and_the_penalties(rng):
    history = jk.TokenHistory.start([0, 1, 5], 6).add([1, 2, 2])
    floats = (
        np.append(normal(rng, 5), np.float32("-inf")),
        np.float32([0.5, -1]),
        np.float32(1.5),
        np.float32(0.25),
    )

    def ours(logits, values, repetition, frequency):
        settings = {"repetition_penalty": repetition, "frequency_penalty": frequency}
        settings |= {"history": history, "logit_bias": ([2, 4], values), "return_logprob": True}
        return jk.sample(KEY, logits, **settings)[::-1]

    def plain(logits, values, repetition, frequency):
        x = logits[:5].at[jnp.array([2, 4])].add(values)
        x = jnp.where(jnp.arange(5) < 3, jnp.where(x > 0, x / repetition, x * repetition), x)
        return jax.nn.log_softmax(x - frequency * jnp.array([0, 1, 2, 0, 0]))[token]

    actual, token = run("sample", jax.grad(ours, range(4), has_aux=True), *floats)
    assert_agree(actual, jax.jit(jax.grad(plain, range(4)))(*floats))


def assert_same_history(actual, expected):
    jax.tree.map(assert_same, actual, expected)


def test_padding_and_ids_outside_the_vocabulary_are_not_recorded():
    start = partial(jk.TokenHistory.start, vocab_size=7)
    padded = start([3, 5, -1, 7], where=[True, False, True, True])
    padded = padded.add([2, 4, -1, 7, 2], where=[True, False, True, True, True]).add(1, where=False)
    assert_same_history(padded, start([3]).add(2).add(2))


def test_rows_are_reset_indexed_and_pickled():
    history = jk.TokenHistory.start([[1], [2]], 7).add([3, 4])
    reset = history.reset([False, True], [5, 6], prompt_where=[True, False])
    assert_same_history(reset[0], history[0])
    assert_same_history(reset[1], jk.TokenHistory.start([5], 7))
    assert_same_history(pickle.loads(pickle.dumps(reset)), reset)
    assert repr(reset) == "<TokenHistory: shape=(2,), vocab_size=7>"


def test_a_loop_adds_to_its_history_in_place():
    def generate(logits, history):
        def step(history, _):
            token = jk.sample(KEY, logits, temperature=0, history=history, frequency_penalty=2.0)
            return history.add(token), token

        return jax.lax.scan(step, history, length=5)

    logits = jnp.full((2, 4001), -9.0).at[:, :3].set(jnp.array([5, 4, 0.5]))
    history = jk.TokenHistory.start(np.zeros((2, 0), int), 4001)
    compiled = jax.jit(generate, donate_argnums=1).lower(logits, history).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < logits.nbytes
    assert compiled(logits, history)[1][:, 0].tolist() == [0, 1, 0, 1, 0]


HISTORY = partial(jk.TokenHistory.start, [[0], [1]], 5)


@pytest.mark.parametrize(
    "settings, error, message",
    [
        ({"presence_penalty": 1}, ValueError, "presence_penalty needs history"),
        ({"repetition_penalty": 0}, ValueError, "repetition_penalty must be finite and above 0"),
        ({"frequency_penalty": np.inf}, ValueError, "frequency_penalty must be finite"),
        ({"history": [[0], [1]]}, TypeError, "history must be a TokenHistory, got list"),
        ({"logit_bias": {1: 2.0}}, TypeError, r"pair \(ids, values\), got dict. For a dict, pass"),
        ({"logit_bias": ([5], [1])}, ValueError, "ids must be -1 to 4, got 5"),
        ({"logit_bias": ([0.5], [1])}, TypeError, "ids must have a dtype of kind integer"),
        ({"logit_bias": ([1, 2], [1])}, ValueError, r"values must have shape \(2,\) or \(2, 2\)"),
        ({"logit_bias": ([1], [np.nan])}, ValueError, "values must not be NaN"),
    ],
)
def test_wrong_settings_are_named(settings, error, message):
    with pytest.raises(error, match=f"^sample: .*{message}"):
        jk.sample(KEY, jnp.zeros((2, 5)), **settings)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: jk.log_probs(jnp.zeros((2, 6)), history=HISTORY()), "vocab_size 6, got .* 5"),
        (lambda: jk.TokenHistory.start(3, 5), r"start: prompt must have shape \[..., tokens\]"),
        (lambda: jk.TokenHistory.start([3], 0), "start: vocab_size must be 1 to"),
        (lambda: HISTORY().add([1, 2, 3]), r"add: tokens must have the rows' shape \(2,\)"),
        (lambda: HISTORY().add([1, 2], where=[True] * 3), "add: where must broadcast"),
        (lambda: HISTORY().reset(True, [[1]] * 3), "reset: prompt must have shape"),
    ],
)
def test_wrong_histories_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
