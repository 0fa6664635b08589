"""Decides whether the CUDA kernels are built, and for which architectures."""

import importlib.util
import os
from pathlib import Path
from typing import NamedTuple

# Importing it from the package would import JAX and the modules that are yet to be built.
_spec = importlib.util.spec_from_file_location(
    "gpus", Path(__file__).parents[1] / "jaxkern/_core/gpus.py"
)
gpus = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(gpus)

# Machine code serves its whole generation, and Hopper's PTX serves the rest.
EVERY_GPU = ["75-real", "80-real", "90", "100-real", "120-real"]


class Plan(NamedTuple):
    architectures: list[str]  # none if CUDA is skipped
    reason: str

    def __str__(self) -> str:
        if self.architectures:
            return f"building the CUDA kernels for {';'.join(self.architectures)}: {self.reason}"
        return f"skipping the CUDA kernels: {self.reason}"


def _architecture_for(capability: tuple[int, int]) -> str:
    """The member of `EVERY_GPU` that the GPU would run, so that both builds run the same code.

    It comes with its PTX, which costs no time and lets the build run on a later GPU.
    """
    for text in EVERY_GPU:
        major, _ = listed = gpus.Architecture.parse(text).capability
        if major == capability[0] and listed <= capability:
            return text.removesuffix("-real")
    return "90-virtual"


def plan() -> Plan:
    """From `JAXKERN_CUDA`, `CUDAARCHS` and the driver."""
    choice = os.environ.get("JAXKERN_CUDA", "").upper() or "AUTO"
    if choice not in ("ON", "OFF", "AUTO"):
        raise ValueError(f"JAXKERN_CUDA must be ON, OFF or AUTO, got {choice!r}")
    if choice == "OFF":
        return Plan([], "JAXKERN_CUDA is OFF")

    driver = gpus.find_driver()
    visible = driver.capabilities if driver else []
    usable = sorted(capability for capability in visible if capability >= gpus.OLDEST_CAPABILITY)
    if choice == "AUTO" and driver is None:
        return Plan([], "no NVIDIA driver was found. Set JAXKERN_CUDA=ON to build them anyway")
    if choice == "AUTO" and (driver.cuda < gpus.OLDEST_CUDA or (visible and not usable)):
        return Plan([], gpus.why_too_old(driver))

    asked = os.environ.get("CUDAARCHS", "").strip() or "native"
    if asked in ("all", "all-major"):
        return Plan(EVERY_GPU, f"CUDAARCHS is {asked}")
    if asked != "native":
        return Plan(_checked(asked.replace(";", " ").split()), "CUDAARCHS is set")
    if not usable:
        return Plan(EVERY_GPU, "no GPU that they can run on is visible")
    own = dict.fromkeys(map(_architecture_for, usable))
    return Plan(list(own), "the GPUs of this machine. Set CUDAARCHS=all to serve others too")


def _checked(architectures: list[str]) -> list[str]:
    for text in architectures:
        if gpus.Architecture.parse(text).capability < gpus.OLDEST_CAPABILITY:
            raise ValueError(f"CUDAARCHS holds {text!r}, and the kernels need 75 or later")
    return architectures
