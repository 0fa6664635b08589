"""Checks `rtol` and `atol`, and says when f32 can stand in for a number that comes as f64."""

import math
import sys
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._core import checks

Tolerance = jax.Array | float

_F32_MAX = float(np.finfo(np.float32).max)
_F32_SMALLEST_NORMAL = float(np.finfo(np.float32).smallest_normal)
_NEGLIGIBLE_SHARE = 1 / 16  # of a tolerance


def check_tolerance(op: str, name: str, value: Any) -> Tolerance:
    """A number on the host becomes a Python float, which JAX has had no chance to narrow."""
    if isinstance(value, np.ndarray | np.generic) and value.shape == ():
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, int | float):
        array = checks.real_array(op, name, value)
        checks.shape(op, name, array, ())
        if isinstance(array, jax.core.Tracer):
            return array
        if isinstance(value, jax.Array):
            return float(value) if value.dtype == jnp.float64 else value
        value = float(value)
    if not value >= 0:
        raise ValueError(f"{op}: {name} must be at least 0, got {value}")
    return float(min(value, sys.float_info.max) if isinstance(value, int) else value)


class Tolerances(NamedTuple):
    """Each is a Python float, or a JAX array whose value may not be known."""

    rtol: Tolerance
    atol: Tolerance

    @classmethod
    def check(cls, op: str, rtol: Any, atol: Any) -> "Tolerances":
        return cls(check_tolerance(op, "rtol", rtol), check_tolerance(op, "atol", atol))

    def _known_bound(self, size: float) -> float:
        """`atol + rtol * size`, of the tolerances that are known and finite."""
        rtol, atol = (x if isinstance(x, float) and math.isfinite(x) else 0.0 for x in self)
        return atol + rtol * size

    def overflow_f32(self) -> bool:
        """Whether the bound can become infinite in f32, and so let an infinite error pass."""
        return self._known_bound(_F32_MAX) > _F32_MAX

    def allow_rounding(self, number: float) -> bool:
        """Whether a Python number may be compared as the nearest f32, which is much faster."""
        if number == 0 or not math.isfinite(number):
            return True
        if not _F32_SMALLEST_NORMAL <= abs(number) <= _F32_MAX:
            return False
        if isinstance(number, float):
            return True  # as in NumPy and JAX, 0.1 beside an f32 array means the f32 0.1
        error = abs(int(np.float32(float(number))) - number)
        return error <= _NEGLIGIBLE_SHARE * self._known_bound(abs(number))

    def as_arrays(self, dtype: type[np.floating[Any]]) -> list[Any]:
        """A finite tolerance that `dtype` cannot hold becomes its largest number."""
        largest = _F32_MAX if dtype is np.float32 else sys.float_info.max

        def convert(x: Tolerance) -> Any:
            if isinstance(x, float):
                return dtype(min(x, largest) if math.isfinite(x) else x)
            if x.dtype == jnp.float64 and dtype is np.float32:
                x = jnp.where(jnp.isinf(x), x, jnp.minimum(x, largest))
            return x.astype(dtype)

        return [convert(x) for x in self]
