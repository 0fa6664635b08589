"""The vision encoder: image tiles in, embeddings for the language model out."""

import jax
from jax import lax

import jaxkern as jk
from examples.smolvlm.config import Config
from examples.smolvlm.layers import attention, linear
from examples.smolvlm.weights import Weights


def encode_tiles(config: Config, weights: Weights, tiles: jax.Array) -> jax.Array:
    """`[tiles, size, size, 3]` pixels to `[image tokens, text_width]` embeddings."""
    # One tile at a time, since the attention scores of each take 50 MB.
    embeddings = lax.map(lambda tile: _encode_tile(config, weights, tile), tiles)
    return embeddings.reshape(-1, config.text_width)


def _encode_tile(config: Config, weights: Weights, tile: jax.Array) -> jax.Array:
    side, patch = config.patches_per_side, config.patch_size
    patches = tile.reshape(side, patch, side, patch, 3).transpose(0, 2, 4, 1, 3)
    patches = patches.reshape(side**2, -1).astype(weights["positions"].dtype)
    hidden = jk.residual_add(linear(weights, "patch", patches), weights["positions"])

    hidden, _ = lax.scan(
        lambda x, layer: (_layer(config, layer, x), None), hidden, weights["layers"]
    )
    hidden = jk.layer_norm(hidden, *_affine(weights, "norm"), eps=config.vision_eps)

    # Each square of neighbouring patches becomes one token.
    side, square = config.tokens_per_side, config.patches_per_token_side
    squares = hidden.reshape(side, square, side, square, -1).transpose(0, 2, 1, 3, 4)
    return linear(weights, "connector", squares.reshape(side**2, -1))


def _layer(config: Config, layer: Weights, hidden: jax.Array) -> jax.Array:
    normed = jk.layer_norm(hidden, *_affine(layer, "layer_norm1"), eps=config.vision_eps)
    query, key, value = (linear(layer, f"self_attn.{name}_proj", normed) for name in "qkv")
    update = linear(layer, "self_attn.out_proj", attention(query, key, value, config.head_width))

    normed, hidden = jk.add_layer_norm(
        update, hidden, *_affine(layer, "layer_norm2"), eps=config.vision_eps
    )
    update = linear(layer, "mlp.fc2", jax.nn.gelu(linear(layer, "mlp.fc1", normed)))
    return jk.residual_add(update, hidden)


def _affine(weights: Weights, name: str) -> tuple[jax.Array, jax.Array]:
    return weights[f"{name}.weight"], weights[f"{name}.bias"]
