"""The elements of the sets that the subset construction makes."""

from typing import TypeAlias

# An NFA state in the low bits, and its residual in the high ones. Between them is a tag, which is 0
# outside the frames of `shared_sets`. An edge changes only the state.
Item: TypeAlias = int
TAG_SHIFT, RESIDUAL_SHIFT = 20, 44
STATE_MASK = (1 << TAG_SHIFT) - 1
TAG_MASK = (1 << RESIDUAL_SHIFT) - (1 << TAG_SHIFT)

# The item that a call returns to, and the callee's NFA state after the byte that pushes.
Push: TypeAlias = tuple[Item, int]
