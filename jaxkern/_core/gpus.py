"""What the NVIDIA driver says of this machine, and which GPUs a CUDA build can run on.

The build backend loads this file by its path, so it imports nothing but the standard library.
"""

import ctypes
import re
from collections.abc import Sequence
from typing import NamedTuple

Version = tuple[int, int]  # major and minor, of a CUDA release or of a compute capability

OLDEST_CUDA = (13, 0)
OLDEST_CAPABILITY = (7, 5)

_CAPABILITY_ATTRIBUTES = (75, 76)  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR
_TEGRA = (8, 7)  # Jetson Orin, which NVIDIA exempts from binary compatibility within 8.x


class Driver(NamedTuple):
    cuda: Version  # the newest release that it runs
    capabilities: list[Version]  # of the GPUs that `CUDA_VISIBLE_DEVICES` leaves visible


def find_driver() -> Driver | None:
    """None if no driver is installed. Creates no CUDA context, so it takes no GPU memory."""
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None

    def query(function: str, *arguments: int) -> int:
        """The function's one result, or 0 if it fails."""
        result = ctypes.c_int()
        return 0 if getattr(library, function)(ctypes.byref(result), *arguments) else result.value

    version = query("cuDriverGetVersion")
    if not version:  # the toolkit's stub, which is there to be linked against
        return None
    count = 0 if library.cuInit(0) else query("cuDeviceGetCount")
    capabilities = []
    for ordinal in range(count):
        device = query("cuDeviceGet", ordinal)
        major, minor = (query("cuDeviceGetAttribute", a, device) for a in _CAPABILITY_ATTRIBUTES)
        capabilities.append((major, minor))
    return Driver((version // 1000, version % 1000 // 10), capabilities)


def dotted(version: Version) -> str:
    return f"{version[0]}.{version[1]}"


def why_too_old(driver: Driver) -> str | None:
    """The cause and the remedy, if no build could serve the driver or one of its GPUs."""
    if driver.capabilities and max(driver.capabilities) < OLDEST_CAPABILITY:
        return (
            f"the GPU has compute capability {dotted(max(driver.capabilities))} and the kernels "
            f"need {dotted(OLDEST_CAPABILITY)}"
        )
    if driver.cuda < OLDEST_CUDA:
        return (
            f"the NVIDIA driver runs CUDA {dotted(driver.cuda)} and the kernels need "
            f"{dotted(OLDEST_CUDA)}. Install driver 580 or later "
            "(on Ubuntu: `apt install nvidia-driver-580`)"
        )
    if driver.capabilities and min(driver.capabilities) < OLDEST_CAPABILITY:
        return (
            f"a GPU has compute capability {dotted(min(driver.capabilities))} and the kernels need "
            f"{dotted(OLDEST_CAPABILITY)}. To use the newer GPUs alone, set `CUDA_VISIBLE_DEVICES` "
            "to their numbers"
        )
    return None


class Architecture(NamedTuple):
    """An entry of `CUDAARCHS`, such as `90`, `80-real`, `75-virtual` or `100f`."""

    capability: Version
    suffix: str  # "a" for that one capability, "f" for its family, or ""
    has_sass: bool
    has_ptx: bool

    @classmethod
    def parse(cls, text: str) -> "Architecture":
        match = re.fullmatch(r"(\d+)(\d)([af]?)(-real|-virtual)?", text)
        if not match:
            raise ValueError(f"CUDAARCHS holds {text!r}: write it as 90, 80-real or 75-virtual")
        major, minor, suffix, kind = match.groups()
        return cls((int(major), int(minor)), suffix, kind != "-virtual", kind != "-real")

    def sass_runs_on(self, gpu: Version) -> bool:
        """Machine code runs on the later minor versions of its own major version."""
        if self.suffix == "a" or _TEGRA in (gpu, self.capability):
            return self.has_sass and gpu == self.capability
        return self.has_sass and gpu[0] == self.capability[0] and gpu >= self.capability

    def ptx_runs_on(self, gpu: Version) -> bool:
        """The driver compiles PTX for any later GPU, unless a suffix restricts it."""
        allowed = {"": True, "f": gpu[0] == self.capability[0], "a": gpu == self.capability}
        return self.has_ptx and gpu >= self.capability and allowed[self.suffix]


def why_not_covered(driver: Driver, architectures: Sequence[str], nvcc: Version) -> str | None:
    """The cause, if a build by that nvcc for those architectures has no code for some GPU."""
    built = [Architecture.parse(text) for text in architectures]
    for gpu in driver.capabilities:
        if any(architecture.sass_runs_on(gpu) for architecture in built):
            continue
        if not any(architecture.ptx_runs_on(gpu) for architecture in built):
            return (
                f"this build is for CUDAARCHS={';'.join(architectures)} and has no code for a GPU "
                f"of compute capability {dotted(gpu)}"
            )
        if driver.cuda < nvcc:
            return (
                f"this build has only PTX for a GPU of compute capability {dotted(gpu)}, and a "
                f"driver for CUDA {dotted(driver.cuda)} cannot compile that of nvcc {dotted(nvcc)}"
            )
    return None
