"""`score_tokens` and `cross_entropy`, and their forms that take the output layer's input."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxkern._ops.bitmask import check_bitmask, check_logits
from jaxkern._ops.score import arguments, kernels, linear, summed
from jaxkern._ops.score.scores import TokenScores, token_scores
from jaxkern._ops.score.statistics import SKIPPED, Sums


def score_tokens(
    logits: ArrayLike,
    tokens: ArrayLike,
    *,
    temperature: ArrayLike = 1.0,
    soft_cap: float | None = None,
    bitmask: ArrayLike | None = None,
) -> TokenScores:
    """Each token's log-probability, with its row's entropy and logsumexp, from one pass.

    The order is soft cap, bitmask, temperature. Logits of -inf add nothing to the entropy.

    Args:
        logits: `[..., V]` in f16, bf16 or f32.
        tokens: `int[...]`. An id outside the vocabulary gives a `log_prob` of NaN.
        temperature: Divides the logits. It is above 0, is a scalar or has the batch shape, and may
            be traced. An invalid one in a JAX array gives NaN.
        soft_cap: Replaces each logit by `soft_cap * tanh(logit / soft_cap)`.
        bitmask: As for `apply_token_bitmask`. A token that it masks has a `log_prob` of -inf.
    """
    op = "score_tokens"
    logits = check_logits(op, logits)
    batch = logits.shape[:-1]
    vocabulary = arguments.check_vocabulary(op, "logits", logits.shape[-1])
    return _scores(
        op,
        kernels.forward,
        *arguments.check_tokens(op, "tokens", tokens, batch, vocabulary),
        temperature,
        logits=logits,
        bias=None,
        bitmask=None if bitmask is None else check_bitmask(op, bitmask, logits),
        soft_cap=arguments.check_soft_cap(op, soft_cap),
    )


def linear_score_tokens(
    hidden: ArrayLike,
    weight: ArrayLike,
    tokens: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
    soft_cap: float | None = None,
    chunk: int | None = None,
) -> TokenScores:
    """`score_tokens` of `hidden @ weight + bias`, which never holds all the logits.

    Args:
        hidden: `[..., H]` in f16, bf16 or f32.
        weight: `[H, V]`. For tied embeddings pass `embedding.T`. Its gradient is summed in f32.
        tokens: As for `score_tokens`, as are `temperature` and `soft_cap`.
        bias: `[V]`, added before the soft cap.
        chunk: The most tokens whose logits exist at once on a device. None is 256 on the CPU.
            Elsewhere it is 2,048, or 4,096 for the gradient of a wide weight.
    """
    op = "linear_score_tokens"
    layer = arguments.check_layer(op, hidden, weight, bias)
    batch, vocabulary = layer["hidden"].shape[:-1], layer["weight"].shape[1]
    return _scores(
        op,
        linear.forward,
        *arguments.check_tokens(op, "tokens", tokens, batch, vocabulary),
        temperature,
        **layer,
        options=_options(op, soft_cap, chunk, may_skip=False),
    )


def _options(op: str, soft_cap: Any, chunk: Any, *, may_skip: bool) -> linear.Options:
    return linear.Options(
        soft_cap=arguments.check_soft_cap(op, soft_cap),
        chunk=arguments.check_chunk(op, chunk),
        precision=jax.default_matmul_precision.value,
        may_skip=may_skip,
    )


def _scores(
    op: str, kernel: Any, ids: jax.Array, is_valid: jax.Array, temperature: Any, **others: Any
) -> TokenScores:
    temperature = arguments.check_temperature(op, temperature, ids)
    largest, *sums = kernel(tokens=jnp.where(is_valid, ids, -1), temperature=temperature, **others)
    return token_scores(largest, Sums(*sums), is_valid, temperature)


def cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    soft_cap: float | None = None,
) -> jax.Array:
    """Each token's softmax cross-entropy, as `f32[...]`.

    Args:
        logits: `[..., V]` in f16, bf16 or f32.
        labels: `int[...]`. An id outside the vocabulary gives NaN, in the gradient too.
        ignore_index: A token with this label gives 0 and no gradient, and its logits are not read.
        label_smoothing: The share of the target that is spread evenly over all V tokens.
        z_loss: Adds `z_loss * logsumexp**2`.
        soft_cap: Replaces each logit by `soft_cap * tanh(logit / soft_cap)`.
    """
    op = "cross_entropy"
    logits = check_logits(op, logits)
    vocabulary = arguments.check_vocabulary(op, "logits", logits.shape[-1])
    tokens, factors = arguments.check_labels(
        op, labels, ignore_index, logits.shape[:-1], vocabulary
    )
    loss = arguments.check_loss(op, label_smoothing, z_loss)
    largest, *sums = kernels.forward(
        logits=logits,
        bias=None,
        bitmask=None,
        tokens=tokens,
        temperature=None,
        soft_cap=arguments.check_soft_cap(op, soft_cap),
    )
    return loss.of(largest, Sums(*sums), vocabulary) * factors


def linear_cross_entropy(
    hidden: ArrayLike,
    weight: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    token_weights: ArrayLike | None = None,
    reduction: Literal["mean", "sum", "none"] = "mean",
    chunk: int | None = None,
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    soft_cap: float | None = None,
) -> jax.Array:
    """`cross_entropy` of `hidden @ weight + bias`, in f32, which never holds all the logits.

    Ignored tokens take no time. The last four keywords are `cross_entropy`'s.

    Args:
        hidden: `[..., H]` in f16, bf16 or f32.
        weight: `[H, V]`. For tied embeddings pass `embedding.T`. Its gradient is summed in f32.
        labels: As for `cross_entropy`.
        bias: `[V]`, added before the soft cap.
        token_weights: `[...]`, numbers or bools that multiply the tokens' losses.
        reduction: "mean" divides the sum by the weights of the tokens that are not ignored, and is
            0 if they have none. "none" gives each token's loss, and its gradient takes one more
            matrix product.
        chunk: As for `linear_score_tokens`.
    """
    op = "linear_cross_entropy"
    layer = arguments.check_layer(op, hidden, weight, bias)
    batch, vocabulary = layer["hidden"].shape[:-1], layer["weight"].shape[1]
    tokens, factors = arguments.check_labels(op, labels, ignore_index, batch, vocabulary)
    if not (isinstance(reduction, str) and reduction in ("mean", "sum", "none")):
        raise ValueError(f'{op}: reduction must be "mean", "sum" or "none", got {reduction!r}')
    weights = jnp.ones_like(factors)
    if token_weights is not None:
        weights = arguments.check_token_weights(op, token_weights, batch)
    weights = jnp.where(tokens == SKIPPED, 0, weights)
    if reduction == "mean":
        total = weights.sum()
        weights = jnp.where(total == 0, 0, weights / jnp.where(total == 0, 1, total))

    may_skip = ignore_index is not None or token_weights is not None
    settings: dict[str, Any] = {
        "tokens": tokens,
        "token_weights": weights * factors,
        "options": _options(op, soft_cap, chunk, may_skip=may_skip),
        "loss": arguments.check_loss(op, label_smoothing, z_loss),
        "summed_rank": 0 if reduction == "none" else len(batch),
    }
    # An f16 gradient would underflow if it were found before the loss's scale is known.
    if reduction == "none" or layer["hidden"].dtype == jnp.float16:
        return summed.by_token(**layer, **settings)
    return summed.total(**layer, **settings)[0]
