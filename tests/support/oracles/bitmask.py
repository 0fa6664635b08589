"""`apply_token_bitmask` in NumPy."""

import numpy as np


def masked(logits, allowed):
    return np.where(allowed, logits, np.array(-np.inf, logits.dtype))
