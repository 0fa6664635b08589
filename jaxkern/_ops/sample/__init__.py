"""The fused sampler, and the distribution that it draws from."""

from jaxkern._ops.sample.api import log_probs, sample

__all__ = ["log_probs", "sample"]
