"""A compiled grammar: a deterministic pushdown automaton, in one array of int32.

The host, the kernels and their reference all read it. Records refer to each other by their offsets
in the array. cpp/ops/guide/automaton.h mirrors them.
"""

from typing import TypeAlias

import numpy as np
import numpy.typing as npt

Table: TypeAlias = npt.NDArray[np.int32]

# The header. A START of 0 means no constraint. SPECIALS is where the special tokens' ids lie.
START, GENERATION, SPECIAL_COUNT, SPECIALS = range(4)
# The compiler leaves GENERATION and the words at FINGERPRINT zero, for the guide to fill in.
FINGERPRINT, FINGERPRINT_WORDS = 4, 4
# After the header, each symbol's column in the rows.
COLUMNS = 8

# A state: SYMBOL takes ENTRY, and any other symbol takes its entry in ROW, which states share.
# NEED is the length of the shortest text that finishes the frame. A TEXT_ROOM of 0 or more marks
# free text: plain text is allowed just if its length is at most TEXT_ROOM and keeps the frame's
# count within TEXT_COUNT, and the NEED after it is at most TEXT_NEED.
ROW, SYMBOL, ENTRY, NEED, FLAGS, TEXT_ROOM, TEXT_COUNT, TEXT_NEED = range(8)
ACCEPTING, QUOTED = 1, 2
# A call: a push enters CALLEE, and NEED_AFTER is what the caller's frame needs after the pop. An
# exit numbers the rules that a pop ends. RETURN_COUNT pairs of an exit and the state that follows
# it lie at RETURNS, in order of exit.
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


def unpadded(slot: Table) -> Table:
    """The table in a slot. It ends with its transition rows, and only the first can be all dead."""
    if not slot[START]:
        return slot[:COLUMNS]
    specials = slot[SPECIAL_COUNT]
    first_row = slot[SPECIALS] + specials
    columns = slot[COLUMNS : COLUMNS + 256 + specials].max() + 1
    rows = np.flatnonzero(slot[first_row:]).max(initial=0) // columns + 1
    return slot[: first_row + rows * columns]


def accept_before(table: Table, states: npt.NDArray[np.int32], symbol: int) -> None:
    """Makes each of `states` accept, if `symbol` would complete the text there."""
    in_rows = table[table[states + ROW] + table[COLUMNS + symbol]]
    entries = np.where(table[states + SYMBOL] == symbol, table[states + ENTRY], in_rows)
    moves = (entries != DEAD) & (entries & KIND_MASK == MOVE)
    table[states[moves] + FLAGS] |= table[(entries[moves] >> PAYLOAD_SHIFT) + FLAGS] & ACCEPTING


def accepts(table: Table, text: bytes) -> bool:
    """Runs the automaton on the host."""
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
