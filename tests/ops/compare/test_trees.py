"""Matching the leaves of two trees by path."""

import collections
import re
import types
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk
from jaxkern._ops.compare.handlers import PAIRS_PER_LAUNCH
from support.helpers import jit_calling, run
from support.oracles.compare import ATOL, RTOL, assert_finds, coarse, expected

every_op = pytest.mark.parametrize("op", [jk.compare, jk.allclose, jk.assert_close])


class Subclass(dict):
    pass


@jax.tree_util.register_pytree_node_class
class Keyless:
    """JAX sees its values in the order given, and its names only as static data."""

    def __init__(self, data):
        self.data = dict(data)

    def tree_flatten(self):
        return list(self.data.values()), tuple(self.data)

    @classmethod
    def tree_unflatten(cls, names, values):
        return cls(dict(zip(names, values, strict=True)))


@jax.tree_util.register_pytree_node_class
class KeylessMapping(Keyless, collections.UserDict):
    pass


def mismatches(found):
    leaves = jax.tree.leaves(found, lambda x: isinstance(x, jk.Comparison))
    return [int(leaf.mismatches) for leaf in leaves]


@pytest.mark.parametrize(
    "kind",
    [
        collections.OrderedDict,
        lambda items: collections.defaultdict(list, items),
        collections.UserDict,
        types.MappingProxyType,
        Subclass,
        KeylessMapping,
    ],
)
def test_mappings_of_any_type_and_order(kind):
    x, y, z = (jnp.full(2, value) for value in (1.0, 2.0, 3.0))
    plain = {"a": x, "b": {"c": y, "d": z}}
    same = kind({"b": kind({"d": z, "c": y}), "a": x})
    swapped = kind({"a": x, "b": kind({"c": y, "d": x})})
    for a, b in [(plain, same), (same, plain), (same, same)]:
        assert jk.allclose(a, b)
        jk.assert_close(a, b)
    for a, b in [(plain, swapped), (swapped, plain), (same, swapped)]:
        found = run("compare", lambda a=a, b=b: jk.compare(a, b))
        assert mismatches([found["a"], found["b"]["c"], found["b"]["d"]]) == [0, 0, 2]
        with pytest.raises(AssertionError, match=r"1 of 3 leaves(?s:.*)\n\['b'\]\['d'\] "):
            jk.assert_close(a, b)


def test_attributes_and_positions_match_keys():
    class Layer(NamedTuple):
        w: object
        blocks: object
        bias: object = None

    found = jk.compare(Layer(1.0, [2.0, (3.0,)]), {"blocks": {1: [4.0], 0: 2.0}, "w": 1.0})
    assert type(found) is Layer
    assert mismatches(found) == [0, 0, 1]


def test_children_without_keys_match_only_in_equal_containers():
    assert jk.allclose([Keyless({"a": 1, "b": 2})], (Keyless({"a": 1, "b": 2}),))
    with pytest.raises(ValueError, match=r"but a\[0\] is .*'a', 'b'.* and b\[0\] .*'b', 'a'"):
        jk.allclose([Keyless({"a": 1, "b": 2})], [Keyless({"b": 1, "a": 2})])


def test_a_flax_model_its_state_its_pure_dict_and_its_swapped_copy():
    nnx = pytest.importorskip("flax.nnx")
    from jaxkern.nnx import swap_norms

    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.Linear(2, 3, use_bias=False, rngs=rngs),
        nnx.Dropout(0.5, rngs=rngs),
        nnx.LayerNorm(3, rngs=rngs),
    )

    def forms(model):
        state = nnx.state(model)
        return [model, state, nnx.to_pure_dict(state)]

    changed = swap_norms(model)
    changed.layers[2].scale[...] += 1
    for a in forms(model):
        for same, other in zip(forms(swap_norms(model)), forms(changed), strict=True):
            jk.assert_close(a, same)
            assert mismatches(jk.compare(a, other)) == [0, 0, 0, 0, 3]
    found = jk.compare(nnx.state(model), forms(changed)[2])
    assert nnx.to_pure_dict(found)["layers"][2]["scale"].max_abs_error == 1


def test_an_equinox_model_and_its_swapped_copy():
    eqx = pytest.importorskip("equinox")
    from jaxkern.equinox import swap_norms

    model = eqx.nn.Sequential([eqx.nn.LayerNorm(3)])
    swapped = swap_norms(model)
    jk.assert_close(model, swapped)
    changed = eqx.tree_at(lambda model: model.layers[0].bias, swapped, jnp.ones(3))
    assert mismatches(jk.compare(model, changed)) == [0, 3]


def test_an_equinox_model_that_holds_its_activation():
    eqx = pytest.importorskip("equinox")
    model = eqx.nn.MLP(2, 2, 3, depth=1, key=jax.random.key(0))
    changed = eqx.tree_at(lambda model: model.layers[1].bias, model, jnp.full(2, 9.0))
    assert jk.allclose(model, model)
    found = jk.compare(model, changed)
    assert mismatches(found) == [0, 0, 0, 2] and found.activation is None
    with pytest.raises(AssertionError, match=r"1 of 4 leaves(?s:.*)\n.layers\[1\].bias"):
        jk.assert_close(model, changed, order="model")

    other = eqx.tree_at(lambda model: model.activation, model, jnp.tanh)
    with pytest.raises(TypeError, match=r"actual\.activation must be .* the same function"):
        jk.assert_close(model, other)
    jk.assert_close(*eqx.filter((model, other), eqx.is_array))
    with pytest.raises(TypeError, match="actual must be an array"):
        jk.assert_close(jnp.tanh, jnp.tanh)


@every_op
@pytest.mark.parametrize(
    "b, message",
    [
        ({"x": [{"w": np.ones(4)}]}, r"\['x'\]\[0\]\['w'\] must have .*shape.* \(3,\) and \(4,\)"),
        ({"x": [{"v": 1}]}, r"corresponds to \w+\['x'\]\[0\]\['w'\], \w+\['x'\]\[0\]\['v'\]$"),
        ({"x": [{"w": np.ones(3)}, 2]}, r"nothing corresponds to (b|expected)\['x'\]\[1\]$"),
        ({"x": [{"w": "text"}, 2]}, r"nothing corresponds to (b|expected)\['x'\]\[1\]$"),
        ({"x": 1.0}, r"\['x'\] is of type list and \w+\['x'\] of type float"),
        ({"x": [{"w": None}]}, r"\['x'\]\[0\]\['w'\] of type NoneType"),
    ],
)
def test_a_mismatch_of_structure_or_shape_names_the_path(op, b, message):
    with pytest.raises(ValueError, match=f"^{op.__name__}: .*{message}"):
        op({"x": [{"w": jnp.ones(3)}]}, b)


@every_op
def test_every_missing_key_and_wrong_shape_is_listed_at_once(op):
    a = {f"own{i}": {"w": 1.0} for i in range(7)} | {"p": np.ones(2), "q": np.ones(3), "ok": 1.0}
    b = {"other": 1.0, "p": np.ones(3), "q": np.ones((3, 2)), "ok": 1.0}
    with pytest.raises(ValueError, match="must have one structure") as caught:
        op(a, b)
    message = str(caught.value)
    assert re.findall(r"\['own(\d)'\]\['w'\]", message) == list("0123456")
    assert re.search(r"(b|expected)\['other'\]\n", message)
    assert re.search(r"\['p'\] must .* got \(2,\) and \(3,\)\n", message)
    assert re.search(r"\['q'\] must .* got \(3,\) and \(3, 2\)$", message)
    assert "ok" not in message


def test_symbolic_shapes_that_may_differ_are_refused_by_their_path():
    a, b = (jax.ShapeDtypeStruct((n,), jnp.float32) for n in jax.export.symbolic_shape("n, m"))
    with pytest.raises(ValueError, match=r"compare: a\[0\] and b\[0\] .* got \(n,\) and \(m,\)"):
        jax.eval_shape(jk.compare, [a], [b])


def test_a_large_tree_is_compared_by_programs_of_bounded_size(rng):
    """XLA's cost is quadratic in a program's results, so this is what keeps the total linear."""
    compiles = []

    def listen(event, *_, **__):
        compiles.append(event.endswith("backend_compile_duration"))

    a, b = (list(coarse(rng, (3 * PAIRS_PER_LAUNCH + 2, 11))) for _ in "ab")
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        found = jk.compare(a, b, RTOL, ATOL)
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert sum(compiles) == 2  # one for the three full calls, and one for the last two leaves
    for one, x, y in zip(found, a, b, strict=True):
        assert_finds(one, expected(x, y))
    with pytest.raises(AssertionError, match=rf"1 of {len(a)} leaves(?s:.*)\n\[{len(a) - 1}\] "):
        jk.assert_close(a, [*a[:-1], a[-1] + 1])


def test_the_unused_results_of_a_large_tree_are_not_unstacked(rng):
    a, b = (list(coarse(rng, (2 * PAIRS_PER_LAUNCH, 3))) for _ in "ab")

    def last_error(a, b):
        return jk.compare(a, b, RTOL, ATOL)[-1].max_abs_error

    compiled = jit_calling("compare compare_unstack", last_error, a, b)
    assert re.findall(r'fields = "(\d+)"', compiled.as_text()) == ["1"]
    assert compiled(a, b) == expected(a[-1], b[-1]).max_abs_error
