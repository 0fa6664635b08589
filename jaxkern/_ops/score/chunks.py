"""A loop over tokens in chunks, so that only one chunk's logits exist at a time.

The tokens that matter are gathered into whole chunks. The last few go in chunks of a quarter of the
size, so that one token more does not cost a whole chunk.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxkern._core.sharding.groups import Grouping
from jaxkern._ops.score.layer import Layer
from jaxkern._ops.score.statistics import SKIPPED

# A GPU's matrix products need many rows to run at full speed. A CPU's do not.
_CPU_CHUNK = 256
_ACCELERATOR_CHUNK = 2048
_LARGE_CHUNK = 4096  # Each chunk rewrites the sum of the weight's gradient, so fewer are faster.
_SMALLEST_CHUNK_TO_QUARTER = 512

Step = Callable[..., tuple[Any, Layer | None]]
"""Takes a dict with a chunk of each per-token array, and then the layers. Returns per-token
results, and any gradient of the layer, which is summed over the chunks."""


def for_each_chunk(
    step: Step,
    grouping: Grouping,
    chunk: int | None,
    per_token: dict[str, Any],
    *layers: Layer,
    may_skip: bool,
    room: int = 0,
) -> tuple[Any, Any]:
    """The results for all tokens, and the sum. With `may_skip`, the tokens that are `SKIPPED`
    take no time, and their results are 0. If `chunk` is None, there is `room` for the logits of
    so many tokens.
    """
    tokens = per_token["tokens"]
    count = tokens.shape[-1]
    size = chunk or _default_chunk(grouping.platform, room)
    size = size if jax.export.is_symbolic_dim(count) else min(size, count)
    is_tied = "weight" in grouping.transposed
    layers = tuple(layer.transposed() if is_tied else layer for layer in layers)
    group_ranks = tuple(map(_group_ranks, layers))

    def start_group(per_token: dict[str, Any], layers: tuple[Layer, ...]) -> Any:
        wanted = per_token["tokens"] != SKIPPED if may_skip else jnp.ones(count, bool)
        found, terms = jax.eval_shape(step, _gather(per_token, jnp.arange(size)), *layers)
        results = jax.tree.map(lambda a: jnp.zeros((count, *a.shape[1:]), a.dtype), found)
        return _wanted_first(wanted, size), (results, jax.tree.map(jnp.zeros_like, terms))

    def step_group(own: Any, layers: tuple[Layer, ...], start: jax.Array, size: int) -> Any:
        per_token, order, (results, sums) = own
        places = jax.lax.dynamic_slice_in_dim(order, start, size)
        found, terms = step(_gather(per_token, places), *layers)
        results = jax.tree.map(
            lambda whole, part: whole.at[places].set(part, mode="drop", unique_indices=True),
            results,
            found,
        )
        return results, jax.tree.map(jnp.add, sums, terms)

    def run(carry: Any, first: Any, size: int, trips: Any) -> Any:
        def body(trip: jax.Array, carry: Any) -> Any:
            of_group = functools.partial(step_group, start=first + trip * size, size=size)
            return grouping.each(of_group, group_ranks)((per_token, order, carry), layers)

        if isinstance(trips, int) and trips <= 0:
            return carry
        return jax.lax.fori_loop(0, trips, body, carry)

    order, carry = grouping.each(start_group, group_ranks)(per_token, layers)
    # Every group takes as many steps as the fullest.
    wanted = (tokens != SKIPPED).sum(-1, dtype=jnp.int32).max() if may_skip else count
    if size < _SMALLEST_CHUNK_TO_QUARTER:
        results, sums = run(carry, 0, size, -(-wanted // size))
    else:
        quarter = size // 4
        whole = (wanted + size - 2 * quarter - 1) // size  # three quarters cost about as much
        quarters = -((whole * size - wanted) // quarter)
        results, sums = run(run(carry, 0, size, whole), whole * size, quarter, quarters)
    return results, sums.transposed() if sums and is_tied else sums


def _default_chunk(platform: str | None, room: int) -> int:
    if platform == "cpu":
        return _CPU_CHUNK
    has_room = not jax.export.is_symbolic_dim(room) and room >= _LARGE_CHUNK
    return _LARGE_CHUNK if has_room else _ACCELERATOR_CHUNK


def _group_ranks(layer: Layer) -> Layer:
    return Layer(
        None if layer.weight is None else layer.weight.ndim - 2,
        None if layer.bias is None else layer.bias.ndim - 1,
        layer.axes,
    )


def _wanted_first(wanted: jax.Array, spare: int) -> jax.Array:
    """The places of the wanted tokens, and then distinct places past the last token."""
    (count,) = wanted.shape
    places = jnp.arange(count, dtype=jnp.int32)
    past_the_end = count + jnp.arange(count + spare, dtype=jnp.int32)
    ranks = jnp.where(wanted, jnp.cumsum(wanted, dtype=jnp.int32) - 1, count + spare + places)
    return past_the_end.at[ranks].set(places, mode="drop", unique_indices=True)


def _gather(per_token: dict[str, Any], places: jax.Array) -> dict[str, Any]:
    """A place past the last token gives a skipped one, whose hidden state is 0."""
    fills = {"tokens": SKIPPED.item(), "temperature": 1}

    def take(name: str, array: jax.Array) -> jax.Array:
        return array.at[places].get(mode="fill", fill_value=fills.get(name, 0))

    return {name: None if a is None else take(name, a) for name, a in per_token.items()}
