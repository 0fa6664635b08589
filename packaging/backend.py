"""scikit-build-core's backend, which also decides whether CUDA is built and then asks for nvcc."""

import ctypes
import os
from typing import Any

from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403

CUDA_COMPILER = "cuda-toolkit[nvcc,cudart,cccl,crt,nvvm]==13.0.*"


def _has_nvidia_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def _builds_cuda() -> bool:
    choice = os.environ.get("JAXKERN_CUDA", "").upper() or "AUTO"
    if choice not in ("ON", "OFF", "AUTO"):
        raise ValueError(f"JAXKERN_CUDA must be ON, OFF or AUTO, got {choice!r}")
    return _has_nvidia_driver() if choice == "AUTO" else choice == "ON"


_CUDA = _builds_cuda()
_EXTRA_REQUIRES = [CUDA_COMPILER] if _CUDA else []
os.environ["JAXKERN_CUDA"] = "ON" if _CUDA else "OFF"  # CMakeLists.txt reads it


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:
    return build.get_requires_for_build_wheel(config_settings) + _EXTRA_REQUIRES


def get_requires_for_build_editable(config_settings: Any = None) -> list[str]:
    return build.get_requires_for_build_editable(config_settings) + _EXTRA_REQUIRES
