"""Kinds of row that take the sampler down its different paths."""

import numpy as np

ROWS = {
    "normal": lambda rng, size: rng.normal(0, 3, size),
    "peaked": lambda rng, size: rng.normal(0, 1, size) + 25 * (np.arange(size) == size // 3),
    "flat": lambda rng, size: rng.normal(0, 0.01, size),
    "equal": lambda rng, size: np.full(size, -7.0),
    "nearly equal": lambda rng, size: 1 + rng.integers(0, 3, size) * 2.0**-23,
    "spike": lambda rng, size: 4.0 * (np.arange(size) == size // 3),
    "ties": lambda rng, size: np.round(rng.normal(0, 1, size)),  # -0 and 0 among them
    "sorted": lambda rng, size: np.linspace(-30, 10, size),
    # On a GPU, the count that places top-p's window wraps round after 177, and stops at 11,000.
    "two levels": lambda rng, size: rng.normal(0, 3, size) - 177 * (np.arange(size) > size // 2),
    "far from zero": lambda rng, size: rng.normal(12_000, 3, size),
}
