"""`disable_kernels` and `JAXKERN_DISABLE_KERNELS`."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import jaxkern as jk
from support.cases import X, decode, every_op, make_guide
from support.helpers import kernels_in


def calls_a_kernel(jitted, *args):
    return "@jaxkern_" in jitted.lower(*args).as_text()


@every_op
def test_one_jitted_function_is_traced_each_way(case):
    op = jax.jit(case.op)
    assert calls_a_kernel(op, *case.args)
    with jk.disable_kernels():
        assert not calls_a_kernel(op, *case.args)
    assert calls_a_kernel(op, *case.args)


def test_a_gradient_inside_loops_and_checkpoints():
    layer = jax.checkpoint(jax.jit(lambda x, _: (jk.rms_norm(x), None)))
    gradient = jax.jit(jax.grad(lambda x: jax.lax.scan(layer, x, length=2)[0].sum()))
    assert kernels_in(gradient.lower(X).compile()) == {"norm", "norm_backward"}
    with jk.disable_kernels():
        assert not kernels_in(gradient.lower(X).compile())


def test_a_decoding_loop_gives_the_same_tokens():
    loop = jax.jit(decode)
    args = make_guide(), jax.random.split(jax.random.key(0), 8), np.arange(2), np.zeros((2, 256))
    with jk.disable_kernels():
        compiled = loop.lower(*args).compile()
    assert not kernels_in(compiled)
    assert calls_a_kernel(loop, *args)
    np.testing.assert_array_equal(compiled(*args), loop(*args))


def test_other_threads_and_later_code_keep_the_kernels():
    norm = jax.jit(jk.rms_norm)
    with pytest.raises(KeyError), jk.disable_kernels(), ThreadPoolExecutor(1) as pool:
        assert pool.submit(calls_a_kernel, norm, X).result()
        raise KeyError
    assert calls_a_kernel(norm, X)


@pytest.mark.parametrize(
    "setting, output", [("1", "kernel: False"), ("on", "must be 0 or 1, got 'on'")]
)
def test_the_environment_variable(setting, output):
    program = (
        "import jax, jaxkern as jk, numpy as np;"
        "print('kernel:', '@jaxkern_' in jax.jit(jk.rms_norm).lower(np.ones(4)).as_text())"
    )
    environment = {**os.environ, "JAXKERN_DISABLE_KERNELS": setting, "JAX_PLATFORMS": "cpu"}
    done = subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, text=True
    )
    assert output in done.stdout + done.stderr
