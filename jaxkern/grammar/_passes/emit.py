"""The last pass: collects a table's records and rows, and packs them into one array.

A row with an entry for each of 256 bytes would make tables large, so rows are compressed in two
ways. A state holds one transition in its own record, and the rest is often a row that other states
share. And symbols that every row treats alike share a column.
"""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from jaxkern.grammar import _table
from jaxkern.grammar._limits import spend
from jaxkern.grammar._nfa import Symbols
from jaxkern.grammar._table import DEAD, Table

# Disjoint sets of symbols, each with its entry. Any other symbol is dead.
Row: TypeAlias = tuple[tuple[Symbols, int], ...]
_NO_TOKEN = -1  # In place of an id, for a marker that the vocabulary has no special token for.
_CELLS_AT_ONCE = 8192  # Bounds the temporary arrays, which have a column for each symbol.


class TableBuilder:
    """A table as it grows. Each `add_` method returns the offset of its record in `words`."""

    def __init__(self, special_tokens: Sequence[int | str]) -> None:
        self.words = [0] * _table.first_record(len(special_tokens))
        self._special_tokens = special_tokens
        self.states: list[int] = []
        # A row comes in two parts, as many states have the same pushes but differ in the rest.
        self._push_rows: list[Row] = [()]
        self._rows: dict[tuple[Row, int], int] = {((), 0): 0}
        self._returns: dict[tuple[int, int], int] = {}

    def add_state(self) -> int:
        offset = len(self.words)
        self.states.append(offset)
        self.words += (0, -1, DEAD, 0, 0, 0, 0, 0)  # No transitions, and no free text.
        return offset

    def add_guard(self, kind: int, value: int, within: int, beyond: int) -> int:
        self.words += (value, within, beyond, kind)
        return len(self.words) - 4

    def add_call(self, need_after: int) -> int:
        self.words += (0, need_after, 0, 0)
        return len(self.words) - 4

    def add_call_with_return(self, callee: int, need_after: int, exit_: int, state: int) -> int:
        """A call that has just one return. The calls for a character's first bytes share theirs."""
        words = self.words
        returns = self._returns.setdefault((exit_, state), len(words))
        if returns == len(words):
            words += (exit_, state, 0, 0)  # Records are aligned.
        words += (callee, need_after, 1, returns)
        return len(words) - 4

    def set_returns(self, call: int, state_by_exit: dict[int, int]) -> None:
        words = self.words
        words[call + _table.RETURN_COUNT] = len(state_by_exit)
        words[call + _table.RETURNS] = len(words)
        for pair in sorted(state_by_exit.items()):
            words += pair

    def number_push_row(self, row: Row) -> int:
        """A number for `set_transitions`, to which 0 means that a state has no pushes."""
        self._push_rows.append(row)
        return len(self._push_rows) - 1

    def set_transitions(self, state: int, entries: dict[Symbols, int], push_row: int) -> None:
        """Puts one of `entries` in the state's record, and the rest in a row. Changes the dict."""
        words = self.words
        symbol = newest = 0
        for symbols, entry in entries.items():
            # The newest state has the largest entry, and is the least likely to be in another row.
            if entry > newest and not symbols & (symbols - 1):
                symbol, newest = symbols, entry
        if symbol:
            words[state + _table.SYMBOL] = symbol.bit_length() - 1
            words[state + _table.ENTRY] = entries.pop(symbol)
            # The row's entry for that symbol is never read. Adding the symbol to the widest set
            # turns "any byte but this one" into "any byte", which more states share.
            if entries and (widest := max(entries)).bit_count() > 64:
                entries[widest | symbol] = entries.pop(widest)
        self.set_row(state, tuple(entries.items()), push_row)

    def set_row(self, state: int, row: Row, push_row: int) -> None:
        self.words[state + _table.ROW] = self._rows.setdefault((row, push_row), len(self._rows))

    def pack(self) -> Table:
        """Appends the rows, and turns each state's ROW from an index into an offset."""
        words, special_tokens = self.words, self._special_tokens
        symbol_count = 256 + len(special_tokens)
        words[_table.SPECIAL_COUNT], words[_table.SPECIALS] = len(special_tokens), len(words)
        words += [_NO_TOKEN if isinstance(token, str) else token for token in special_tokens]

        spend(sum(len(row) + len(self._push_rows[pushes]) for row, pushes in self._rows) // 2)
        sets: dict[Symbols, int] = {}
        cells: list[int] = []  # Triples of a row, a set of symbols and an entry.
        for index, (row, pushes) in enumerate(self._rows):
            for symbols, entry in row + self._push_rows[pushes]:
                cells += (index, sets.setdefault(symbols, len(sets)), entry)
        spend(len(sets) * symbol_count // 64)
        width = -(-symbol_count // 8)
        packed = b"".join([symbols.to_bytes(width, "little") for symbols in (*sets, 0)])
        bits = np.frombuffer(packed, np.uint8).reshape(-1, width)
        holds = np.unpackbits(bits, axis=1, count=symbol_count, bitorder="little").view(np.bool_)

        # A symbol's signature is the sets that hold it. Equal signatures share a column.
        signatures = np.ascontiguousarray(np.packbits(holds, axis=0).T)
        _, examples, columns = np.unique(
            signatures.view(f"V{signatures.shape[1]}").ravel(),
            return_index=True,
            return_inverse=True,
        )
        holds = holds.take(examples, axis=1)
        spend(len(self._rows) * len(examples) // 32)
        table = np.zeros(len(words) + len(self._rows) * len(examples), np.int32)
        table[: len(words)] = words
        matrix = table[len(words) :].reshape(len(self._rows), len(examples))
        triples = np.array(cells, np.int32).reshape(-1, 3)
        for first in range(0, len(triples), _CELLS_AT_ONCE):
            row_of, set_of, entry_of = triples[first : first + _CELLS_AT_ONCE].T
            cell, column = np.nonzero(holds[set_of])
            matrix[row_of[cell], column] = entry_of[cell]

        table[_table.COLUMNS : _table.COLUMNS + symbol_count] = columns
        row_fields = np.asarray(self.states) + _table.ROW
        table[row_fields] = len(words) + table[row_fields] * len(examples)
        return table
