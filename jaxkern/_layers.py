"""What the Flax and the Equinox layers share."""

import math
import numbers
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import jax.numpy as jnp

from jaxkern._core.checks import FLOAT_DTYPES


def kernel_takes(eps: Any, *arrays: Any) -> bool:
    """Whether `eps` is a static number that the norms accept, and each array a real float."""
    return (
        isinstance(eps, numbers.Real)
        and 0 <= float(eps) < math.inf
        and all(jnp.result_type(array) in FLOAT_DTYPES for array in arrays if array is not None)
    )


def warn_unless_any_norm(
    model: Any, nodes: Iterable[Any], replacements: Mapping[type, type]
) -> None:
    """Many models have a norm class of their own, and would seem to be on the kernels."""
    if not any(type(node) in (*replacements, *replacements.values()) for node in nodes):
        names = " and ".join(f"{layer.__module__}.{layer.__name__}" for layer in replacements)
        warnings.warn(
            f"swap_norms found no norm to swap in {type(model).__name__}: it replaces only "
            f"{names}. In a layer of another class, call jaxkern.layer_norm or jaxkern.rms_norm",
            stacklevel=3,
        )


def become(layer: Any, subclass: type) -> None:
    """Changes a layer's class, and so keeps its parameters and whatever was attached to it."""
    object.__setattr__(layer, "__class__", subclass)
