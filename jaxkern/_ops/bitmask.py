"""Token bitmasks, in the layout of XGrammar and llguidance."""

import warnings

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxkern._core import Kernel, Operand, Result, checks, register

TOKENS_PER_WORD = 32


def check_logits(op: str, logits: ArrayLike) -> jax.Array:
    logits = checks.array(op, "logits", logits, checks.LOGIT_DTYPES)
    checks.min_rank(op, "logits", logits, 1, "[..., vocabulary]")
    return logits


def check_bitmask(op: str, bitmask: ArrayLike, logits: jax.Array) -> jax.Array:
    bitmask = checks.array(op, "bitmask", bitmask, [jnp.int32])
    if bitmask.ndim != logits.ndim or bitmask.shape[:-1] != logits.shape[:-1]:
        raise ValueError(
            f"{op}: bitmask must have the logits' batch shape {logits.shape[:-1]} and one axis of "
            f"words, got {bitmask.shape}. It is not broadcast: to mask the last position, pass "
            "logits[..., -1, :]"
        )
    words, size = bitmask.shape[-1], logits.shape[-1]
    if isinstance(size, int) and words == size > TOKENS_PER_WORD:
        # Spare words are allowed, so this cannot be an error.
        warnings.warn(
            f"{op}: bitmask has a word for each of the {size} tokens, but a word holds "
            f"{TOKENS_PER_WORD} tokens and the spare words are ignored. For a mask with an entry "
            "for each token, pass jnp.where(mask, logits, -jnp.inf) as the logits",
            stacklevel=3,
        )
    return bitmask


def mask_row(logits: jax.Array, bitmask: jax.Array) -> jax.Array:
    """The reference, for one row."""
    (size,) = logits.shape
    words = -(-size // TOKENS_PER_WORD)
    covering = jax.lax.pad(bitmask, jnp.int32(0), [(0, words - bitmask.shape[0], 0)])
    bits = (covering[:, None] >> jnp.arange(TOKENS_PER_WORD, dtype=jnp.int32)[None]) & 1
    return jnp.where(bits.reshape(words * TOKENS_PER_WORD)[:size] == 1, logits, -jnp.inf)


_kernel = register(
    Kernel(
        name="apply_token_bitmask",
        operands=[Operand("logits", rank=1), Operand("bitmask", rank=1)],
        results=[Result("masked", lambda logits, **_: logits)],
        reference=lambda logits, bitmask: [mask_row(logits, bitmask)],
    )
)


def apply_token_bitmask(logits: ArrayLike, bitmask: ArrayLike) -> jax.Array:
    """Sets the logits of the tokens that `bitmask` does not allow to -inf.

    Args:
        logits: `[..., V]` in f16, bf16 or f32.
        bitmask: `int32[..., ceil(V / 32)]` with the same batch shape. Bit `t % 32` of word
            `t // 32` allows token `t`. Logits past a short mask are masked, and spare words are
            ignored.
    """
    logits = check_logits("apply_token_bitmask", logits)
    bitmask = check_bitmask("apply_token_bitmask", bitmask, logits)
    (masked,) = _kernel(logits=logits, bitmask=bitmask)
    return masked
