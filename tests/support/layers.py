"""What the tests of the Flax and the Equinox layers share."""

import numpy as np
import pytest

from support.helpers import jit_calling

both_layers = pytest.mark.parametrize("name", ["LayerNorm", "RMSNorm"])


def _losses(kernels, step, state):
    compiled, losses = jit_calling(kernels, step, state), []
    for _ in range(30):
        state, loss = compiled(state)
        losses.append(loss)
    return losses


def assert_trains_alike(training, swapped, original):
    """`training(model)` gives a step, from a state to the next and a loss, and the first state."""
    losses = _losses("norm norm_backward", *training(swapped))
    np.testing.assert_allclose(losses, _losses("", *training(original)), rtol=1e-4)
    assert losses[-1] < 0.7 * losses[0]
