"""Fits grammars to a vocabulary, and lays their tables out in slots of equal size."""

import hashlib
from collections.abc import Mapping
from typing import SupportsIndex

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._guide import host_checks, plans
from jaxkern._guide.vocabulary import Vocabulary
from jaxkern._version import __version__
from jaxkern.grammar import Grammar, GrammarError, _table
from jaxkern.grammar._table import Table

_MAX_CAPACITY = 1 << 30
# A slot is a whole number of these, so that every slot's records are aligned.
_ALIGNMENT_BYTES = 32


def table_of(
    name: str, grammar: Grammar | None, vocabulary: Vocabulary, leading_space: bool
) -> Table:
    """The grammar's table for this vocabulary, with a fingerprint of both in its header."""
    table = _compiled_for(name, grammar, vocabulary, leading_space)
    # Another version might read the same words differently.
    digest = hashlib.sha256(__version__.encode() + vocabulary._digest)
    digest.update(table.data)
    fingerprint = np.frombuffer(digest.digest(), np.int32, _table.FINGERPRINT_WORDS)
    table[_table.FINGERPRINT : _table.FINGERPRINT + len(fingerprint)] = fingerprint
    return table


def _compiled_for(
    name: str, grammar: Grammar | None, vocabulary: Vocabulary, leading_space: bool
) -> Table:
    if grammar is None:
        table = np.zeros(_table.COLUMNS, np.int32)
        table[_table.AMPLE_BUDGET] = 2  # Any token, and then a stop token.
        return table
    if not isinstance(grammar, Grammar):
        raise TypeError(
            f"{name} must be a Grammar or None, got {type(grammar).__name__}; "
            "Grammar.from_json_schema and Grammar.from_regex make one"
        )
    for token in grammar._automaton.nfa.special_tokens:
        if isinstance(token, str):
            continue
        if token >= len(vocabulary.tokens):
            problem = f"the vocabulary has only {len(vocabulary.tokens)} tokens"
        elif token in vocabulary.stop_tokens:
            problem = "that is a stop token, which is allowed wherever the text is complete"
        elif text := vocabulary.tokens[token]:
            problem = f"that is not a special token: name it by its text, {text!r}"
        else:
            continue
        raise GrammarError(f"{name} names token {token}, but {problem}")
    try:
        automaton = grammar._automaton.after_optional_space if leading_space else grammar._automaton
        table = automaton.table_for(
            vocabulary._alphabet, vocabulary.special_tokens, vocabulary.stop_tokens
        )
    except GrammarError as error:
        raise GrammarError(f"{name}: {error}") from None
    return plans.with_plans(table, vocabulary._trie)


def words_in(op: str, capacity: SupportsIndex) -> int:
    capacity = host_checks.whole_number(op, "capacity", capacity)
    if not 0 < capacity <= _MAX_CAPACITY:
        raise ValueError(f"{op}: capacity must be 1 to {_MAX_CAPACITY} bytes, got {capacity}")
    return -(-capacity // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES // 4


def stacked(tables: Mapping[str, Table], words: int) -> Table:
    """`int32[slots, words]`, from each slot's table by the name that an error gives it."""
    slots = np.zeros((len(tables), words), np.int32)
    for slot, (name, table) in zip(slots, tables.items(), strict=True):
        if len(table) > words:
            raise GrammarError(
                f"{name} needs a guide built with capacity={table.nbytes} or more, and this one "
                f"has {4 * words} bytes for each slot"
            )
        slot[: len(table)] = table
    return slots


def _with_table(tables: jax.Array, slot: jax.Array, table: jax.Array) -> jax.Array:
    """`tables` with `table` in `slot`. Its new generation rejects the rows that are still there."""
    # A sum reads the generation even where Explicit axes shard the slots, which indexing cannot.
    old = (tables[:, _table.GENERATION] * (jnp.arange(len(tables)) == slot)).sum(dtype=jnp.int32)
    table = table.at[_table.GENERATION].set(old + 1)
    return tables.at[slot].set(table, out_sharding=jax.typeof(tables).sharding)


with_table = jax.jit(_with_table)
with_table_in_place = jax.jit(_with_table, donate_argnames="tables")
