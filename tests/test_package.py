"""Loading the native modules, and `python -m jaxkern`."""

import json
import tomllib
import warnings
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest

import jaxkern as jk
from jaxkern import __main__ as self_check
from jaxkern._core import native


def cuda_module(driver, capability):
    return SimpleNamespace(
        driver_version=lambda: driver, lowest_compute_capability=lambda: capability
    )


def lowered_for_cuda(size):
    add = jax.jit(lambda x: jk.residual_add(x, x))
    return jax.export.export(
        add,
        platforms=["cuda"],
        disabled_checks=[jax.export.DisabledSafetyCheck.custom_call("jaxkern_residual_add")],
    )(jnp.ones(size)).mlir_module()


@pytest.fixture
def install_cuda(monkeypatch):
    native.serves.cache_clear()
    yield lambda module: monkeypatch.setattr(native, "_cuda", module)
    native.serves.cache_clear()


@pytest.mark.parametrize(
    "module, remedy",
    [
        (None, "JAXKERN_CUDA=ON pip install"),
        (cuda_module(12040, 90), "runs CUDA 12.4 .* driver 580"),
        (cuda_module(13000, 70), "capability 7.0 .*CUDA_VISIBLE_DEVICES"),
    ],
)
def test_a_gpu_that_cannot_be_served_gets_the_reference_and_one_warning(
    install_cuda, module, remedy
):
    install_cuda(module)
    with pytest.warns(RuntimeWarning, match=remedy) as caught:
        programs = [lowered_for_cuda(size) for size in (3, 4)]
    assert len(caught) == 1
    assert not any("@jaxkern_" in program for program in programs)


@pytest.mark.parametrize(
    "module", [cuda_module(13000, 75), cuda_module(0, 0)], ids=["gpu", "export"]
)
def test_a_gpu_that_can_be_served_gets_the_kernel(install_cuda, module):
    install_cuda(module)
    with warnings.catch_warnings(action="error"):
        assert "@jaxkern_residual_add" in lowered_for_cuda(3)


def test_a_build_that_cannot_run_says_how_to_mend_it():
    with pytest.raises(ImportError, match="not built: run `pip install"):
        native._check_build(None)
    with pytest.raises(ImportError, match=r"built against jaxlib 99\.0\.0 .* upgrade JAX"):
        native._check_build(SimpleNamespace(jaxlib_version="99.0.0"))
    with pytest.raises(ImportError, match=r"lacks jaxkern_newer of .*: run `pip install"):
        native.require("jaxkern_newer")


def test_the_version_is_the_projects():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))
    assert jk.__version__ == project["project"]["version"]


def test_the_self_check_runs_every_op_on_a_kernel(capsys):
    assert self_check.main() == 0
    output = capsys.readouterr().out
    backend = "CUDA" if jax.default_backend() == "gpu" else "C++"
    listed = {line.split()[0] for line in output.splitlines() if line.split()[1:2] == [backend]}
    on_the_host = {"assert_close"}  # `compare` is its kernel
    assert listed == {*jk.reference.__all__, "Guide.bitmask"} - on_the_host
    assert 0 <= json.loads(output.splitlines()[-1])["legs"] <= 8
