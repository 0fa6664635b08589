"""Comparisons of arrays that are sharded along any axes."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import jaxkern as jk
from support.helpers import jit_calling
from support.meshes import bytes_received, collectives_in, make_mesh
from support.oracles.compare import ATOL, RTOL, assert_finds, coarse, expected


@pytest.fixture(params=["Auto", "Explicit"])
def mesh(request):
    with jax.set_mesh(mesh := make_mesh(request.param, (2, 2))):
        yield mesh


def collectives(compiled):
    return {(collective.kind, collective.size) for collective in collectives_in(compiled)}


def ops_of(module):
    return lambda a, b: (module.compare(a, b, RTOL, ATOL), module.allclose(a, b, RTOL, ATOL))


@pytest.mark.parametrize(
    "shape, spec, b_shape, b_spec",
    [
        ((16, 24), P("x"), (16, 24), P("x")),
        ((16, 24), P(None, ("y", "x")), (16, 24), P(None, ("y", "x"))),
        ((6, 5, 2), P("y", None, "x"), (6, 5, 2), P("y", None, "x")),
        ((4000,), P(("x", "y")), (4000,), P()),
        ((16, 24), P("x", "y"), (24,), P("y")),
        ((16, 24), P("x", "y"), (), P()),
        ((16, 1), P("x"), (1, 24), P(None, "y")),
    ],
    ids=str,
)
def test_the_kernel_runs_on_each_shard(rng, mesh, shape, spec, b_shape, b_spec):
    def draw(specials):
        return coarse(rng, shape, "bfloat16", specials), coarse(rng, b_shape)

    def placed(a, b):
        return jax.device_put(a, spec), jax.device_put(b, b_spec)

    compiled = jit_calling("compare allclose", ops_of(jk), *placed(*draw(0)))
    assert collectives(compiled) == {("all-reduce", 1)}
    reference = jax.jit(ops_of(jk.reference)).lower(*placed(*draw(0))).compile()
    assert bytes_received(compiled) <= bytes_received(reference)
    ones = np.ones(shape, jnp.bfloat16), np.ones(b_shape, "float32")
    last = ones[0].copy()
    last.flat[-1] = np.nan
    for a, b in [draw(0), draw(0), draw(0.02), ones, (last, ones[1])]:
        for function in (compiled, reference):
            found, close = function(*placed(a, b))
            assert_finds(found, expected(a, b))
            assert close == (found.mismatches == 0)


def test_shards_are_not_copied(mesh):
    a = jax.device_put(np.ones((512, 6, 512), "float32"), P("x", None, "y"))
    compiled = jit_calling("compare allclose", ops_of(jk), a, a)
    assert compiled.memory_analysis().temp_size_in_bytes < a.nbytes / 100


def test_a_tree_of_mixed_shardings(rng, mesh):
    specs = [P("x"), P(None, "y"), P("y", "x"), P(), P(), P()]
    shapes = [(8, 12), (8, 12), (4, 6), (8, 12), (7, 5), ()]
    a, b = ([coarse(rng, shape, "int32") for shape in shapes] for _ in "ab")
    args = jax.device_put((a, b), (specs, specs))
    compiled = jit_calling("compare allclose", ops_of(jk), *args)
    assert collectives(compiled) == {("all-reduce", 1)}
    for found in (compiled(*args)[0], jk.compare(*args)):
        for one, x, y in zip(found, a, b, strict=True):
            assert_finds(one, expected(x, y))


@pytest.mark.parametrize(
    "spec, b_spec",
    [
        (P("x", None), P("y", None)),
        (P("x", None), P(None, "x")),
        (P("x", None), P("y", "x")),
        (P("x", "y"), P("y", "x")),
        (P("y", None), P(("x", "y"), None)),
        (P(None, ("x", "y")), P(None, ("y", "x"))),
        (P("x"), P("y")),
        (P("x", None), P("x")),
    ],
    ids=str,
)
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_a_pair_that_is_sharded_differently_costs_no_more_than_the_reference(
    rng, kind, spec, b_spec
):
    a, b = (coarse(rng, (16, 24)[-len(s) :]) for s in (spec, b_spec))
    with jax.set_mesh(make_mesh(kind, (4, 2))):
        args = jax.device_put((a, b), (spec, b_spec))
        compare, allclose = (
            jit_calling(op, partial(getattr(jk, op), rtol=RTOL, atol=ATOL), *args)
            for op in ("compare", "allclose")
        )
        for ours, reference in [(compare, jk.reference.compare), (allclose, jk.reference.allclose)]:
            assert bytes_received(ours) <= bytes_received(jax.jit(reference).lower(*args).compile())
        assert_finds(compare(*args), expected(a, b))
        assert not allclose(*args)


def test_vmap_over_a_sharded_batch_of_sharded_arrays(rng, mesh):
    a, b, atol = coarse(rng, (4, 24)), coarse(rng, 24), np.arange(4, dtype="float32")
    args = jax.device_put((a, b, atol), (P("x", "y"), P("y"), P("x")))
    op = jax.vmap(lambda a, b, atol: jk.compare(a, b, RTOL, atol), (0, None, 0))
    compiled = jit_calling("compare", op, *args)
    assert collectives(compiled) == {("all-reduce", 2)}
    for row, fields in enumerate(zip(*jax.device_get(compiled(*args)), strict=True)):
        assert_finds(jk.Comparison(*fields), expected(a[row], b, atol=atol[row]))


@pytest.mark.parametrize("rows", [2, 6, 7])
def test_uneven_shards(rows):
    """XLA pads a slice that the devices do not divide, here with rows that differ."""
    sharding = jax.NamedSharding(make_mesh("Auto", (2, 2)), P(("x", "y")))
    op = jax.jit(lambda a, b: ops_of(jk)(a[:rows], b[:rows]))
    for row in range(rows + 1):
        a, b = np.ones((2, 8, 4), "float32")
        a[row], a[rows:] = 2, 3
        found, close = op(*jax.device_put((a, b), sharding))
        assert_finds(found, expected(a[:rows], b[:rows]))
        assert close == (row == rows)


def test_shard_map_compares_each_shard(rng, mesh):
    a, b = ([coarse(rng, (4, 24)), coarse(rng, 5)] for _ in "ab")
    specs = [P(("x", "y")), P()]

    @jax.shard_map(in_specs=(specs, specs), out_specs=tuple(specs))
    def op(a, b):
        sharded, replicated = jk.compare(a, b, RTOL, ATOL)
        return jax.tree.map(lambda x: x[None], sharded), replicated

    args = jax.device_put((a, b), (specs, specs))
    compiled = jit_calling("compare", op, *args)
    assert not collectives(compiled)
    sharded, replicated = jax.device_get(compiled(*args))
    assert_finds(replicated, expected(a[1], b[1]))
    for row, fields in enumerate(zip(*sharded, strict=True)):
        assert_finds(jk.Comparison(*fields), expected(a[0][[row]], b[0][[row]]))


@pytest.mark.parametrize("rows", [8, 6])
def test_assert_close_against_numpy(mesh, rows):
    wanted = np.arange(rows * 12.0).reshape(rows, 12)
    actual = wanted.astype("float32")
    jk.assert_close(jax.device_put(actual, P("x", "y")), wanted)
    actual[5, 7] = -1
    with pytest.raises(AssertionError, match=r"\(5, 7\) +-1\.0 +67\.0"):
        jk.assert_close(jax.device_put(actual, P("x", "y")), wanted)


def test_export_round_trips(rng, mesh):
    a, b = coarse(rng, (6, 8)), coarse(rng, (6, 8))
    args, op = jax.device_put((a, b), P("x", "y")), jax.jit(ops_of(jk))
    assert "@jaxkern_" not in jax.export.export(op, platforms=["tpu"])(*args).mlir_module()
    names = ("jaxkern_compare", "jaxkern_allclose")
    checks = list(map(jax.export.DisabledSafetyCheck.custom_call, names))
    exported = jax.export.export(op, platforms=["cpu"], disabled_checks=checks)(*args)
    loaded = jax.export.deserialize(exported.serialize()).call
    compiled = jit_calling("compare allclose", loaded, *args)
    assert collectives(compiled) == {("all-reduce", 1)}
    assert_finds(compiled(*args)[0], expected(a, b))
