"""Leaves on different devices or meshes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType, NamedSharding

import jaxkern as jk
from support.meshes import make_mesh
from support.oracles.compare import ATOL, RTOL, assert_finds, coarse, expected


def place(name):
    cpus = jax.devices("cpu")
    backwards = jax.sharding.Mesh(np.array(cpus[3::-1]), "z", (AxisType.Auto,))
    return {
        "default": jax.devices()[0],
        "cpu 5": cpus[5],
        "auto": NamedSharding(make_mesh("Auto", (2, 2)), P("x", "y")),
        "explicit": NamedSharding(make_mesh("Explicit", (2, 2)), P("x", "y")),
        "larger": NamedSharding(make_mesh("Explicit", (4, 2)), P("x")),
        "backwards": NamedSharding(backwards, P("z")),
    }[name]


@pytest.mark.parametrize(
    "first, second",
    [
        ("default", "cpu 5"),
        ("cpu 5", "explicit"),
        ("auto", "explicit"),
        ("auto", "backwards"),
        ("explicit", "larger"),
    ],
)
def test_the_two_sides_of_a_pair(rng, first, second):
    a, b = coarse(rng, (8, 4)), coarse(rng, (8, 4))
    x, y = jax.device_put(a, place(first)), jax.device_put(b, place(second))
    found = jk.compare(x, y, RTOL, ATOL)
    assert_finds(found, expected(a, b))
    assert len(found.mismatches.devices()) == max(len(x.devices()), len(y.devices()))
    assert not jk.allclose(x, y)
    assert jk.allclose(x, jax.device_put(a, place(second)))
    with pytest.raises(AssertionError, match="1 of 1 leaves"):
        jk.assert_close(x, y)


@pytest.mark.parametrize("context", [None, "larger"])
def test_each_pair_in_a_place_of_its_own(rng, context):
    places = [place(name) for name in ("default", "cpu 5", "explicit")]
    a, b = ([coarse(rng, (8, 4)) for _ in range(4)] for _ in "ab")
    x, y = ([*jax.device_put(side[:3], places), side[3].astype("float64")] for side in (a, b))
    atol = jax.device_put(ATOL, jax.devices("cpu")[7])
    with jax.set_mesh(context and place(context).mesh):
        for one, *pair in zip(jk.compare(x, y, RTOL, atol), a, b, strict=True):
            assert_finds(one, expected(*pair))
        assert jk.allclose(x, a)
        for leaf in range(4):
            assert not jk.allclose(x, [*x[:leaf], y[leaf], *x[leaf + 1 :]])
        with pytest.raises(AssertionError, match="4 of 4 leaves"):
            jk.assert_close(x, y)


def test_a_leaf_that_broadcasts_is_replicated_on_its_partners_mesh(rng):
    a, b = coarse(rng, (8, 4)), coarse(rng, 4)
    x, y = jax.device_put(a, place("explicit")), jax.device_put(b, place("cpu 5"))
    assert_finds(jk.compare(y, x, RTOL, ATOL), expected(b, a))


def test_a_64_bit_leaf_is_moved_whole():
    with jax.enable_x64(True):
        a = jax.device_put(np.array([2**32]), place("cpu 5"))
    b = jax.device_put(np.zeros(1, "int32"), place("default"))
    assert not jk.allclose(b, a)


def test_assert_close_on_concrete_arrays_while_tracing():
    a, b = (jax.device_put(np.float32(i), place(n)) for i, n in enumerate(["default", "cpu 5"]))
    with pytest.raises(AssertionError, match=r"0\.0 +1\.0"):
        jax.jit(lambda: jk.assert_close(a, b) or jnp.zeros(()))()
