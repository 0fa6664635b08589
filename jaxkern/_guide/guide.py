"""The public Guide class."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, SupportsIndex

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxkern._core import checks
from jaxkern._core.sharding import explicit
from jaxkern._guide import host_checks, kernels, placement
from jaxkern._guide import slots as slot_tables
from jaxkern._guide.row import NO_BUDGET, ROW_WORDS
from jaxkern._guide.state import GuideState, first_rows
from jaxkern._guide.token_index import TokenIndex
from jaxkern._guide.vocabulary import Vocabulary
from jaxkern._ops.bitmask import apply_token_bitmask, check_logits
from jaxkern._serialization import versioned_pickles
from jaxkern.grammar import Grammar


@versioned_pickles
@jax.tree_util.register_pytree_node_class
class Guide:
    """Grammars in numbered slots, ready to mask the tokens of one vocabulary on the device.

    A guide is an immutable pytree. Pass it to `jit` as an argument, so that the result of `replace`
    runs in the same compiled program.

    Args:
        vocabulary: The model's tokens.
        grammars: One for each slot. None leaves the rows on that slot unconstrained.
        capacity: Table bytes for each slot. The default is 2 MiB, or more if a grammar needs it.
    """

    _vocabulary: Vocabulary
    _tables: jax.Array
    _index: tuple[jax.Array, ...]  # A TokenIndex, as a plain tuple, which any export can hold.

    def __init__(
        self,
        vocabulary: Vocabulary,
        grammars: Iterable[Grammar | None],
        *,
        capacity: int | None = None,
    ) -> None:
        if not isinstance(vocabulary, Vocabulary):
            raise TypeError(
                f"Guide: vocabulary must be a Vocabulary, got {type(vocabulary).__name__}; "
                "Vocabulary.from_tokenizer makes one"
            )
        if not isinstance(grammars, Iterable):
            raise TypeError(f"Guide: grammars must be a list, got {type(grammars).__name__}")
        named = {f"Guide: grammars[{slot}]": grammar for slot, grammar in enumerate(grammars)}
        if not named:
            raise ValueError("Guide: grammars must hold at least one Grammar or None, got none")
        tables = {name: slot_tables.table_of(name, g, vocabulary) for name, g in named.items()}
        words = slot_tables.words_per_slot(capacity, list(tables.values()))
        stacked = np.stack([slot_tables.padded(name, t, words) for name, t in tables.items()])
        self._vocabulary = vocabulary
        self._tables = jnp.asarray(stacked)
        self._index = tuple(map(jnp.asarray, vocabulary._index))

    def tree_flatten(self) -> tuple[tuple[Any, Any], Vocabulary]:
        return (self._tables, self._index), self._vocabulary

    @classmethod
    def tree_unflatten(cls, vocabulary: Vocabulary, leaves: tuple[Any, Any]) -> Guide:
        guide = object.__new__(cls)
        guide._vocabulary = vocabulary
        guide._tables, guide._index = leaves
        return guide

    @property
    def capacity(self) -> int:
        """Table bytes for each slot."""
        return 4 * self._tables.shape[-1]

    def replace(self, slot: SupportsIndex, grammar: Grammar | None) -> Guide:
        """A guide of the same shapes and sharding, with `grammar` in `slot`. Runs on the host.

        Rows on other slots go on. A row that is still on this slot may only stop, and its next
        `advance` makes it `REJECTED`.
        """
        _check_static("Guide.replace", self._tables)
        count, words = self._tables.shape
        slot = host_checks.whole_number("Guide.replace", "slot", slot)
        if not 0 <= slot < count:
            raise ValueError(f"Guide.replace: slot must be from 0 to {count - 1}, got {slot}")
        name = "Guide.replace: grammar"
        table = slot_tables.table_of(name, grammar, self._vocabulary)
        table = slot_tables.padded(name, table, words)
        with placement.mesh_of(self._tables):
            tables = placement.like(self._tables, slot_tables.with_table(self._tables, slot, table))
        return self.tree_unflatten(self._vocabulary, (tables, self._index))

    def start(self, slots: ArrayLike, *, max_tokens: ArrayLike | None = None) -> GuideState:
        """New rows, each at the start of the grammar in its slot.

        Args:
            slots: `int[...]`, whose shape is that of the rows.
            max_tokens: A scalar or one for each row, the stop token counted. The masks then steer
                each row to finish within it. A row that is not sure to is `STUCK` at once.
        """
        slots = checks.indices("Guide.start", "slots", slots)
        budgets = _budgets("Guide.start", max_tokens, slots.shape)
        return GuideState(first_rows(self._tables, slots, budgets))

    def bitmask(self, state: GuideState) -> jax.Array:
        """`int32[..., ceil(size / 32)]`: bit `t % 32` of word `t // 32` allows token `t`."""
        return self._call("Guide.bitmask", kernels.bitmask, _words_of("Guide.bitmask", state))

    def mask(self, logits: ArrayLike, state: GuideState) -> jax.Array:
        """`logits`, `[..., V]`, with -inf for each token that its row does not allow."""
        logits = check_logits("Guide.mask", logits)
        rows = _words_of("Guide.mask", state).shape[:-1]
        if logits.shape[:-1] != rows:
            raise ValueError(
                f"Guide.mask: logits must have the state's rows {rows} and one axis of tokens, "
                f"got {logits.shape}"
            )
        return apply_token_bitmask(logits, self.bitmask(state))

    def advance(
        self, state: GuideState, tokens: ArrayLike, *, where: ArrayLike = True
    ) -> GuideState:
        """The state after one token for each row. Rows that are done or not in `where` stay."""
        op = "Guide.advance"
        words = _words_of(op, state)
        tokens = _per_row(op, "tokens", checks.indices(op, "tokens", tokens), words.shape[:-1])
        if where is True:
            return GuideState(self._call(op, kernels.advance_in_place, words, token=tokens))
        advanced = self._call(op, kernels.advance, words, token=tokens)
        return GuideState(_select(op, where, advanced, words))

    def walk(self, state: GuideState, tokens: ArrayLike) -> GuideState:
        """The states along `tokens`, `int[..., K]`, as rows `[..., K + 1]` with `state` first.

        Their masks are those under which the tokens were drawn, as scoring a rollout needs.
        """
        op = "Guide.walk"
        words, tokens = _words_of(op, state), checks.indices(op, "tokens", tokens)
        if tokens.ndim != words.ndim or tokens.shape[:-1] != words.shape[:-1]:
            raise ValueError(
                f"{op}: tokens must have the state's rows {words.shape[:-1]} and one axis of "
                f"steps, got {tokens.shape}"
            )

        def step(words: jax.Array, token: jax.Array) -> tuple[jax.Array, jax.Array]:
            return (self._call(op, kernels.advance, words, token=token),) * 2

        # A loop's carry must keep its type, and a step shards the rows as the tokens are.
        words, tokens = explicit.align_types([words, tokens], [1, 1])
        _, later = jax.lax.scan(step, words, jnp.moveaxis(tokens, -1, 0))
        return GuideState(jnp.concatenate([words[..., None, :], jnp.moveaxis(later, 0, -2)], -2))

    def reset(
        self,
        state: GuideState,
        where: ArrayLike,
        slots: ArrayLike,
        *,
        max_tokens: ArrayLike | None = None,
    ) -> GuideState:
        """Starts the rows in `where` anew, as `start` does, and leaves the others as they are."""
        op = "Guide.reset"
        with placement.mesh_of(getattr(state, "_words", None)):
            words = _words_of(op, state)
            rows = words.shape[:-1]
            slots = _per_row(op, "slots", checks.indices(op, "slots", slots), rows)
            fresh = first_rows(self._tables, slots, _budgets(op, max_tokens, rows))
            return GuideState(placement.like(words, _select(op, where, fresh, words)))

    def __repr__(self) -> str:
        match getattr(self._tables, "shape", ()):  # a pytree's leaves need not be arrays
            case (*_, slots, _):
                layout = f"slots={slots}, capacity={self.capacity}, "
            case _:
                layout = ""
        return f"<Guide: {layout}vocabulary={self._vocabulary}>"

    def _call(
        self, op: str, kernel: Callable[..., list[jax.Array]], words: jax.Array, **more: jax.Array
    ) -> jax.Array:
        _check_static(op, *self._index)
        index = TokenIndex(*self._index)._asdict()
        max_pushes = self._vocabulary._max_pushes
        (result,) = kernel(words=words, tables=self._tables, **index, **more, max_pushes=max_pushes)
        return result


def _check_static(op: str, *leaves: jax.Array) -> None:
    for leaf in leaves:
        if any(map(jax.export.is_symbolic_dim, jnp.shape(leaf))):
            raise ValueError(f"{op}: the guide must have static shapes, got a leaf of {leaf.shape}")


def _per_row(op: str, name: str, value: jax.Array, rows: tuple[int, ...]) -> jax.Array:
    checks.shape(op, name, value, rows, ())
    return value if value.shape == rows else jnp.broadcast_to(value, rows)


def _budgets(op: str, max_tokens: ArrayLike | None, rows: tuple[int, ...]) -> jax.Array:
    budgets = checks.indices(op, "max_tokens", NO_BUDGET if max_tokens is None else max_tokens)
    return _per_row(op, "max_tokens", budgets, rows)


def _words_of(op: str, state: GuideState) -> jax.Array:
    if not isinstance(state, GuideState):
        raise TypeError(f"{op}: state must come from Guide.start, got {type(state).__name__}")
    words = checks.array(op, "state", state._words, [jnp.int32])
    if words.shape[-1:] != (ROW_WORDS,):
        raise ValueError(
            f"{op}: state may be indexed along its row axes only, got a leaf of {words.shape}"
        )
    return words


def _select(op: str, where: ArrayLike, chosen: jax.Array, others: jax.Array) -> jax.Array:
    where = _per_row(op, "where", checks.array(op, "where", where, [jnp.bool_]), others.shape[:-1])
    return jnp.where(where[..., None], chosen, others)
