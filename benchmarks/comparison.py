"""`allclose` and `compare` against XLA, on arrays and on trees."""

import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxkern as jk
from benchmarks.results import Cell
from benchmarks.table import Table
from benchmarks.timing import (
    call_timer,
    copy_rate,
    large_size,
    loop_timer,
    on_gpu,
    random,
    slopes,
)


def xla_allclose(a: Any, b: Any) -> jax.Array:
    return jnp.stack(jax.tree.leaves(jax.tree.map(jnp.allclose, a, b))).all()


def checkpoint() -> list[jax.Array]:
    """Fifty layers of four bf16 matrices and two f32 vectors: 262 MB on a GPU."""
    width = 512 if on_gpu() else 128
    matrices = [(width, 3 * width), (width, width), (width, 3 * width), (3 * width, width)]
    layer = [*map(random, matrices), *[random((width,), jnp.float32)] * 2]
    return [jnp.copy(leaf) for _ in range(50) for leaf in layer]


def compile_afresh(op: Callable[..., Any], *args: Any) -> tuple[Callable[..., Any], float]:
    """The program, and the median of three times to trace, lower and compile it, in ms."""
    times = []
    for _ in range(3):
        jax.clear_caches()
        start = time.perf_counter()
        compiled = jax.jit(op).lower(*args).compile()
        times.append(1e3 * (time.perf_counter() - start))
    return compiled, statistics.median(times)


def device_time(compiled: Callable[..., Any], *args: Any, calls: int = 7) -> tuple[float, int]:
    """Microseconds for which a call keeps the GPU busy, by the profiler, and its launches."""
    jax.block_until_ready(compiled(*args))
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            for _ in range(calls):
                jax.block_until_ready(compiled(*args))
        (trace,) = Path(folder).rglob("*.xplane.pb")
        plane = jax.profiler.ProfileData.from_file(str(trace)).find_plane_with_name("/device:GPU:0")
        streams = [line for line in plane.lines if line.name.startswith("Stream")]
        spans = sorted((event.start_ns, event.end_ns) for line in streams for event in line.events)

    def busy(of_call: np.ndarray) -> float:
        """Launches overlap, so each counts only from the end of those before it."""
        starts, ends = of_call[:, 0], np.maximum.accumulate(of_call[:, 1])
        return float(np.sum(ends - np.maximum(starts, [starts[0], *ends[:-1]]))) / 1e3

    return statistics.median(map(busy, np.array_split(spans, calls))), len(spans) // calls


def arrays(rate: float) -> None:
    title = f"One pair of arrays; a copy moves {rate / 1e3:.0f} GB/s"
    table = Table(title, "op", "µs", "XLA's allclose µs", "speed-up", "% of copy")
    a, b = (random((large_size(),), seed=seed) for seed in range(2))
    wide = random((large_size() // 2,), jnp.float32)
    for name, op, x, y in [
        ("allclose, equal bf16", jk.allclose, a, jnp.copy(a)),
        ("compare, bf16", jk.compare, a, b),
        ("compare, f32", jk.compare, wide, wide.astype(jnp.bfloat16).astype(jnp.float32)),
        ("compare, bf16 with f32", jk.compare, wide.astype(jnp.bfloat16), wide),
    ]:
        ours, xla = slopes(*(call_timer(jax.jit(f), x, y) for f in (op, jnp.allclose)))
        table.row(name, ours, xla, xla / ours, 100 * (x.nbytes + y.nbytes) / ours / rate)

    def in_a_loop(allclose: Callable[..., jax.Array]) -> float:
        return loop_timer(lambda _, *args: (None, allclose(*args)), None, a, b, unroll=8)(
            None, a, b
        )

    ours, xla = in_a_loop(jk.allclose), in_a_loop(jnp.allclose)
    table.row("allclose, different bf16", ours, xla, xla / ours, "")


def trees(rate: float) -> None:
    a, b = checkpoint(), checkpoint()
    moved = 2 * sum(leaf.nbytes for leaf in a)
    title = f"Two equal trees of {len(a)} leaves, {moved / 1e6:.0f} MB together"
    ops = {"allclose": jk.allclose, "compare": jk.compare, "XLA's allclose": xla_allclose}
    programs, compiling = zip(*(compile_afresh(op, a, b) for op in ops.values()), strict=True)
    # These come first, because the profiler may slow later launches.
    calls = slopes(*(call_timer(program, a, b) for program in programs))
    columns: dict[str, Sequence[Cell]] = {
        "from Python, µs": calls,
        "speed-up from Python": [calls[-1] / call for call in calls],
    }
    if on_gpu():
        busy, launches = zip(*(device_time(program, a, b) for program in programs), strict=True)
        columns = {
            "on the device, µs": busy,
            "speed-up on the device": [busy[-1] / time for time in busy],
            **columns,
            "% of copy": [100 * moved / time / rate for time in busy],
            "launches": [str(count) for count in launches],
        }
    table = Table(title, "op", *columns, "compile, ms")
    for row in zip(ops, *columns.values(), compiling, strict=True):
        table.row(*row)


def main() -> None:
    rate = copy_rate()
    arrays(rate)
    trees(rate)
