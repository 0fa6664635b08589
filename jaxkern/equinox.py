"""Equinox's `LayerNorm` and `RMSNorm` on jaxkern's kernels. Needs the `equinox` extra."""

import copy
from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp

from jaxkern._layers import become, kernel_takes, warn_unless_any_norm
from jaxkern._ops.norm import layer_norm, rms_norm

__all__ = ["LayerNorm", "RMSNorm", "swap_norms"]

_Model = TypeVar("_Model")
_NO_STATE: Any = object()


class LayerNorm(eqx.nn.LayerNorm):
    """`equinox.nn.LayerNorm`. A dtype that is not f16, bf16, f32 or f64 runs Equinox's own code."""

    def __call__(self, x: jax.Array, state: Any = _NO_STATE, *, key: Any = None) -> Any:
        return _call(layer_norm, super().__call__, self, x, state)


class RMSNorm(eqx.nn.RMSNorm):
    """`equinox.nn.RMSNorm`. A dtype that is not f16, bf16, f32 or f64 runs Equinox's own code."""

    def __call__(self, x: jax.Array, state: Any = _NO_STATE, *, key: Any = None) -> Any:
        return _call(rms_norm, super().__call__, self, x, state)


def swap_norms(model: _Model) -> _Model:
    """Returns `model` with jaxkern's layers for each `eqx.nn.LayerNorm` and `eqx.nn.RMSNorm`.

    Subclasses of the two are left alone, since they may compute something else. It warns if the
    model has no norm to swap.
    """
    replacements: dict[type, type] = {eqx.nn.LayerNorm: LayerNorm, eqx.nn.RMSNorm: RMSNorm}

    def swap(node: Any) -> Any:
        if type(node) in replacements:
            node = copy.copy(node)
            become(node, replacements[type(node)])
        return node

    nodes, tree = jax.tree.flatten(
        model, lambda node: type(node) in (*replacements, LayerNorm, RMSNorm)
    )
    warn_unless_any_norm(model, nodes, replacements)
    return jax.tree.unflatten(tree, map(swap, nodes))


def _call(
    norm: Callable[..., jax.Array],
    original: Callable[..., Any],
    layer: LayerNorm | RMSNorm,
    x: jax.Array,
    state: Any,
) -> Any:
    weight = layer.weight if layer.use_weight else None
    bias = layer.bias if layer.use_bias else None
    fits = all(jnp.shape(array) == layer.shape for array in (x, weight, bias) if array is not None)
    if fits and x.ndim and x.size and kernel_takes(layer.eps, x, weight, bias):
        y = norm(x, weight, bias, axis=range(x.ndim), eps=layer.eps)
    else:
        y = original(x)  # which also words the error for a wrong shape
    return y if state is _NO_STATE else (y, state)
