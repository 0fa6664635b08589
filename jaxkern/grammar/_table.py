"""A compiled grammar: one array of int32 that the host, the kernels and their reference all read.

Records refer to each other by their offsets in the array. cpp/ops/guide/automaton.h mirrors them.
"""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import numpy.typing as npt

from jaxkern.grammar._nfa import Symbols

Table: TypeAlias = npt.NDArray[np.int32]
Row: TypeAlias = tuple[tuple[Symbols, int], ...]

# The header. A START of 0 means no constraint. SPECIALS is where the special tokens' ids lie.
START, GENERATION, SPECIAL_COUNT, SPECIALS = range(4)
# The compiler leaves GENERATION and the words at FINGERPRINT zero, for the guide to fill in.
FINGERPRINT, FINGERPRINT_WORDS = 4, 4
# After the header, each symbol's column in the rows.
COLUMNS = 8

# A state: SYMBOL takes ENTRY, and any other symbol takes its entry in ROW, which states share.
# NEED is the length of the shortest text that finishes the frame. Unless TEXT_ROOM is negative,
# plain text goes on just if it fits both that and TEXT_COUNT, and then needs at most TEXT_NEED.
ROW, SYMBOL, ENTRY, NEED, FLAGS, TEXT_ROOM, TEXT_COUNT, TEXT_NEED = range(8)
ACCEPTING, QUOTED = 1, 2
# A call. Its RETURN_COUNT pairs of an exit and a state lie at RETURNS, in order of exit.
CALLEE, NEED_AFTER, RETURN_COUNT, RETURNS = range(4)
# A guard: the entry to take depends on whether the frame's count is at most MAX_COUNT.
MAX_COUNT, WITHIN, BEYOND = range(3)

# An entry is a kind, a flag to count, and above them a state, a call, an exit or a guard.
MOVE, PUSH, POP, GUARD = range(4)
KIND_MASK, COUNTS, PAYLOAD_SHIFT = 3, 4, 3
DEAD = 0


def first_record(special_count: int) -> int:
    """The offset after the header and the columns, aligned for 16-byte loads."""
    return -(-(COLUMNS + 256 + special_count) // 8) * 8


def pack(
    words: list[int], states: Sequence[int], rows: Sequence[Row], special_tokens: Sequence[int]
) -> Table:
    """Appends the rows, which the ROW of each state names by index until now."""
    symbol_count = 256 + len(special_tokens)
    words[SPECIAL_COUNT], words[SPECIALS] = len(special_tokens), len(words)
    records = np.array([*words, *special_tokens], np.int32)

    numbers: dict[Symbols, int] = {}
    cells = [
        (index, numbers.setdefault(symbols, len(numbers)), entry)
        for index, row in enumerate(rows)
        for symbols, entry in row
    ]
    width = -(-symbol_count // 8)
    packed = b"".join(symbols.to_bytes(width, "little") for symbols in (*numbers, 0))
    sets = np.frombuffer(packed, np.uint8).reshape(-1, width)
    holds = np.unpackbits(sets, axis=1, count=symbol_count, bitorder="little")
    # Symbols that no set tells apart share a column.
    signatures = np.ascontiguousarray(np.packbits(holds, axis=0).T)
    _, examples, columns = np.unique(
        signatures.view(f"V{signatures.shape[1]}").ravel(), return_index=True, return_inverse=True
    )
    matrix = np.zeros((len(rows), len(examples)), np.int32)
    row_of, set_of, entry_of = np.array(cells, np.int32).reshape(-1, 3).T
    cell, column = np.nonzero(holds[:, examples][set_of])
    matrix[row_of[cell], column] = entry_of[cell]

    records[COLUMNS : COLUMNS + symbol_count] = columns
    row_fields = np.asarray(states) + ROW
    records[row_fields] = len(records) + records[row_fields] * len(examples)
    return np.concatenate([records, matrix.ravel()])


def accepts(table: Table, text: bytes) -> bool:
    words = table.data
    state, count = words[START], 0
    stack: list[tuple[int, int]] = []
    for byte in text:
        if byte == words[state + SYMBOL]:
            entry = words[state + ENTRY]
        else:
            entry = words[words[state + ROW] + words[COLUMNS + byte]]
        while entry & KIND_MASK == GUARD:
            guard = entry >> PAYLOAD_SHIFT
            entry = words[guard + (WITHIN if count <= words[guard + MAX_COUNT] else BEYOND)]
        if entry == DEAD:
            return False
        count += bool(entry & COUNTS)
        kind, payload = entry & KIND_MASK, entry >> PAYLOAD_SHIFT
        if kind == MOVE:
            state = payload
        elif kind == PUSH:
            stack.append((payload, count))
            state, count = words[payload + CALLEE], 0
        else:
            call, count = stack.pop()
            pair = words[call + RETURNS]
            while words[pair] != payload:
                pair += 2
            state = words[pair + 1]
    return bool(words[state + FLAGS] & ACCEPTING)
