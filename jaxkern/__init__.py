"""CUDA and CPU kernels for `jax.jit` model code."""

import pkgutil

# In a clone's root this folder shadows the installed one, which holds the native modules.
__path__ = pkgutil.extend_path(__path__, __name__)

from jaxkern import reference
from jaxkern._add import residual_add
from jaxkern._bitmask import apply_token_bitmask

__all__ = [
    "apply_token_bitmask",
    "reference",
    "residual_add",
]
