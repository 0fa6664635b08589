"""scikit-build-core's backend, which also sets up the CUDA build and gives the wheel a true tag."""

import sys
from pathlib import Path
from typing import Any

from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403

import cuda_plan
import platform_tag

Settings = dict[str, Any] | None

# The oldest supported release: a driver cannot compile PTX from an nvcc that is newer than itself.
CUDA_COMPILER = "cuda-toolkit[nvcc,cudart,cccl,crt,nvvm]==13.0.*"


def _cuda_requires() -> list[str]:
    return [CUDA_COMPILER] if cuda_plan.plan().architectures else []


def _with_cuda_plan(config_settings: Settings) -> Settings:
    plan = cuda_plan.plan()
    print(f"jaxkern is {plan}.", file=sys.stderr)
    settings = {"cmake.define.JAXKERN_CUDA": "ON" if plan.architectures else "OFF"}
    if plan.architectures:
        settings["cmake.define.CMAKE_CUDA_ARCHITECTURES"] = ";".join(plan.architectures)
    return settings | (config_settings or {})


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    requires = build.get_requires_for_build_wheel(config_settings)
    return requires + _cuda_requires() + platform_tag.REQUIRES


def get_requires_for_build_editable(config_settings: Settings = None) -> list[str]:
    return build.get_requires_for_build_editable(config_settings) + _cuda_requires()


def build_wheel(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    name = build.build_wheel(wheel_directory, _with_cuda_plan(config_settings), metadata_directory)
    return platform_tag.retag(Path(wheel_directory, name))


def build_editable(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    settings = _with_cuda_plan(config_settings)
    return build.build_editable(wheel_directory, settings, metadata_directory)
