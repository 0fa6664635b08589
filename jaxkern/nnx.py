"""Flax NNX's `LayerNorm` and `RMSNorm` on jaxkern's kernels. Needs the `flax` extra."""

import copy
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn import dtypes

from jaxkern._layers import become, kernel_takes, warn_unless_any_norm
from jaxkern._ops.norm import layer_norm, rms_norm

__all__ = ["LayerNorm", "RMSNorm", "swap_norms"]

_Model = TypeVar("_Model")


class LayerNorm(nnx.LayerNorm):
    """`flax.nnx.LayerNorm`, with a variance that is stable whatever `use_fast_variance` says.

    A mask, an `axis_name`, `feature_axes` other than the `reduction_axes`, or a dtype that is not
    f16, bf16, f32 or f64 runs Flax's own code.
    """

    def __call__(self, x: Any, *, mask: jax.Array | None = None) -> jax.Array:
        y = _on_kernel(layer_norm, self, x, mask, self.scale, self.bias)
        return nnx.LayerNorm.__call__(_with_stable_variance(self), x, mask=mask) if y is None else y


class RMSNorm(nnx.RMSNorm):
    """`flax.nnx.RMSNorm`. It runs Flax's own code in the same cases as `LayerNorm`."""

    def __call__(self, x: Any, mask: jax.Array | None = None) -> jax.Array:
        y = _on_kernel(rms_norm, self, x, mask, self.scale)
        return super().__call__(x, mask) if y is None else y


def swap_norms(model: _Model) -> _Model:
    """Returns a copy of `model` whose `nnx.LayerNorm` and `nnx.RMSNorm` layers are jaxkern's.

    The copy has variables of its own, holding the same arrays. Subclasses of the two layers are
    left alone, since they may compute something else. It warns if the model has no norm to swap.
    """
    replacements: dict[type, type] = {nnx.LayerNorm: LayerNorm, nnx.RMSNorm: RMSNorm}
    swapped = nnx.clone(model, graph=True)
    nodes = [node for _, node in nnx.iter_graph(swapped, graph=True)]
    warn_unless_any_norm(model, nodes, replacements)
    for node in nodes:
        if type(node) in replacements:
            become(node, replacements[type(node)])
    return swapped


def _with_stable_variance(layer: nnx.LayerNorm) -> nnx.LayerNorm:
    stable = copy.copy(layer)
    vars(stable)["use_fast_variance"] = False  # Flax forbids setattr under another's trace
    return stable


def _ascending(axes: int | Iterable[int], rank: int) -> list[int]:
    return sorted(
        {a + rank if a < 0 else a for a in (axes if isinstance(axes, Iterable) else [axes])}
    )


def _on_kernel(
    norm: Callable[..., jax.Array],
    layer: nnx.LayerNorm | nnx.RMSNorm,
    x: Any,
    mask: jax.Array | None,
    *variables: nnx.Param[jax.Array] | None,
) -> jax.Array | None:
    """The layer's result, or None if the kernel cannot give it."""
    if mask is not None or layer.axis_name is not None:
        return None
    values = (None if variable is None else variable[...] for variable in variables)
    arrays: tuple[Any, ...] = layer.promote_dtype((x, *values), dtype=layer.dtype)
    promoted, *parameters = arrays
    out_dtype = dtypes.canonicalize_dtype(*arrays, dtype=layer.dtype)
    axes = _ascending(layer.reduction_axes, promoted.ndim)
    has_parameters = any(parameter is not None for parameter in parameters)
    if (
        not kernel_takes(layer.epsilon, *arrays, out_dtype)
        or not axes
        or not all(0 <= axis < promoted.ndim and promoted.shape[axis] for axis in axes)
        or (has_parameters and _ascending(layer.feature_axes, promoted.ndim) != axes)
    ):
        return None

    # The kernel widens as it reads. A cast before it would be written out, and saved for `grad`.
    only_widened = (
        layer.promote_dtype is dtypes.promote_dtype
        and promoted.dtype == jnp.float32
        and jnp.result_type(x) in (jnp.float16, jnp.bfloat16)
    )
    shape = [promoted.shape[axis] for axis in axes]
    return norm(
        x if only_widened else promoted,
        *jax.tree.map(lambda parameter: parameter.reshape(shape), parameters),
        axis=axes,
        eps=layer.epsilon,
        out_dtype=out_dtype,
    )
