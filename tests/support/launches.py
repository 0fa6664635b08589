"""Which CUDA kernels a piece of a test launches. It needs a GPU."""

import contextlib
import importlib
import re
from typing import NamedTuple

import jax


def _native():
    return importlib.import_module("jaxkern._cuda").launches


def multiprocessors():
    return _native().multiprocessors()


class Launch(NamedTuple):
    kernel: str  # such as "ApplyBitmask<unsigned int, 4>"
    cluster: int
    compiled_for_hopper: bool


def _short_name(signature):
    bare = re.sub(r"^void |jaxkern::|\(anonymous namespace\)::", "", signature)
    return bare.partition("(")[0]


class Launches(set):
    @property
    def compiled_for_hopper(self):
        return any(launch.compiled_for_hopper for launch in self)

    def assert_has(self, *patterns, in_clusters=False):
        """Each regular expression matches the whole name of some kernel that was launched."""
        names = [launch.kernel for launch in self if launch.cluster > 1 or not in_clusters]
        for pattern in patterns:
            found = any(re.fullmatch(pattern, name) for name in names)
            assert found, f"wanted {pattern} ({in_clusters=}), but these ran: {sorted(self)}"


@contextlib.contextmanager
def recording():
    """Gives the `Launches` of the block, once it ends. The block must wait for its results."""
    jax.clear_caches()  # a program that ran before may replay a CUDA graph, and launch nothing
    launches = Launches()
    _native().start_recording()
    try:
        yield launches
    finally:
        records = _native().stop_recording()
    launches.update(Launch(_short_name(name), *rest) for name, *rest in records)


@contextlib.contextmanager
def launching(*patterns):
    """Fails unless the block launches these kernels."""
    with recording() as launches:
        yield
    launches.assert_has(*patterns)


@contextlib.contextmanager
def tracing_sampler():
    """Gives the steps that filtered f32 rows took to their cuts in the block, once it ends."""
    steps = []
    _native().start_tracing_sampler()
    try:
        yield steps
    finally:
        steps += _native().stop_tracing_sampler()
