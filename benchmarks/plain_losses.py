"""Scores and losses in plain JAX: as they are usually written, and tuned by hand for XLA."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

CHUNK = 1024


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), labels)


def score_tokens(logits: jax.Array, tokens: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    wide = logits.astype(jnp.float32)
    log_probs = jax.nn.log_softmax(wide)
    chosen = jnp.take_along_axis(log_probs, tokens[..., None], -1)[..., 0]
    return chosen, -(jnp.exp(log_probs) * log_probs).sum(-1), jax.nn.logsumexp(wide, -1)


def _tuned(function: Callable[..., Any]) -> Callable[..., Any]:
    """Its backward pass reads the logits again, and not an f32 array that the forward one saved."""

    def policy(primitive: Any, *_: Any, **__: Any) -> bool:
        return primitive.name.startswith("reduce_")

    return jax.checkpoint(function, policy=policy, prevent_cse=False)


@_tuned
def tuned_score_tokens(logits: jax.Array, tokens: jax.Array) -> tuple[jax.Array, ...]:
    """Picks the token with a mask, whose gradient XLA fuses. A gather's is a scatter."""
    wide = logits.astype(jnp.float32)
    logsumexp = jax.nn.logsumexp(wide, -1)
    chosen = jnp.where(jnp.arange(wide.shape[-1]) == tokens[..., None], wide, 0).sum(-1)
    entropy = logsumexp - (jnp.exp(wide - logsumexp[..., None]) * wide).sum(-1)
    return chosen - logsumexp, entropy, logsumexp


def tuned_cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return -tuned_score_tokens(logits, labels)[0]


def whole(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` of all of `hidden @ weight`."""
    return lambda hidden, weight, tokens: function(hidden @ weight, tokens)


def in_chunks(function: Callable[..., Any], chunk: int = CHUNK) -> Callable[..., Any]:
    """The same, in checkpointed chunks of tokens."""

    def chunked(hidden: jax.Array, weight: jax.Array, tokens: jax.Array) -> Any:
        of_chunk = jax.checkpoint(
            lambda pair: function(pair[0] @ weight, pair[1]), prevent_cse=False
        )
        chunks = hidden.reshape(-1, chunk, hidden.shape[-1]), tokens.reshape(-1, chunk)
        return jax.tree.map(jnp.ravel, jax.lax.map(of_chunk, chunks))

    return chunked
