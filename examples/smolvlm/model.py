"""The language model, which reads a prompt at once and then goes on one token at a time."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

import jaxkern as jk
from examples.smolvlm.config import Config
from examples.smolvlm.layers import attention, linear
from examples.smolvlm.prompt import Prompt
from examples.smolvlm.vision import encode_tiles
from examples.smolvlm.weights import Weights


class Cache(NamedTuple):
    keys: jax.Array  # [layers, capacity, kv_width]
    values: jax.Array
    length: jax.Array  # how many positions are filled


@partial(jax.jit, static_argnames=["spare", "all_logits"])
def prefill(
    config: Config, weights: Weights, prompt: Prompt, *, spare: int, all_logits: bool = False
) -> tuple[jax.Array, Cache]:
    """Reads the prompt into a new cache that has room for `spare` more tokens.

    Returns the logits after the last token, or with `all_logits` after each, and the cache.
    """
    hidden = weights["text"]["embeddings"][prompt.tokens]
    image = encode_tiles(config, weights["vision"], prompt.tiles)
    hidden = jk.merge_embeddings(hidden, image, prompt.is_image)

    empty = jnp.zeros((config.text_layers, len(hidden) + spare, config.kv_width), hidden.dtype)
    normed, cache = _layers(config, weights["text"], hidden, Cache(empty, empty, jnp.int32(0)))
    return linear(weights["text"], "head", normed if all_logits else normed[-1]), cache


@jax.jit
def decode_step(
    config: Config, weights: Weights, token: jax.Array, cache: Cache
) -> tuple[jax.Array, Cache]:
    """Adds one token to the cache. Returns the logits after it, and the cache."""
    hidden = weights["text"]["embeddings"][token][None]
    normed, cache = _layers(config, weights["text"], hidden, cache)
    return linear(weights["text"], "head", normed[0]), cache


def _layers(
    config: Config, weights: Weights, hidden: jax.Array, cache: Cache
) -> tuple[jax.Array, Cache]:
    """Runs `[tokens, text_width]` embeddings, which follow those in the cache, to the last norm."""
    positions = cache.length + jnp.arange(len(hidden))
    visible = jnp.arange(cache.keys.shape[1]) <= positions[:, None]
    llama: dict[str, Any] = {"eps": config.text_eps, "round_before_weight": True}

    def run_layer(stream: Any, per_layer: Any) -> Any:
        normed, hidden = stream
        layer, next_norm, keys, values = per_layer

        query, key, value = (linear(layer, f"self_attn.{name}_proj", normed) for name in "qkv")
        keys = jk.splice(keys, _rotate(config, key, positions), cache.length)
        values = jk.splice(values, value, cache.length)
        query = _rotate(config, query, positions)
        mixed = attention(query, keys, values, config.head_width, visible)
        update = linear(layer, "self_attn.o_proj", mixed)

        mlp_norm = layer["post_attention_layernorm.weight"]
        normed, hidden = jk.add_rms_norm(update, hidden, mlp_norm, **llama)
        gate = jax.nn.silu(linear(layer, "mlp.gate_proj", normed))
        update = linear(layer, "mlp.down_proj", gate * linear(layer, "mlp.up_proj", normed))
        return jk.add_rms_norm(update, hidden, next_norm, **llama), (keys, values)

    # A layer ends with the norm that opens the next, so that every add is fused with a norm.
    norms = jnp.vstack([weights["layers"]["input_layernorm.weight"], weights["norm.weight"]])
    (normed, _), (keys, values) = lax.scan(
        run_layer,
        (jk.rms_norm(hidden, norms[0], **llama), hidden),
        (weights["layers"], norms[1:], cache.keys, cache.values),
    )
    return normed, Cache(keys, values, cache.length + len(hidden))


def _rotate(config: Config, x: jax.Array, positions: jax.Array) -> jax.Array:
    """Rotary position embedding (RoPE), which pairs the two halves of each head."""
    half = config.head_width // 2
    angles = positions[:, None, None] * (1 / config.rope_base ** (jnp.arange(half) / half))
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second = jnp.split(x.reshape(len(x), -1, config.head_width), 2, axis=-1)
    rotated = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
    return rotated.reshape(x.shape).astype(x.dtype)
