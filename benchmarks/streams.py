"""The ops that only move or compare bytes, against XLA: `python -m benchmarks.streams`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxkern as jk
from benchmarks import baselines
from benchmarks.timing import (
    Table,
    back_to_back,
    copy_rate,
    large_size,
    loop_timer,
    on_gpu,
    per_step,
    random,
)


def _allclose_in_a_loop(allclose: Callable[..., jax.Array], a: jax.Array, b: jax.Array) -> float:
    return loop_timer(lambda _, *args: (None, allclose(*args)), None, a, b, unroll=8)(None, a, b)


def main() -> None:
    rate = copy_rate()
    title = f"bf16; a copy moves {rate / 1e3:.0f} GB/s"
    table = Table(title, "op", "µs", "XLA µs", "speed-up", "% of copy")

    def compare(name: str, moved: int, time: Callable[[Any], float], ours: Any, xla: Any) -> None:
        our_time, xla_time = time(ours), time(xla)
        share = 100 * moved / our_time / rate if moved else ""
        table.row(name, our_time, xla_time, xla_time / our_time, share)

    a, b = (random((large_size(),), seed=seed) for seed in range(2))
    same = jnp.copy(a)
    compare("residual_add", 3 * a.nbytes, lambda f: back_to_back(f, a, b), jk.residual_add, jnp.add)
    ops = jk.allclose, jnp.allclose
    compare("allclose, equal", 2 * a.nbytes, lambda f: back_to_back(f, a, same), *ops)
    compare("allclose, different", 0, lambda f: _allclose_in_a_loop(f, a, b), *ops)

    tokens, rows = (8192, 1024) if on_gpu() else (512, 128)
    hidden, embeddings = random((8, tokens, 4096)), random((8, rows, 4096), seed=1)
    mask = jnp.zeros((8, tokens), bool).at[:, 100 : 100 + rows].set(True)
    flat = embeddings.reshape(-1, 4096)
    compare(
        "splice",
        2 * embeddings.nbytes,
        lambda f: per_step(f, hidden, embeddings, jnp.int32(100), unroll=8),
        jk.splice,
        baselines.splice,
    )
    compare(
        "merge_embeddings",
        2 * embeddings.nbytes,
        lambda f: per_step(f, hidden, flat, mask, unroll=8 if on_gpu() else 1),
        jk.merge_embeddings,
        baselines.merge_embeddings,
    )

    logits = random((large_size() // 151_936, 151_936))
    words = np.random.default_rng(0).integers(-(2**31), 2**31, (len(logits), 4748), np.int32)
    bitmask = jnp.asarray(words)
    compare(
        "apply_token_bitmask",
        2 * logits.nbytes + bitmask.nbytes,
        lambda f: back_to_back(f, logits, bitmask),
        jk.apply_token_bitmask,
        jk.reference.apply_token_bitmask,
    )


if __name__ == "__main__":
    main()
