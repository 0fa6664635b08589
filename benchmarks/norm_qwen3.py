"""The gradient of a model of Qwen3-0.6B's shape, on jaxkern's ops and in plain JAX."""

import collections
import functools
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxkern as jk
from benchmarks import baselines, norm_rope, plain_losses
from benchmarks.table import Table
from benchmarks.timing import call_timer, in_threads, on_gpu, peak_bytes, random


class Config(NamedTuple):
    layers: int = 28
    width: int = 1024
    heads: int = 16
    key_heads: int = 8
    head_width: int = 128
    mlp_width: int = 3072
    vocabulary: int = 151_936
    batch: int = 4
    tokens: int = 2048


CPU_CONFIG = Config(2, 256, 4, 2, 128, 768, vocabulary=4096, batch=2, tokens=256)


class Ops(NamedTuple):
    rms_norm: Callable[..., jax.Array]
    add_rms_norm: Callable[..., tuple[jax.Array, jax.Array]]
    rms_norm_rope: Callable[..., jax.Array]
    linear_cross_entropy: Callable[..., jax.Array]


def _recomputing(function: Callable[..., Any]) -> Callable[..., Any]:
    """Its backward pass reads 16-bit inputs and statistics, and not f32 arrays."""
    policy = jax.checkpoint_policies.save_only_these_names(baselines.SAVED)
    return jax.checkpoint(function, policy=policy, prevent_cse=False)


def _plain(rotate: Callable[..., jax.Array], cross_entropy: Callable[..., jax.Array]) -> Ops:
    rope = functools.partial(norm_rope.plain, rotate)
    return Ops(baselines.rms_norm, baselines.add_rms_norm, rope, plain_losses.whole(cross_entropy))


# The plain losses ignore no label either.
_LINEAR_CROSS_ENTROPY = functools.partial(jk.linear_cross_entropy, ignore_index=None)
_TUNED = _plain(norm_rope.by_reversal, plain_losses.tuned_cross_entropy)
OPS = {
    "jaxkern": Ops(jk.rms_norm, jk.add_rms_norm, jk.rms_norm_rope, _LINEAR_CROSS_ENTROPY),
    "usual JAX": _plain(norm_rope.by_halves, plain_losses.cross_entropy),
    "tuned JAX": Ops(*map(_recomputing, _TUNED[:3]), _TUNED.linear_cross_entropy),
}


def _is_product(primitive: Any, *_: Any, **__: Any) -> bool:
    """Matrix products and cuDNN's attention."""
    return primitive.name.startswith("dot_")


# What the backward pass keeps of a layer. It computes the rest again.
CHECKPOINTS: dict[str, Callable[..., Any]] = {
    "everything": lambda layer: layer,
    "products": functools.partial(jax.checkpoint, policy=_is_product),
    "inputs": jax.checkpoint,
}


class Program(NamedTuple):
    ops: str
    keeps: str = "everything"


PROGRAMS = [
    Program("usual JAX"),
    *(Program(ops, keeps) for keeps in CHECKPOINTS for ops in ("tuned JAX", "jaxkern")),
]

# Both sides are about 4% faster with one cuBLAS call for each matrix product.
_GPU_OPTIONS = {"xla_gpu_dot_merger_threshold_mb": 0, "xla_gpu_enable_triton_gemm": False}


def weight_shapes(config: Config) -> dict[str, Any]:
    width, head, mlp = config.width, config.head_width, config.mlp_width
    layer = {
        "attention_norm": (width,),
        "query": (width, config.heads * head),
        "key": (width, config.key_heads * head),
        "value": (width, config.key_heads * head),
        "query_norm": (head,),
        "key_norm": (head,),
        "out": (config.heads * head, width),
        "mlp_norm": (width,),
        "gate": (width, mlp),
        "up": (width, mlp),
        "down": (mlp, width),
    }
    shapes = {"embedding": (config.vocabulary, width), "norm": (width,)}
    shapes["layers"] = [layer] * config.layers
    as_type = functools.partial(jax.ShapeDtypeStruct, dtype=jnp.bfloat16)
    return jax.tree.map(as_type, shapes, is_leaf=lambda node: isinstance(node, tuple))


def random_weights(config: Config) -> dict[str, Any]:
    def draw(leaf: jax.ShapeDtypeStruct) -> jax.Array:
        return (leaf.ndim == 1) + 0.02 * random(leaf.shape, leaf.dtype)

    return jax.tree.map(draw, weight_shapes(config))


def loss(config: Config, program: Program, weights: dict[str, Any], tokens: jax.Array) -> jax.Array:
    """Of predicting each of `tokens` but the first. The embedding is the output layer too."""
    ops = OPS[program.ops]
    frequencies = 1e6 ** -np.linspace(0, 1, config.head_width // 2, endpoint=False, dtype="float32")
    angles = jnp.arange(tokens.shape[1] - 1)[:, None, None] * frequencies
    # The barrier keeps XLA from computing these again in every fusion that reads them.
    cos, sin = jax.lax.optimization_barrier((jnp.cos(angles), jnp.sin(angles)))

    def block(x: jax.Array, stream: jax.Array, layer: dict[str, Any], next_norm: jax.Array) -> Any:
        query, key, value = (
            (x @ layer[name]).reshape(*x.shape[:2], -1, config.head_width)
            for name in ("query", "key", "value")
        )
        attended = jax.nn.dot_product_attention(
            ops.rms_norm_rope(query, layer["query_norm"], cos, sin),
            ops.rms_norm_rope(key, layer["key_norm"], cos, sin),
            value,
            is_causal=True,
            implementation="cudnn" if on_gpu() else "xla",
        )
        x = attended.reshape(*x.shape[:2], -1) @ layer["out"]
        x, stream = ops.add_rms_norm(x, stream, layer["mlp_norm"])
        x = (jax.nn.silu(x @ layer["gate"]) * (x @ layer["up"])) @ layer["down"]
        return ops.add_rms_norm(x, stream, next_norm)

    # Under jit, the block is traced once for all the layers.
    apply = jax.jit(CHECKPOINTS[program.keeps](block), inline=True)
    norms = [*(layer["attention_norm"] for layer in weights["layers"]), weights["norm"]]
    stream = weights["embedding"][tokens[:, :-1]]
    x = ops.rms_norm(stream, norms[0])
    for layer, next_norm in zip(weights["layers"], norms[1:], strict=True):
        x, stream = apply(x, stream, layer, next_norm)
    hidden, labels = x.reshape(-1, config.width), tokens[:, 1:].ravel()
    return ops.linear_cross_entropy(hidden, weights["embedding"].T, labels).mean()


def compile_gradient(config: Config, program: Program) -> Any:
    tokens = jax.ShapeDtypeStruct((config.batch, config.tokens + 1), jnp.int32)
    gradient = jax.value_and_grad(functools.partial(loss, config, program))
    lowered = jax.jit(gradient).lower(weight_shapes(config), tokens)
    return lowered.compile(_GPU_OPTIONS if on_gpu() else None)


# The first pattern that a GPU kernel's name matches says what it is.
_KINDS = {
    "attention": r"cudnn|fmha|sdpa",
    "matrix products": r"gemm|nvjet|cutlass|xmma|cublas",
    "rms_norm_rope": r"NormaliseAndRotate|DifferentiateHeads",
    "other norms": r"Normalise|DifferentiateRows",
    "sums of the norms' partial gradients": r"AddParts",
    "cross-entropy": r"CrossEntropy",
    "XLA's fusions and copies": r"",
}


def kernel_times(compiled: Any, *args: Any) -> collections.Counter[str]:
    """The milliseconds that each GPU kernel takes in one call."""
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            jax.block_until_ready(compiled(*args))
        (trace,) = Path(folder).rglob("*.xplane.pb")
        plane = jax.profiler.ProfileData.from_file(str(trace)).find_plane_with_name("/device:GPU:0")
        times: collections.Counter[str] = collections.Counter()
        for line in plane.lines:
            for event in line.events if line.name.startswith("Stream") else ():
                times[event.name] += event.duration_ns / 1e6
    return times


def arguments(config: Config) -> tuple[dict[str, Any], jax.Array]:
    shape = config.batch, config.tokens + 1
    tokens = np.random.default_rng(0).integers(config.vocabulary, size=shape, dtype="int32")
    return random_weights(config), jnp.asarray(tokens)


def compare(config: Config, compiled: dict[Program, Any], *args: Any, turns: int = 9) -> None:
    """The GPU never rests, so it runs at the clock that its power limit allows, as in training."""
    calls, timers = 4, [call_timer(each, *args) for each in compiled.values()]
    _, *seconds = ([timer(calls) / calls for timer in timers] for _ in range(1 + turns))
    times = dict(zip(compiled, np.median(seconds, 0), strict=True))
    table = Table(
        f"The loss and its gradient, {config}",
        *("program", "keeps", "loss", "ms", "peak GB"),
        *("jaxkern's speed-up", "jaxkern's share of the memory"),
    )
    for program, each in compiled.items():
        ours, peak = program._replace(ops="jaxkern"), peak_bytes(each)
        ratios = times[program] / times[ours], peak_bytes(compiled[ours]) / peak
        figures = f"{each(*args)[0]:.3f}", 1e3 * times[program], peak / 1e9
        table.row(*program, *figures, *(f"{ratio:.3f}" for ratio in ratios))


def profile(compiled: dict[Program, Any], *args: Any) -> None:
    sides = "jaxkern", "tuned JAX"
    totals = {kind: dict.fromkeys(sides, 0.0) for kind in _KINDS}
    for side in sides:
        for kernel, time in kernel_times(compiled[Program(side)], *args).items():
            totals[next(kind for kind in _KINDS if re.search(_KINDS[kind], kernel))][side] += time
    table = Table("The kernels of one call, ms", "kernels", *sides)
    for kind, of_each in totals.items():
        table.row(kind, *of_each.values())


def main() -> None:
    config = Config() if on_gpu() else CPU_CONFIG
    programs = in_threads(functools.partial(compile_gradient, config), PROGRAMS)
    compiled, args = dict(zip(PROGRAMS, programs, strict=True)), arguments(config)
    compare(config, compiled, *args)
    if on_gpu():
        profile(compiled, *args)
