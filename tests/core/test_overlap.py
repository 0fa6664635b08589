"""Operands and results that are parts of one donated array, which XLA could make overlap."""

import re

import jax.numpy as jnp
import pytest

import jaxkern as jk
from support.helpers import assert_same, jit_calling, normal

CASES = {
    "splice": lambda x: jk.splice(x, x[0, :9], 3),
    "merge_embeddings": lambda x: jk.merge_embeddings(x, x[1], x[..., 0] > 2),
    "norm": lambda x: x.at[1:9].set(jk.rms_norm(x[:8])),
    "residual_add": lambda x: x.at[1:9].set(jk.residual_add(x[:8], x[8:])),
}


@pytest.mark.parametrize("kernel", CASES)
def test_a_kernel_does_not_write_over_what_it_reads(rng, kernel):
    x = jnp.asarray(normal(rng, (16, 128, 256)))
    op_by_op = CASES[kernel](x)
    compiled = jit_calling(kernel, CASES[kernel], x, donate_argnums=0)
    # The race is seldom lost, so look for its cause too: a fused call that writes into its input.
    for fusion in re.findall(r"^%dynamic-slice-fusion.*?^}", compiled.as_text(), re.M | re.S):
        assert not re.search(r"dynamic-update-slice\(|output_to_operand_aliasing", fusion)
    assert_same(compiled(jnp.copy(x)), op_by_op)
