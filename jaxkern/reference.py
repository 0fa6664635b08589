"""Plain-JAX twins of the ops, with the same signatures and checks.

A twin is what its op lowers to where no kernel applies. Its arithmetic is in the op's own module.
"""

from jaxkern import _add, _bitmask
from jaxkern._primitive import twin_of as _twin_of

__all__ = [
    "apply_token_bitmask",
    "residual_add",
]

apply_token_bitmask = _twin_of(_bitmask.apply_token_bitmask)
residual_add = _twin_of(_add.residual_add)
