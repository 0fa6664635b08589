"""Fits grammars to a vocabulary, and lays their tables out in slots of equal size."""

import hashlib
from typing import SupportsIndex

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._guide import host_checks
from jaxkern._guide.vocabulary import Vocabulary
from jaxkern._version import __version__
from jaxkern.grammar import Grammar, GrammarError, _table
from jaxkern.grammar._limits import DEFAULT_CAPACITY
from jaxkern.grammar._table import Table

_MAX_CAPACITY = 1 << 30
# A slot is a whole number of these, so that every slot's records are aligned.
_ALIGNMENT_BYTES = 32


def table_of(name: str, grammar: Grammar | None, vocabulary: Vocabulary) -> Table:
    """The grammar's table for this vocabulary, with a fingerprint of both in its header."""
    table = _compiled_for(name, grammar, vocabulary)
    # Another version might read the same words differently.
    digest = hashlib.sha256(__version__.encode() + vocabulary._digest)
    digest.update(table.data)
    fingerprint = np.frombuffer(digest.digest(), np.int32, _table.FINGERPRINT_WORDS)
    table[_table.FINGERPRINT : _table.FINGERPRINT + len(fingerprint)] = fingerprint
    return table


def _compiled_for(name: str, grammar: Grammar | None, vocabulary: Vocabulary) -> Table:
    if grammar is None:
        return np.zeros(_table.COLUMNS, np.int32)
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
        return grammar._automaton.table_for(
            vocabulary._alphabet, vocabulary.special_tokens, vocabulary.stop_tokens
        )
    except GrammarError as error:
        raise GrammarError(f"{name}: {error}") from None


def words_per_slot(capacity: SupportsIndex | None, tables: list[Table]) -> int:
    if capacity is None:
        capacity = max(DEFAULT_CAPACITY, *(table.nbytes for table in tables))
    capacity = host_checks.whole_number("Guide", "capacity", capacity)
    if not 0 < capacity <= _MAX_CAPACITY:
        raise ValueError(f"Guide: capacity must be 1 to {_MAX_CAPACITY} bytes, got {capacity}")
    return -(-capacity // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES // 4


def padded(name: str, table: Table, words: int) -> Table:
    if len(table) > words:
        raise GrammarError(
            f"{name} needs a guide built with capacity={table.nbytes} or more, and this one has "
            f"{4 * words} bytes for each slot"
        )
    return np.pad(table, (0, words - len(table)))


@jax.jit
def with_table(tables: jax.Array, slot: jax.Array, table: jax.Array) -> jax.Array:
    """`tables` with `table` in `slot`. Its new generation rejects the rows that are still there."""
    # A sum reads the generation even where Explicit axes shard the slots, which indexing cannot.
    old = (tables[:, _table.GENERATION] * (jnp.arange(len(tables)) == slot)).sum(dtype=jnp.int32)
    table = table.at[_table.GENERATION].set(old + 1)
    return tables.at[slot].set(table, out_sharding=jax.typeof(tables).sharding)
