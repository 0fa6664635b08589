"""Divides rows of logits into equal parts of the vocabulary, for a mesh that shards it."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._ops.bitmask import TOKENS_PER_WORD
from jaxkern._ops.score.statistics import SKIPPED, Rows


def for_each_part(array: jax.Array | None, parts: int) -> jax.Array | None:
    return None if array is None else jnp.broadcast_to(array[..., None], (*array.shape, parts))


def divide(rows: Rows, parts: int) -> Rows:
    """Rows with one more batch axis, of `parts`."""
    logits, (*batch, vocabulary) = rows.logits, rows.logits.shape
    if rows.bias is not None:  # a shared operand cannot differ along the last batch axis
        bias = jnp.expand_dims(rows.bias, range(rows.bias.ndim - 1, len(batch)))
        logits = (logits + bias).astype(logits.dtype)
    size = vocabulary // parts
    starts = np.arange(parts, dtype=np.int32) * np.int32(size)
    tokens = rows.tokens[..., None]
    return Rows(
        logits=logits.reshape(*batch, parts, size),
        bias=None,
        bitmask=None if rows.bitmask is None else _divide_bitmask(rows.bitmask, starts, size),
        tokens=jnp.where(
            tokens == SKIPPED, SKIPPED, tokens - jnp.expand_dims(starts, range(len(batch)))
        ),
        temperature=for_each_part(rows.temperature, parts),
    )


def _divide_bitmask(bitmask: jax.Array, starts: np.ndarray, size: int) -> jax.Array:
    """A part may start inside a word, so each of its words is made of two."""
    words, batch_axes = bitmask.view(jnp.uint32), range(bitmask.ndim - 1)
    index = starts[:, None] // TOKENS_PER_WORD + np.arange(-(-size // TOKENS_PER_WORD))
    low, high = (jnp.take(words, i, axis=-1, mode="fill", fill_value=0) for i in (index, index + 1))
    shift = jnp.expand_dims((starts[:, None] % TOKENS_PER_WORD).astype(np.uint32), batch_axes)
    return (low >> shift | high << (TOKENS_PER_WORD - shift)).view(jnp.int32)
