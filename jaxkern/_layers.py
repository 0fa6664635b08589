"""What the NNX, Linen and Equinox layers share."""

import collections
import functools
import math
import numbers
import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax.numpy as jnp

from jaxkern._core.checks import FLOAT_DTYPES

Custom = Mapping[type, Callable[..., Any]]

_NORM = re.compile(r"(?i:norm)(?![a-z])|Normali[sz]ation")
_HAS_NO_OP = re.compile(r"(Batch|Spectral|Weight)_?(Re)?norm", re.IGNORECASE)
_ORIGINAL = "_jaxkern_original"


def kernel_takes(eps: Any, *arrays: Any) -> bool:
    """Whether `eps` is a static number that the norms accept, and each array a real float."""
    return (
        isinstance(eps, numbers.Real)
        and 0 <= float(eps) < math.inf
        and all(jnp.result_type(array) in FLOAT_DTYPES for array in arrays if array is not None)
    )


def check_custom(custom: Custom | None, base: type) -> Custom:
    """`base` is the class of the framework's modules."""
    if not isinstance(custom, Mapping | None):
        raise TypeError(f"swap_norms: custom must map classes to functions, got {custom!r}")
    for cls, function in (custom or {}).items():
        if not (isinstance(cls, type) and issubclass(cls, base)):
            raise TypeError(
                f"swap_norms: a key of custom must be a subclass of {_name(base)}, got {cls!r}"
            )
        if not callable(function) or isinstance(function, type):
            raise TypeError(
                f"swap_norms: custom[{cls.__name__}] must be a function of the layer and its "
                f"arguments, got {function!r}"
            )
    return dict(custom or {})


def subclass(cls: type, members: Mapping[str, Any], **options: Any) -> type:
    """It keeps the name of `cls`, from which Linen makes the names of parameters."""
    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    metaclass: Any = type(cls)
    return metaclass(cls.__name__, (cls,), {**names, _ORIGINAL: cls, **members}, **options)


def original_class(module: Any) -> type:
    """A module's class, or what that was before `subclass`."""
    return vars(type(module)).get(_ORIGINAL, type(module))


# Two swaps give one class, so that their trees have one structure and `jit` traces them once.
@functools.cache
def _subclass_calling(cls: type, function: Callable[..., Any], **options: Any) -> type:
    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        return function(self, *args, **kwargs)

    return subclass(cls, {"__call__": __call__}, **options)


def replacement(
    module: Any, layers: Mapping[type, type], custom: Custom, **options: Any
) -> type | None:
    """The class that a module should have, which it may have already. None if it is left alone.

    `options` are the keywords of a new class.
    """
    original = original_class(module)
    if original in custom:
        return _subclass_calling(original, custom[original], **options)
    is_swapped = original is not type(module) or original in layers.values()
    return type(module) if is_swapped else layers.get(original)


def become(layer: Any, cls: type) -> None:
    """Changes a layer's class, and so keeps its parameters and whatever was attached to it."""
    object.__setattr__(layer, "__class__", cls)


class Tally:
    """The modules that a swap meets. Many models have a norm class of their own, and would seem to
    be on the kernels.
    """

    def __init__(self) -> None:
        self._swapped: set[tuple[Any, ...]] = set()
        self._left: dict[tuple[Any, ...], type] = {}
        self._has_modules = False

    def add(self, path: Iterable[Any], module: Any, is_swapped: bool) -> None:
        self._has_modules = True
        if is_swapped:
            self._swapped.add(tuple(path))
        elif _looks_like_a_norm(type(module)):
            self._left[tuple(path)] = type(module)

    def warn(self, model: Any, stacklevel: int, if_no_norm: bool = True) -> None:
        # A module around a norm, such as a `PreNorm`, leaves the work to that norm.
        norms = (*self._swapped, *self._left)
        around = {path[:length] for path in norms for length in range(len(path))}
        left = collections.Counter(cls for path, cls in self._left.items() if path not in around)
        name = f"the class {model.__name__}" if isinstance(model, type) else type(model).__name__
        found = f"swapped {len(self._swapped)} of {len(self._swapped) + left.total()} norms"
        message = f"swap_norms {found if self._swapped else 'found no norm to swap'} in {name}"
        if left:
            message += ", and left " + ", ".join(f"{n} of {_name(cls)}" for cls, n in left.items())
        if left or (if_no_norm and not self._swapped):
            warnings.warn(f"{message}. {self._advice(left)}", stacklevel=stacklevel + 1)

    def _advice(self, left: Iterable[type]) -> str:
        if not self._has_modules:
            return (
                "Pass the model itself, not its class or its state, to the swap_norms of its own "
                "library: jaxkern.nnx, jaxkern.linen or jaxkern.equinox"
            )
        example = next((cls.__name__ for cls in left), "TheirNorm")
        return (
            "To swap a class of the model's own, say what it computes: "
            f"custom={{{example}: lambda layer, x: jaxkern.rms_norm(x, ...)}}"
        )


def _looks_like_a_norm(cls: type) -> bool:
    names = " ".join(base.__name__ for base in cls.__mro__)
    return bool(_NORM.search(names)) and not _HAS_NO_OP.search(names)


def _name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"
