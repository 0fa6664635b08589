"""Group norm's CUDA launch plans. Planners are host code, so this needs no GPU."""

import itertools
from typing import NamedTuple

import pytest

from jaxkern import _cpu

KB = 1024
# Multiprocessors, shared bytes of a block and of a multiprocessor, reserved bytes, cluster, TMA.
T4 = 40, 64 * KB, 64 * KB, 0, 1, False
RTX_5090 = 170, 99 * KB, 100 * KB, KB, 8, True
H100 = 132, 227 * KB, 228 * KB, KB, 16, True
MAX_PARTS = 37


class Plan(NamedTuple):
    threads: int
    channels: int
    slabs: int
    lines: int
    parts: int
    steps: int
    shared_bytes: int
    slabs_at_once: int


def plans(gpu, *call, max_parts=MAX_PARTS):
    """For clusters, for the whole grid, for the partials and for the results."""
    found = _cpu.planners.group_norm(_cpu.planners.DeviceLimits(*gpu), *call, max_parts)
    return [plan and Plan(*plan) for plan in found]


@pytest.mark.parametrize("gpu", [T4, RTX_5090, H100], ids=["T4", "RTX 5090", "H100"])
def test_plans_can_run_and_cover_the_array(gpu):
    for samples, positions, groups, size, last, (pack, element), inputs in itertools.product(
        [1, 2, 5000],
        [1, 8, 49, 1000, 4096, 2**18, 2**32],
        [1, 3, 32],
        [1, 4, 10, 30, 80, 128, 256, 1000],
        [True, False],
        [(8, 2), (4, 4), (1, 2), (1, 8)],
        [1, 2],
    ):
        channels = groups * size
        if (channels if last else positions) % pack:
            continue
        call = samples, positions, channels, groups, last, pack, element, inputs
        clusters, grid, partials, results = plans(gpu, *call)
        assert partials.parts <= MAX_PARTS
        assert not clusters or (clusters.channels % size == 0 and clusters.parts <= gpu[4])
        if grid:
            assert grid.channels % size == 0 and 2 * grid.parts <= MAX_PARTS
            assert grid.slabs_at_once * grid.parts <= gpu[0]
        for plan in filter(None, [clusters, grid, partials, results]):
            across = plan.channels // pack if last else plan.channels
            assert plan.channels * plan.slabs >= channels
            assert plan.lines * plan.steps * plan.parts >= (positions if last else positions / pack)
            assert max(across * plan.lines, plan.channels) <= plan.threads
            assert plan.threads <= (512 if plan is grid else 384)
            assert plan.threads % 32 == 0 and plan.shared_bytes <= gpu[1]
            assert across <= 32 and plan.lines >= pack if last else plan.lines.bit_count() == 1


def test_an_h100_reads_many_small_images_once():
    for last, inputs in itertools.product([True, False], [1, 2]):
        assert plans(H100, 64, 64 * 64, 512, 32, last, 8, 2, inputs)[0]


@pytest.mark.parametrize("inputs", [1, 2])
def test_one_large_image_fills_the_gpu(inputs):
    clusters, grid, *others = plans(H100, 1, 512 * 512, 128, 32, True, 8, 2, inputs, max_parts=528)
    assert clusters is None
    assert (grid.channels, grid.slabs_at_once, grid.parts) == (64, 1, 128)
    assert all(plan.parts >= H100[0] for plan in others)
