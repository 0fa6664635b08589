"""Layer and RMS norm, with and without a fused residual add."""

from jaxkern._ops.norm.api import add_layer_norm, add_rms_norm, layer_norm, rms_norm

__all__ = ["add_layer_norm", "add_rms_norm", "layer_norm", "rms_norm"]
