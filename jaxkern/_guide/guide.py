"""The public Guide class."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import Any, SupportsIndex

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxkern._core import Core, Kernel, Operand, Result, checks, register
from jaxkern._guide import reference
from jaxkern._guide import row as row_at
from jaxkern._guide import slots as slot_tables
from jaxkern._guide.row import NO_BUDGET, ROW_WORDS
from jaxkern._guide.state import GuideState, Status
from jaxkern._guide.token_index import TokenIndex
from jaxkern._guide.vocabulary import Vocabulary
from jaxkern._ops.bitmask import apply_token_bitmask, check_logits
from jaxkern.grammar import Grammar, _table

_RUN_TOKENS = 32
_OPERANDS = [
    Operand("words", rank=1, gathered=True),
    Operand("tables", rank=2, shared=True, gathered=True),
    # These five are the arrays of a TokenIndex.
    Operand("masks", rank=2, shared=True, gathered=True),
    Operand("offsets", rank=1, shared=True, gathered=True),
    Operand("text", rank=1, shared=True, gathered=True),
    Operand("buckets", rank=1, shared=True, gathered=True),
    Operand("entries", rank=2, shared=True, gathered=True),
]


def _runs(entries: Core, buckets: Core, **_: Any) -> Core:
    """Room for the GPU to list a row's runs of tokens. A bucket may end one early."""
    return Core((entries.shape[0] // _RUN_TOKENS + buckets.shape[0],), jnp.int32)


_bitmask = register(
    Kernel(
        name="guide_bitmask",
        operands=_OPERANDS,
        results=[Result("bitmask", lambda masks, **_: Core(masks.shape[1:], jnp.int32))],
        reference=reference.bitmask,
        workspace=[Result("run_count", lambda **_: Core((), jnp.int32)), Result("runs", _runs)],
    )
)


def _register_advance(overwrites: str | None) -> Callable[..., list[jax.Array]]:
    return register(
        Kernel(
            name="guide_advance",
            operands=[*_OPERANDS, Operand("token", rank=0)],
            results=[Result("advanced", lambda words, **_: words, overwrites=overwrites)],
            reference=reference.advance,
        )
    )


_advance = _register_advance(overwrites=None)
# This spares a loop the copy of its state, unless the old state is still needed.
_advance_in_place = _register_advance(overwrites="words")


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

    __module__ = "jaxkern"
    _vocabulary: Vocabulary
    _tables: jax.Array
    _index: TokenIndex[jax.Array]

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
        self._tables, self._index = jax.tree.map(jnp.asarray, (stacked, vocabulary._index))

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
        """A guide of the same shapes, with `grammar` in `slot`. Runs on the host.

        Rows on other slots go on. A row that is still on this slot may only stop, and its next
        `advance` makes it `REJECTED`.
        """
        count, words = self._tables.shape
        if isinstance(slot, bool | jax.core.Tracer) or not isinstance(slot, SupportsIndex):
            raise TypeError(f"Guide.replace: slot must be a static int, got {slot!r}")
        if not 0 <= operator.index(slot) < count:
            raise ValueError(f"Guide.replace: slot must be from 0 to {count - 1}, got {slot}")
        name = "Guide.replace: grammar"
        table = slot_tables.padded(
            name, slot_tables.table_of(name, grammar, self._vocabulary), words
        )
        tables = _with_table(self._tables, operator.index(slot), table)
        return self.tree_unflatten(self._vocabulary, (tables, self._index))

    def start(self, slots: ArrayLike, *, max_tokens: ArrayLike | None = None) -> GuideState:
        """New rows, each at the start of the grammar in its slot.

        Args:
            slots: `int[...]`, whose shape is that of the rows.
            max_tokens: A scalar or one for each row, the stop token counted. The masks then steer
                each row to finish within it. A row that is not sure to is `STUCK` at once.
        """
        slots = _indices("Guide.start", "slots", slots)
        budgets = _budgets("Guide.start", max_tokens, slots.shape)
        return GuideState(_first_rows(self._tables, slots, budgets))

    def bitmask(self, state: GuideState) -> jax.Array:
        """`int32[..., ceil(size / 32)]`: bit `t % 32` of word `t // 32` allows token `t`."""
        (bitmask,) = self._call(_bitmask, _words_of("Guide.bitmask", state))
        return bitmask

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
        words = _words_of("Guide.advance", state)
        rows = words.shape[:-1]
        tokens = _per_row(
            "Guide.advance", "tokens", _indices("Guide.advance", "tokens", tokens), rows
        )
        if where is True:
            return GuideState(*self._call(_advance_in_place, words, token=tokens))
        (advanced,) = self._call(_advance, words, token=tokens)
        return _select("Guide.advance", where, advanced, words)

    def reset(
        self,
        state: GuideState,
        where: ArrayLike,
        slots: ArrayLike,
        *,
        max_tokens: ArrayLike | None = None,
    ) -> GuideState:
        """Starts the rows in `where` anew, as `start` does, and leaves the others as they are."""
        words = _words_of("Guide.reset", state)
        rows = words.shape[:-1]
        slots = _per_row("Guide.reset", "slots", _indices("Guide.reset", "slots", slots), rows)
        fresh = _first_rows(self._tables, slots, _budgets("Guide.reset", max_tokens, rows))
        return _select("Guide.reset", where, fresh, words)

    def __repr__(self) -> str:
        match getattr(self._tables, "shape", ()):  # a pytree's leaves need not be arrays
            case (*_, slots, _):
                layout = f"slots={slots}, capacity={self.capacity}, "
            case _:
                layout = ""
        return f"<Guide: {layout}vocabulary={self._vocabulary}>"

    def _call(
        self, kernel: Callable[..., list[jax.Array]], words: jax.Array, **more: jax.Array
    ) -> list[jax.Array]:
        operands = {"words": words, "tables": self._tables, **self._index._asdict(), **more}
        return kernel(**operands, max_pushes=self._vocabulary._max_pushes)


@jax.jit
def _with_table(tables: jax.Array, slot: jax.Array, table: jax.Array) -> jax.Array:
    generation = tables[slot, _table.GENERATION] + 1
    return tables.at[slot].set(table.at[_table.GENERATION].set(generation))


@jax.jit
def _first_rows(tables: jax.Array, slots: jax.Array, budgets: jax.Array) -> jax.Array:
    def read(offset: ArrayLike) -> jax.Array:
        return tables.at[slots, offset].get(mode="clip", out_sharding=jax.typeof(slots).sharding)

    start = read(_table.START)
    need = jnp.where(start == 0, 0, read(start + _table.NEED))
    status = jnp.where(need < budgets, int(Status.RUNNING), int(Status.STUCK))
    fields = {
        row_at.STATUS: jnp.where(
            (slots < 0) | (slots >= len(tables)), int(Status.REJECTED), status
        ),
        row_at.SLOT: slots,
        row_at.GENERATION: read(_table.GENERATION),
        row_at.STATE: start,
        row_at.TOKENS_LEFT: budgets,
    }
    for word in range(_table.FINGERPRINT_WORDS):
        fields[row_at.FINGERPRINT + word] = read(_table.FINGERPRINT + word)
    words = jnp.zeros((*slots.shape, ROW_WORDS), jnp.int32)
    position = jax.lax.broadcasted_iota(jnp.int32, words.shape, slots.ndim)
    for field, values in fields.items():
        words = jnp.where(position == field, values[..., None].astype(jnp.int32), words)
    return words


def _indices(op: str, name: str, value: Any) -> jax.Array:
    is_host_list = isinstance(value, list | tuple | range) and not any(
        isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value)
    )
    if is_host_list:
        value = np.asarray(value) if np.size(value) else np.zeros(np.shape(value), np.int32)
    return checks.indices(op, name, value)


def _per_row(op: str, name: str, value: jax.Array, rows: tuple[int, ...]) -> jax.Array:
    checks.shape(op, name, value, rows, ())
    return value if value.shape == rows else jnp.broadcast_to(value, rows)


def _budgets(op: str, max_tokens: ArrayLike | None, rows: tuple[int, ...]) -> jax.Array:
    budgets = _indices(op, "max_tokens", NO_BUDGET if max_tokens is None else max_tokens)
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


def _select(op: str, where: ArrayLike, chosen: jax.Array, others: jax.Array) -> GuideState:
    where = _per_row(op, "where", checks.array(op, "where", where, [jnp.bool_]), others.shape[:-1])
    return GuideState(jnp.where(where[..., None], chosen, others))
