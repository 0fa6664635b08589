"""Where each row of a batch stands in its generation."""

from __future__ import annotations

import dataclasses
import enum
import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxkern._core import checks
from jaxkern._decode import stop_strings as strings
from jaxkern._decode.request import Request, check_request, check_shape, check_size
from jaxkern._decode.sampling import DEFAULT, OFF, Sampling, has_penalty
from jaxkern._guide import Guide, GuideState, placement
from jaxkern._guide import row as guide_row
from jaxkern._ops.sample import TokenHistory
from jaxkern._serialization import versioned_pickles


class FinishReason(enum.IntEnum):
    """The values of `finish_reason`.

    Attributes:
        RUNNING: The row has not finished.
        STOP_TOKEN: It chose a stop token.
        STOP_STRING: Its last token completed a stop string.
        LENGTH: It used up its budget, or the budget may have steered it to its grammar's end.
        FAILED: It had an invalid setting, a NaN logit or no token to choose, its budget was too
            small for its grammar, or its slot was missing or was replaced.
    """

    RUNNING = 0
    STOP_TOKEN = 1
    STOP_STRING = 2
    LENGTH = 3
    FAILED = 4


@versioned_pickles
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class GenerationState:
    """A request in each row, and how far it has come. `generate_step` takes it a token further.

    It is an immutable pytree whose leaves lead with the row axes. It holds neither the tokens nor
    the model's cache.
    """

    _request: Request
    _lengths: jax.Array
    _finish_reason: jax.Array
    _guide_state: GuideState | None
    _history: TokenHistory | None
    _tails: jax.Array | None  # the last bytes of the text, for the stop strings
    _vocab_size: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def start(
        cls,
        key: ArrayLike,
        shape: Sequence[int],
        *,
        max_tokens: ArrayLike,
        min_tokens: ArrayLike = 0,
        sampling: Sampling = DEFAULT,
        guide: Guide | None = None,
        slots: ArrayLike = 0,
        stop_tokens: ArrayLike | Sequence[int] | None = None,
        stop_strings: strings.StopStrings = (),
        prompt: ArrayLike | None = None,
    ) -> GenerationState:
        """New rows, for logits of this shape. The other arguments are as for `generate`.

        Here `max_tokens` may be traced.
        """
        op = "GenerationState.start"
        shape = check_shape(op, shape)
        request = check_request(
            op, key, shape, max_tokens, min_tokens, sampling, guide, stop_tokens, stop_strings
        )
        return start_rows(op, request, shape, guide, slots, prompt)

    @classmethod
    def empty(
        cls,
        shape: Sequence[int],
        *,
        guide: Guide | None = None,
        max_biases: int = 300,
        max_stop_tokens: int = 8,
        max_stop_strings: int = 4,
        max_stop_bytes: int = 32,
    ) -> GenerationState:
        """Rows that are all done, with room for any request that `insert` puts in.

        Args:
            shape: That of the logits, `[..., V]`.
            guide: Requests need one for grammars, stop strings and `min_tokens`.
            max_biases: The most entries in a request's `logit_bias`.
            max_stop_tokens: The most stop tokens of its own.
            max_stop_strings: The most stop strings.
            max_stop_bytes: The length of the longest, in UTF-8.
        """
        op = "GenerationState.empty"
        shape = check_shape(op, shape)
        biases = check_size(op, "max_biases", max_biases)
        bias = (np.full(biases, -1), np.zeros(biases)) if biases else None
        stop_tokens = np.full(check_size(op, "max_stop_tokens", max_stop_tokens), -1)
        stop_string = "." * check_size(op, "max_stop_bytes", max_stop_bytes, strings.MAX_BYTES)
        count = check_size(op, "max_stop_strings", max_stop_strings)
        stop_strings = [stop_string] * count if stop_string and guide is not None else []
        sampling, key = OFF._replace(logit_bias=bias), jax.random.key(0)
        request = check_request(op, key, shape, 0, 0, sampling, guide, stop_tokens, stop_strings)
        return start_rows(op, request, shape, guide, 0, None)

    def insert(
        self,
        row: Any,
        key: ArrayLike,
        *,
        max_tokens: ArrayLike,
        min_tokens: ArrayLike = 0,
        sampling: Sampling = DEFAULT,
        guide: Guide | None = None,
        slot: ArrayLike = 0,
        stop_tokens: ArrayLike | Sequence[int] | None = None,
        stop_strings: strings.StopStrings = (),
        prompt: ArrayLike | None = None,
    ) -> GenerationState:
        """A state of the same shapes, with a new request in `row`. The other rows go on.

        `row` is an index, or a tuple with one for each row axis. The other arguments are as for
        `generate` on a single row, whose tokens the request gets. One that the state has no room
        for raises. With `max_tokens=0` this cancels the row's request.
        """
        op = "GenerationState.insert"
        check_guide(op, self, guide)
        index, shape = _check_row(op, row, self._lengths.shape), (self._vocab_size,)
        with placement.mesh_of(self._lengths):
            request = check_request(
                *(op, key, shape, max_tokens, min_tokens, sampling, guide),
                *(stop_tokens, stop_strings, self._request),
            )
            new = start_rows(op, request, shape, guide, slot, prompt)
            return jax.tree.map(placement.like, self, _with_row(self, index, new))

    @property
    def lengths(self) -> jax.Array:
        """`int32[...]`: how many tokens each row has given, a stop token counted."""
        return self._lengths

    @property
    def finish_reason(self) -> jax.Array:
        """`int32[...]`: each row's `FinishReason`."""
        return self._finish_reason

    @property
    def done(self) -> jax.Array:
        """`bool[...]`: whether each row is no longer running."""
        return self._finish_reason != int(FinishReason.RUNNING)

    def __repr__(self) -> str:
        return f"<GenerationState: lengths={self._lengths}, finish_reason={self._finish_reason}>"


def check_guide(op: str, state: GenerationState, guide: Guide | None) -> None:
    if state._guide_state is None and guide is not None:
        raise ValueError(f"{op}: guide must be None, because the state was made without one")
    if state._guide_state is not None and not isinstance(guide, Guide):
        raise TypeError(
            f"{op}: guide must be a Guide, because the state was made with one, got "
            f"{type(guide).__name__}"
        )


def first_reason(*cases: tuple[jax.Array | bool, FinishReason]) -> jax.Array:
    """The reason of the first case that holds in each row, or else `RUNNING`."""
    reasons = jnp.int32(FinishReason.RUNNING)
    for holds, reason in reversed(cases):
        reasons = jnp.where(holds, jnp.int32(reason), reasons)
    return reasons


def start_rows(
    op: str,
    request: Request,
    shape: tuple[int, ...],
    guide: Guide | None,
    slots: ArrayLike,
    prompt: ArrayLike | None,
) -> GenerationState:
    rows = shape[:-1]
    if guide is None and not (checks.is_static(slots) and not np.any(slots)):
        raise ValueError(f"{op}: slots choose among a guide's grammars, so pass a guide")
    slots = checks.indices(op, "slots", slots)
    checks.shape(op, "slots", slots, (), rows)
    prompt = checks.indices(op, "prompt", [] if prompt is None else prompt)
    checks.min_rank(op, "prompt", prompt, 1, "[..., T]")
    checks.shape(op, "prompt", prompt, (*rows, prompt.shape[-1]), prompt.shape[-1:])
    return _start_rows(
        request, shape, guide, slots, prompt if has_penalty(request.sampling) else None
    )


@functools.partial(jax.jit, static_argnums=1, inline=True)
def _start_rows(
    request: Request,
    shape: tuple[int, ...],
    guide: Guide | None,
    slots: jax.Array,
    prompt: jax.Array | None,
) -> GenerationState:
    rows, budgets = shape[:-1], request.max_tokens
    guide_state = history = tails = None
    if guide is not None:
        slots = jnp.broadcast_to(slots, rows)
        # A budget would force a stop token on a row with no grammar, which is to end as it would
        # with no guide. Such a row's automaton has the state 0.
        has_grammar = guide.start(slots)._words[..., guide_row.STATE] != 0
        guide_state = guide.start(
            slots,
            max_tokens=jnp.where(has_grammar, budgets, guide_row.NO_BUDGET),
            min_tokens=0 if request.min_tokens is None else request.min_tokens,
        )
    if prompt is not None:
        prompt = jnp.broadcast_to(prompt, (*rows, prompt.shape[-1]))
        history = TokenHistory.start(prompt, shape[-1])
    if request.stop_strings is not None:
        tails = jnp.full((*rows, request.stop_strings.shape[-1]), strings.ANY, jnp.int16)
    reasons = first_reason(
        (budgets < 0, FinishReason.FAILED),
        (budgets == 0, FinishReason.LENGTH),
        (guide_state is not None and guide_state.done, FinishReason.FAILED),
    )
    lengths = jnp.zeros_like(reasons)
    return GenerationState(request, lengths, reasons, guide_state, history, tails, shape[-1])


def _check_row(op: str, row: Any, rows: tuple[int, ...]) -> tuple[jax.Array, ...]:
    parts = row if isinstance(row, tuple) else (row,)
    index = tuple(checks.indices(op, "row", part) for part in parts)
    if len(index) != len(rows) or any(part.ndim for part in index):
        raise ValueError(f"{op}: row must be one index for each axis of the rows {rows}, got {row}")
    for part, size in zip(parts, rows, strict=True):
        if checks.is_static(part) and not -size <= operator.index(part) < size:
            raise IndexError(f"{op}: row must lie within the rows {rows}, got {row}")
    return index


@functools.partial(jax.jit, inline=True)
def _with_row(
    state: GenerationState, index: tuple[jax.Array, ...], new: GenerationState
) -> GenerationState:
    def write(leaf: jax.Array, value: jax.Array) -> jax.Array:
        return leaf.at[index].set(value, mode="drop", out_sharding=jax.typeof(leaf).sharding)

    return jax.tree.map(write, state, new)
