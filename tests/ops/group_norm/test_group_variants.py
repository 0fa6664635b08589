"""Calls that between them launch every instance of group norm's CUDA kernels."""

from functools import partial

import jax.numpy as jnp
import pytest

from support.group_norm import (
    BOTH_KERNELS,
    arguments,
    assert_exact,
    check_random,
    value_and_gradients,
)
from support.helpers import FLOAT_DTYPES, LOGIT_DTYPES, huge, needs_gpu, run
from support.launches import launching, recording

pytestmark = needs_gpu

PACKS = [(dtype, 1) for dtype in FLOAT_DTYPES] + list(zip(LOGIT_DTYPES, (8, 8, 4), strict=True))
both_layouts = pytest.mark.parametrize("axis", [-1, 1], ids=["last", "first"])


def both_directions(kernel, pack=r"\d"):
    return [f".*{kernel}<.*{direction}<.*, {pack}>" for direction in ("Forward", "Backward")]


def shape_of(axis, samples, channels, positions):
    return (samples, positions, channels) if axis == -1 else (samples, channels, positions)


def check_sizes(rng, axis, samples, channels, positions, dtype, **keywords):
    shape = shape_of(axis, samples, channels, positions)
    check_random(rng, shape, dtype, axis, **keywords)


@both_layouts
@pytest.mark.parametrize("dtype", LOGIT_DTYPES)
def test_a_cluster_holds_a_group(rng, axis, dtype):
    with launching(*both_directions("GroupsInClusters")):
        check_sizes(rng, axis, 2, 120, 200, dtype, num_groups=12, activation="silu")


@both_layouts
@pytest.mark.parametrize("dtype, pack", PACKS)
def test_a_group_too_wide_for_a_block(rng, x64, axis, dtype, pack):
    channels, positions = (602, 701) if pack == 1 else (528, 1400)
    kernels = [*both_directions("ReduceTiles", pack), *both_directions("MapTiles", pack)]
    with launching(*kernels, ".*FinishGroups<.*Forward<.*", ".*FinishGroups<.*Backward<.*"):
        check_sizes(rng, axis, 2, channels, positions, dtype, num_groups=2, activation="silu")


@both_layouts
def test_a_large_cluster(rng, axis):
    with recording() as launches:
        check_sizes(rng, axis, 1, 64, 64 * 64, "bfloat16", num_groups=4)
    if launches.compiled_for_hopper:
        launches.assert_has(*both_directions("GroupsInClusters"), in_clusters=True)


@both_layouts
def test_a_group_too_long_for_a_cluster(rng, axis):
    with launching(*both_directions("ReduceTiles")):
        check_sizes(rng, axis, 1, 16, 512 * 512, "bfloat16", num_groups=2)


def check_repeated(rng, axis, samples, channels, positions, repeats, dtype, **keywords):
    """Repeated positions keep their statistics, so a small oracle checks a large call."""
    shape = shape_of(axis, samples, channels, positions)
    along = shape.index(positions)
    args = arguments(rng, shape, (dtype, "float32", "float32"), axis)  # the sums would overflow f16
    keywords |= {"channel_axis": axis, "activation": "silu"}

    def repeated(x, weight, bias, dy):
        x, dy = (jnp.concatenate([a] * repeats, along) for a in (x, dy))
        y, dx, dweight, dbias = value_and_gradients(x, weight, bias, dy, **keywords)
        copies = [jnp.stack(jnp.split(a, repeats, along)) for a in (y, dx)]
        are_equal = jnp.array([(each == each[0]).all() for each in copies])
        return are_equal, copies[0][0], copies[1][0], dweight / repeats, dbias / repeats

    with recording() as launches:
        are_equal, *results = run(BOTH_KERNELS, repeated, *args)
    assert are_equal.all()
    assert_exact(results, args, **keywords)
    if launches.compiled_for_hopper:
        launches.assert_has(*both_directions("GroupsInGrid"))


@both_layouts
@pytest.mark.parametrize("dtype", LOGIT_DTYPES)
def test_the_grid_holds_groups(rng, axis, dtype):
    check_repeated(rng, axis, 1, 64, 4099, 64, dtype, num_groups=16)


@both_layouts
@pytest.mark.parametrize("samples, channels, groups", [(3, 136, 17), (5, 16, 1), (7, 40, 4)])
def test_the_grid_takes_rounds_that_overflow_it(rng, axis, samples, channels, groups):
    check_repeated(rng, axis, samples, channels, 8191, 32, "bfloat16", num_groups=groups)


def test_more_slabs_than_a_grid_has_rows(rng):
    with launching(*both_directions("GroupsInClusters")):
        check_sizes(rng, -1, 70_001, 8, 3, "float32", num_groups=2)


@huge
@both_layouts
@pytest.mark.parametrize(
    "channels, positions, groups",
    [(512, 512, 32), (64, 2**16, 4), (512, 512, 1)],
    ids=["clusters", "grid", "tiles"],
)
def test_past_two_billion_elements(rng, axis, channels, positions, groups):
    keywords = {"num_groups": groups, "channel_axis": axis, "activation": "silu"}
    args = arguments(rng, shape_of(axis, 1, channels, positions), "bfloat16", axis)

    def at_the_end(x, weight, bias, dy):
        pad = partial(jnp.pad, pad_width=[(2**31 // x.size + 1, 0), (0, 0), (0, 0)])
        y, dx, *others = value_and_gradients(pad(x), weight, bias, pad(dy), **keywords)
        return y[-1:], dx[-1:], *others

    assert_exact(run(BOTH_KERNELS, at_the_end, *args), args, **keywords)
