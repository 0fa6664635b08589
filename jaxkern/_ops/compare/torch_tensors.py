"""Reads PyTorch's tensors without importing it: a program that has one has imported it already."""

import sys
from typing import Any

import jax.numpy as jnp
import numpy as np


def is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def to_numpy(tensor: Any) -> np.ndarray[Any, Any]:
    """A copy, since JAX reads it asynchronously and the caller may go on to update the tensor."""
    torch = sys.modules["torch"]
    tensor = tensor.detach().to("cpu", copy=True)
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    dtype = jnp.dtype(str(tensor.dtype).removeprefix("torch."))
    if tensor.is_floating_point() and dtype.itemsize <= 2:
        # `numpy()` refuses bf16 and the 8-bit floats, so these go as integers of their size.
        tensor = tensor.view(torch.int16 if dtype.itemsize == 2 else torch.int8)
    return tensor.numpy(force=True).view(dtype)
