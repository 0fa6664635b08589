"""The elements of the sets that the subset construction makes."""

from typing import TypeAlias

# An NFA state in the low bits, and its residual above them.
Item: TypeAlias = int
STATE_BITS = 20
STATE_MASK = (1 << STATE_BITS) - 1

# The item that a call returns to, and the callee's NFA state after the byte that pushes.
Push: TypeAlias = tuple[Item, int]
