"""Misuses a kernel on purpose. A sanitizer that misses this would miss real faults too."""

import sys

import jax
import numpy as np

import jaxkern


def add(x: jax.Array, residual: jax.Array, result_size: int) -> jax.Array:
    """The kernel takes its length from `x`, and only the public op checks the other shapes."""
    call = jax.ffi.ffi_call("jaxkern_residual_add", jax.ShapeDtypeStruct((result_size,), x.dtype))
    one = np.float64(1)
    return call(x, residual, version=jaxkern.__version__, x_scale=one, residual_scale=one)


def ones(size: int) -> jax.Array:
    return jax.device_put(np.ones(size, np.float32)).block_until_ready()


if __name__ == "__main__":
    if sys.argv[1] == "memcheck":
        add(ones(1001), ones(1000), 1001).block_until_ready()  # reads one element past the end
    else:
        ones(1001)  # freed at once: memory that is used again must count as uninitialised
        last_unwritten = add(ones(1000), ones(1000), 1001)
        add(last_unwritten, last_unwritten, 1001).block_until_ready()
