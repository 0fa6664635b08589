"""Every op on 16-bit operands that the same program computes.

XLA may keep such an operand in f32 for plain JAX, while a kernel gets it rounded. A program must
give what it gives when the rounded operands are its arguments.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk
from support.cases import CASES, every_op
from support.helpers import assert_alike, f64, normal, run

halves = pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
both = pytest.mark.parametrize("module", [jk, jk.reference], ids=["kernel", "reference"])


def check_as_if_rounded(kernel, function, args, dtype):
    """Each f32 argument becomes a product in `dtype`, which XLA computes in f32."""

    def compute(*args):
        return [a.astype(dtype) * 0.9 if a.dtype == "float32" else a for a in args]

    computed = run(kernel, lambda *args: function(*compute(*args)), *args)
    passed = run(kernel, function, *jax.jit(compute)(*args))

    def check(a, b):
        assert a.dtype == b.dtype
        np.testing.assert_allclose(f64(a), f64(b), rtol=1e-5, atol=1e-6)

    jax.tree.map(check, computed, passed)


@every_op
@halves
def test_values(case, dtype):
    def with_reference(*args):
        return case.op(*args), case.reference(*args)

    check_as_if_rounded(case.kernel, with_reference, case.args, dtype)


@pytest.mark.parametrize("name", [name for name in CASES if name not in ("allclose", "compare")])
@halves
def test_derivatives(name, dtype):
    case = CASES[name]

    def derivatives(*args):
        floats = {i: a for i, a in enumerate(args) if a.dtype == dtype}

        def op(floats):
            results = jax.tree.leaves(case.op(*(floats.get(i, a) for i, a in enumerate(args))))
            return [result for result in results if result.dtype != "int32"]

        def fixed(arrays):
            return jax.tree.map(
                lambda a: normal(np.random.default_rng(1), a.shape, a.dtype), arrays
            )

        results, pull_back = jax.vjp(op, floats)
        return results, pull_back(fixed(results)), jax.jvp(op, (floats,), (fixed(floats),))[1]

    kernel = case.gradient_kernel if dtype == "bfloat16" else ""  # f16 computes logits again
    check_as_if_rounded(kernel or case.kernel, derivatives, case.args, dtype)


@pytest.mark.parametrize(
    "kernel, function",
    [
        ("norm", lambda x, w: jk.layer_norm(jnp.sin(jnp.arange(40.0)), w, w)),
        ("residual_add", lambda x, w: jk.residual_add(x, np.ones(x.shape, "float16"))),
        ("", lambda x, w: jk.residual_add(x, None, x_scale=3)),
        ("splice", lambda x, w: jk.splice(jnp.zeros((9, 40)), x, 1)),
        ("sample", lambda x, w: jk.log_probs(jnp.arange(9.0), temperature=jnp.abs(w)[0])),
    ],
    ids=["weights", "f16 beside bf16", "no residual", "embeddings", "temperature"],
)
def test_operands_that_an_op_widens(rng, kernel, function):
    check_as_if_rounded(kernel, function, [normal(rng, (6, 40)), normal(rng, 40)], "bfloat16")


@both
@halves
@pytest.mark.parametrize("with_bias", [False, True], ids=["product", "product and bias"])
def test_log_probs_of_an_output_layer(rng, module, dtype, with_bias):
    hidden, weight = normal(rng, (64, 64), dtype), normal(rng, (64, 1000), dtype)

    def distributions(hidden, weight):
        logits = hidden @ weight + weight[0] if with_bias else hidden @ weight
        return [module.log_probs(logits, top_k=k) for k in (0, 1)]

    for log_probs in run("sample" if module is jk else "", distributions, hidden, weight):
        np.testing.assert_allclose(np.exp(f64(log_probs)).sum(-1), 1, atol=1e-5)


@halves
def test_the_gradient_of_a_drawn_token_from_an_output_layer(rng, dtype):
    hidden, weight = normal(rng, (64, 64), dtype), normal(rng, (64, 1000), dtype, scale=0.2)

    def drawn(hidden, weight):
        def logprob(logits):
            tokens, logprobs = jk.sample(jax.random.key(0), logits, top_k=5, return_logprob=True)
            return logprobs.sum(), (tokens, logprobs)

        return jax.grad(logprob, has_aux=True)(hidden @ weight + weight[0])

    gradient, (tokens, logprobs) = run("sample", drawn, hidden, weight)
    assert_alike(gradient[np.arange(64), tokens], (1 - jnp.exp(logprobs)).astype(dtype))


@both
def test_f16_subnormals_survive(module):
    tiny = np.float32([1e-7, -3e-6, 6e-5])
    doubled = jax.jit(lambda x: module.residual_add(*[x.astype("float16")] * 2))(tiny)
    np.testing.assert_array_equal(doubled, 2 * tiny.astype("float16"))
