"""Microseconds a decoding step spends on its grammar, as a mean over steps of real instances."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxkern as jk
from benchmarks import plain_samplers, sampling
from benchmarks.grammar_data import examples, tokenizer_at, vocabulary_of
from benchmarks.table import Table
from benchmarks.timing import in_threads, loop_timer, on_gpu, random

LOGITS = 151_936
BATCHES = (1, 32, 256) if on_gpu() else (1, 32)
EVERY = 6  # One schema in this many is used.
WINDOW = 8  # Consecutive steps of one instance.
TOP_K, TOP_P = 50, 0.9
Step = Callable[..., tuple[jk.GuideState, Any]]
Measure = Callable[[], float]


def looped(step: Callable[..., Any], carry: Any, *args: Any, unroll: int) -> Measure:
    """Compiles a loop of `carry = step(carry, *args)`."""
    measure = loop_timer(lambda *state: (step(*state), None), carry, *args, unroll=unroll)
    return functools.partial(measure, carry, *args)


def instances_of(schemas: Path, tokenizer: Any) -> tuple[list[Any], list[list[int]]]:
    """A grammar for each schema that accepts one of its valid instances, and that one's tokens."""
    grammars, instances = [], []
    for example in examples(schemas, EVERY):
        try:
            grammar = jk.Grammar.from_json_schema(example.schema, extra_properties=True)
        except jk.GrammarError:
            continue
        for text in [t for t, valid in example.instances if valid and grammar.matches(t)][:1]:
            grammars.append(grammar)
            instances.append(tokenizer.encode(text, add_special_tokens=False).ids)
    return grammars, instances


def windows_of(guide: jk.Guide, instances: list[list[int]], count: int, batch: int) -> list[Any]:
    """`count` batches of states at random steps of the instances, each with its next tokens."""
    lengths = np.array([len(instance) for instance in instances])
    padded = np.stack([np.pad(ids, (0, lengths.max() - len(ids))) for ids in instances])
    places = np.argwhere(np.arange(lengths.max()) <= lengths[:, None] - WINDOW)
    slots, starts = np.random.default_rng(0).choice(places, (count, batch)).transpose(2, 0, 1)

    @jax.jit
    def advance_to_starts(guide: jk.Guide, padded: jax.Array) -> jk.GuideState:
        def step(index: jax.Array, state: jk.GuideState) -> jk.GuideState:
            return guide.advance(state, padded[slots, index], where=index < starts)

        return jax.lax.fori_loop(0, starts.max(), step, guide.start(slots))

    states = jax.device_get(advance_to_starts(guide, padded))
    assert not states.done.any()
    tokens = padded[slots[..., None], starts[..., None] + np.arange(WINDOW)].astype(np.int32)
    return jax.device_put(
        [(jax.tree.map(lambda x, w=w: x[w], states), list(tokens[w].T)) for w in range(count)]
    )


def guided(step: Step, guide: jk.Guide, windows: list[Any], *args: Any) -> Measure:
    """`step(guide, state, token, *args)` gives the next state, and a result to keep alive."""
    step = jax.jit(step)  # Traced once, and inlined by XLA.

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
    measure = looped(every_window, first, guide, windows, *args, unroll=1)
    return lambda: measure() / len(windows) / WINDOW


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
        return sampling.timer(sampling.with_bitmask(sample), arguments, splits_key=False, unroll=4)

    measures = in_threads(compiled, plain_samplers.candidates(TOP_K, TOP_P).values())
    return lambda: min(measure() for measure in measures)


def main(schemas: Path, tokenizer: Path) -> None:
    encoder = tokenizer_at(tokenizer)
    grammars, instances = instances_of(schemas, encoder)
    guide = jk.Guide(vocabulary_of(encoder, LOGITS), grammars)

    def compiled(batch: int) -> list[Measure]:
        windows = windows_of(guide, instances, max(4, 32 // batch) if on_gpu() else 2, batch)
        logits = 3 * random((batch, LOGITS), jnp.float32)
        ready = guide.bitmask(windows[0][0])
        programs = [
            lambda: guided(mask_step, guide, windows),
            lambda: host_callback(logits, np.array(ready)),
            lambda: guided(sample_step, guide, windows, jax.random.key(0), logits),
            lambda: xla_sampler(logits, ready),
        ]
        return in_threads(lambda program: program(), programs)

    table = Table(
        f"Microseconds a step, {len(grammars)} schemas, {LOGITS:,} tokens",
        *("Batch", "bitmask + advance", "Host callback", "Ratio"),
        *("bitmask + sample + advance", "XLA, ready mask", "Ratio"),
    )
    for batch, measures in zip(BATCHES, in_threads(compiled, BATCHES), strict=True):
        masking, callback, ours, xla = (measure() for measure in measures)
        table.row(str(batch), masking, callback, callback / masking, ours, xla, xla / ours)
