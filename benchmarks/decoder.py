"""Tokens a second from a 0.5B-shaped decoder, and what a schema adds to a step."""

import functools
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
from benchmarks import baselines, plain_samplers, sampling
from benchmarks.decoder_model import (
    Cache,
    Config,
    Weights,
    decode_step,
    random_cache,
    random_weights,
)
from benchmarks.table import Table
from benchmarks.timing import on_gpu, random

TOP_P = 0.9
SORTING, PLAIN = "plain JAX with a sort", "plain JAX"
OURS, GUIDED, GENERATE = "jaxkern", "jaxkern with a schema", "jaxkern through generate"

_PERSON = {
    "name": {"type": "string", "maxLength": 40},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "role": {"enum": ["admin", "editor", "viewer"]},
    "active": {"type": "boolean"},
    "joined": {"type": "string", "format": "date"},
    "tags": {"type": "array", "items": {"type": "string", "maxLength": 16}, "maxItems": 3},
    "about": {"type": "string", "maxLength": 120},
}
# Random weights seldom close a string, so each has a maximum length. `minItems` keeps every row
# generating until the loop ends.
SCHEMA = {
    "type": "array",
    "items": {"type": "object", "properties": _PERSON, "required": list(_PERSON)},
    "minItems": 16,
}


def generator(config: Config, norms: Any, sample: Callable[..., jax.Array], steps: int) -> Any:
    """A loop that fills the last `steps` positions of the cache. Its guide may be None."""

    def generate(weights: Weights, guide: jk.Guide | None, key: jax.Array, cache: Cache) -> Any:
        def step(carry: Any, inputs: Any) -> Any:
            (tokens, cache, state), (key, position) = carry, inputs
            logits, cache = decode_step(config, norms, weights, tokens, cache, position)
            if guide is None:
                tokens = sample(key, logits)
            else:
                tokens = sample(key, logits, bitmask=guide.bitmask(state))
                state = guide.advance(state, tokens)
            return (tokens, cache, state), tokens

        first = jnp.arange(len(cache[0][0]), dtype=jnp.int32)
        state = None if guide is None else guide.start(jnp.zeros_like(first))
        inputs = jax.random.split(key, steps), config.positions - steps + jnp.arange(steps)
        (_, cache, state), tokens = jax.lax.scan(step, (first, cache, state), inputs)
        return tokens, state, cache

    return jax.jit(generate, donate_argnames="cache")


def through_generate(config: Config, steps: int) -> Any:
    """`generator`'s loop on jaxkern, but with `jk.generate`, which could end early."""

    def generate(weights: Weights, guide: jk.Guide | None, key: jax.Array, cache: Cache) -> Any:
        def step(carry: Any, tokens: jax.Array) -> Any:
            cache, position = carry
            logits, cache = decode_step(config, jk, weights, tokens, cache, position)
            return logits, (cache, position + 1)

        # The first token takes no step of the model, so it is one more, and is not counted.
        logits = jnp.zeros((len(cache[0][0]), config.vocabulary))
        carry, settings = (cache, jnp.int32(config.positions - steps)), jk.Sampling(top_p=TOP_P)
        result = jk.generate(
            key, step, logits, carry, max_tokens=steps + 1, sampling=settings, guide=guide
        )
        return result.tokens.T[1:], None, result.cache[0]

    return jax.jit(generate, donate_argnames="cache")


def guide_for(tokenizer: Path, config: Config) -> jk.Guide:
    from benchmarks.grammar_data import tokenizer_at, vocabulary_of

    vocabulary = vocabulary_of(tokenizer_at(tokenizer), config.vocabulary)
    return jk.Guide(vocabulary, [jk.Grammar.from_json_schema(SCHEMA)])


def _step_times(
    loops: dict[str, Callable[..., Any]], cache: Cache, rounds: int
) -> dict[str, list[float]]:
    """Microseconds a step in each round. The loops take turns, in an order that alternates.

    Only the small differences need every round, so the plain JAX programs run in one of three.
    """
    times: dict[str, list[float]] = {name: [] for name in loops}
    keys = jax.block_until_ready(list(jax.random.split(jax.random.key(0), 1 + rounds)))
    for number, key in enumerate(keys):
        names = [name for name in loops if name not in (SORTING, PLAIN) or number % 3 == 0]
        for name in names[:: -1 if number % 2 else 1]:
            start = time.perf_counter()
            tokens, state, cache = jax.block_until_ready(loops[name](key, cache))
            times[name].append((time.perf_counter() - start) * 1e6 / len(tokens))
            assert np.min(jax.device_get(tokens)) >= 0, "the logits hold a NaN"
            assert state is None or not state.done.any(), "a row has stopped generating"
    return {name: found[1:] for name, found in times.items()}  # the first round warms up


def measure(batch: int, tokenizer: Path | None = None) -> None:
    # At batch 32 one pair of loops gives the schema's cost only to about 8 µs, hence many rounds.
    config, steps, rounds = (Config(), 128, 48) if on_gpu() else (Config(2, 64, 4, 2, 256), 8, 4)
    weights, cache = random_weights(config), random_cache(config, batch)

    our_sampler = functools.partial(jk.sample, top_p=TOP_P)
    candidates = plain_samplers.candidates(0, TOP_P)

    def bound(program: Any, guide: jk.Guide | None = None) -> Any:
        loop = program.lower(weights, guide, jax.random.key(0), cache).compile()
        return functools.partial(loop, weights, guide)

    def compiled(norms: Any, sample: Any, guide: jk.Guide | None = None) -> Any:
        return bound(generator(config, norms, sample, steps), guide)

    def sampler_timer(name: str) -> sampling.Measure:
        logits = 3 * random((batch, config.vocabulary), jnp.float32)
        return sampling.timer(candidates[name], {"logits": logits}, unroll=2)

    # jaxkern's program compiles first, and the others reuse its autotuned matrix products. Tuned
    # apart, two programs could differ by more than the schema costs.
    with ThreadPoolExecutor() as pool:
        ours = pool.submit(compiled, jk, our_sampler)
        timers = {name: pool.submit(sampler_timer, name) for name in candidates}
        guide = guide_for(tokenizer, config) if tokenizer else None
    fastest = min(candidates, key=lambda name: timers[name].result()())
    with ThreadPoolExecutor() as pool:
        loops = {
            SORTING: pool.submit(compiled, baselines, plain_samplers.by_sorting(0, TOP_P)),
            PLAIN: pool.submit(compiled, baselines, candidates[fastest]),
            OURS: ours,
            GENERATE: pool.submit(bound, through_generate(config, steps)),
        }
        if guide is not None:
            loops[GUIDED] = pool.submit(compiled, jk, our_sampler, guide)

    table = Table(
        f"Top-p {TOP_P}, loops of {steps} steps, {config}. Plain JAX samples by {fastest}",
        *("program", "batch", "tokens a second", "µs a step"),
        *("speed-up", "speed-up over the sort"),
    )
    times = _step_times({name: loop.result() for name, loop in loops.items()}, cache, rounds)
    # If the GPU's clock changes during the run, two medians can fall on either side of it.
    means = {name: statistics.mean(found) for name, found in times.items()}
    for name, step in means.items():
        speed_ups = means[PLAIN] / step, means[SORTING] / step
        table.row(name, str(batch), batch * 1e6 / step, step, *speed_ups)
    if guide is None:
        print("\nThe schema's rows need a tokenizer in --data")
        return
    added = np.subtract(times[GUIDED], times[OURS])
    columns = "batch", "mean", "median", "lower quartile", "upper quartile"
    table = Table("Microseconds that the schema adds to a step, between paired loops", *columns)
    table.row(str(batch), added.mean(), *np.percentile(added, [50, 25, 75]))


batch_1, batch_32 = functools.partial(measure, 1), functools.partial(measure, 32)
