"""Operands and results that are parts of one donated array, which XLA could make overlap."""

import re

import jax
import jax.numpy as jnp
import pytest

import jaxkern as jk
from support.helpers import assert_same, jit_calling, needs_gpu, normal

CASES = {
    "splice": lambda x: jk.splice(x, x[0, :9], 3),
    "merge_embeddings": lambda x: jk.merge_embeddings(x, x[1], x[..., 0] > 2),
    "norm": lambda x: x.at[1:9].set(jk.rms_norm(x[:8])),
    "residual_add": lambda x: x.at[1:9].set(jk.residual_add(x[:8], x[8:])),
}


def fused_calls_that_overwrite(compiled):
    """XLA's GPU compiler fuses a custom call with the slices and the update around it."""
    fusions = re.findall(r"^%dynamic-slice-fusion.*?^}", compiled.as_text(), re.M | re.S)
    overwrites = r"dynamic-update-slice\(|output_to_operand_aliasing"
    return [fusion for fusion in fusions if re.search(overwrites, fusion)]


@pytest.mark.parametrize("kernel", CASES)
def test_a_kernel_does_not_write_over_what_it_reads(rng, kernel):
    x = jnp.asarray(normal(rng, (16, 128, 256)))
    op_by_op = CASES[kernel](x)
    compiled = jit_calling(kernel, CASES[kernel], x, donate_argnums=0)
    assert_same(compiled(jnp.copy(x)), op_by_op)


@pytest.mark.parametrize("kernel", CASES)
def test_a_barrier_stands_beside_the_call(kernel):
    x = jax.ShapeDtypeStruct((16, 128, 256), "float32")
    assert "optimization_barrier" in jax.jit(CASES[kernel]).lower(x).as_text()


@needs_gpu
@pytest.mark.parametrize("kernel", CASES)
def test_the_barriers_are_what_prevents_the_overlap(kernel, monkeypatch):
    """The race is seldom lost, so this looks for its cause, and shows that it can find it."""
    x = jax.ShapeDtypeStruct((16, 128, 256), "float32")

    def compiled():
        return jit_calling(kernel, lambda x: CASES[kernel](x), x, donate_argnums=0)

    assert not fused_calls_that_overwrite(compiled())
    monkeypatch.setattr(jax.lax, "optimization_barrier", lambda array: array)
    jax.clear_caches()
    unguarded = compiled()
    jax.clear_caches()
    assert fused_calls_that_overwrite(unguarded)
