"""Stable Diffusion's VAE decoder with random weights, on plain JAX's group norm and on ours."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jaxkern as jk
from benchmarks import plain_group_norms
from benchmarks.group_norms import NORMS, Norm
from benchmarks.table import Table
from benchmarks.timing import call_timer, in_threads, on_gpu, peak_bytes, random, slopes


class Config(NamedTuple):
    batch: int = 1
    latent_side: int = 64
    widths: tuple[int, ...] = (512, 512, 256, 128)
    blocks: int = 3  # at each width


class Decoder(NamedTuple):
    config: Config
    norm: Norm
    parameter: Callable[..., jax.Array]  # gives the next one, of the shape that it is told

    def convolve(self, x: jax.Array, width: int, side: int = 3) -> jax.Array:
        kernel = self.parameter(side, side, x.shape[-1], width)
        layout = "NHWC", "HWIO", "NHWC"
        y = jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=layout)
        return y + self.parameter(width)

    def activate(self, x: jax.Array) -> jax.Array:
        return self.norm(x, self.parameter(x.shape[-1]), self.parameter(x.shape[-1]), -1)

    def block(self, x: jax.Array, width: int) -> jax.Array:
        y = self.convolve(self.activate(self.convolve(self.activate(x), width)), width)
        return y + (x if x.shape[-1] == width else self.convolve(x, width, 1))

    def attend(self, x: jax.Array) -> jax.Array:
        """Its norm has no SiLU. It is one of 30, and is plain JAX in every decoder."""
        width = x.shape[-1]
        affine = self.parameter(width), self.parameter(width)
        y = jk.reference.group_norm(x, *affine, num_groups=plain_group_norms.GROUPS)
        qkv = self.convolve(y, 3 * width, 1).reshape(len(x), -1, 3, 1, width)
        attended = jax.nn.dot_product_attention(*jnp.unstack(qkv, axis=2))
        return x + self.convolve(attended.reshape(x.shape), width, 1)

    def __call__(self, latents: jax.Array) -> jax.Array:
        widths = self.config.widths
        x = self.convolve(latents, widths[0])
        x = self.block(self.attend(self.block(x, widths[0])), widths[0])
        for level, width in enumerate(widths):
            if level:
                x = self.convolve(x.repeat(2, 1).repeat(2, 2), x.shape[-1])
            for _ in range(self.config.blocks):
                x = self.block(x, width)
        return self.convolve(self.activate(x), 3)


def make_arguments(config: Config) -> tuple[list[jax.Array], jax.Array]:
    """The parameters, in the order of their use, and the latents."""
    latents = random((config.batch, config.latent_side, config.latent_side, 4))
    shapes = []

    def record(*shape: int) -> jax.Array:
        shapes.append(shape)
        return jnp.zeros(shape, latents.dtype)

    jax.eval_shape(Decoder(config, NORMS["jaxkern"], record).__call__, latents)
    return [random(shape, seed=1) / math.sqrt(math.prod(shape[:-1])) for shape in shapes], latents


def decode(config: Config, norm: Norm, parameters: Sequence[jax.Array], latents: jax.Array) -> Any:
    unused = iter(parameters)
    return Decoder(config, norm, lambda *_: next(unused))(latents)


def gradient(config: Config, norm: Norm, parameters: Any, latents: jax.Array) -> Any:
    def loss(parameters: Any) -> jax.Array:
        return jnp.square(decode(config, norm, parameters, latents).astype(jnp.float32)).mean()

    return jax.grad(loss)(parameters)


def main(config: Config | None = None) -> None:
    config = config or (Config() if on_gpu() else Config(1, 16, (128, 64, 32), 1))
    peers = list(NORMS)[1:]
    columns = [*(f"over {name}" for name in peers), "peak MB", *(f"{name} MB" for name in peers)]
    title = f"Stable Diffusion's VAE decoder, bf16, batch {config.batch}, widths {config.widths}"
    table = Table(title, "step", "image side", "ms", *columns)
    # It was trained on images of half the side. At the full side, XLA also takes minutes to
    # tune the convolutions of the gradient.
    for step, side in ((decode, config.latent_side), (gradient, config.latent_side // 2)):
        arguments = make_arguments(config._replace(latent_side=side))
        first, *rest = (
            jax.jit(functools.partial(step, config, norm)).lower(*arguments)
            for norm in NORMS.values()
        )
        # XLA tunes the convolutions for the first program, and the others reuse what it chose.
        programs = [first.compile(), *in_threads(jax.stages.Lowered.compile, rest)]
        ours, *others = slopes(*(call_timer(program, *arguments) for program in programs))
        peaks = (peak_bytes(program) / 1e6 for program in programs)
        labels = step.__name__, str(side * 2 ** (len(config.widths) - 1))
        table.row(*labels, ours / 1e3, *(time / ours for time in others), *peaks)
