"""Every op under JAX's transformations, against its twin."""

import inspect
import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

import jaxkern as jk
from helpers import jit_calling, kernels_in, needs_gpu, normal, pack_bits, run

_rng = np.random.default_rng(0)
X, Y = normal(_rng, (2, 4, 6, 40))
WEIGHT = normal(_rng, 40)
MASK = _rng.random(X.shape) < 0.6


class Case(NamedTuple):
    kernel: str
    call: object  # takes jk or jk.reference, then the arguments
    batched: tuple  # arguments that lead with a batch axis of 4
    shared: tuple = ()

    def op(self, *args):
        return self.call(jk, *args)

    def twin(self, *args):
        return self.call(jk.reference, *args)

    @property
    def args(self):
        return (*self.batched, *self.shared)


CASES = {
    "add": Case("residual_add", lambda m, *a: m.residual_add(*a, x_scale=2), (X, Y)),
    "rms": Case("norm", lambda m, *a: m.rms_norm(*a), (X[:, 0],), (WEIGHT,)),
    "add_layer": Case("norm", lambda m, *a: m.add_layer_norm(*a), (X, Y), (WEIGHT, -WEIGHT)),
    "inner_axis": Case("norm", lambda m, *a: m.layer_norm(*a, axis=-2), (X,), (WEIGHT[:6],)),
    "splice": Case(
        "splice",
        lambda m, hidden, start, rows: m.splice(hidden, rows, start),
        (X, np.array([0, 4, -1, 2], "int32")),
        (Y[0, :3],),
    ),
    "merge": Case("merge_embeddings", lambda m, *a: m.merge_embeddings(*a), (X, Y, MASK[..., 0])),
    "bitmask": Case(
        "apply_token_bitmask",
        lambda m, *a: jnp.exp(m.apply_token_bitmask(*a)),
        (X, pack_bits(MASK)),
    ),
    "log_probs": Case(
        "sample",
        lambda m, x, bitmask, p: jnp.exp(m.log_probs(x, bitmask=bitmask, top_k=9, top_p=p)),
        (X, pack_bits(MASK)),
        (np.float32(0.9),),
    ),
    "sample": Case(
        "sample",
        lambda m, x, key, t: m.sample(key, x, temperature=t, top_p=0.9, return_logprob=True),
        (X, _rng.integers(0, 2**32, (4, 6, 2), "uint32")),
        (np.float32(0.8),),
    ),
    "allclose": Case(
        "allclose",
        lambda m, a, b, atol: jax.vmap(lambda a, b: m.allclose(a, b, 0, atol))(a, b),
        (X, Y),
        (np.float32(4),),
    ),
}
every_op = pytest.mark.parametrize("case", CASES.values(), ids=CASES)
differentiable_ops = pytest.mark.parametrize("name", [name for name in CASES if name != "allclose"])


def assert_agree(actual, expected):
    def check(a, b):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4, strict=True)

    jax.tree.map(check, actual, expected)


@every_op
def test_eager(case):
    expected = case.twin(*case.args)
    assert_agree(case.op(*case.args), expected)
    with jax.disable_jit():
        assert_agree(case.op(*case.args), expected)


@every_op
def test_the_twin_calls_no_kernel(case):
    jax.jit(case.op).lower(*case.args)  # what this leaves in jit's caches must not serve the twin
    assert not kernels_in(jax.jit(case.twin).lower(*case.args).compile())


@pytest.mark.parametrize("name", jk.reference.__all__)
def test_the_twin_has_the_same_signature(name):
    assert inspect.signature(getattr(jk.reference, name)) == inspect.signature(getattr(jk, name))


def stacked(array):
    return np.stack([array, np.flip(array), np.roll(array, 1)], -1)


@every_op
def test_scan(case):
    def scanned(function):
        return lambda *args: jax.lax.map(lambda xs: function(*xs), args)

    args = [np.moveaxis(stacked(a), -1, 0) for a in case.args]
    assert_agree(run(case.kernel, scanned(case.op), *args), scanned(case.twin)(*args))


@every_op
def test_vmap_over_each_argument(case):
    for mapped in range(len(case.args)):
        axes = [-1 if i == mapped else None for i in range(len(case.args))]
        args = [a if axis is None else stacked(a) for a, axis in zip(case.args, axes, strict=True)]
        expected = jax.jit(jax.vmap(case.twin, axes))(*args)
        assert_agree(run(case.kernel, jax.vmap(case.op, axes), *args), expected)


@every_op
@pytest.mark.parametrize("outer", [0, -1], ids=["first outside", "last outside"])
def test_nested_vmap(case, outer):
    args, axes = list(case.args), [[None] * len(case.args) for _ in range(2)]
    for level, index in enumerate([outer, -1 - outer]):
        args[index], axes[level][index] = stacked(args[index]), -1

    def nested(function):
        return jax.vmap(jax.vmap(function, axes[1]), axes[0])

    assert_agree(run(case.kernel, nested(case.op), *args), jax.jit(nested(case.twin))(*args))


def loss_of(function, args):
    """A scalar function of the float arguments, and those arguments."""
    floats = {i: a for i, a in enumerate(args) if a.dtype == "float32"}

    def loss(floats):
        results = function(*(floats.get(i, a) for i, a in enumerate(args)))
        return sum(jnp.sin(result).sum() for result in jax.tree.leaves(results))

    return loss, floats


DERIVATIVES = {
    "grad": jax.grad,
    "checkpoint": lambda loss: jax.grad(jax.checkpoint(loss)),
    "jvp": lambda loss: lambda at: jax.jvp(loss, (at,), (at,)),
    "hessian_product": lambda loss: lambda at: jax.jvp(jax.grad(loss), (at,), (at,)),
}


@differentiable_ops
@pytest.mark.parametrize("derivative", DERIVATIVES.values(), ids=DERIVATIVES)
def test_derivatives(name, derivative):
    case = CASES[name]
    loss, at = loss_of(case.op, case.args)
    expected = jax.jit(derivative(loss_of(case.twin, case.args)[0]))(at)
    assert_agree(run(case.kernel, derivative(loss), at), expected)


@needs_gpu
@every_op
def test_in_a_cuda_graph(case, tmp_path):
    options = {"xla_dump_to": str(tmp_path)}
    compiled = jit_calling(case.kernel, case.op, *case.args, compiler_options=options)
    (thunks,) = tmp_path.glob("*thunk_sequence_after_thunk_passes.txt")
    assert re.search(r"kCommandBuffer.*kCustomCall", thunks.read_text(), re.DOTALL)
    for args in (case.args, [np.flip(a) for a in case.args], case.args):  # recorded, then replayed
        assert_agree(compiled(*args), case.twin(*args))


@every_op
def test_other_platforms_get_the_twin(case):
    assert (
        "@jaxkern_"
        not in jax.export.export(jax.jit(case.op), platforms=["tpu"])(*case.args).mlir_module()
    )


@every_op
@pytest.mark.parametrize("kind", ["Auto", "Explicit", "shard_map"])
def test_a_sharded_batch_is_not_gathered(case, kind):
    axis_type = AxisType.Explicit if kind == "Explicit" else AxisType.Auto
    mesh = jax.make_mesh((4,), ("batch",), (axis_type,), devices=jax.devices("cpu"))
    specs = (*[jax.P("batch")] * len(case.batched), *[jax.P()] * len(case.shared))
    args = [
        jax.device_put(a, NamedSharding(mesh, s)) for a, s in zip(case.args, specs, strict=True)
    ]
    op = case.op
    if kind == "shard_map":
        op = jax.shard_map(op, mesh=mesh, in_specs=specs, out_specs=jax.P("batch"))
    with jax.set_mesh(mesh):
        compiled = jit_calling(case.kernel, op, *args)
    assert not re.search(r"all-gather|all-to-all|all-reduce|collective-permute", compiled.as_text())
    assert_agree(compiled(*args), case.twin(*case.args))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("spec", [jax.P("x"), jax.P(None, None, "x")], ids=["batch", "features"])
@pytest.mark.parametrize(
    "function",
    [
        jax.grad(lambda x: jnp.sin(jk.rms_norm(x, WEIGHT)).sum()),
        lambda x: jk.merge_embeddings(x, Y[0], MASK[..., 0]),
        lambda x: jk.sample(jax.random.key(0), x, top_k=5),
        lambda x: jk.allclose(x, Y),
    ],
    ids=["norm gradient", "flat merge", "sample", "allclose"],
)
def test_any_sharding_gives_the_unsharded_result(function, spec, axis_type):
    mesh = jax.make_mesh((4,), ("x",), (axis_type,), devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        result = jax.jit(function)(jax.device_put(X, spec))
    assert_agree(result, function(X))
