"""One suite for whichever device JAX has."""

import os

# XLA leaves short programs out of CUDA graphs unless told otherwise.
_FLAGS = "--xla_gpu_graph_min_graph_size=1 --xla_force_host_platform_device_count=8"
os.environ["XLA_FLAGS"] = f"{_FLAGS} {os.environ.get('XLA_FLAGS', '')}"
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # workers share the GPU

import jax  # noqa: E402
import numpy as np  # noqa: E402
import pytest  # noqa: E402
from hypothesis import settings  # noqa: E402

pytest.register_assert_rewrite("support")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def exact_products():
    """A GPU would multiply f32 matrices in TF32."""
    with jax.default_matmul_precision("highest"):
        yield
