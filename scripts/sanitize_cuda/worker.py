"""One of several pytest processes that share out the tests. Each runs under its own sanitizer.

Usage: python -m scripts.sanitize_cuda.worker FOLDER DEADLINE MEGABYTES [pytest arguments]
"""

import itertools
import math
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

# These launch no kernel on the GPU, or spend their time in XLA's kernels.
IGNORED = [
    "tests/core/sharding",
    "tests/ops/compare/test_meshes.py",
    "tests/ops/score/test_meshes.py",
    "tests/ops/test_cuda_plans.py",
    "tests/grammar",
    "tests/guide/test_vocabulary.py",
    "tests/test_benchmarks.py",
    "tests/test_smollm.py",
    "tests/test_smolvlm.py",
]
# One needs CUDA graphs, which are turned off, and the other 100,000 cheap launches.
DESELECTED = ["test_in_a_cuda_graph", "leak_nothing"]
# Between them, these launch every kernel. They run first, and whatever their size.
VARIANTS = ["variants", "test_each_cuda_kernel"]


def _launches_variants(item: pytest.Item) -> bool:
    return any(name in item.nodeid for name in VARIANTS)


def _is_wanted(item: pytest.Item) -> bool:
    is_huge = any("huge" in mark.args for mark in item.iter_markers("xdist_group"))
    return not is_huge and not any(name in item.nodeid for name in DESELECTED)


class Share:
    """A pytest plugin that runs each test that no other process has claimed in `folder`."""

    def __init__(self, folder: Path, deadline: float) -> None:
        self.folder = folder
        self.deadline = deadline

    def _claims(self, items: list[pytest.Item]) -> Iterator[pytest.Item | None]:
        for index, item in enumerate(items):
            try:
                (self.folder / f"{index}.claimed").touch(exist_ok=False)
            except FileExistsError:
                continue
            yield item
        yield None

    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        items = sorted(filter(_is_wanted, session.items), key=_launches_variants, reverse=True)
        (self.folder / "total").write_text(str(len(items)))
        for item, following in itertools.pairwise(self._claims(items)):
            if time.time() > self.deadline:
                break
            item.config.hook.pytest_runtest_protocol(item=item, nextitem=following)
        return True


class SizeLimit:
    """A pytest plugin that skips a test when it compiles a program with large buffers."""

    def __init__(self, megabytes: float) -> None:
        self.megabytes = megabytes

    @pytest.fixture(autouse=True)
    def _limit_size(self, request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> None:
        from jax.stages import Lowered  # not before conftest.py has set XLA's flags

        from benchmarks.timing import peak_bytes

        compile_any = Lowered.compile

        def compile_small(*args: Any, **kwargs: Any) -> Any:
            compiled = compile_any(*args, **kwargs)
            if peak_bytes(compiled) > self.megabytes * 1e6:
                pytest.skip(f"over {self.megabytes} MB")
            return compiled

        if not _launches_variants(request.node) and self.megabytes < math.inf:
            monkeypatch.setattr(Lowered, "compile", compile_small)


if __name__ == "__main__":
    folder, deadline, megabytes, *arguments = sys.argv[1:]
    options = ["-v", "--tb=short", "--color=no", "-p", "no:cacheprovider"]
    options += [f"--ignore={path}" for path in IGNORED]
    plugins = [Share(Path(folder), float(deadline)), SizeLimit(float(megabytes))]
    sys.exit(pytest.main([*options, *arguments], plugins=plugins))
