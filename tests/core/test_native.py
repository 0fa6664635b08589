"""Loading the native modules, and deciding whether they can serve the GPUs."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest

import jaxkern as jk
from jaxkern._core import gpus, native
from support.driver import FakeDriver, install_driver

EVERY_GPU = "75-real,80-real,90,100-real,120-real"


def build(architectures=EVERY_GPU, nvcc="13.0.88"):
    """The CUDA module, with the handlers and the version of the real CPU module."""
    attributes = {"architectures": architectures, "nvcc_version": nvcc}
    return SimpleNamespace(**vars(native._cpu), **attributes)


def lowered_for_cuda(size):
    add = jax.jit(lambda x: jk.residual_add(x, x))
    return add.trace(jnp.ones(size)).lower(lowering_platforms=("cuda",)).as_text()


@pytest.fixture
def install(monkeypatch):
    def install(driver, module):
        install_driver(monkeypatch, driver)
        monkeypatch.setattr(native, "_cuda", module)

    native.serves.cache_clear()
    yield install
    native.serves.cache_clear()


@pytest.mark.parametrize(
    "driver, module, message",
    [
        (FakeDriver(13000, 90), None, "no CUDA kernels.*JAXKERN_CUDA=ON pip install"),
        (None, None, "no CUDA kernels.*JAXKERN_CUDA=ON pip install"),
        (FakeDriver(12040, 90), build(), "runs CUDA 12.4 .* driver 580"),
        (FakeDriver(12040, 90), None, "runs CUDA 12.4 .* driver 580.* no CUDA kernels"),
        (FakeDriver(12040, 70), None, "capability 7.0 and the kernels need 7.5"),
        (FakeDriver(13000, 90, 70), build(), "capability 7.0 .*CUDA_VISIBLE_DEVICES"),
        (FakeDriver(13000, 89), build("90"), "CUDAARCHS=90 .* capability 8.9.* pip install"),
        (FakeDriver(13000, 90, 86), build("90"), "no code .* capability 8.6"),
        (FakeDriver(13000, 90), build("80-real,120"), "CUDAARCHS=80-real;120 .* capability 9.0"),
        (FakeDriver(13000, 120), build("90", "13.2.51"), "CUDA 13.0 cannot compile .* nvcc 13.2"),
    ],
)
def test_a_gpu_that_cannot_be_served_gets_the_reference_and_one_warning(
    install, driver, module, message
):
    install(driver, module)
    with pytest.warns(RuntimeWarning, match=f"plain JAX on the GPU: .*{message}") as caught:
        programs = [lowered_for_cuda(size) for size in (3, 4)]
    assert len(caught) == 1
    assert not any("@jaxkern_" in program for program in programs)


@pytest.mark.parametrize(
    "driver, module",
    [
        (FakeDriver(13000, 75, 80, 86, 89, 90, 100, 103, 110, 120, 121, 130), build()),
        (FakeDriver(13000, 90), build("75-virtual")),
        (FakeDriver(13000, 90), build("90", "13.2.51")),  # machine code needs no newer driver
        (FakeDriver(13020, 120), build("90", "13.2.51")),
        # A program is exported for another machine: no driver, the toolkit's stub, and no GPU.
        (None, build("90")),
        (FakeDriver(0), build("90")),
        (FakeDriver(13000), build("90")),
    ],
)
def test_a_gpu_that_can_be_served_gets_the_kernel(install, driver, module):
    install(driver, module)
    assert "@jaxkern_residual_add" in lowered_for_cuda(3)


@pytest.mark.parametrize(
    "architecture, covered",
    [
        ("75-real", [75]),
        ("80-real", [80, 86, 89]),
        ("86-real", [86, 89]),
        ("87-real", [87]),
        ("89", [89, 90, 100, 103, 110, 120, 121]),
        ("90-real", [90]),
        ("90a", [90]),
        ("100-real", [100, 103]),
        ("100a-virtual", [100]),
        ("100f", [100, 103]),
        ("103f-virtual", [103]),
        ("103-virtual", [103, 110, 120, 121]),
        ("120f-real", [120, 121]),
    ],
)
def test_the_gpus_that_an_architecture_covers(architecture, covered):
    def covers(gpu):
        driver = gpus.Driver((13, 0), [divmod(gpu, 10)])
        return gpus.why_not_covered(driver, [architecture], (13, 0)) is None

    every = [75, 80, 86, 87, 89, 90, 100, 103, 110, 120, 121]
    assert list(filter(covers, every)) == covered


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU")
def test_the_real_driver_lists_the_gpus_that_jax_has():
    found = [gpus.dotted(capability) for capability in gpus.find_driver().capabilities]
    assert found == [device.compute_capability for device in jax.local_devices()]
    assert native.serves("cuda")


def test_a_build_that_cannot_run_says_how_to_mend_it():
    with pytest.raises(ImportError, match="not built: run `pip install"):
        native._check_build(None)
    with pytest.raises(ImportError, match=r"built against jaxlib 99\.0\.0 .* upgrade JAX"):
        native._check_build(SimpleNamespace(jaxlib_version="99.0.0"))
    with pytest.raises(ImportError, match=r"lacks jaxkern_newer of .*: run `pip install"):
        native.require("jaxkern_newer")


def test_a_build_of_another_version_is_refused(monkeypatch):
    native.require("jaxkern_residual_add")
    monkeypatch.setattr(native._cpu, "version", "0.1.0")
    with pytest.raises(ImportError, match=f"lacks jaxkern_residual_add of {jk.__version__}: run"):
        native.require("jaxkern_residual_add")
