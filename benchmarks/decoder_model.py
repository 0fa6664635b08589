"""One decoding step of a model of Qwen2.5's design, with random bf16 weights."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

Weights = dict[str, Any]
Cache = list[tuple[jax.Array, jax.Array]]  # each layer's keys and values
AddNorm = Callable[[jax.Array, jax.Array, jax.Array], tuple[jax.Array, jax.Array]]


class Config(NamedTuple):
    """The defaults are Qwen2.5-0.5B's."""

    layers: int = 24
    width: int = 896
    heads: int = 14
    kv_heads: int = 2
    mlp_width: int = 4864
    vocabulary: int = 151_936
    positions: int = 512  # in the cache

    @property
    def head_width(self) -> int:
        return self.width // self.heads


@functools.partial(jax.jit, static_argnums=1)
def _normal(key: jax.Array, shape: tuple[int, ...], mean: float, deviation: float) -> jax.Array:
    return (mean + deviation * jax.random.normal(key, shape, jnp.float32)).astype(jnp.bfloat16)


def random_weights(config: Config) -> Weights:
    """Scaled so that the logits have a standard deviation of about 3."""
    keys = iter(jax.random.split(jax.random.key(0), 7 * config.layers + 2))
    width, qkv_width = config.width, config.width + 2 * config.kv_heads * config.head_width

    def matrix(inputs: int, outputs: int) -> jax.Array:
        return _normal(next(keys), (inputs, outputs), 0.0, inputs**-0.5)

    def layer() -> Weights:
        return {
            "qkv": matrix(width, qkv_width),
            "qkv_bias": _normal(next(keys), (qkv_width,), 0.0, 0.1),
            "out": matrix(width, width),
            "mlp_norm": _normal(next(keys), (width,), 1.0, 0.1),
            "gate_up": matrix(width, 2 * config.mlp_width),
            "down": matrix(config.mlp_width, width),
            "next_norm": _normal(next(keys), (width,), 1.0, 0.1),
        }

    return {
        "embeddings": _normal(next(keys), (config.vocabulary, width), 0.0, 3 * width**-0.5),
        "first_norm": _normal(next(keys), (width,), 1.0, 0.1),
        "layers": [layer() for _ in range(config.layers)],
    }


def random_cache(config: Config, batch: int) -> Cache:
    shape = batch, config.kv_heads, config.positions, config.head_width
    keys = jax.random.split(jax.random.key(1), 2 * config.layers)
    arrays = [_normal(key, shape, 0.0, 1.0) for key in keys]
    return list(zip(arrays[::2], arrays[1::2], strict=True))


def _rotate(x: jax.Array, position: jax.Array) -> jax.Array:
    half = x.shape[-1] // 2
    angles = position * 1e6 ** (-jnp.arange(half) / half)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second = jnp.split(x, 2, axis=-1)
    rotated = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
    return rotated.astype(x.dtype)


def _attend(config: Config, qkv: jax.Array, cached: Any, position: jax.Array) -> Any:
    heads = qkv.reshape(len(qkv), -1, config.head_width)
    query, key, value = jnp.split(heads, [config.heads, config.heads + config.kv_heads], axis=1)
    keys, values = (
        jax.lax.dynamic_update_index_in_dim(old, new, position, axis=2)
        for old, new in zip(cached, (_rotate(key, position), value), strict=True)
    )
    groups = _rotate(query, position).reshape(len(qkv), config.kv_heads, -1, config.head_width)
    scores = jnp.einsum("bkgd,bktd->bkgt", groups, keys).astype(jnp.float32)
    visible = jnp.arange(config.positions) <= position
    attention = jax.nn.softmax(scores * config.head_width**-0.5, where=visible).astype(values.dtype)
    mixed = jnp.einsum("bkgt,bktd->bkgd", attention, values)
    return mixed.reshape(len(qkv), config.width), (keys, values)


@functools.partial(jax.jit, static_argnums=(0, 1))  # so that it is traced once for all the layers
def _layer(
    config: Config, add_norm: AddNorm, layer: Weights, stream: Any, cached: Any, position: jax.Array
) -> Any:
    """Ends with the norm that opens the next layer, so that every add has a norm to fuse with."""
    normed, hidden = stream
    mixed, cached = _attend(config, normed @ layer["qkv"] + layer["qkv_bias"], cached, position)
    normed, hidden = add_norm(mixed @ layer["out"], hidden, layer["mlp_norm"])
    gate, up = jnp.split(normed @ layer["gate_up"], 2, axis=-1)
    return add_norm((jax.nn.silu(gate) * up) @ layer["down"], hidden, layer["next_norm"]), cached


def decode_step(
    config: Config, ops: Any, weights: Weights, tokens: jax.Array, cache: Cache, position: jax.Array
) -> tuple[jax.Array, Cache]:
    """The f32 logits after `tokens`, and the cache. `ops` has `rms_norm` and `add_rms_norm`."""
    hidden = weights["embeddings"][tokens]
    stream, written = (ops.rms_norm(hidden, weights["first_norm"]), hidden), []
    # Unrolled, because a scan would copy each layer's weights out of their stack.
    for layer, cached in zip(weights["layers"], cache, strict=True):
        stream, cached = _layer(config, ops.add_rms_norm, layer, stream, cached, position)
        written.append(cached)
    logits = jnp.einsum(
        "bd,vd->bv", stream[0], weights["embeddings"], preferred_element_type=jnp.float32
    )
    return logits, written
