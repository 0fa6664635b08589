"""The tokens that each row has seen, for the sampler's penalties."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxkern._core import checks
from jaxkern._core.sharding import explicit
from jaxkern._serialization import add_version, strip_version, versioned_pickles

MAX_VOCABULARY = 2**20

# Each token has a mark of two bits, as in cpp/ops/sample/penalties.h. With these the kernel need
# not read the counts, which are as large as the logits, for any token that was not repeated.
UNSEEN, ONLY_IN_PROMPT, OUTPUT_ONCE, OUTPUT_REPEATEDLY = range(4)
_MARK_BITS, _MARKS_PER_WORD, _MARK_MASK = 2, 16, 3


@versioned_pickles
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class TokenHistory:
    """Which tokens each row's prompt holds, and how often it has output each, for `sample`.

    An immutable pytree whose leaves lead with the row axes. It takes about 4 bytes for each token
    of the vocabulary in each row. Keep it in a loop's carry, or donate it, and `add` works in
    place. An id outside the vocabulary, such as the -1 of a row that failed, is not recorded.
    """

    _marks: jax.Array
    _counts: jax.Array

    @staticmethod
    def start(prompt: ArrayLike, vocab_size: int, *, where: ArrayLike = True) -> "TokenHistory":
        """The history of rows that have output nothing yet.

        Args:
            prompt: `int[..., T]`. T may be 0.
            vocab_size: The size of the logits' last axis.
            where: False at the prompt's padding. It broadcasts against `prompt`.
        """
        op = "TokenHistory.start"
        vocab_size = checks.static_int(op, "vocab_size", vocab_size, allow_bool=False)
        if not 1 <= vocab_size <= MAX_VOCABULARY:
            raise ValueError(f"{op}: vocab_size must be 1 to {MAX_VOCABULARY}, got {vocab_size}")
        prompt = _check_prompt(op, prompt, "where", where)
        return _start(prompt, vocab_size)

    def add(self, tokens: ArrayLike, *, where: ArrayLike = True) -> "TokenHistory":
        """The history once each row has output a token, `int[...]`, or several, `int[..., K]`.

        `where` broadcasts against `tokens`, and is false at those that are not to be recorded.
        """
        op = "TokenHistory.add"
        tokens = checks.indices(op, "tokens", tokens)
        if self.shape not in (tokens.shape, tokens.shape[:-1]):
            raise ValueError(
                f"{op}: tokens must have the rows' shape {self.shape}, or one more axis, "
                f"got {tokens.shape}"
            )
        return _add(self, tokens, _check_where(op, "where", where, tokens.shape))

    def reset(
        self, where: ArrayLike, prompt: ArrayLike, *, prompt_where: ArrayLike = True
    ) -> "TokenHistory":
        """Starts the rows in `where` anew, and leaves the others as they are.

        `prompt` is `int[..., T]`, or `int[T]` for all of them. `prompt_where` is `start`'s `where`.
        """
        op = "TokenHistory.reset"
        prompt = _check_prompt(op, prompt, "prompt_where", prompt_where)
        checks.shape(op, "prompt", prompt, prompt.shape[-1:], (*self.shape, prompt.shape[-1]))
        return _reset(self, _check_where(op, "where", where, self.shape), prompt)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the rows."""
        return self._counts.shape[:-1]

    @property
    def vocab_size(self) -> int:
        """The size that `start` was given."""
        return self._counts.shape[-1]

    def __getitem__(self, index: Any) -> "TokenHistory":
        """The rows at `index`: `history[parents]` for beams."""
        indices = index if isinstance(index, tuple) else (index,)
        return jax.tree.map(lambda leaf: leaf[(*indices, slice(None))], self)

    # JAX clamps an index that is out of range, so iterating by `__getitem__` would never end.
    __iter__ = None

    def __repr__(self) -> str:
        if not getattr(self._counts, "shape", ()):  # a pytree's leaves need not be arrays
            return f"<TokenHistory: {self._counts!r}>"
        return f"<TokenHistory: shape={self.shape}, vocab_size={self.vocab_size}>"


jax.export.register_pytree_node_serialization(
    TokenHistory,
    serialized_name="jaxkern.TokenHistory",
    serialize_auxdata=lambda _: add_version(b""),
    deserialize_auxdata=lambda stored: strip_version("TokenHistory", stored),
    from_children=lambda _, children: TokenHistory(*children),
)


def unpack_marks(marks: jax.Array, size: int) -> jax.Array:
    """One row's mark for each token."""
    shifts = _MARK_BITS * jnp.arange(_MARKS_PER_WORD, dtype=jnp.uint32)
    return (marks[:, None] >> shifts[None] & _MARK_MASK).reshape(-1)[:size]


def _check_where(op: str, name: str, where: ArrayLike, shape: tuple[int, ...]) -> jax.Array:
    where = checks.array(op, name, where, [jnp.bool_])
    lengths = zip(reversed(where.shape), reversed(shape), strict=False)
    if where.ndim > len(shape) or any(length not in (1, wanted) for length, wanted in lengths):
        raise ValueError(f"{op}: {name} must broadcast to shape {shape}, got {where.shape}")
    return jnp.broadcast_to(where, shape)


def _check_prompt(op: str, prompt: ArrayLike, where_name: str, where: ArrayLike) -> jax.Array:
    """The prompt, with -1 for its padding."""
    prompt = checks.indices(op, "prompt", prompt)
    checks.min_rank(op, "prompt", prompt, 1, "[..., tokens]")
    return jnp.where(_check_where(op, where_name, where, prompt.shape), prompt, -1)


def _by_rows(
    function: Callable[..., tuple[jax.Array, jax.Array]], batch_rank: int, *arrays: jax.Array
) -> TokenHistory:
    """Maps a function that gives one row's marks and counts. They are sharded as the rows are."""
    for _ in range(batch_rank):
        function = jax.vmap(function)
    aligned = explicit.align_types(arrays, [array.ndim - batch_rank for array in arrays])
    return TokenHistory(*explicit.call_by_rows(function, batch_rank, *aligned))


def _start_row(prompt: jax.Array, vocab_size: int) -> tuple[jax.Array, jax.Array]:
    size = -(-vocab_size // _MARKS_PER_WORD) * _MARKS_PER_WORD
    ids = jnp.where((prompt >= 0) & (prompt < vocab_size), prompt, size)
    marks = jnp.full(size, UNSEEN, jnp.uint8).at[ids].set(ONLY_IN_PROMPT, mode="drop")
    shifts = _MARK_BITS * jnp.arange(_MARKS_PER_WORD, dtype=jnp.uint32)
    packed = (marks.reshape(-1, _MARKS_PER_WORD).astype(jnp.uint32) << shifts[None]).sum(
        1, dtype=jnp.uint32
    )
    # Unlike `zeros`, this varies in `shard_map` as the prompt does, so it can start a loop.
    return packed, jnp.zeros_like(packed, jnp.int32, shape=vocab_size)


@functools.partial(jax.jit, static_argnums=1, inline=True)
def _start(prompt: jax.Array, vocab_size: int) -> TokenHistory:
    return _by_rows(functools.partial(_start_row, vocab_size=vocab_size), prompt.ndim - 1, prompt)


def _add_to_row(
    marks: jax.Array, counts: jax.Array, tokens: jax.Array, where: jax.Array
) -> tuple[jax.Array, jax.Array]:
    if tokens.ndim:
        # Tokens that share a word of marks must take turns.
        def add_one(row: Any, pair: Any) -> tuple[Any, None]:
            return _add_to_row(row[0], row[1], pair[0], pair[1]), None

        return jax.lax.scan(add_one, (marks, counts), (tokens, where))[0]

    is_recorded = where & (tokens >= 0) & (tokens < len(counts))
    token = jnp.where(is_recorded, tokens, 0)
    word, place = jnp.divmod(token, _MARKS_PER_WORD)
    shift = (_MARK_BITS * place).astype(jnp.uint32)
    old = marks.at[word].get(mode="promise_in_bounds")
    was_output = old >> shift & _MARK_MASK >= OUTPUT_ONCE
    mark = jnp.where(was_output, jnp.uint32(OUTPUT_REPEATEDLY), jnp.uint32(OUTPUT_ONCE))
    new = jnp.where(is_recorded, old & ~(jnp.uint32(_MARK_MASK) << shift) | mark << shift, old)
    hints: dict[str, Any] = {"mode": "promise_in_bounds", "unique_indices": True}
    return (
        marks.at[word].set(new, **hints),
        counts.at[token].add(is_recorded.astype(jnp.int32), **hints),
    )


@functools.partial(jax.jit, inline=True)
def _add(history: TokenHistory, tokens: jax.Array, where: jax.Array) -> TokenHistory:
    return _by_rows(_add_to_row, len(history.shape), history._marks, history._counts, tokens, where)


def _reset_row(
    marks: jax.Array, counts: jax.Array, where: jax.Array, prompt: jax.Array
) -> tuple[jax.Array, jax.Array]:
    new_marks, new_counts = _start_row(prompt, len(counts))
    return jnp.where(where, new_marks, marks), jnp.where(where, new_counts, counts)


@functools.partial(jax.jit, inline=True)
def _reset(history: TokenHistory, where: jax.Array, prompt: jax.Array) -> TokenHistory:
    prompt = jnp.broadcast_to(prompt, (*history.shape, prompt.shape[-1]))
    return _by_rows(_reset_row, where.ndim, history._marks, history._counts, where, prompt)
