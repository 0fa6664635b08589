"""Turns an NFA into the table of a deterministic pushdown automaton.

This is the subset construction, applied within each stack frame. A state of the table is a set of
NFA states, which may lie in different rules. Rules that start on the same byte share one frame.

Take a start rule that is either of two sequences:

    start = A "x" | B "yyy"        A = "[" "1" "]"        B = "[" ("1" | "2") "]"

Both calls begin with `[`, so that byte makes a single push, into the state {in A, in B}. The byte
`1` keeps both rules alive, and `2` keeps only B. The closing `]` pops, and reports which rules have
ended: {A, B} or {B}. Such a set is an *exit*. The call record on top of the stack maps each exit to
the state that follows it:

    exit {A, B} -> {before "x", before "yyy"}        exit {B} -> {before "yyy"}

A budget needs the length of the shortest completion, as one number in the state plus one in each
frame. Here the text after the call is 1 byte if A ends, and 3 if only B does. The call keeps the
lesser, 1, and B's states carry the other 2 as a *residual*, as in the determinization of weighted
automata. So after `[2` the state needs 1 + 2 bytes and the frame 1, which is the length of `]yyy`.

The construction is exact where the NFA is visibly pushdown: in any one state, a byte pushes, pops
or does neither, whichever rule reads it. `conflicts` checks that for every entry, and
`deferral` lets the rules disagree for a while.

`subsets` drives the construction. `states` numbers the sets, `entries` makes their transitions,
`calls` makes the pushes and their returns, `exits` finds which returns a call needs,
`tries` finds the transitions that many states share, and `free_text` marks the states where the
mask has a shortcut. `own_frames` makes the guards of sets and minimums, from `set_keys`, and
`shared_sets` makes those of a union's set, from `branches`.
"""

from jaxkern.grammar._passes.determinize.conflicts import Conflict, Conflicts, OnConflict
from jaxkern.grammar._passes.determinize.deferral import TooManyDeferred
from jaxkern.grammar._passes.determinize.own_frames import SharedMinimum
from jaxkern.grammar._passes.determinize.subsets import Determinized, check_overlap, determinize

__all__ = [
    "Conflict",
    "Conflicts",
    "Determinized",
    "OnConflict",
    "SharedMinimum",
    "TooManyDeferred",
    "check_overlap",
    "determinize",
]
