"""Whether a build has the CUDA kernels, and for which architectures."""

import re

import pytest

import cuda_plan
from jaxkern._core import gpus
from support.driver import FakeDriver, install_driver

EVERY_GPU = ["75-real", "80-real", "90", "100-real", "120-real"]


@pytest.fixture
def plan(monkeypatch):
    def plan(driver, choice="", architectures=""):
        install_driver(monkeypatch, driver)
        monkeypatch.setenv("JAXKERN_CUDA", choice)
        monkeypatch.setenv("CUDAARCHS", architectures)
        return cuda_plan.plan()

    return plan


@pytest.mark.parametrize("choice", ["", "auto", "ON"])
@pytest.mark.parametrize(
    "machine, architectures",
    [
        ([75], ["75"]),
        ([87], ["80"]),
        ([89], ["80"]),
        ([90] * 8, ["90"]),
        ([103], ["100"]),
        ([110], ["90-virtual"]),
        ([121], ["120"]),
        ([130], ["90-virtual"]),  # nvcc 13.0 does not know it
        ([120, 86, 80], ["80", "120"]),
        ([61, 90], ["90"]),
    ],
)
def test_a_build_is_for_the_machines_own_gpus(plan, choice, machine, architectures):
    assert plan(FakeDriver(13000, *machine), choice).architectures == architectures
    usable = gpus.Driver((13, 0), [divmod(gpu, 10) for gpu in machine if gpu >= 75])
    assert gpus.why_not_covered(usable, architectures, (13, 0)) is None


@pytest.mark.parametrize(
    "driver, choice, reason",
    [
        (None, "", "no NVIDIA driver .* JAXKERN_CUDA=ON"),
        (FakeDriver(0), "", "no NVIDIA driver"),
        (FakeDriver(12080, 90), "", "runs CUDA 12.8 .* driver 580"),
        (FakeDriver(12080), "", "runs CUDA 12.8"),
        (FakeDriver(13000, 61, 70), "", "capability 7.0 and the kernels need 7.5"),
        (FakeDriver(13000, 90), "off", "JAXKERN_CUDA is OFF"),
    ],
)
def test_cuda_is_skipped_with_the_reason(plan, driver, choice, reason):
    skipped = plan(driver, choice, "90")
    assert skipped.architectures == []
    assert re.match(f"skipping the CUDA kernels: .*{reason}", str(skipped))


@pytest.mark.parametrize(
    "driver, choice, asked, architectures",
    [
        (None, "ON", "", EVERY_GPU),
        (None, "ON", "native", EVERY_GPU),
        (FakeDriver(13000), "", "", EVERY_GPU),  # as on a cluster's login node
        (FakeDriver(13000, 70), "ON", "", EVERY_GPU),
        (FakeDriver(12080, 90), "ON", "", ["90"]),
        (FakeDriver(13000, 90), "", "native", ["90"]),
        (FakeDriver(13000, 90), "", "all", EVERY_GPU),
        (FakeDriver(13000, 90), "", "75-virtual", ["75-virtual"]),
        (None, "ON", "86-real;90a;", ["86-real", "90a"]),
    ],
)
def test_a_build_for_other_machines(plan, driver, choice, asked, architectures):
    assert plan(driver, choice, asked).architectures == architectures


@pytest.mark.parametrize(
    "choice, asked, message",
    [
        ("yes", "", "JAXKERN_CUDA must be ON, OFF or AUTO, got 'YES'"),
        ("ON", "sm_90", "CUDAARCHS holds 'sm_90': write it as 90"),
        ("ON", "8.0;9.0", "CUDAARCHS holds '8.0'"),
        ("ON", "70;90", "CUDAARCHS holds '70', and the kernels need 75"),
    ],
)
def test_a_bad_option_is_named(plan, choice, asked, message):
    with pytest.raises(ValueError, match=message):
        plan(None, choice, asked)
