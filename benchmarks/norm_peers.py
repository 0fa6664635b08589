"""What the norms are timed against. Each peer gives None for a case that it has no kernel for."""

import functools
import importlib
import importlib.util
import logging
from collections.abc import Callable
from typing import Any

import jax

from benchmarks import baselines
from benchmarks.norm_cases import Case, Prepared, prepare
from benchmarks.timing import Timer, on_gpu, torch_timer

Peer = Callable[[Case], Prepared | None]

# Liger and tokamax keep a whole row in one block's registers, which wider rows overflow.
_WIDEST = 16384
_WIDEST_LIGER_FORWARD = 65536


def xla(case: Case) -> Prepared:
    return prepare(getattr(baselines, case.op), case)


def xla_recomputing(case: Case) -> Prepared:
    """A backward pass given the statistics. By default it is given whole f32 arrays to read."""

    def norm(*arguments: jax.Array, axis: int) -> Any:
        return jax.checkpoint(
            functools.partial(getattr(baselines, case.op), axis=axis),
            policy=jax.checkpoint_policies.save_only_these_names(baselines.SAVED),
            prevent_cse=False,
        )(*arguments)

    return prepare(norm, case)


def tokamax(case: Case) -> Prepared | None:
    from tokamax import layer_norm

    if case.summands == 2 or case.shape[1] > _WIDEST:
        return None

    def norm(x: jax.Array, weight: jax.Array, bias: Any = None, *, axis: int) -> jax.Array:
        return layer_norm(x, weight, bias, axis=axis, subtract_mean=case.centred)

    return prepare(norm, case, donate=True)  # it works in place, and would copy an `x` that lives


def _liger_call(case: Case) -> Callable[[], Any]:
    """Its functions below autograd, whose overhead would hide the kernels."""
    import torch
    from liger_kernel.ops import layer_norm, rms_norm

    arrays = jax.block_until_ready([*case.arguments(), *case.cotangents()])
    x, *parameters, dy = map(torch.from_dlpack, arrays)
    if case.centred:
        forward = functools.partial(layer_norm.layer_norm_forward, x, *parameters, 1e-5)
        _, _, mean, inverse, *_ = forward()
        backward = functools.partial(
            layer_norm.layer_norm_backward, dy, x, *parameters, mean, inverse
        )
    else:
        forward = functools.partial(
            rms_norm.rms_norm_forward, x, *parameters, 1e-6, 0.0, "llama", row_mode=None
        )
        _, _, inverse, block, warps, casting = forward()
        saved = x, *parameters, inverse, 0.0, casting, block, warps
        backward = functools.partial(
            rms_norm.rms_norm_backward, dy, *saved, in_place=False, row_mode=None
        )
    return backward if case.backward else forward


def liger(case: Case) -> Prepared | None:
    widest = _WIDEST if case.backward else _WIDEST_LIGER_FORWARD
    if case.summands == 2 or len(case.shape) > 2 or case.shape[1] > widest:
        return None

    def make_timer() -> Timer:
        return torch_timer(_liger_call(case))

    make_timer()(1)  # Triton compiles on the first call
    return make_timer


XLA_FORWARD: dict[str, Peer] = {"XLA": xla}
XLA_BACKWARD: dict[str, Peer] = {"XLA": xla, "XLA recomputing": xla_recomputing}


def installed() -> dict[str, Peer]:
    """The other libraries that are here, if there is a GPU for them."""
    peers: dict[str, Peer] = {}
    for name, module, peer in (
        ("Liger", "liger_kernel.ops", liger),
        ("tokamax", "tokamax", tokamax),
    ):
        if on_gpu() and importlib.util.find_spec(module.partition(".")[0]):
            importlib.import_module(module)  # before the compiling threads race to
            peers[name] = peer
    # tokamax warns of each shape that it has not tuned.
    logging.getLogger("absl").addFilter(lambda log: "Autotuning cache miss" not in log.getMessage())
    return peers
