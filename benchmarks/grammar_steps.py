"""Microseconds a decoding step spends on its grammar, as a mean over steps of real instances."""

import contextlib
import functools
from collections.abc import Callable, Iterable
from itertools import chain
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tokenizers

import jaxkern as jk
from benchmarks import grammar_cases, plain_samplers, sampling
from benchmarks.grammar_cases import Case
from benchmarks.grammar_data import tokenizer_at, vocabulary_of
from benchmarks.table import Table
from benchmarks.timing import in_threads, loop_timer, on_gpu, random

LOGITS = 151_936
BATCHES = (1, 32, 256) if on_gpu() else (1, 32)
EVERY = 6  # One schema in this many is used, and half as many for the ratios and for any order.
WINDOW = 8  # Consecutive steps of one instance.
SPARE = 10  # The tokens that a tight budget has beyond its instance's.
SPEND = 0.04  # Seconds a measurement.
TOP_K, TOP_P = 50, 0.9
Step = Callable[..., tuple[jk.GuideState, Any]]
Measure = Callable[[], float]
Instance = tuple[int, list[int]]  # A slot, and tokens that its grammar accepts.


def looped(step: Callable[..., Any], carry: Any, *args: Any, unroll: int) -> Measure:
    """Compiles a loop of `carry = step(carry, *args)`."""
    measure = loop_timer(
        lambda *state: (step(*state), None), carry, *args, unroll=unroll, spend=SPEND
    )
    return functools.partial(measure, carry, *args)


@functools.cache
def tokens_of(tokenizer: Path) -> tuple[tokenizers.Tokenizer, jk.Vocabulary]:
    encoder = tokenizer_at(tokenizer)
    return encoder, vocabulary_of(encoder, LOGITS)


def encoded(tokenizer: Path, text: str) -> list[int]:
    return tokens_of(tokenizer)[0].encode(text, add_special_tokens=False).ids


def guide_for(tokenizer: Path, cases: Iterable[Case]) -> tuple[jk.Guide, dict[str, list[Instance]]]:
    """One guide for all the cases, and the instances of each group."""
    _, vocabulary = tokens_of(tokenizer)
    grammars: list[jk.Grammar] = []
    groups: dict[str, list[Instance]] = {}
    for name, grammar, text in cases:
        if not grammars or grammar is not grammars[-1]:
            grammars.append(grammar)
        groups.setdefault(name, []).append((len(grammars) - 1, encoded(tokenizer, text)))
    return jk.Guide(vocabulary, grammars), groups


def refilled(
    guide: jk.Guide, tokenizer: Path, cases: Iterable[Case]
) -> tuple[jk.Guide, list[Instance]]:
    """A guide of the same shapes, so that nothing is compiled again, with the cases that fit it."""
    instances: list[Instance] = []
    for _, grammar, text in cases:
        with contextlib.suppress(jk.GrammarError):
            guide = guide.replace(len(instances), grammar, donate=True)
            instances.append((len(instances), encoded(tokenizer, text)))
    return guide, instances


@jax.jit
def _advanced(guide: jk.Guide, states: jk.GuideState, tokens: jax.Array) -> jk.GuideState:
    """`tokens` has its steps first. A negative one leaves its row as it is."""

    def step(states: jk.GuideState, token: jax.Array) -> tuple[jk.GuideState, None]:
        return guide.advance(states, token, where=token >= 0), None

    return jax.lax.scan(step, states, tokens)[0]


def windows_of(
    guide: jk.Guide, instances: list[Instance], batch: int, spare: int | None = None
) -> list[Any]:
    """A few batches of states at random steps of the instances, each with its next tokens.

    With `spare`, each row has a budget of that many tokens more than its instance takes.
    """
    count = max(4, 32 // batch) if on_gpu() else 2
    instances = [(slot, ids) for slot, ids in instances if len(ids) >= WINDOW]
    lengths = np.array([len(ids) for _, ids in instances])
    padded = np.stack([np.pad(ids, (0, lengths.max() - len(ids))) for _, ids in instances])
    places = np.argwhere(np.arange(lengths.max()) <= lengths[:, None] - WINDOW)
    rows, starts = np.random.default_rng(0).choice(places, (count, batch)).transpose(2, 0, 1)
    budgets = None if spare is None else lengths[rows] + 1 + spare
    states = guide.start(np.array([slot for slot, _ in instances])[rows], max_tokens=budgets)
    # A hundred steps a call, since longer instances would each need a program of their own.
    for steps in np.arange(starts.max() // 100 * 100 + 100).reshape(-1, 100, 1, 1):
        before = np.where(steps < starts, padded[rows, np.minimum(steps, starts)], -1)
        states = _advanced(guide, states, before)
    states = jax.device_get(states)
    assert not states.done.any()
    tokens = padded[rows[..., None], starts[..., None] + np.arange(WINDOW)].astype(np.int32)
    return jax.device_put(
        [(jax.tree.map(lambda x, w=w: x[w], states), list(tokens[w].T)) for w in range(count)]
    )


def guided(step: Step, guide: jk.Guide, windows: list[Any], *args: Any) -> Callable[..., float]:
    """`step(guide, state, token, *args)` gives the next state, and a result to keep alive.

    The function that this returns can also time another guide and windows of the same shapes.
    """
    step = jax.jit(step)  # This and `every_window` are traced once, and inlined by XLA.

    @jax.jit
    def every_window(_: Any, guide: jk.Guide, windows: list[Any], *args: Any) -> Any:
        results = []  # All are returned, so that none can be dropped as unused.
        for state, tokens in windows:
            for token in tokens:
                state, result = step(guide, state, token, *args)
                results.append(result)
            results.append(state)
        return results

    shapes = jax.eval_shape(every_window, None, guide, windows, *args)
    first = jax.device_put(jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes))
    measure = loop_timer(
        lambda *state: (every_window(*state), None),
        first,
        guide,
        windows,
        *args,
        unroll=1,
        spend=SPEND,
    )
    steps = len(windows) * WINDOW
    return lambda guide=guide, windows=windows: measure(first, guide, windows, *args) / steps


def mask_step(guide: jk.Guide, state: jk.GuideState, token: jax.Array) -> Any:
    return guide.advance(state, token), guide.bitmask(state)


def sample_step(guide: jk.Guide, state: jk.GuideState, token: Any, key: Any, logits: Any) -> Any:
    # The row follows its instance and not the draw, so that its states stay realistic.
    drawn = jk.sample(key, logits, top_k=TOP_K, top_p=TOP_P, bitmask=guide.bitmask(state))
    return guide.advance(state, token), drawn


def host_callback(logits: jax.Array, bitmask: np.ndarray) -> Measure:
    """A mask from the host that takes no work there, then argmax."""
    shape = jax.ShapeDtypeStruct(bitmask.shape, bitmask.dtype)

    def step(tokens: jax.Array, logits: jax.Array) -> jax.Array:
        mask = jax.pure_callback(lambda _: bitmask, shape, tokens)
        return jnp.argmax(jk.reference.apply_token_bitmask(logits, mask), axis=-1)

    return looped(step, jnp.zeros(len(logits), jnp.int32), logits, unroll=4)


def xla_sampler(logits: jax.Array, bitmask: jax.Array) -> Measure:
    """A ready mask, then the fastest way to top-k and top-p in plain JAX."""

    def compiled(sample: plain_samplers.Sampler) -> Measure:
        arguments = {"logits": logits, "bitmask": bitmask}
        masked = sampling.with_bitmask(sample)
        return sampling.timer(masked, arguments, splits_key=False, unroll=4, spend=SPEND)

    measures = in_threads(compiled, plain_samplers.candidates(TOP_K, TOP_P).values())
    return lambda: min(measure() for measure in measures)


def programs(guide: jk.Guide, instances: list[Instance], batch: int) -> list[Callable[..., float]]:
    """Ours with no sampler and its baseline, then ours with a sampler and its baseline."""
    windows = windows_of(guide, instances, batch)
    logits = 3 * random((batch, LOGITS), jnp.float32)
    ready = guide.bitmask(windows[0][0])
    compilers = [
        lambda: guided(mask_step, guide, windows),
        lambda: host_callback(logits, np.array(ready)),
        lambda: guided(sample_step, guide, windows, jax.random.key(0), logits),
        lambda: xla_sampler(logits, ready),
    ]
    return in_threads(lambda compiler: compiler(), compilers)


def main(schemas: Path, tokenizer: Path) -> None:
    with grammar_cases.workers() as pool:
        cases = functools.partial(grammar_cases.of_schemas, pool, schemas, extra_properties=True)
        declared, in_any_order = cases(EVERY), cases(2 * EVERY, key_order="any")
        guide, groups = guide_for(tokenizer, declared)
        instances = groups["Schemas"]
        compiled = in_threads(functools.partial(programs, guide, instances), BATCHES)

    table = Table(
        f"Microseconds a step, {len(instances)} schemas, {LOGITS:,} tokens",
        *("Batch", "bitmask + advance", "Host callback", "Ratio"),
        *("bitmask + sample + advance", "XLA, ready mask", "Ratio"),
    )
    for batch, measures in zip(BATCHES, compiled, strict=True):
        masking, callback, ours, xla = (measure() for measure in measures)
        table.row(str(batch), masking, callback, callback / masking, ours, xla, xla / ours)

    table = Table(
        "Microseconds of bitmask + advance, by key order and budget",
        *("Key order", "Schemas", "Budget", *(f"Batch {batch}" for batch in BATCHES)),
    )

    def report(order: str, guide: jk.Guide, instances: list[Instance]) -> None:
        for budget, spare in {"None": None, f"{SPARE} tokens to spare": SPARE}.items():
            times = [
                masking(guide, windows_of(guide, instances, batch, spare))
                for batch, (masking, *_) in zip(BATCHES, compiled, strict=True)
            ]
            table.row(order, str(len(instances)), budget, *times)

    report("Declared", guide, instances)
    report("Any", *refilled(guide, tokenizer, in_any_order))


def ratios(schemas: Path, gbnf_grammars: Path, tokenizer: Path) -> None:
    """`bitmask` + `advance` along tool calls and GBNF's texts, over its time on schemas."""
    with grammar_cases.workers() as pool:
        of_gbnf = grammar_cases.of_gbnf(pool, gbnf_grammars)
        of_schemas = grammar_cases.of_schemas(pool, schemas, 2 * EVERY, extra_properties=True)
        of_tools = grammar_cases.of_tools(pool, schemas)
        gbnf_cases = list(of_gbnf)
        guide, groups = guide_for(tokenizer, chain(of_schemas, of_tools, gbnf_cases))
    gbnf = {name: groups.pop(name) for name in dict.fromkeys(name for name, _, _ in gbnf_cases)}
    groups["GBNF"] = list(chain(*gbnf.values()))

    def compiled(batch: int) -> Callable[..., float]:
        return guided(mask_step, guide, windows_of(guide, groups["Schemas"], batch))

    measures = dict(zip(BATCHES, in_threads(compiled, BATCHES), strict=True))
    usual = {batch: measure() for batch, measure in measures.items()}

    def report(title: str, groups: dict[str, list[Instance]], batches: tuple[int, ...]) -> None:
        columns = [column for batch in batches for column in (f"Batch {batch}", "Ratio")]
        table = Table(title, "Texts", *columns)
        for name, instances in groups.items():
            if any(len(ids) >= WINDOW for _, ids in instances):
                times = {b: measures[b](guide, windows_of(guide, instances, b)) for b in batches}
                table.row(name, *(cell for b, t in times.items() for cell in (t, t / usual[b])))

    report("Microseconds of bitmask + advance, and the ratio to schemas", groups, BATCHES)
    report("The same for each GBNF grammar", gbnf, (32,))
