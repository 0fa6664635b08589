"""The public Guide class."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, SupportsIndex

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxkern._core import checks
from jaxkern._core.sharding import explicit
from jaxkern._guide import host_checks, kernels, placement
from jaxkern._guide import slots as slot_tables
from jaxkern._guide.row import NO_BUDGET, ROW_WORDS
from jaxkern._guide.state import GuideState, first_rows, least_budgets
from jaxkern._guide.token_index import TokenIndex
from jaxkern._guide.vocabulary import Vocabulary
from jaxkern._ops.bitmask import apply_token_bitmask, check_logits
from jaxkern._serialization import versioned_pickles
from jaxkern.grammar import Grammar
from jaxkern.grammar._limits import DEFAULT_CAPACITY
from jaxkern.grammar._table import Table, unpadded


class StaticData(NamedTuple):
    """What a guide holds beside its arrays. `replace` needs it to fit a new grammar."""

    vocabulary: Vocabulary
    leading_space: bool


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
        leading_space: Whether one space may come before each grammar's text, as in ` Paris`.
    """

    _vocabulary: Vocabulary
    _leading_space: bool
    _tables: jax.Array
    _index: tuple[jax.Array, ...]  # A TokenIndex, as a plain tuple, which any export can hold.

    def __init__(
        self,
        vocabulary: Vocabulary,
        grammars: Iterable[Grammar | None],
        *,
        capacity: int | None = None,
        leading_space: bool = False,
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
        self._vocabulary, self._leading_space = vocabulary, bool(leading_space)
        tables = {name: self._table_of(name, grammar) for name, grammar in named.items()}
        if capacity is None:
            capacity = max(DEFAULT_CAPACITY, *(table.nbytes for table in tables.values()))
        words = slot_tables.words_in("Guide", capacity)
        self._tables = jnp.asarray(slot_tables.stacked(tables, words))
        self._index = tuple(map(jnp.asarray, vocabulary._index))

    def tree_flatten(self) -> tuple[tuple[Any, Any], StaticData]:
        return (self._tables, self._index), StaticData(self._vocabulary, self._leading_space)

    @classmethod
    def tree_unflatten(cls, static: StaticData, leaves: tuple[Any, Any]) -> Guide:
        guide = object.__new__(cls)
        guide._vocabulary, guide._leading_space = static
        guide._tables, guide._index = leaves
        return guide

    @property
    def capacity(self) -> int:
        """Table bytes for each slot."""
        return 4 * self._tables.shape[-1]

    def replace(
        self, slot: SupportsIndex, grammar: Grammar | None, *, donate: bool = False
    ) -> Guide:
        """A guide of the same shapes and sharding, with `grammar` in `slot`. Runs on the host.

        Rows on other slots go on. A row that is still on this slot may only stop, and its next
        `advance` makes it `REJECTED`.

        Args:
            slot: Which one to fill.
            grammar: None leaves the slot's rows unconstrained.
            donate: Whether to write in place, and not copy the other slots. This guide may then not
                be used again, unless the call raises.
        """
        _check_static("Guide.replace", self._tables)
        count, words = self._live_tables("Guide.replace").shape
        slot = host_checks.whole_number("Guide.replace", "slot", slot)
        if not 0 <= slot < count:
            raise ValueError(f"Guide.replace: slot must be from 0 to {count - 1}, got {slot}")
        name = "Guide.replace: grammar"
        (table,) = slot_tables.stacked({name: self._table_of(name, grammar)}, words)
        write = slot_tables.with_table_in_place if donate else slot_tables.with_table
        with placement.mesh_of(self._tables):
            return self._with_tables(write(self._tables, slot, table))

    def resize(
        self, slots: SupportsIndex | None = None, capacity: SupportsIndex | None = None
    ) -> Guide:
        """A guide with the same grammars, on which live rows go on. Runs on the host.

        Its shapes differ, so a function that takes it is compiled again.

        Args:
            slots: How many to have. New ones are unconstrained. Rows on dropped ones are rejected.
            capacity: Table bytes for each slot. It may shrink as far as the grammars allow.
        """
        op = "Guide.resize"
        if isinstance(self._live_tables(op), jax.core.Tracer):
            raise TypeError(f"{op}: runs on the host, so call it outside jit")
        count = len(self._tables) if slots is None else host_checks.whole_number(op, "slots", slots)
        if count < 1:
            raise ValueError(f"{op}: slots must be at least 1, got {count}")
        words = slot_tables.words_in(op, self.capacity if capacity is None else capacity)
        kept = [unpadded(table) for table in np.asarray(self._tables)[:count]]
        tables = kept + [self._table_of(op, None)] * (count - len(kept))
        stacked = slot_tables.stacked({f"{op}: slot {s}": t for s, t in enumerate(tables)}, words)
        with placement.mesh_of(self._tables):
            return self._with_tables(jnp.asarray(stacked))

    def least_budget(self, slots: ArrayLike) -> jax.Array:
        """`int32[...]`: the smallest `max_tokens` that starts a row on each of `slots`.

        It is -1 for a slot that is out of range.
        """
        op = "Guide.least_budget"
        return least_budgets(self._live_tables(op), checks.indices(op, "slots", slots))

    def start(
        self, slots: ArrayLike, *, max_tokens: ArrayLike | None = None, min_tokens: ArrayLike = 0
    ) -> GuideState:
        """New rows, each at the start of the grammar in its slot.

        Args:
            slots: `int[...]`, whose shape is that of the rows.
            max_tokens: A scalar or one for each row, the stop token counted. The masks then steer
                each row to finish within it. A row that is not sure to is `STUCK` at once.
            min_tokens: A scalar or one for each row. Stop tokens are masked until this many tokens
                are out, unless the grammar or the budget allows nothing else.
        """
        slots = checks.indices("Guide.start", "slots", slots)
        limits = _limits("Guide.start", max_tokens, min_tokens, slots.shape)
        return GuideState(first_rows(self._live_tables("Guide.start"), slots, *limits))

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
        min_tokens: ArrayLike = 0,
    ) -> GuideState:
        """Starts the rows in `where` anew, as `start` does, and leaves the others as they are."""
        op = "Guide.reset"
        with placement.mesh_of(getattr(state, "_words", None)):
            words = _words_of(op, state)
            rows = words.shape[:-1]
            slots = _per_row(op, "slots", checks.indices(op, "slots", slots), rows)
            limits = _limits(op, max_tokens, min_tokens, rows)
            fresh = first_rows(self._live_tables(op), slots, *limits)
            return GuideState(placement.like(words, _select(op, where, fresh, words)))

    def __repr__(self) -> str:
        match getattr(self._tables, "shape", ()):  # a pytree's leaves need not be arrays
            case (*_, slots, _):
                layout = f"slots={slots}, capacity={self.capacity}, "
            case _:
                layout = ""
        return f"<Guide: {layout}vocabulary={self._vocabulary}>"

    def _live_tables(self, op: str) -> jax.Array:
        tables = self._tables
        is_concrete = isinstance(tables, jax.Array) and not isinstance(tables, jax.core.Tracer)
        if is_concrete and tables.is_deleted():
            raise ValueError(f"{op}: this guide was donated; use the one that was returned for it")
        return tables

    def _table_of(self, name: str, grammar: Grammar | None) -> Table:
        return slot_tables.table_of(name, grammar, self._vocabulary, self._leading_space)

    def _with_tables(self, tables: jax.Array) -> Guide:
        _, static = self.tree_flatten()
        return self.tree_unflatten(static, (placement.like(self._tables, tables), self._index))

    def _call(
        self, op: str, kernel: Callable[..., list[jax.Array]], words: jax.Array, **more: jax.Array
    ) -> jax.Array:
        _check_static(op, *self._index)
        index = TokenIndex(*self._index)._asdict()
        tables = self._live_tables(op)
        (result,) = kernel(words=words, tables=tables, **index, **more)
        return result


def _check_static(op: str, *leaves: jax.Array) -> None:
    for leaf in leaves:
        if any(map(jax.export.is_symbolic_dim, jnp.shape(leaf))):
            raise ValueError(f"{op}: the guide must have static shapes, got a leaf of {leaf.shape}")


def _per_row(op: str, name: str, value: jax.Array, rows: tuple[int, ...]) -> jax.Array:
    checks.shape(op, name, value, rows, ())
    return value if value.shape == rows else jnp.broadcast_to(value, rows)


def _limits(
    op: str, max_tokens: ArrayLike | None, min_tokens: ArrayLike, rows: tuple[int, ...]
) -> list[jax.Array]:
    named = {
        "max_tokens": NO_BUDGET if max_tokens is None else max_tokens,
        "min_tokens": min_tokens,
    }
    return [_per_row(op, name, checks.indices(op, name, n), rows) for name, n in named.items()]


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
