"""Tokens a second from a 0.5B-shaped decoder, and what a schema adds to a step."""

import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxkern as jk
from benchmarks import baselines
from benchmarks.decoder_model import (
    Cache,
    Config,
    Weights,
    decode_step,
    random_cache,
    random_weights,
)
from benchmarks.table import Table
from benchmarks.timing import on_gpu

TOP_P = 0.9
BATCHES = (1, 32) if on_gpu() else (1,)
PLAIN, OURS, GUIDED = "plain JAX", "jaxkern", "jaxkern with a schema"

_PERSON = {
    "name": {"type": "string", "maxLength": 40},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "role": {"enum": ["admin", "editor", "viewer"]},
    "active": {"type": "boolean"},
    "joined": {"type": "string", "format": "date"},
    "tags": {"type": "array", "items": {"type": "string", "maxLength": 16}, "maxItems": 3},
    "about": {"type": "string", "maxLength": 120},
}
# Random weights seldom close a string, so each has a limit. No row can end so long a list in a run.
SCHEMA = {
    "type": "array",
    "items": {"type": "object", "properties": _PERSON, "required": list(_PERSON)},
    "minItems": 16,
}


def generator(config: Config, ops: Any, steps: int) -> Any:
    """A loop that fills the last `steps` positions of the cache. Its guide may be None."""

    def generate(weights: Weights, guide: jk.Guide | None, key: jax.Array, cache: Cache) -> Any:
        def step(carry: Any, inputs: Any) -> Any:
            (tokens, cache, state), (key, position) = carry, inputs
            logits, cache = decode_step(config, ops, weights, tokens, cache, position)
            if guide is None:
                tokens = ops.sample(key, logits, top_p=TOP_P)
            else:
                tokens = ops.sample(key, logits, top_p=TOP_P, bitmask=guide.bitmask(state))
                state = guide.advance(state, tokens)
            return (tokens, cache, state), tokens

        first = jnp.arange(len(cache[0][0]), dtype=jnp.int32)
        state = None if guide is None else guide.start(jnp.zeros_like(first))
        inputs = jax.random.split(key, steps), config.positions - steps + jnp.arange(steps)
        (_, cache, state), tokens = jax.lax.scan(step, (first, cache, state), inputs)
        return tokens, state, cache

    return jax.jit(generate, donate_argnames="cache")


def guide_for(tokenizer: Path, config: Config) -> jk.Guide:
    from benchmarks.grammar_data import tokenizer_at, vocabulary_of

    vocabulary = vocabulary_of(tokenizer_at(tokenizer), config.vocabulary)
    return jk.Guide(vocabulary, [jk.Grammar.from_json_schema(SCHEMA)])


def _step_times(
    loops: dict[str, Callable[..., Any]], cache: Cache, rounds: int
) -> dict[str, list[float]]:
    """Microseconds a step in each round. The loops take turns, in an order that alternates."""
    times: dict[str, list[float]] = {name: [] for name in loops}
    keys = jax.block_until_ready(list(jax.random.split(jax.random.key(0), 1 + rounds)))
    for number, key in enumerate(keys):
        for name in list(loops)[:: -1 if number % 2 else 1]:
            start = time.perf_counter()
            tokens, state, cache = jax.block_until_ready(loops[name](key, cache))
            times[name].append((time.perf_counter() - start) * 1e6 / len(tokens))
            assert np.min(jax.device_get(tokens)) >= 0, "the logits hold a NaN"
            assert state is None or not state.done.any(), "a row has stopped generating"
    return {name: found[1:] for name, found in times.items()}  # the first round warms up


def main(tokenizer: Path | None = None) -> None:
    # At batch 32 one pair of loops tells the schema's cost only to about 8 µs, so it takes many.
    config, steps, rounds = (Config(), 128, 48) if on_gpu() else (Config(2, 64, 4, 2, 256), 8, 4)
    weights = random_weights(config)
    caches = {batch: random_cache(config, batch) for batch in BATCHES}

    def compiled(batch: int, ops: Any, guide: jk.Guide | None = None) -> Callable[..., Any]:
        arguments = weights, guide, jax.random.key(0), caches[batch]
        loop = generator(config, ops, steps).lower(*arguments).compile()
        return lambda key, cache: loop(weights, guide, key, cache)

    with ThreadPoolExecutor(3 * len(BATCHES)) as pool:
        loops = {batch: {OURS: pool.submit(compiled, batch, jk)} for batch in BATCHES}
        guide = guide_for(tokenizer, config) if tokenizer else None
        for batch, of_batch in loops.items():
            # The others wait, and so reuse its autotuned products. Tuned apart, they could differ
            # by more than the schema costs.
            of_batch[OURS].result()
            of_batch[PLAIN] = pool.submit(compiled, batch, baselines)
            if guide is not None:
                of_batch[GUIDED] = pool.submit(compiled, batch, jk, guide)

    title = f"Top-p {TOP_P}, the mean of {rounds} loops of {steps} steps, {config}"
    table = Table(title, "program", "batch", "tokens a second", "µs a step", "speed-up")
    added = {}
    for batch, of_batch in loops.items():
        ready = {
            name: of_batch[name].result() for name in (PLAIN, OURS, GUIDED) if name in of_batch
        }
        times = _step_times(ready, caches[batch], rounds)
        # If the GPU changes pace during the run, medians can fall on either side of that.
        means = {name: statistics.mean(found) for name, found in times.items()}
        for name, step in means.items():
            table.row(name, str(batch), batch * 1e6 / step, step, means[PLAIN] / step)
        if guide is not None:
            added[batch] = np.subtract(times[GUIDED], times[OURS])
    if guide is None:
        print("\nThe schema's rows need a tokenizer in --data")
        return
    columns = "batch", "mean", "median", "lower quartile", "upper quartile", "least", "most"
    table = Table("Microseconds that the schema adds to a step, between paired loops", *columns)
    for batch, differences in added.items():
        table.row(str(batch), differences.mean(), *np.percentile(differences, [50, 25, 75, 0, 100]))
