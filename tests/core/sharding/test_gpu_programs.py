"""XLA's GPU compiler simplifies differently from its CPU one. Compiling needs no second GPU."""

import jax
import numpy as np
import pytest
from jax import P
from jax.experimental import topologies

import jaxkern as jk
from support.helpers import kernels_in, needs_gpu
from support.meshes import collectives_in

_H100 = """
platform_name: "CUDA"
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98 threads_per_warp: 32
  threads_per_block_limit: 1024 threads_per_core_limit: 2048
  thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_core: 233472
  l2_cache_size: 52428800 device_memory_size: 84942979072 memory_bandwidth: 3352320000000
}
"""


@needs_gpu
@pytest.mark.parametrize(
    "spec, kernels",
    [(P("x", "y"), {"norm", "norm_backward"}), (P("x", None, "y"), set())],
    ids=["batch", "features"],
)
def test_a_norm_gradient_for_eight_gpus(spec, kernels):
    topology = topologies.get_topology_desc("", "cuda", target_config=_H100, topology="1x1x8")
    mesh = jax.sharding.Mesh(np.reshape(topology.devices, (4, 2)), ("x", "y"))
    x, weight = (
        jax.ShapeDtypeStruct(shape, "float32", sharding=jax.NamedSharding(mesh, s))
        for shape, s in [((8, 64, 1024), spec), ((1024,), P())]
    )
    gradient = jax.grad(lambda *args: jax.numpy.sin(jk.rms_norm(*args)).sum(), (0, 1))
    compiled = jax.jit(gradient).lower(x, weight).compile()
    assert kernels_in(compiled) == kernels
    assert {(c.kind, c.dtype) for c in collectives_in(compiled)} == {("all-reduce", "f32")}
    assert not kernels or [c.size for c in collectives_in(compiled)] == [1024]
