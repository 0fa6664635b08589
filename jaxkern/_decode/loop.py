"""`generate`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxkern._core import checks
from jaxkern._decode import records
from jaxkern._decode.request import check_count, check_request, check_shape
from jaxkern._decode.sampling import DEFAULT, Sampling
from jaxkern._decode.state import start_rows
from jaxkern._decode.step import check_logprobs, take_step
from jaxkern._decode.stop_strings import StopStrings
from jaxkern._guide import Guide
from jaxkern._ops.bitmask import check_logits

_OP = "generate"
_MOST_TOKENS = 2**30  # positions are int32


class Generation(NamedTuple):
    """The result of `generate`. The last three are None unless `logprobs` was passed.

    Attributes:
        tokens: `int32[..., max_tokens]`, with -1 past each row's length.
        lengths: `int32[...]`. The token that stopped a row is counted.
        finish_reason: `int32[...]`: each row's `FinishReason`.
        cache: The model's, after its last step. The model has not read the very last token.
        logprobs: `f32[..., max_tokens]`: each token's log-probability under the model's own logits,
            before any setting or grammar. It is 0 past the row's length.
        top_tokens: `int32[..., max_tokens, n]`: the likeliest tokens at each step, or -1 likewise.
        top_logprobs: `f32[..., max_tokens, n]`: their log-probabilities, or 0 likewise.
    """

    tokens: jax.Array
    lengths: jax.Array
    finish_reason: jax.Array
    cache: Any
    logprobs: jax.Array | None = None
    top_tokens: jax.Array | None = None
    top_logprobs: jax.Array | None = None


def generate(
    key: ArrayLike,
    step: Callable[[Any, jax.Array], tuple[ArrayLike, Any]],
    logits: ArrayLike,
    cache: Any,
    *,
    max_tokens: ArrayLike,
    sampling: Sampling = DEFAULT,
    guide: Guide | None = None,
    slots: ArrayLike = 0,
    stop_tokens: ArrayLike | Sequence[int] | None = None,
    stop_strings: StopStrings = (),
    prompt: ArrayLike | None = None,
    logprobs: int | None = None,
    budgets: ArrayLike | None = None,
    min_tokens: ArrayLike = 0,
) -> Generation:
    """Runs the model and the sampler in one loop, until every row has finished.

    A row's output depends on its own key, logits and arguments alone. Call this under `jit`, where
    all but `max_tokens`, `stop_strings` and `logprobs` may be traced. An invalid value in a JAX
    array fails its row, and an invalid Python or NumPy value raises.

    Args:
        key: A key for each row, or one key, which means `jax.random.split(key, batch_shape)`. A
            row's token `t` is drawn with `jax.random.fold_in(its_key, t)`.
        step: The model: `step(cache, tokens)` gives `(logits, cache)`. `tokens` is `int32[...]`,
            and is 0 for a row that had already finished.
        logits: `[..., V]`: the model's, at the prompt's last position.
        cache: Any pytree. It must keep its shapes and dtypes, and have room for `max_tokens - 1`
            more tokens.
        max_tokens: The most tokens for a row, a stop token counted. It is static, and is a scalar
            or one for each row. The largest is the length of the results.
        sampling: The temperature, filters, penalties and bias.
        guide: Its grammars constrain the rows, and each text is complete within its budget. Its
            vocabulary's stop tokens always end a row.
        slots: The guide's slot for all rows, or for each.
        stop_tokens: More ids that end a row: `[N]`, or `[..., N]` with -1 where unused.
        stop_strings: Texts that end a row, as one list or a list for each row. They need a guide.
        prompt: `int[..., T]`, for the repetition penalty. Negative ids are padding.
        logprobs: Adds each token's log-probability, and this many of the likeliest tokens.
        budgets: Lowers `max_tokens`, for all rows or for each, with no recompile.
        min_tokens: A row does not stop before it has this many tokens, unless its grammar or its
            budget ends it. It needs a guide.
    """
    logits = check_logits(_OP, logits)
    shape = check_shape(_OP, logits.shape)
    if not callable(step):
        raise TypeError(f"{_OP}: step must be a function, got {type(step).__name__}")
    request = check_request(
        _OP, key, shape, max_tokens, min_tokens, sampling, guide, stop_tokens, stop_strings
    )
    length = _largest(max_tokens)
    if budgets is not None:
        budgets = check_count(_OP, "budgets", budgets, shape[:-1])
        request = request._replace(max_tokens=jnp.minimum(request.max_tokens, budgets))
    logprobs = check_logprobs(_OP, logprobs, logits)

    def extend(carry: Any) -> Any:
        state, tokens, record, cache = carry
        logits, cache = _checked_step(step, cache, jnp.maximum(tokens, 0), shape)
        state, output = take_step(state, logits, guide, None, logprobs)
        return state, output.tokens, records.write(record, state.lengths, output), cache

    # XLA would move constant settings into the loop, and launch a kernel for each at every step.
    request = request._replace(sampling=jax.lax.optimization_barrier(request.sampling))
    # The first token is drawn outside the loop, so that the model does not run after the last.
    state = start_rows(_OP, request, shape, guide, slots, prompt)
    state, first = take_step(state, logits, guide, None, logprobs)
    record = records.start(first, length)
    if length > 1:
        carry = state, first.tokens, record, cache
        state, _, record, cache = jax.lax.while_loop(lambda c: ~c[0].done.all(), extend, carry)
    outputs = records.read(record, logprobs)
    return Generation(outputs.tokens, state.lengths, state.finish_reason, cache, *outputs[1:])


def _largest(max_tokens: ArrayLike) -> int:
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(max_tokens)):
        raise TypeError(
            f"{_OP}: max_tokens must be static, because it sizes the results; pass traced limits "
            "as budgets"
        )
    length = int(np.asarray(max_tokens).max(initial=0))
    if length > _MOST_TOKENS:
        raise ValueError(f"{_OP}: max_tokens must be at most {_MOST_TOKENS}, got {length}")
    return length


def _checked_step(
    step: Callable[..., Any], cache: Any, tokens: jax.Array, shape: tuple[int, ...]
) -> tuple[jax.Array, Any]:
    before = _types(cache)  # the step may change a Flax module in place
    result = step(cache, tokens)
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(f"{_OP}: step must return (logits, cache), got {type(result).__name__}")
    logits = checks.array(_OP, "step's logits", result[0], checks.LOGIT_DTYPES)
    if logits.shape != shape:
        raise ValueError(
            f"{_OP}: step's logits must have the shape of logits, {shape}, got {logits.shape}. "
            "Both are those of each row's last position alone"
        )
    _check_cache(before, _types(result[1]))
    return logits, result[1]


def _types(cache: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(cache)
    return {jax.tree_util.keystr(path): jax.typeof(leaf) for path, leaf in leaves}


def _check_cache(before: Mapping[str, Any], after: Mapping[str, Any]) -> None:
    """`while_loop` would refuse these too, but in terms of a carry that the caller never sees."""
    if differing := before.keys() ^ after.keys():
        path = min(differing)
        raise TypeError(
            f"{_OP}: step must keep the structure of cache, but it "
            f"{'drops' if path in before else 'adds'} the array cache{path}"
        )
    for path, old in before.items():
        new = after[path]
        if not all(isinstance(each, jax.core.ShapedArray) for each in (old, new)):
            continue
        # The loop promotes a Python number to the dtype that the step gives it.
        if old.shape != new.shape or (old.dtype != new.dtype and not old.weak_type):
            raise TypeError(
                f"{_OP}: step must keep the shape and dtype of cache{path}, {old.str_short()}, got "
                f"{new.str_short()}. Allocate the cache in full, and write into it"
            )
