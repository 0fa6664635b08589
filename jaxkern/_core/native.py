"""Loads the native modules, registers their handlers, and says which platforms they can serve."""

import functools
import importlib
import importlib.util
import re
import warnings
from types import ModuleType

import jax
import jaxlib.version

from jaxkern._version import __version__

_NEEDED_DRIVER = 13000
_NEEDED_CAPABILITY = 75
_REINSTALL = "pip install --force-reinstall --no-deps --no-cache-dir ."


def _load(name: str) -> ModuleType | None:
    """None if it was not built. One that was built and fails to import raises."""
    return importlib.import_module(name) if importlib.util.find_spec(name) else None


def _release(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version)[:3]]


def _check_build(cpu: ModuleType | None) -> None:
    if cpu is None:
        raise ImportError("jaxkern's kernels are not built: run `pip install .` in its clone")
    # XLA would refuse the handlers, and then JAX itself would not start.
    if _release(jaxlib.version.__version__) < _release(cpu.jaxlib_version):
        raise ImportError(
            f"jaxkern was built against jaxlib {cpu.jaxlib_version} and cannot run on the older "
            f"{jaxlib.version.__version__}: upgrade JAX, or run `{_REINSTALL}` in jaxkern's clone"
        )


def _register(module: ModuleType | None, platform: str) -> None:
    for target, handler in module.handlers.items() if module else ():
        jax.ffi.register_ffi_target(target, handler, platform=platform)


_cpu = _load("jaxkern._cpu")
_cuda = _load("jaxkern._cuda")
_check_build(_cpu)
_register(_cpu, "cpu")
_register(_cuda, "CUDA")


def require(target: str) -> None:
    """In a clone's root, the Python source can be newer than the installed native modules."""
    for module in filter(None, (_cpu, _cuda)):
        if getattr(module, "version", None) != __version__ or target not in module.handlers:
            raise ImportError(
                f"jaxkern's build lacks {target} of {__version__}: run `{_REINSTALL}` in its clone"
            )


def _cuda_obstacle() -> str | None:
    if _cuda is None:
        return (
            "this build has no CUDA kernels. To build them, run "
            f"`JAXKERN_CUDA=ON {_REINSTALL}` in jaxkern's clone"
        )
    # With no driver at all, the program is being exported for another machine.
    if 0 < (driver := _cuda.driver_version()) < _NEEDED_DRIVER:
        return (
            f"the NVIDIA driver runs CUDA {driver // 1000}.{driver % 1000 // 10} and the kernels "
            "need 13.0. Install driver 580 or later (on Ubuntu: `apt install nvidia-driver-580`)"
        )
    if 0 < (capability := _cuda.lowest_compute_capability()) < _NEEDED_CAPABILITY:
        return (
            f"a GPU has compute capability {capability / 10} and the kernels need 7.5. "
            "To use the newer GPUs alone, set `CUDA_VISIBLE_DEVICES` to their numbers"
        )
    return None


@functools.cache
def serves(platform: str) -> bool:
    """Whether the kernels run on a lowering platform. Warns once of a GPU that they cannot use."""
    if platform == "cuda" and (obstacle := _cuda_obstacle()):
        warnings.warn(
            f"jaxkern is using plain JAX on the GPU: {obstacle}.", RuntimeWarning, stacklevel=1
        )
        return False
    return platform in ("cpu", "cuda")
