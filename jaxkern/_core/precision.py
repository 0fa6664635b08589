"""Makes plain JAX see the same values as a kernel.

XLA allows itself excess precision. In `(h @ w).astype(float32)` on bf16 arrays, it may hand on
the product's f32 sums and never round them to bf16. A custom call that reads `h @ w` does get
them rounded. So a maximum that a kernel found would equal none of the values that XLA holds.
"""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

_HALF_DTYPES = (jnp.float16, jnp.bfloat16)


def as_stored(array: jax.Array) -> jax.Array:
    """`array` with no more precision than its dtype holds. It fuses with what reads it."""
    if array.dtype not in _HALF_DTYPES:
        return array
    # With f16's own exponent bits, a back end that computes in f32 would flush subnormals.
    return jax.lax.reduce_precision(array, jnp.finfo("float32").nexp, jnp.finfo(array.dtype).nmant)


def cast(array: jax.Array, dtype: DTypeLike) -> jax.Array:
    """`array.astype(dtype)`, of the values that `array`'s own dtype holds."""
    return array if array.dtype == dtype else as_stored(array).astype(dtype)


def rounded(array: jax.Array, dtype: DTypeLike) -> jax.Array:
    """`array` in its own dtype, with the precision of the narrower `dtype`."""
    if dtype == array.dtype:
        return array
    kept = jax.lax.reduce_precision(array, jnp.finfo(array.dtype).nexp, jnp.finfo(dtype).nmant)
    return kept.astype(dtype).astype(array.dtype)
