"""What the native handlers take and give."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxkern._core import Core

MAX_RANK = 8
PAIRS_PER_LAUNCH = 360  # as many as fit in a CUDA kernel's parameters
DTYPES = frozenset(
    map(
        jnp.dtype,
        ["bool", "float16", "bfloat16", "float32", "float64"]
        + [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)],
    )
)

MOST_TILES = 4096  # more than the CUDA kernel ever launches for one table
_TILE_SIZE = 8192  # the fewest elements for which a tile gets room of its own
_SUMMARY_BYTES = 40


def digits(numbers: Sequence[int]) -> str:
    """Ranks or field numbers, as one attribute."""
    return "".join(map(str, numbers))


def attributes(ranks: Sequence[int], equal_nan: bool, partials_rank: int = 0) -> dict[str, Any]:
    """Of `allclose` and `compare`. Only a call on a mesh has axes of partials."""
    return {"ranks": digits(ranks), "partials_rank": partials_rank, "equal_nan": equal_nan}


def compare_results(ranks: Sequence[int], real: DTypeLike) -> list[Core]:
    """The fields of a `Summary`, each with those of all the pairs end to end."""
    counts, errors = Core((len(ranks),), jnp.uint32), Core((len(ranks),), real)
    indices = Core((sum(ranks) or 1,), jnp.uint32)  # an empty operand would rule out a kernel
    return [counts, errors, errors, indices, errors]


def unstack_results(ranks: Sequence[int], fields: Sequence[int], real: DTypeLike) -> list[Core]:
    """For each pair in turn, those fields of its `Comparison` whose numbers are given."""
    count, error = Core((), jnp.uint32), Core((), real)
    return [(count, error, error, Core((n,), jnp.uint32))[field] for n in ranks for field in fields]


def workspace(size: int, pairs: int, most_tiles: int = MOST_TILES) -> Core:
    """Room for the summaries of the tiles of `size` elements."""
    tiles = jax.core.min_dim(size // _TILE_SIZE, most_tiles) + 1
    return Core((tiles + pairs, _SUMMARY_BYTES), jnp.uint8)
