import jax
import pytest
from jax import P

import jaxkern as jk
from support.cases import WEIGHT, X, every_op
from support.helpers import assert_agree, kernels_in, run
from support.meshes import collectives_in, compile_on, make_mesh


def round_trip(kernels, function, *args, **options):
    pytest.importorskip("flatbuffers")
    checks = [jax.export.DisabledSafetyCheck.custom_call(f"jaxkern_{k}") for k in kernels.split()]
    exported = jax.export.export(jax.jit(function), disabled_checks=checks, **options)(*args)
    return jax.export.deserialize(exported.serialize()).call


def norm_gradient(x, weight):
    return jax.grad(lambda *args: jax.numpy.sin(jk.rms_norm(*args)).sum(), (0, 1))(x, weight)


@every_op
def test_round_trip(case):
    def flat(*args):
        return jax.tree.leaves(case.op(*args))

    loaded = round_trip(case.kernel, flat, *case.args)
    assert_agree(run(case.kernel, loaded, *case.args), flat(*case.args))


def test_a_gradient_with_symbolic_batch_axes():
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, tokens, 40"), X.dtype)
    loaded = round_trip("norm norm_backward", norm_gradient, x, WEIGHT)
    for x in (X, X[:1, :5]):
        assert_agree(run("norm norm_backward", loaded, x, WEIGHT), norm_gradient(x, WEIGHT))


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_a_gradient_on_a_mesh(kind):
    mesh, specs = make_mesh(kind), (P("x", "y"), P())
    args = jax.device_put((X, WEIGHT), tuple(jax.NamedSharding(mesh, spec) for spec in specs))
    with jax.set_mesh(mesh):
        loaded = round_trip("norm norm_backward", norm_gradient, *args, platforms=["cpu"])
    compiled, results = compile_on(mesh, loaded, args, specs)
    assert kernels_in(compiled) == {"norm", "norm_backward"}
    assert {c.size for c in collectives_in(compiled)} == {WEIGHT.size}
    assert_agree(results, norm_gradient(X, WEIGHT))


def text_for_tpu(function, *args):
    return jax.export.export(jax.jit(function), platforms=["tpu"])(*args).mlir_module()


@every_op
def test_an_export_for_tpu_has_no_kernel(case):
    assert "@jaxkern_" not in text_for_tpu(case.op, *case.args)


def test_an_export_of_a_gradient_for_tpu_has_no_kernel():
    assert "@jaxkern_" not in text_for_tpu(norm_gradient, X, WEIGHT)


def test_an_export_from_another_version_is_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("jaxkern._core.custom_call.__version__", "9.9.9")
        # A shape of its own, so that no cache holds the call as lowered under another version.
        loaded = round_trip("norm", jk.rms_norm, X[:3, :5, :37])
    with pytest.raises(Exception, match=rf"exported with jaxkern 9\.9\.9.* on {jk.__version__}"):
        jax.block_until_ready(loaded(X[:3, :5, :37]))


def test_a_custom_call_with_no_version_is_refused():
    """As 0.2.0 wrote it."""
    add = jax.ffi.ffi_call("jaxkern_residual_add", jax.ShapeDtypeStruct(X.shape, X.dtype))
    with pytest.raises(Exception, match=r"exported with jaxkern 0\.2\.0 or earlier"):
        jax.block_until_ready(add(X, X, x_scale=1.0, residual_scale=1.0))
