"""`sample` and `log_probs`."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxkern._core import checks
from jaxkern._core.sharding import explicit
from jaxkern._ops.sample.arguments import Settings, check_arguments, check_key
from jaxkern._ops.sample.distribution import apply_distributions
from jaxkern._ops.sample.kernel import THREEFRY, kernel


def _as_threefry(key: jax.Array) -> jax.Array:
    """The words of a Threefry key that depends on all of `key`."""
    words = jax.random.key_data(key)
    key = jax.random.wrap_key_data(jnp.resize(words, (2,)), impl=THREEFRY)
    return jax.random.key_data(functools.reduce(jax.random.fold_in, words[2:], key))


def _keys_for(key: jax.Array, batch: tuple[int, ...]) -> tuple[jax.Array, jax.Array | None]:
    """Threefry keys, and the indices with which the kernel is to split them."""
    if key.shape != batch:
        # Then part i of a split is fold_in(key, i), and the kernel saves a launch by doing that.
        splits_by_index = jax.random.key_impl(key) == THREEFRY and jax.threefry_partitionable.value
        if splits_by_index and not any(map(jax.export.is_symbolic_dim, batch)):
            indices = np.arange(math.prod(batch), dtype=np.uint32).reshape(batch)
            return jax.random.key_data(key), jnp.asarray(indices)
        key = jax.random.split(key, batch)
    return functools.reduce(lambda f, _: jax.vmap(f), batch, _as_threefry)(key), None


@functools.partial(jax.jit, static_argnums=4, inline=True)
def _sample(
    key: jax.Array | None,
    logits: jax.Array,
    bitmask: jax.Array | None,
    settings: Settings,
    with_logprob: bool,
) -> Any:
    key, split_index = (None, None) if key is None else _keys_for(key, logits.shape[:-1])
    tokens, logprobs, _ = kernel(
        logits=logits,
        bitmask=bitmask,
        key=key,
        split_index=split_index,
        **settings._asdict(),
        with_logprob=with_logprob,
        with_distribution=False,
    )
    return (tokens, logprobs) if with_logprob else tokens


@functools.partial(jax.jit, inline=True)
def _log_probs(logits: jax.Array, bitmask: jax.Array | None, settings: Settings) -> jax.Array:
    # The kernel finds the cut, and plain JAX applies it. Without the barrier XLA could compute
    # the logits again for that, and round them differently.
    logits = jax.lax.optimization_barrier(logits)
    tokens, _, distributions = kernel(
        **jax.lax.stop_gradient({"logits": logits, **settings._asdict()}),
        bitmask=bitmask,
        key=None,
        split_index=None,
        with_logprob=False,
        with_distribution=True,
    )
    return apply_distributions(logits, bitmask, settings.temperature, tokens, distributions)


def sample(
    key: ArrayLike,
    logits: ArrayLike,
    *,
    temperature: ArrayLike = 1.0,
    top_k: ArrayLike | None = 0,
    top_p: ArrayLike | None = 1.0,
    min_p: ArrayLike | None = 0.0,
    bitmask: ArrayLike | None = None,
    return_logprob: bool = False,
) -> Any:
    """Draws a token from each row: `int32[...]`, or `(tokens, logprobs)` with `return_logprob`.

    The order is bitmask, temperature, top-k, top-p, min-p. The largest logit always stays, and so
    do all ties at a cut. Each setting is a scalar or has the batch shape, and may be traced.
    None turns top-k, top-p or min-p off.

    A row gives -1 and a NaN logprob if it has an allowed NaN, has no allowed logit above -inf, or
    has an invalid setting in a JAX array. An invalid Python or NumPy setting raises.

    Args:
        key: A key for each row, or one key, which means `jax.random.split(key, batch_shape)`.
            A row's token depends on its own key, logits and settings alone.
        logits: `[..., V]` in f16, bf16 or f32, with V up to 1,048,576. Allowed +inf logits share
            all the mass.
        temperature: Divides the logits. 0 is argmax, lowest id first.
        top_k: Keeps the k largest logits. 0 or less is off.
        top_p: Keeps a token when the mass of the strictly larger logits is below it.
        min_p: Keeps a token that is at least this likely beside the likeliest.
        bitmask: As for `apply_token_bitmask`.
        return_logprob: Also returns the token's entry in `log_probs`.
    """
    logits, bitmask, settings = check_arguments(
        "sample", logits, bitmask, temperature, top_k, top_p, min_p
    )
    key = check_key(key, logits.shape[:-1])
    return_logprob = checks.static_bool("sample", "return_logprob", return_logprob)
    known = checks.static_values(temperature)
    draws = known is None or known.any()
    return _sample(key if draws else None, logits, bitmask, settings, return_logprob)


def log_probs(
    logits: ArrayLike,
    *,
    temperature: ArrayLike = 1.0,
    top_k: ArrayLike | None = 0,
    top_p: ArrayLike | None = 1.0,
    min_p: ArrayLike | None = 0.0,
    bitmask: ArrayLike | None = None,
) -> jax.Array:
    """The distribution that `sample` draws from, as `f32[..., V]` with -inf where cut.

    A row for which `sample` gives -1 is all NaN. Derivatives hold the kept set fixed.
    """
    logits, bitmask, settings = check_arguments(
        "log_probs", logits, bitmask, temperature, top_k, top_p, min_p
    )
    return explicit.call_with_any_core(_log_probs, 1, logits, bitmask, settings)
