"""What a comparison should find, in float64 and Python's integers."""

import jax.numpy as jnp
import numpy as np

import jaxkern as jk
from support.helpers import f64

RTOL, ATOL = 0.125, 0.25  # with the values of `coarse`, every step is exact in f32


def coarse(rng, shape, dtype="float32", specials=0.0):
    """Few distinct values, so many errors tie. A share of the floats is infinite or NaN."""
    dtype = jnp.dtype(dtype)
    values = rng.integers(0 if dtype.kind in "ub" else -40, 2 if dtype.kind == "b" else 41, shape)
    if dtype.kind in "iub":
        return np.asarray(values, dtype)
    special = rng.choice([np.inf, -np.inf, np.nan], shape)
    return np.asarray(np.where(rng.random(shape) < specials, special, values / 4)).astype(dtype)


def expected(a, b, rtol=RTOL, atol=ATOL, equal_nan=False):
    a, b = np.broadcast_arrays(a, b)
    if a.size == 0:
        return jk.Comparison(0, 0, 0, (0,) * a.ndim)
    with np.errstate(all="ignore"):
        if a.dtype.kind in "iub" and b.dtype.kind in "iub":
            wide = object if 8 in (a.itemsize, b.itemsize) else np.int64
            error = excess = f64(np.abs(a.astype(wide) - b.astype(wide)))
            close, finite, b = error == 0, True, f64(b)
        else:
            a, b = f64(a), f64(b)
            close, finite = np.isclose(a, b, rtol, atol, equal_nan), np.isfinite(a) & np.isfinite(b)
            error = np.where(~finite & close, 0, np.abs(a - b))
            excess = error - (atol + rtol * np.abs(b))
            excess = np.where(finite, excess, np.where(close, -np.inf, np.inf))
        relative = np.where(finite & (error > 0), error / np.abs(b), error)
    worst = np.unravel_index(np.argmax(excess), a.shape)
    return jk.Comparison(np.sum(~close), error.max(), relative.max(), worst)


def assert_finds(found, wanted):
    assert type(found) is jk.Comparison
    assert (found.mismatches.dtype, found.worst_index.dtype) == (np.uint32, np.uint32)
    assert found.mismatches.tolist() == wanted.mismatches
    assert found.worst_index.tolist() == list(wanted.worst_index)
    rounding = np.finfo(found.max_abs_error.dtype).eps
    np.testing.assert_allclose(f64(found.max_abs_error), wanted.max_abs_error, rtol=rounding / 2)
    np.testing.assert_allclose(f64(found.max_rel_error), wanted.max_rel_error, rtol=3 * rounding)
