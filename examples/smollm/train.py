"""The training loop, with its loss from jaxkern or from plain JAX."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax  # type: ignore[import-untyped]

import jaxkern as jk
from examples.smollm.model import Config, Weights, hidden_states

Loss = Callable[[Config, Weights, jax.Array], jax.Array]


def chunked_loss(config: Config, weights: Weights, tokens: jax.Array) -> jax.Array:
    hidden = hidden_states(config, weights, tokens[:, :-1])
    return jk.linear_cross_entropy(hidden, weights["embedding"].T, tokens[:, 1:])


def plain_loss(config: Config, weights: Weights, tokens: jax.Array) -> jax.Array:
    with jk.disable_kernels():
        logits = hidden_states(config, weights, tokens[:, :-1]) @ weights["embedding"].T
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def train(
    loss: Loss, config: Config, weights: Weights, batches: Any, learning_rate: float
) -> Iterator[float]:
    """Takes a step of AdamW on each batch, and yields the loss before it."""
    optimizer = optax.adamw(learning_rate)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(weights: Weights, state: Any, tokens: jax.Array) -> tuple[Weights, Any, jax.Array]:
        value, gradient = jax.value_and_grad(loss, 1)(config, weights, tokens)
        updates, state = optimizer.update(gradient, state, weights)
        return optax.apply_updates(weights, updates), state, value

    weights, state = jax.tree.map(jnp.copy, weights), optimizer.init(weights)
    for tokens in batches:
        weights, state, value = step(weights, state, tokens)
        yield float(value)
