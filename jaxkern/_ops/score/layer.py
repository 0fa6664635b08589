"""An output layer's three matrix products."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxkern._ops.score.statistics import SKIPPED, Rows


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Layer:
    """Its parameters, or their tangents or gradients. Either may be None.

    Attributes:
        axes: Those of `weight`, as einsum names them: "hv", or "vh" for an embedding table.
    """

    weight: Any
    bias: Any
    axes: str = dataclasses.field(default="hv", metadata={"static": True})

    def transposed(self) -> "Layer":
        return Layer(None if self.weight is None else self.weight.mT, self.bias, self.axes[::-1])

    def rows(self, per_token: Mapping[str, Any], precision: str | None) -> Rows:
        tokens = per_token["tokens"]
        # A skipped token's hidden state may be NaN, which would reach the weight's gradient.
        hidden = jnp.where((tokens == SKIPPED)[..., None], 0, per_token["hidden"])
        logits = jnp.einsum(f"...h,{self.axes}->...v", hidden, self.weight, precision=precision)
        return Rows(logits, self.bias, None, tokens, per_token.get("temperature"))

    def gradients(
        self, hidden: jax.Array, dlogits: jax.Array, wanted: Sequence[str], precision: str | None
    ) -> tuple[jax.Array | None, "Layer"]:
        """Those of one chunk. The layer's are in f32, to be summed."""
        dhidden = dweight = None
        if "hidden" in wanted:
            dhidden = jnp.einsum(f"tv,{self.axes}->th", dlogits, self.weight, precision=precision)
        if "weight" in wanted:
            first, second = (hidden, dlogits) if self.axes == "hv" else (dlogits, hidden)
            dweight = jnp.einsum(
                "ta,tb->ab", first, second, precision=precision, preferred_element_type=jnp.float32
            )
        dbias = dlogits.sum(0, jnp.float32) if "bias" in wanted else None
        return dhidden, Layer(dweight, dbias, self.axes)
