"""A Llama with tied embeddings, up to its last norm."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from safetensors.numpy import load_file

import jaxkern as jk

Weights = dict[str, Any]


class Config(NamedTuple):
    """The fields of config.json that the weights' shapes do not give."""

    num_hidden_layers: int
    num_attention_heads: int
    rms_norm_eps: float
    rope_theta: float


def load(folder: Path) -> tuple[Config, Weights]:
    """The weights are f32, and those under "layers" are stacked for `lax.scan`."""
    settings = json.loads((folder / "config.json").read_bytes())
    config = Config(*(settings[name] for name in Config._fields))
    tensors = load_file(folder / "model.safetensors")
    first = "model.layers.0."
    names = [name.removeprefix(first) for name in tensors if name.startswith(first)]
    layers = range(config.num_hidden_layers)
    weights = {
        "embedding": tensors["model.embed_tokens.weight"],
        "layers": {
            name.removesuffix(".weight"): jnp.stack(
                [tensors[f"model.layers.{layer}.{name}"] for layer in layers]
            )
            for name in names
        },
        "norm": tensors["model.norm.weight"],
    }
    return config, jax.tree.map(lambda weight: jnp.asarray(weight, jnp.float32), weights)


def hidden_states(config: Config, weights: Weights, tokens: jax.Array) -> jax.Array:
    """From `int[batch, length]` to the output layer's input."""
    eps = config.rms_norm_eps

    def run_layer(hidden: jax.Array, layer: Weights) -> tuple[jax.Array, None]:
        normed = jk.rms_norm(hidden, layer["input_layernorm"], eps=eps)
        heads = (*tokens.shape, -1, hidden.shape[-1] // config.num_attention_heads)
        query, key, value = (
            (normed @ layer[f"self_attn.{name}_proj"].T).reshape(heads) for name in "qkv"
        )
        mixed = jax.nn.dot_product_attention(
            _rotate(config, query), _rotate(config, key), value, is_causal=True
        )
        update = mixed.reshape(hidden.shape) @ layer["self_attn.o_proj"].T

        normed, hidden = jk.add_rms_norm(update, hidden, layer["post_attention_layernorm"], eps=eps)
        gated = jax.nn.silu(normed @ layer["mlp.gate_proj"].T) * (normed @ layer["mlp.up_proj"].T)
        return hidden + gated @ layer["mlp.down_proj"].T, None

    hidden, _ = jax.lax.scan(run_layer, weights["embedding"][tokens], weights["layers"])
    return jk.rms_norm(hidden, weights["norm"], eps=eps)


def _rotate(config: Config, heads: jax.Array) -> jax.Array:
    """Rotary position embedding (RoPE) of `[batch, length, heads, width]`."""
    first, second = jnp.split(heads, 2, axis=-1)
    half = first.shape[-1]
    frequencies = config.rope_theta ** -(jnp.arange(half) / half)
    angles = jnp.arange(heads.shape[1])[:, None, None] * frequencies
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
