"""The CUDA kernels' launch plans on several GPUs. Planners are host code, so this needs no GPU."""

import itertools
import math
from typing import NamedTuple

import pytest

from jaxkern import _cpu

planners = _cpu.planners

KB = 1024


class Gpu(NamedTuple):
    """The fields of DeviceLimits, from NVIDIA's table of compute capabilities."""

    multiprocessors: int
    block_bytes: int
    multiprocessor_bytes: int
    reserved_bytes: int
    max_cluster: int
    has_tma: bool

    @property
    def limits(self):
        return planners.DeviceLimits(*self)


GPUS = {
    "T4": Gpu(40, 64 * KB, 64 * KB, 0, 1, False),
    "A100": Gpu(108, 163 * KB, 164 * KB, KB, 1, False),
    "RTX 4090": Gpu(128, 99 * KB, 100 * KB, KB, 1, False),
    "RTX 5090": Gpu(170, 99 * KB, 100 * KB, KB, 8, True),  # the portable cluster size
    "H100": Gpu(132, 227 * KB, 228 * KB, KB, 16, True),
}
H100 = GPUS["H100"]
each_gpu = pytest.mark.parametrize("gpu", GPUS.values(), ids=GPUS)

# Each power of two, the sizes between them that models use, and their ragged neighbours.
WIDTHS = sorted({(m << p) + d for m in (1, 3, 5, 7) for p in range(20) for d in (-1, 0, 1)} - {0})
FORWARD_BYTES = [(2, 2), (2, 4), (4, 4), (8, 8)]  # of x and of the sum
BACKWARD_BYTES = [*FORWARD_BYTES, (4, 2)]  # of the sum and of dy
SAMPLER_STATIC_BYTES = 9776


class Backward(NamedTuple):
    lanes: int
    rows: int
    cluster: int
    packs: int
    stages: int
    prefetch_rows: int
    shared_bytes: int


def backward(gpu, width, sizes=(2, 2), has_dsum=True):
    plan = planners.backward_rows(gpu.limits, planners.BackwardRows(width, *sizes, has_dsum))
    return plan and Backward(*plan)


def forward(gpu, rows, width, sizes=(2, 2), has_residual=True, parameter_bytes=4):
    """The first kernel that has a plan, in the launcher's order, and that plan."""
    call = planners.ForwardRows(rows, width, *sizes, has_residual, parameter_bytes)
    for name in ("few_rows", "block_rows", "wide_rows"):
        if plan := getattr(planners, name)(gpu.limits, call):
            return name, *plan
    return ("columns",)


@pytest.mark.parametrize(
    "name, width, sizes, has_dsum",
    [
        ("RTX 4090", 8192, (2, 2), True),
        ("RTX 4090", 12_288, (2, 2), False),
        ("RTX 4090", 5120, (4, 4), True),
        ("A100", 12_288, (2, 2), True),
        ("A100", 8192, (4, 4), True),
        ("T4", 5120, (2, 2), True),
        ("T4", 4096, (4, 4), False),
    ],
)
def test_a_backward_row_of_which_one_stage_fits_needs_no_cluster(name, width, sizes, has_dsum):
    plan = backward(GPUS[name], width, sizes, has_dsum)
    assert plan is not None
    assert (plan.cluster, plan.stages) == (1, 1)


@each_gpu
def test_backward_plans_can_run_and_cover_the_row(gpu):
    for width, sizes, has_dsum in itertools.product(WIDTHS, BACKWARD_BYTES, [False, True]):
        if plan := backward(gpu, width, sizes, has_dsum):
            pack = 16 // max(sizes)
            widest_offset = pack - math.gcd(width, pack)
            assert plan.lanes * plan.cluster * plan.packs * pack >= width + widest_offset
            assert plan.packs * pack * max(sizes[0], 4) <= 128  # bytes of sums in registers
            assert plan.lanes * plan.rows <= 512 and plan.lanes * plan.rows % 32 == 0
            assert plan.cluster <= gpu.max_cluster
            assert plan.shared_bytes < gpu.block_bytes
            assert gpu.has_tma or plan.prefetch_rows == 0


@each_gpu
def test_a_backward_row_goes_to_the_column_kernel_only_if_the_chip_cannot_hold_it(gpu):
    for width, sizes, has_dsum in itertools.product(WIDTHS, BACKWARD_BYTES, [False, True]):
        if backward(gpu, width, sizes, has_dsum) is None:
            arithmetic = max(sizes[0], 4)
            element_bytes = arithmetic + (1 + has_dsum) * sizes[0] + sizes[1]
            # A block's share is rounded up to a whole number of packs for each of its warps.
            padding = 128 // arithmetic * 32
            in_registers, in_memory = 512 * 128 // arithmetic, gpu.block_bytes // element_bytes
            assert width / gpu.max_cluster + padding > min(in_registers, in_memory)


def test_a_smaller_cluster_is_planned_if_the_largest_cannot_run():
    assert backward(H100, 131_072).cluster == 16
    assert backward(H100._replace(max_cluster=8), 131_072)[2:5] == (8, 4, 1)


@each_gpu
def test_forward_plans_can_run_and_cover_the_row(gpu):
    for width, (x, total), rows in itertools.product(WIDTHS, FORWARD_BYTES, [1, 700, 100_000]):
        match forward(gpu, rows, width, (x, total)):
            case "few_rows", packs, warps:
                assert packs * warps * 32 * 16 >= width * x
            case "block_rows", lanes, block_rows, packs, shared_bytes:
                assert lanes * packs >= width * total // 16
                assert lanes * block_rows <= 1024 and lanes * block_rows % 32 == 0
                assert shared_bytes <= 32 * KB
            case "wide_rows", lanes, cluster, shared_bytes:
                assert gpu.has_tma and cluster <= gpu.max_cluster
                assert lanes * cluster * (8 * x // total) >= width * x // 16
                assert lanes <= 512 and lanes % 32 == 0
                assert shared_bytes < gpu.block_bytes
            case _:
                assert width * total > 64 * KB


@pytest.mark.parametrize(
    "name, widest",
    [
        ("T4", 32_768),
        ("A100", 32_768),
        ("RTX 4090", 32_768),
        ("RTX 5090", 196_608),
        ("H100", 524_288),
    ],
)
def test_the_widest_forward_row_that_stays_on_chip(name, widest):
    assert forward(GPUS[name], 1000, widest) != ("columns",)
    assert forward(GPUS[name], 1000, widest + 8) == ("columns",)


def test_a_ragged_row_stays_on_chip_where_its_parameters_do_not():
    assert forward(H100, 1000, 524_281, parameter_bytes=8) == forward(H100, 1000, 524_288)


@each_gpu
def test_pipeline_plans_can_run_and_cover_the_row(gpu):
    for width, is_backward in itertools.product(WIDTHS, [False, True]):
        if plan := planners.pipeline(gpu.limits, width, is_backward):
            lanes, cluster, step_rows, shared_bytes = plan
            assert 2 <= cluster <= gpu.max_cluster
            assert lanes * cluster * 5 >= width // 8 - 1  # packs, less that of the remainder
            assert lanes <= {1: 384, 2: 256}[step_rows] and lanes % 32 == 0
            assert shared_bytes < gpu.block_bytes
        else:
            assert gpu != H100 or not 16_384 < width <= 245_775


@each_gpu
def test_tile_plans_can_run_and_cover_the_array(gpu):
    backward_sums = 2 * 1024 * 8  # the most that the backward kernel adds to the plan's memory
    for width, inner, size in itertools.product(WIDTHS[::5], [1, 7, 24, 4096], [2, 4, 8]):
        pack = 1 if inner % (16 // size) else 16 // size
        plan = planners.tiles(gpu.limits, width, inner, pack, 2 * size, max(size, 4))
        lanes, lines, staged_steps, steps, tiles_per_row, shared_bytes = plan
        assert lines * steps >= width and tiles_per_row * lanes * pack >= inner
        assert 1 <= staged_steps <= steps
        assert lanes * lines <= 512 and lanes * lines % 32 == 0
        dsum_bytes = staged_steps * lanes * lines * pack * size * (staged_steps == steps)
        assert shared_bytes + dsum_bytes + backward_sums < gpu.block_bytes


@each_gpu
def test_sampler_plans_can_run(gpu):
    for rows, segments in itertools.product([1, 8, 33, 64, 150, 4096], [1, 17, 63, 297, 2048]):
        cluster, cached, dynamic = planners.sample(gpu.limits, rows, segments, SAMPLER_STATIC_BYTES)
        block_bytes = dynamic + SAMPLER_STATIC_BYTES
        assert 1 <= cluster <= min(gpu.max_cluster, 8)
        assert cluster == 1 or rows * cluster <= gpu.multiprocessors
        assert block_bytes <= gpu.block_bytes
        if rows > gpu.multiprocessors and cached:
            assert 2 * (block_bytes + gpu.reserved_bytes) <= gpu.multiprocessor_bytes


@each_gpu
def test_the_sampler_has_room_for_penalties(gpu):
    fixed = SAMPLER_STATIC_BYTES + 4656 + 16 * 2048  # PenaltyStorage, and each warp's segment
    fixed -= 4096 * (gpu.max_cluster == 1)  # the sums over a cluster
    *_, dynamic = planners.sample(gpu.limits, 1, 2**18 // 512, fixed)
    assert fixed + dynamic <= gpu.block_bytes


@each_gpu
def test_score_plans_can_run(gpu):
    for width, rows, keeps_row in itertools.product(WIDTHS, [1, 300, 100_000], [False, True]):
        plan = planners.scores(gpu.limits, rows, 2 * width, keeps_row)
        lanes, block_rows, cluster, cached_packs, shared_bytes = plan
        assert lanes * block_rows <= 512 and lanes * block_rows % 32 == 0
        assert cluster <= gpu.max_cluster and (cluster == 1 or block_rows == 1)
        assert (cached_packs > 0) == keeps_row
        assert 16 * cached_packs * lanes * block_rows < shared_bytes < gpu.block_bytes


def test_the_plans_that_were_tuned_on_an_h100():
    """The published figures rest on these. A change to one needs the benchmarks run again."""
    assert backward(H100, 128) == (8, 64, 1, 2, 2, 4, 99840)
    assert backward(H100, 768) == (32, 16, 1, 3, 1, 1, 77056)
    assert backward(H100, 4096) == (128, 4, 1, 4, 1, 4, 114944)
    assert backward(H100, 8192) == (256, 2, 1, 4, 1, 2, 131328)
    assert backward(H100, 12288) == (384, 1, 1, 4, 1, 1, 123072)
    assert backward(H100, 32768) == (352, 1, 4, 3, 2, 1, 135872)
    assert backward(H100, 50257) == (416, 1, 4, 4, 2, 0, 213824)
    assert backward(H100, 40001, has_dsum=False)[:5] == (160, 1, 8, 4, 2)
    assert backward(H100, 65537, has_dsum=False)[:5] == (352, 1, 8, 3, 2)
    assert backward(H100, 262144) == (512, 1, 16, 4, 1, 1, 167936)
    assert backward(H100, 128, (4, 4), False) == (8, 64, 1, 4, 1, 64, 67072)
    assert backward(H100, 4096, (4, 4), False) == (192, 2, 1, 6, 1, 2, 92352)
    assert forward(H100, 1, 4096) == ("few_rows", 2, 8)
    assert forward(H100, 8192, 128) == ("block_rows", 8, 16, 2, 128)
    assert forward(H100, 8192, 768) == ("block_rows", 32, 4, 3, 32)
    assert forward(H100, 8192, 4096) == ("block_rows", 128, 1, 4, 32)
    assert forward(H100, 8192, 4099) == ("block_rows", 128, 1, 4, 32)
    assert forward(H100, 1024, 131072) == ("wide_rows", 512, 4, 131584)
    assert forward(H100, 1024, 50257, has_residual=False)[:3] == ("wide_rows", 224, 4)
    assert forward(H100, 1024, 65537)[:3] == ("wide_rows", 128, 8)
    assert forward(H100, 1024, 200001)[:3] == ("wide_rows", 416, 8)
    blocks = {32771: (128, 8, 1), 65537: (352, 5, 1), 140001: (224, 16, 2), 200001: (320, 16, 1)}
    for width, block in blocks.items():
        assert {planners.pipeline(H100.limits, width, b)[:3] for b in (False, True)} == {block}
    assert planners.tiles(H100.limits, 256, 4096, 8, 4, 4) == (8, 32, 8, 8, 64, 67840)
    assert planners.tiles(H100.limits, 2051, 24, 8, 4, 4) == (2, 256, 4, 9, 2, 66624)
    assert planners.scores(H100.limits, 8192, 2 * 151_936, False) == (512, 1, 1, 0, 512)
    assert planners.scores(H100.limits, 2048, 2 * 151_936, True) == (256, 1, 4, 13, 54272)
    assert planners.scores(H100.limits, 2048, 2 * 256_000, True) == (256, 1, 8, 13, 55296)
    assert planners.sample(H100.limits, 1, 297, SAMPLER_STATIC_BYTES) == (8, 38, 97009)
    assert planners.sample(H100.limits, 64, 297, SAMPLER_STATIC_BYTES) == (2, 99, 221937)
    assert planners.sample(H100.limits, 256, 297, SAMPLER_STATIC_BYTES) == (1, 42, 105201)
