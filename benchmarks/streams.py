"""The add, the splice, the merge and the bitmask, against XLA and a device copy."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxkern as jk
from benchmarks import baselines
from benchmarks.table import Table
from benchmarks.timing import (
    Timer,
    call_timer,
    copy_timer,
    in_threads,
    large_size,
    on_gpu,
    random,
    slopes,
)

Op = Callable[..., jax.Array]


class Case(NamedTuple):
    ours: Op
    plain: dict[str, Op]  # ways to write it in plain JAX, of which the fastest counts
    arguments: tuple[Any, ...]
    moved: int  # the least bytes read and written
    in_place: bool = False

    @property
    def steps(self) -> int:
        """How often a call runs the op. On a GPU, one in-place write would time the dispatch."""
        return 8 if self.in_place and on_gpu() else 1

    def timer(self, op: Op) -> Timer:
        def repeated(first: jax.Array, *rest: Any) -> jax.Array:
            for _ in range(self.steps - 1):  # the barrier keeps XLA from merging the steps
                first, rest = jax.lax.optimization_barrier((op(first, *rest), rest))
            return op(first, *rest)

        jitted = jax.jit(repeated, donate_argnums=(0,) if self.in_place else ())
        compiled = jitted.lower(*self.arguments).compile()
        return call_timer(compiled, *self.arguments, donate=self.in_place)


def cases() -> list[Case]:
    a, b = (random((large_size(),), seed=seed) for seed in range(2))

    tokens, rows = (8192, 1024) if on_gpu() else (512, 128)
    hidden, embeddings = random((8, tokens, 4096)), random((8, rows, 4096), seed=1)
    mask = jnp.zeros((8, tokens), bool).at[:, 100 : 100 + rows].set(True)
    spliced = hidden, embeddings, jnp.int32(100)
    merged = hidden, embeddings.reshape(-1, 4096), mask

    logits = random((large_size() // 151_936, 151_936))
    words = np.random.default_rng(0).integers(-(2**31), 2**31, (len(logits), 4748), np.int32)
    masked, masking = (logits, jnp.asarray(words)), 2 * logits.nbytes + words.nbytes
    written = 2 * embeddings.nbytes
    return [
        Case(jk.residual_add, {"add": jnp.add}, (a, b), 3 * a.nbytes),
        Case(jk.splice, {"dynamic_update_slice": baselines.splice}, spliced, written, True),
        Case(jk.merge_embeddings, baselines.MERGES, merged, written, True),
        Case(jk.apply_token_bitmask, {"where": jk.reference.apply_token_bitmask}, masked, masking),
    ]


def main() -> None:
    every = cases()
    timers = in_threads(lambda c: in_threads(c.timer, (c.ours, *c.plain.values())), every)
    copy, copied = copy_timer()
    columns = "op", "µs", "XLA µs", "speed-up", "% of copy", "the fastest plain JAX"
    table = Table("bf16, each op timed in turns with XLA's and a copy", *columns)
    found = {}
    for case, of_case in zip(every, timers, strict=True):
        *calls, copying = slopes(*of_case, copy, repeats=11)
        ours, *others = (time / case.steps for time in calls)
        plain = dict(zip(case.plain, others, strict=True))
        best = min(plain, key=plain.__getitem__)
        share = 100 * (case.moved / ours) / (copied / copying)
        table.row(case.ours.__name__, ours, plain[best], plain[best] / ours, share, best)
        found[case.ours] = ours, plain

    ours, plain = found[jk.merge_embeddings]
    table = Table("Each way to write the merge", "plain JAX", "XLA µs", "jaxkern's speed-up")
    for name, time in plain.items():
        table.row(name, time, time / ours)
