"""The guide's two kernels. Each reads a row of a state, the tables and the token index."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxkern._core import Core, Kernel, Operand, Result, register
from jaxkern._guide import reference
from jaxkern._guide.token_index import RUN_TOKENS

_OPERANDS = [
    Operand("words", rank=1, gathered=True),
    Operand("tables", rank=2, shared=True, gathered=True),
    # These five are the arrays of a TokenIndex.
    Operand("masks", rank=2, shared=True, gathered=True),
    Operand("offsets", rank=1, shared=True, gathered=True),
    Operand("text", rank=1, shared=True, gathered=True),
    Operand("buckets", rank=1, shared=True, gathered=True),
    Operand("entries", rank=2, shared=True, gathered=True),
]


def _runs(entries: Core, buckets: Core, **_: Any) -> Core:
    """Room for the GPU to list a row's runs of tokens. Each bucket's last run may be short."""
    return Core((entries.shape[0] // RUN_TOKENS + buckets.shape[0],), jnp.int32)


bitmask = register(
    Kernel(
        name="guide_bitmask",
        operands=_OPERANDS,
        results=[Result("bitmask", lambda masks, **_: Core(masks.shape[1:], jnp.int32))],
        reference=reference.bitmask,
        workspace=[Result("run_count", lambda **_: Core((), jnp.int32)), Result("runs", _runs)],
    )
)


def _register_advance(overwrites: str | None) -> Callable[..., list[jax.Array]]:
    return register(
        Kernel(
            name="guide_advance",
            operands=[*_OPERANDS, Operand("token", rank=0)],
            results=[Result("advanced", lambda words, **_: words, overwrites=overwrites)],
            reference=reference.advance,
        )
    )


advance = _register_advance(overwrites=None)
# This spares a loop the copy of its state, unless the old state is still needed.
advance_in_place = _register_advance(overwrites="words")
