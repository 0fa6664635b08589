"""Top-k and top-p sampling in plain JAX: the sort that model libraries use, and faster ways.

Which way is fastest depends on the device and the batch, so the benchmarks time them all. Logits
are `f32[batch, vocabulary]`, and the settings are Python numbers, which XLA can specialise on.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

Sampler = Callable[[jax.Array, jax.Array], jax.Array]
"""Takes a key and logits, and gives a token for each row."""

BLOCK = 128
BISECTION_BITS = 20
# Logits this far below the largest have no mass to speak of, so top-p's search starts there.
# BISECTION_BITS then place the threshold to within 3e-5.
LOGIT_RANGE = 32.0


def _keep_from(logits: jax.Array, threshold: jax.Array) -> jax.Array:
    return jnp.where(logits >= threshold, logits, -jnp.inf)


def _top_p_of_sorted(descending: jax.Array, top_p: float) -> jax.Array:
    """The smallest logit that top-p keeps."""
    mass = jax.nn.softmax(descending)
    kept = jnp.cumsum(mass, axis=-1) - mass < top_p
    return jnp.where(kept, descending, jnp.inf).min(-1, keepdims=True)


def filter_by_sorting(logits: jax.Array, top_k: int, top_p: float) -> jax.Array:
    descending = jnp.sort(logits, descending=True)
    return _keep_from(logits, _top_p_of_sorted(descending[:, : top_k or None], top_p))


def _bisect(
    terms_from: Callable[[jax.Array], jax.Array],
    target: jax.Array | float,
    low: jax.Array,
    high: jax.Array,
    ways: int,
) -> jax.Array:
    """The highest threshold between `low` and `high` whose terms add up to `target` or more."""

    def narrow(_: jax.Array, interval: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        low, width = interval[0], interval[1] / ways
        terms = [terms_from(low + i * width) for i in range(1, ways)]
        # One variadic reduction tries all the thresholds in one pass over the row.
        zeros = [jnp.float32(0)] * len(terms)
        sums = jax.lax.reduce(terms, zeros, functools.partial(jax.tree.map, jnp.add), [1])
        return low + width * sum(total[:, None] >= target for total in sums), width

    passes = math.ceil(BISECTION_BITS / math.log2(ways))
    return jax.lax.fori_loop(0, passes, narrow, (low, high - low), unroll=True)[0]


def filter_by_bisection(logits: jax.Array, top_k: int, top_p: float, ways: int) -> jax.Array:
    largest = logits.max(-1, keepdims=True)
    if top_k:
        smallest = logits.min(-1, keepdims=True, where=logits > -jnp.inf, initial=jnp.inf)
        kth = _bisect(lambda t: jnp.float32(logits >= t), top_k, smallest, largest, ways)
        logits = _keep_from(logits, kth)
    weights = jnp.exp(logits - largest)
    target = top_p * weights.sum(-1, keepdims=True)

    def weights_from(threshold: jax.Array) -> jax.Array:
        return jnp.where(weights >= jnp.exp(threshold), weights, 0)

    low, high = jnp.full_like(largest, -LOGIT_RANGE), jnp.zeros_like(largest)
    threshold = _bisect(weights_from, target, low, high, ways)
    return jnp.where(weights_from(threshold) > 0, logits, -jnp.inf)


def _in_blocks(logits: jax.Array) -> jax.Array:
    padding = (0, 0), (0, -logits.shape[1] % BLOCK)
    return jnp.pad(logits, padding, constant_values=-jnp.inf).reshape(len(logits), -1, BLOCK)


def two_stage_top_k(logits: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    """As `lax.top_k`. The k largest logits all lie in the k blocks with the largest maxima."""
    blocks = _in_blocks(logits)
    _, chosen = jax.lax.top_k(blocks.max(-1), min(k, blocks.shape[1]))
    candidates = jnp.take_along_axis(blocks, chosen[..., None], axis=1, mode="clip")
    values, places = jax.lax.top_k(candidates.reshape(len(logits), -1), k)
    return values, jnp.take_along_axis(chosen, places // BLOCK, axis=1) * BLOCK + places % BLOCK


def two_stage_categorical(key: jax.Array, logits: jax.Array) -> jax.Array:
    """Draws a block and then a token in it, which needs far fewer random numbers."""
    blocks, (first, second) = _in_blocks(logits), jax.random.split(key)
    block = jax.random.categorical(first, jax.nn.logsumexp(blocks, axis=-1))
    within = jnp.take_along_axis(blocks, block[:, None, None], axis=1, mode="clip")[:, 0]
    return block * BLOCK + jax.random.categorical(second, within)


def by_sorting(top_k: int, top_p: float) -> Sampler:
    """What gemma, tunix, keras-hub and MaxText do for top-p."""
    return lambda key, logits: jax.random.categorical(key, filter_by_sorting(logits, top_k, top_p))


def candidates(top_k: int, top_p: float) -> dict[str, Sampler]:
    """The ways to sample that could be the fastest. `top_k=0` and `top_p=1` are off."""

    def bisecting(ways: int, draw: Sampler) -> Sampler:
        return lambda key, logits: draw(key, filter_by_bisection(logits, top_k, top_p, ways))

    def selecting(select: Callable[..., tuple[jax.Array, jax.Array]]) -> Sampler:
        def sample(key: jax.Array, logits: jax.Array) -> jax.Array:
            values, ids = select(logits, top_k)
            place = jax.random.categorical(key, _keep_from(values, _top_p_of_sorted(values, top_p)))
            return jnp.take_along_axis(ids, place[:, None], axis=1)[:, 0]

        return sample

    if top_k:
        return {
            "lax.top_k": selecting(jax.lax.top_k),
            "two-stage top-k": selecting(two_stage_top_k),
            "4-way bisection": bisecting(4, two_stage_categorical),
        }
    draws = {"categorical": jax.random.categorical, "two-stage categorical": two_stage_categorical}
    if top_p == 1:
        return draws
    return {
        f"{ways}-way bisection, {name}": bisecting(ways, draw)
        for ways in (2, 4)
        for name, draw in draws.items()
    }
