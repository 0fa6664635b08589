"""Serving under `jax.set_mesh`: a new grammar or a new request compiles nothing."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxkern import Grammar, Guide, Status
from support.guide import vocabulary
from support.helpers import kernels_in
from support.meshes import make_mesh

AB, CD = Grammar.from_choices(["ab"]), Grammar.from_choices(["cd"])
TOKENS = np.int32([ord("c")] * 4)
SLOTS = np.int32([0, 1, 0, 1])
ON_SLOT_1 = [Status.REJECTED, Status.RUNNING] * 2


@pytest.fixture(params=["Auto", "Explicit"])
def mesh(request):
    return make_mesh(request.param, (2, 1))


@pytest.fixture
def step():
    return jax.jit(lambda guide, state: guide.advance(state, TOKENS))


def under(mesh, inside):
    return jax.set_mesh(mesh) if inside else contextlib.nullcontext()


def make_guide():
    return Guide(vocabulary(), [AB, AB], capacity=4096)


@pytest.mark.parametrize("built", [False, True], ids=["built outside", "built inside"])
@pytest.mark.parametrize("updated", [False, True], ids=["updated outside", "updated inside"])
def test_replace_and_reset_recompile_nothing(mesh, step, built, updated):
    with under(mesh, built):
        guide = make_guide()
        state = guide.start(SLOTS)
    with under(mesh, updated):
        new_guide = guide.replace(1, CD)
        new_state = new_guide.reset(state, SLOTS == 1, 1)
    with jax.set_mesh(mesh):
        assert step(guide, state).done.all()
        assert step(new_guide, new_state).status.tolist() == ON_SLOT_1
    assert step._cache_size() == 1


@pytest.mark.parametrize("built", [False, True], ids=["built outside", "built inside"])
@pytest.mark.parametrize("rows", [jax.P(), jax.P("x")], ids=["replicated", "sharded"])
def test_a_serving_loop_compiles_once(mesh, step, built, rows):
    with under(mesh, built):
        guide = make_guide()
    with jax.set_mesh(mesh):
        slots = jax.device_put(SLOTS, rows)
        state = step(guide, guide.start(slots))
        guide = guide.replace(1, CD)
        for state in (guide.reset(state, state.done, slots), guide.start(slots)):  # noqa: B020
            assert step(guide, state).status.tolist() == ON_SLOT_1
        assert step._cache_size() == 1
        assert kernels_in(step.lower(guide, state).compile()) == {"guide_advance"}


UPDATES = {
    "replace": lambda guide: guide.replace(1, CD),
    "donate": lambda guide: guide.replace(1, CD, donate=True),
    "resize": lambda guide: guide.resize(4, 8192),
}


@pytest.mark.parametrize("update", UPDATES.values(), ids=UPDATES)
@pytest.mark.parametrize("place", ["one device", "sharded tables"])
def test_an_update_keeps_a_placement_that_the_user_chose(mesh, place, update):
    tables, *index = jax.tree.leaves(guide := make_guide())
    on_mesh = jax.NamedSharding(mesh, jax.P("x"))
    tables = jax.device_put(tables, mesh.devices[1, 0] if place == "one device" else on_mesh)
    with jax.set_mesh(mesh):
        guide = update(jax.tree.structure(guide).unflatten([tables, *index]))
    assert jax.tree.leaves(guide)[0].sharding == tables.sharding
    jax.tree.map(np.testing.assert_array_equal, guide, update(make_guide()))


def test_a_state_off_the_mesh_is_reset_from_arrays_on_it(mesh):
    guide = make_guide().replace(1, CD)
    state = guide.start(np.zeros(4, int))
    with jax.set_mesh(mesh):
        slots = jax.device_put(SLOTS, jax.P("x"))
        for where in (jnp.ones(4, bool), slots == 1):
            after = guide.advance(guide.reset(state, where, slots), TOKENS)
            assert after.status.tolist() == ON_SLOT_1


@pytest.mark.parametrize("closed_over", [False, True], ids=["arguments", "constants"])
def test_replace_and_reset_may_be_traced(mesh, closed_over):
    def admit(guide, state):
        guide = guide.replace(1, CD)
        return guide.advance(guide.reset(state, SLOTS == 1, 1), TOKENS).status

    guide = make_guide()
    state = guide.start(SLOTS)
    with jax.set_mesh(mesh):
        status = (
            jax.jit(lambda: admit(guide, state))() if closed_over else jax.jit(admit)(guide, state)
        )
    assert status.tolist() == ON_SLOT_1


def test_walk_from_replicated_rows_along_sharded_tokens(mesh):
    guide = make_guide()
    with jax.set_mesh(mesh):
        tokens = jax.device_put(np.int32([list(b"ab"), list(b"ax")]), jax.P("x"))
        compiled = jax.jit(Guide.walk).lower(guide, guide.start([0, 1]), tokens).compile()
        states = compiled(guide, guide.start([0, 1]), tokens)
    assert kernels_in(compiled) == {"guide_advance"}
    assert np.asarray(states.done).tolist() == [[False] * 3, [False, False, True]]
