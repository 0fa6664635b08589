"""Token scores and cross-entropy, against XLA, Liger and a device copy."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxkern as jk
from benchmarks import plain_losses as plain
from benchmarks.table import Table
from benchmarks.timing import Timer, call_timer, copy_rate, in_threads, on_gpu, slopes, torch_timer

LAYERS = [(8192, 1024, 151_936), (8192, 2304, 256_000), (16_384, 4096, 128_256)]
"""Tokens, width and vocabulary, as of Qwen3-0.6B, Gemma 2 2B and Llama 3 8B."""
CPU_LAYER = (4096, 64, 2000)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _normal(shape: tuple[int, ...], deviation: float) -> jax.Array:
    key = jax.random.key(len(shape) + shape[0], impl="rbg")
    return (deviation * jax.random.normal(key, shape)).astype(jnp.bfloat16)


def _labels(tokens: int, vocabulary: int, ignored: float = 0.0) -> jax.Array:
    rng = np.random.default_rng(0)
    labels = rng.integers(0, vocabulary, tokens, np.int32)
    return jnp.asarray(np.where(rng.random(tokens) < ignored, -100, labels))


def _with_gradient(function: Callable[..., Any], argnums: Any = 0) -> Callable[..., Any]:
    """The value and the gradient of the mean of all that `function` returns."""

    def mean(*args: jax.Array) -> jax.Array:
        return sum(result.mean() for result in jax.tree.leaves(function(*args)))

    return jax.value_and_grad(mean, argnums)


def _compile(functions: list[Callable[..., Any]], *args: jax.Array) -> list[Any]:
    return in_threads(lambda function: jax.jit(function).lower(*args).compile(), functions)


def _scratch_gigabytes(compiled: Any) -> float:
    return compiled.memory_analysis().temp_size_in_bytes / 1e9


def _liger_timer(name: str, labels: jax.Array, *arrays: jax.Array) -> Timer | None:
    """Its value and gradient, through autograd."""
    if not (on_gpu() and importlib.util.find_spec("liger_kernel")):
        return None
    import torch
    from liger_kernel.transformers import functional

    ids, *leaves = (torch.from_dlpack(jnp.copy(a).block_until_ready()) for a in (labels, *arrays))
    ids, leaves = ids.long(), [leaf.requires_grad_() for leaf in leaves]
    return torch_timer(lambda: torch.autograd.grad(getattr(functional, name)(*leaves, ids), leaves))


def of_logits() -> None:
    tokens, vocabulary = (8192, 151_936) if on_gpu() else (64, 151_936)
    args = _normal((tokens, vocabulary), 3.0), _labels(tokens, vocabulary)
    rate = copy_rate()
    table = Table(
        f"Logits bfloat16[{tokens}, {vocabulary}]",
        *("op", "µs", "% of copy", "usual JAX µs", "speed-up", "tuned JAX µs", "over that"),
        *("scratch, GB", "usual JAX's, GB", "Liger µs"),
    )
    for name in ("cross_entropy", "score_tokens"):
        functions = [getattr(jk, name), getattr(plain, name), getattr(plain, f"tuned_{name}")]
        programs = _compile([*functions, *map(_with_gradient, functions)], *args)
        for label, passes, compiled in [
            (name, 1, programs[:3]),
            (f"{name} and its gradient", 3, programs[3:]),
        ]:
            time, usual, tuned = slopes(*(call_timer(c, *args) for c in compiled), repeats=3)
            liger = None
            if passes > 1 and name == "cross_entropy":
                liger = _liger_timer("liger_cross_entropy", args[1], args[0])
            table.row(
                *(label, time, 100 * passes * args[0].nbytes / time / rate),
                *(usual, usual / time, tuned, tuned / time),
                *map(_scratch_gigabytes, compiled[:2]),
                slopes(liger, repeats=1)[0] if liger else "",
            )


def of_hidden_states() -> None:
    table = Table(
        "The value and the gradients of hidden and weight, in bfloat16",
        *("tokens, width, vocabulary", "program", "ms", "scratch, GB", "jaxkern's speed-up"),
    )
    for tokens, width, vocabulary in LAYERS if on_gpu() else [CPU_LAYER]:
        hidden, weight = _normal((tokens, width), 1.0), _normal((width, vocabulary), 3 / width**0.5)
        args = hidden, weight, _labels(tokens, vocabulary)
        functions = {
            "linear_cross_entropy": jk.linear_cross_entropy,
            "usual JAX": plain.whole(plain.cross_entropy),
            "tuned JAX": plain.whole(plain.tuned_cross_entropy),
            "linear_score_tokens": jk.linear_score_tokens,
            "usual JAX in chunks": plain.in_chunks(plain.score_tokens),
            "tuned JAX in chunks": plain.in_chunks(plain.tuned_score_tokens),
        }
        gradients = [_with_gradient(function, (0, 1)) for function in functions.values()]
        programs = dict(zip(functions, _compile(gradients, *args), strict=True))
        timers = {name: call_timer(program, *args) for name, program in programs.items()}
        ignoring = "linear_cross_entropy, 75% ignored"
        programs[ignoring] = programs["linear_cross_entropy"]
        timers[ignoring] = call_timer(
            programs[ignoring], *args[:2], _labels(tokens, vocabulary, 0.75)
        )
        times = dict(zip(timers, slopes(*timers.values(), repeats=3), strict=True))
        if liger := _liger_timer("liger_fused_linear_cross_entropy", args[2], hidden, weight.T):
            (times["Liger"],) = slopes(liger, repeats=1)
        for name, time in times.items():
            ours = "linear_score_tokens" if "chunks" in name else "linear_cross_entropy"
            table.row(
                f"{tokens}, {width}, {vocabulary}",
                name,
                time / 1000,
                _scratch_gigabytes(programs[name]) if name in programs else "",
                "" if name.startswith("linear") else time / times[ours],
            )
