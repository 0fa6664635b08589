"""The norms' forward pass against XLA and a device copy: `python -m benchmarks.norms`."""

import functools
from collections.abc import Callable
from typing import Any

import jax

import jaxkern as jk
from benchmarks import baselines
from benchmarks.timing import Table, back_to_back, copy_rate, large_size, on_gpu, per_step, random

NORMS = ("rms_norm", "layer_norm", "add_rms_norm", "add_layer_norm")
WIDTHS = (128, 768, 4096, 4099, 16384, 65536, 262144)


def shapes() -> list[tuple[int, ...]]:
    """Each is normalised along axis 1."""
    images = large_size() // (256 * 64 * 64)
    return [*((large_size() // width, width) for width in WIDTHS), (images, 256, 64, 64)]


def arguments(name: str, shape: tuple[int, ...]) -> tuple[list[jax.Array], list[jax.Array]]:
    """The arrays and the parameters."""
    arrays = [random(shape, seed=seed) for seed in range(2 if "add" in name else 1)]
    return arrays, [random(shape[1:2], seed=seed) for seed in range(2 if "layer" in name else 1)]


def large() -> None:
    rate = copy_rate()
    title = f"Forward, {large_size()} bf16 elements; a copy moves {rate / 1e3:.0f} GB/s"
    table = Table(title, "op", "shape", "µs", "XLA µs", "speed-up", "% of copy")
    for name in NORMS:
        for shape in shapes():
            arrays, parameters = arguments(name, shape)
            ours, xla = (
                back_to_back(functools.partial(getattr(module, name), axis=1), *arrays, *parameters)
                for module in (jk, baselines)
            )
            moved = 2 * sum(array.nbytes for array in arrays)
            table.row(name, str(list(shape)), ours, xla, xla / ours, 100 * moved / ours / rate)


def _chained(norm: Callable[..., Any]) -> Callable[..., Any]:
    return lambda carry, *parameters: norm(*carry, *parameters)


def decoding() -> None:
    table = Table("Rows of 4096 bf16, a step of a loop", "op", "rows", "µs", "XLA µs", "speed-up")
    unroll = 32 if on_gpu() else 4
    for name in ("add_rms_norm", "add_layer_norm"):
        for rows in (1, 32, 256):
            arrays, parameters = arguments(name, (rows, 4096))
            ours, xla = (
                per_step(_chained(getattr(module, name)), tuple(arrays), *parameters, unroll=unroll)
                for module in (jk, baselines)
            )
            table.row(name, str(rows), ours, xla, xla / ours)


if __name__ == "__main__":
    decoding()
    large()
