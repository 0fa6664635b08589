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
# It also leaves these to the planner. MAX_NEED is the greatest need of any row. A state's *reach*
# is the most tokens that any later step can take, with FRAME_TOKENS more for each frame on the
# stack, and holds below DEPTH_LIMIT: see cpp/ops/guide/cpu/reach.h.
MAX_NEED, DEPTH_LIMIT, FRAME_TOKENS = range(8, 11)
# For a new row: the tokens that a text is sure to fit in, its reach, and the least budget that is
# sure to mask nothing.
START_NEED, START_REACH, AMPLE_BUDGET = range(12, 15)
# After the header, each symbol's column in the rows.
COLUMNS = 16

# A state: SYMBOL takes ENTRY, and any other symbol takes its entry in ROW, which states share.
# NEED is the length of the shortest text that finishes the frame.
ROW, SYMBOL, ENTRY, NEED, FLAGS, TEXT_COUNT, TEXT_NEED, PLAN = range(8)
# In FREE_TEXT, plain text is allowed just if its length is at most the state's room and keeps the
# frame's count within TEXT_COUNT, and the NEED after it is at most TEXT_NEED. In any other state,
# the planner puts the reach there. In FREE_TEXT it may set the top bit, automaton.h's kHasSink.
ACCEPTING, QUOTED, FREE_TEXT, HAS_SET = 1, 2, 4, 8
# The guide's planner sets these flags, and PLAN: see jaxkern/_guide/plans.py. PLAN is one more than
# the tokens, or 0 for no plan, then what the joined plan saves, and then the exit. A plan that ends
# the text has STOP_EXIT.
TEXT_KEEPS_PLAN, POPS_ALONE, JOINED_POPS_ALONE, TEXT_LOOPS = 16, 32, 64, 128
PLAN_MASK, SAVING_SHIFT, MAX_SAVING, EXIT_SHIFT, STOP_EXIT = 0x3FFF, 14, 3, 16, 0xFFFF
# Above the flags are a byte each for the room, for how many frames the plan opens, and for one more
# than the number of the required key that the state is in. The NEED of such a state leaves out that
# member's length, which the compiler puts in PLAN for the planner.
ROOM_SHIFT, HEIGHT_SHIFT, KEY_SHIFT, FIELD_MASK = 8, 16, 24, 255
# A call: a push enters CALLEE, and NEED_AFTER is what the caller's frame needs after the pop. An
# exit numbers the rules that a pop ends. RETURN_COUNT pairs of an exit and the state that follows
# it lie at RETURNS, in order of exit.
CALLEE, NEED_AFTER, RETURN_COUNT, RETURNS = range(4)
# The call of a rule that has a set goes on with how many keys are REQUIRED, and the entry of a
# comma between members. The planner writes the most frames that a required member opens, and from
# KEY_TOKENS on each one's tokens.
REQUIRED, COMMA_ENTRY, KEY_HEIGHT, KEY_TOKENS = 4, 5, 6, 8
SET_BITS = 64

# A guard. The first two kinds take the entry WITHIN if their test holds, and else BEYOND. The
# others take WITHIN, and add BEYOND to the need. A set lies on the stack, above its rule's frame.
VALUE, WITHIN, BEYOND, GUARD_KIND = range(4)
COUNT_AT_MOST = 0  # Tests that the frame's count is at most VALUE.
NOT_IN_SET = 1  # Tests that the set lacks the key VALUE.
ADD_TO_SET = 2  # Adds the key VALUE.
OPEN_SET = 3  # Pushes the call at VALUE, and then an empty set.
CLOSE_SET = 4  # Pops the set, and is dead unless that holds the first VALUE keys.
ADD_NEED = 5  # Does nothing more.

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
    state, count, seen = words[START], 0, 0
    stack: list[tuple[int, int, int]] = []
    for byte in text:
        if byte == words[state + SYMBOL]:
            entry = words[state + ENTRY]
        else:
            entry = words[words[state + ROW] + words[COLUMNS + byte]]
        while entry & KIND_MASK == GUARD:
            guard = entry >> PAYLOAD_SHIFT
            value, entry, beyond, kind = words[guard : guard + 4]
            if (kind == COUNT_AT_MOST and count > value) or (
                kind == NOT_IN_SET and seen >> value & 1
            ):
                entry = beyond
            elif kind == ADD_TO_SET:
                seen |= 1 << value
            elif kind == OPEN_SET:
                entry = value << PAYLOAD_SHIFT | PUSH
            elif kind == CLOSE_SET and ~seen & (1 << value) - 1:
                return False
        if entry == DEAD:
            return False
        count += bool(entry & COUNTS)
        kind, payload = entry & KIND_MASK, entry >> PAYLOAD_SHIFT
        if kind == MOVE:
            state = payload
        elif kind == PUSH:
            stack.append((payload, count, seen))
            state, count, seen = words[payload + CALLEE], 0, 0
        else:
            call, count, seen = stack.pop()
            pair = words[call + RETURNS]
            while words[pair] != payload:
                pair += 2
            state = words[pair + 1]
    return bool(words[state + FLAGS] & ACCEPTING)
