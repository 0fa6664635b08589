import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

import jaxkern as jk
from jaxkern._ops.compare.mesh import Shards
from support.helpers import FLOAT_DTYPES, huge, jit_calling, kernels_in, normal, run
from support.oracles.compare import ATOL, RTOL, assert_finds, coarse, expected

both = pytest.mark.parametrize("module", [jk, jk.reference], ids=["op", "reference"])
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
DTYPES = [*FLOAT_DTYPES, *INTEGERS, "bool"]


def check(pairs, equal_nan=False, rtol=RTOL, atol=ATOL):
    """Both kernels, on all the pairs in one call."""

    def ops(a, b, rtol, atol):
        return jk.compare(a, b, rtol, atol, equal_nan), jk.allclose(a, b, rtol, atol, equal_nan)

    found, close = run("compare allclose", ops, *zip(*pairs, strict=True), rtol, atol)
    wanted = [expected(a, b, rtol, atol, equal_nan) for a, b in pairs]
    for one, other in zip(found, wanted, strict=True):
        assert_finds(one, other)
    assert close == (not any(one.mismatches for one in wanted))


@pytest.mark.parametrize("specials, equal_nan", [(0, False), (0.001, False), (0.7, True)])
def test_every_pair_of_dtypes(rng, x64, specials, equal_nan):
    pairs = [
        [coarse(rng, (3, 3001), dtype, specials) for dtype in dtypes]
        for dtypes in itertools.product(DTYPES, repeat=2)
    ]
    check(pairs, equal_nan)


@pytest.mark.parametrize("dtypes", [FLOAT_DTYPES[:2], ["float64"] * 2, ["int8", "uint64"]], ids=str)
@pytest.mark.parametrize("equal_nan", [False, True])
def test_each_pair_of_values(x64, dtypes, equal_nan):
    values = np.array([0, 1, 5, 6, 127], float)
    if "int8" not in dtypes:
        values = np.array([*values, -0.0, -6, np.inf, -np.inf, np.nan, -np.nan])
    pairs = list(itertools.product(values, repeat=2))
    a, b = (np.repeat(side[:, None], 8, 1) for side in np.transpose(pairs))
    a, b = a.astype(dtypes[0]), b.astype(dtypes[1])
    for module in (jk, jk.reference):
        op = jax.vmap(lambda a, b, module=module: module.compare(a, b, RTOL, ATOL, equal_nan))
        found = jax.device_get(run("compare" if module is jk else "", op, a, b))
        for row, fields in enumerate(zip(*found, strict=True)):
            assert_finds(jk.Comparison(*fields), expected(a[row], b[row], equal_nan=equal_nan))


@given(
    st.lists(
        st.tuples(
            mutually_broadcastable_shapes(num_shapes=2, max_dims=4, min_side=0, max_side=9),
            st.sampled_from([(), (8,), (48,)]),
            st.tuples(st.sampled_from(DTYPES), st.sampled_from(DTYPES), st.booleans()),
            st.sampled_from([0, 0, 0.05, 1]),
        ),
        min_size=1,
        max_size=2,
    ),
    st.booleans(),
    st.integers(0, 2**32),
)
def test_random_trees_without_x64(leaves, equal_nan, seed):
    rng = np.random.default_rng(seed)
    a, b = [], []
    for (shapes, _), line, (a_dtype, b_dtype, alike), specials in leaves:
        a.append(coarse(rng, shapes[0] + line, a_dtype, specials))
        b.append(coarse(rng, shapes[1] + line, a_dtype if alike else b_dtype, specials))
    wanted = [expected(x, y, equal_nan=equal_nan) for x, y in zip(a, b, strict=True)]
    for module in (jk, jk.reference):
        for one, other in zip(module.compare(a, b, RTOL, ATOL, equal_nan), wanted, strict=True):
            assert_finds(one, other)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64", "int8", "int64"])
def test_broadcasting(rng, x64, dtype):
    shapes = [((300, 64), (64,)), ((300, 64), (300, 1)), ((300, 63), (63,)), ((), (9001,))]
    shapes += [((50, 1, 16), (1, 40, 16)), ((7, 1, 5, 1), (3, 1, 800)), ((1, 1), ())]
    shapes += [((width, 16), (16,)) for width in range(2, 22)]  # more layouts than a launch takes
    check([[coarse(rng, shape, dtype, 0.001) for shape in pair] for pair in shapes])


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "int16"])
def test_the_first_of_the_worst_is_found_anywhere_in_a_long_array(rng, dtype):
    a = np.ones(3_000_005, jnp.dtype(dtype))
    compare = jit_calling("compare", jk.compare, a, a)
    assert_finds(compare(a, a), jk.Comparison(0, 0, 0, [0]))
    for at in (0, 1, 8191, 8192, a.size - 1, *rng.integers(0, a.size, 3)):
        b = a.copy()
        b[rng.integers(0, a.size, 50)] = 2
        b[[at, *rng.integers(at, a.size, 50)]] = 4
        assert_finds(compare(a, b), jk.Comparison(np.sum(a != b), 3, 0.75, [at]))


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_the_worst_is_found_before_and_after_a_lone_special_value(rng, x64, dtype):
    pairs = []
    specials = [(-np.inf, -np.inf), (np.nan, np.nan), (np.inf, 1), (1, np.nan)]
    for special, worst in itertools.product(specials, [[1500], [7000], [1500, 7000]]):
        a, b = coarse(rng, 9001, dtype), coarse(rng, 9001, dtype)
        a[4500], b[4500] = special
        a[worst], b[worst] = 100, 2
        pairs.append((a, b))
    check(pairs, equal_nan=True)


@both
def test_rounding_errors_in_random_data(rng, module):
    b = normal(rng, (257, 1031))
    a = b.astype(jnp.bfloat16)
    assert_finds(module.compare(a, b, 2**-9, 2**-12), expected(a, b, 2**-9, 2**-12))


def test_more_leaves_than_one_launch_takes(rng):
    dtypes = itertools.cycle(["float32", "bfloat16", "int32", "bool"])
    a = [coarse(rng, (rng.integers(1, 99), 101), next(dtypes)) for _ in range(365)]
    check([(x, coarse(rng, x.shape, x.dtype)) for x in a])
    allclose = jit_calling("allclose", jk.allclose, a, a)
    assert allclose.as_text().count('custom_call_target="jaxkern_') == 1
    assert allclose(a, a)
    for leaf in (0, 1, 183, 359, 360, 364):
        b = [x.copy() for x in a]
        b[leaf][-1, -1] = not b[leaf][-1, -1]
        assert not allclose(a, b)


@pytest.mark.parametrize("shapes", [[(), ()], [(), (2, 3), (), (5,), (2, 1, 4)]], ids=str)
def test_each_leaf_of_a_batch_gets_its_own_results(rng, shapes):
    a, b = ([coarse(rng, (2, 35, *shape)) for shape in shapes] for _ in "ab")
    op = jax.vmap(jax.vmap(lambda a, b: jk.compare(a, b, RTOL, ATOL)))
    found = jax.device_get(run("compare", op, a, b))
    for row in np.ndindex(2, 35):
        for fields, x, y in zip(found, a, b, strict=True):
            assert_finds(jk.Comparison(*(f[row] for f in fields)), expected(x[row], y[row]))


@pytest.mark.parametrize("least_rank, unstack_calls", [(0, 4), (1, 1)])
def test_a_large_tree_is_read_by_one_call_and_xla_slices_nothing(rng, least_rank, unstack_calls):
    a, b = ([coarse(rng, (3,) * (least_rank + i % 3)) for i in range(130)] for _ in "ab")
    compiled = jit_calling("compare", lambda a, b: jk.compare(a, b, RTOL, ATOL), a, b)
    program = compiled.as_text()
    assert program.count('"jaxkern_compare"') == 1
    assert program.count('"jaxkern_compare_unstack"') == unstack_calls
    assert " slice(" not in program
    for found, x, y in zip(compiled(a, b), a, b, strict=True):
        assert_finds(found, expected(x, y))


@pytest.mark.parametrize("shape", [(3, 8200), (3, 8201), (70_000, 2)], ids=str)
def test_vmap_with_shared_leaves_and_a_tolerance_for_each(rng, shape):
    a, b, shared = coarse(rng, shape), coarse(rng, shape, "bfloat16"), coarse(rng, shape[1])
    atol = np.arange(len(a), dtype="float32") % 3

    def op(a, b, atol):
        return jk.compare([a, shared], [b, a], RTOL, atol)

    found = jax.device_get(run("compare", jax.vmap(op), a, b, atol))
    for row in (0, 1, len(a) - 1):
        first, second = jax.tree.map(lambda x, row=row: x[row], found)
        assert_finds(first, expected(a[row], b[row], atol=atol[row]))
        assert_finds(second, expected(shared, a[row], atol=atol[row]))


@both
@pytest.mark.parametrize(
    "a, b, wanted",
    [
        ([1.0, 1e30, np.inf, np.nan], [1.0, 1.0, 1.0, 1.0], (3, np.nan, np.nan, [2])),
        ([3e38, 0.0, 1.0, 1.0], [-3e38, 0.0, 1.0, -np.inf], (2, np.inf, np.inf, [3])),
        ([-np.inf, 1000.0, 1.5, 0.0], [-np.inf, 1024.0, 1.0, 0.0], (1, 24, 0.5, [2])),
        ([2.0**126, 0.0, 0.0, 0.0], [2.0**127, 0.0, 0.0, 0.0], (1, 2.0**126, 0.5, [0])),
        ([0.0, 0.125, 0.0, 0.0], [0.0, 0.0, 0.0, 0.0], (0, 0.125, np.inf, [1])),
    ],
    ids=["non-finite first", "overflow second", "by excess", "huge", "over zero"],
)
def test_the_worst_element(module, a, b, wanted):
    found = module.compare(np.float32(a), np.float32(b), RTOL, ATOL)
    assert_finds(found, jk.Comparison(*wanted))


@both
@pytest.mark.parametrize(
    "a, b",
    [
        (np.array([7, 140499600015872]), np.array([7, 140499600015360])),
        (np.array([0, 2**32]), np.array([0, 0], "int32")),
        (np.array([2**63 - 1, 2**62 + 1]), np.array([2**63 - 2, 2**62 - 1])),
        (np.array([2**63 - 1]), np.array([-(2**63)])),
        (np.array([2**64 - 1], "uint64"), np.array([-1], "int8")),
        (np.array([-1], "int32"), np.array([2**32 - 1], "uint32")),
        (np.array([1, 2.0**53]), np.array([1, 2.0**53 - 1])),
        (np.array([1, 1 + 1e-12], ">f8"), np.ones(2, "float32")),
    ],
    ids=repr,
)
def test_numpy_leaves_are_not_narrowed(module, a, b):
    wanted = expected(a, b, 0, 0)
    assert wanted.mismatches > 0
    assert_finds(module.compare(a, b, 0, 0), wanted)
    assert_finds(jax.jit(lambda: module.compare(a, b, 0, 0))(), wanted)


def test_a_64_bit_numpy_leaf_under_transformations():
    wide = np.array([1, 1 + 1e-12])

    def differs(x):
        found = jk.compare(x, wide, 0, 0)
        return found.mismatches, 2 * found.max_abs_error > 1e-12

    rows = jnp.ones((3, 2))
    for mapped in (jax.vmap(differs), lambda rows: jax.lax.map(differs, rows)):
        assert np.array(run("compare", mapped, rows)).tolist() == [[1] * 3] * 2
        assert "f64" in jax.export.export(jax.jit(mapped), platforms=["tpu"])(rows).mlir_module()


@pytest.mark.parametrize("rtol, atol", [(-1.0, 0.0), (0.0, np.nan), (np.inf, 0.0), (0.0, np.inf)])
def test_odd_traced_tolerances(rng, rtol, atol):
    a, b = coarse(rng, 4000), coarse(rng, 4000)
    with np.errstate(all="ignore"):
        close = (a == b) | (np.abs(a - b) <= atol + rtol * np.abs(b))
    found = run("compare", jk.compare, a, b, rtol, atol)
    assert found.mismatches == np.sum(~close)
    assert found.worst_index == jax.jit(jk.reference.compare)(a, b, rtol, atol).worst_index


def test_leaves_without_a_kernel_leave_the_others_theirs():
    a = [jnp.array([1, 3 + 4j]), jnp.ones(2, jnp.float8_e4m3fn), jnp.ones((0, 2)), jnp.ones(2)]
    b = [jnp.array([1, 6 + 8j]), jnp.array([2.0, 1]), jnp.ones(2), jnp.array([1, 2])]
    a, b = [*a, jnp.ones((1,) * 8 + (2,), jnp.int4)], [*b, jnp.array([1, 2], jnp.int4)]
    wanted = [(1, 5, 0.5, [1]), (1, 1, 0.5, [0]), (0, 0, 0, [0, 0]), (1, 1, 0.5, [1])]
    wanted.append((1, 1, 0.5, [0] * 8 + [1]))
    for one, other in zip(run("compare", jk.compare, a, b), wanted, strict=True):
        assert_finds(one, jk.Comparison(*other))


@both
def test_the_result_has_the_structure_of_the_arguments(module):
    tree = {"w": jnp.ones((2, 3), jnp.bfloat16), "steps": (3, None)}
    found = module.compare(tree, tree)
    assert found["steps"][1] is None
    types = jax.tree.map(lambda x: jax.typeof(x).str_short(True), found)
    assert types["w"] == ("u32[]", "f32[]", "f32[]", "u32[2]")
    assert types["steps"][0] == ("u32[]", "f32[]", "f32[]", "u32[0]")
    assert module.compare({}, {}) == {}


def test_works_on_values_that_are_being_differentiated():
    def loss(x):
        found = jk.compare(x, 2.0)
        return x.sum() * found.max_abs_error, found

    gradient, found = run("compare", jax.grad(loss, has_aux=True), jnp.array([2.0, 5.0]))
    assert gradient.tolist() == [3, 3]
    assert_finds(found, jk.Comparison(1, 3, 1.5, [1]))


def test_export_round_trips_with_symbolic_shapes(rng):
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 8"), jnp.float32)
    a, b = coarse(rng, (3000, 8)), coarse(rng, (3000, 8))
    for module in (jk, jk.reference):
        export = jax.export.export(
            jax.jit(lambda a, b, module=module: module.compare(a, b, RTOL, ATOL)),
            disabled_checks=[jax.export.DisabledSafetyCheck.custom_call("jaxkern_compare")],
        )
        call = jax.export.deserialize(export(spec, spec).serialize()).call
        assert kernels_in(jax.jit(call).lower(a, b).compile()) == (
            {"compare"} if module is jk else set()
        )
        assert_finds(call(a, b), expected(a, b))


def test_an_export_of_a_tree_needs_one_name_allowed(rng):
    a, b = ([coarse(rng, shape) for shape in [(3, 5), (), (7,)]] for _ in "ab")
    exported = jax.export.export(
        jax.jit(lambda a, b: jk.compare(a, b, RTOL, ATOL)),
        disabled_checks=[jax.export.DisabledSafetyCheck.custom_call("jaxkern_compare")],
    )(a, b)
    compiled = jit_calling("compare", jax.export.deserialize(exported.serialize()).call, a, b)
    assert " slice(" not in compiled.as_text()
    for found, x, y in zip(compiled(a, b), a, b, strict=True):
        assert_finds(found, expected(x, y))


def test_the_form_for_a_mesh_on_one_device(rng):
    """One device gets all the partials, so a single GPU tests how the CUDA kernels write them."""
    a, b = coarse(rng, (3, 64, 4096)), coarse(rng, (3, 1, 4096))

    def ops(a, b):
        shards = Shards(a, b, jnp.float32(RTOL), jnp.float32([ATOL, 1, 99]), 2, False, devices=32)
        return shards.summarise()[:-1], shards.allclose()

    found, close = jax.device_get(run("compare allclose", ops, a, b))
    assert close.tolist() == [False, False, True]
    for row, atol in enumerate([ATOL, 1, 99]):
        assert_finds(jk.Comparison(*(x[row] for x in found)), expected(a[row], b[row], atol=atol))


LONG = 2**31 + 2**16


@huge
@pytest.mark.parametrize(
    "shape, b_shape, dtypes",
    [
        ((LONG + 3,), (LONG + 3,), ("bfloat16", "bfloat16")),
        ((2, LONG), (), ("int8", "int8")),
        ((LONG // 8, 8), (8,), ("bfloat16", "float32")),
        ((LONG // 8, 9), (9,), ("int8", "float16")),
    ],
    ids=["packs", "integers", "broadcast", "elements"],
)
def test_past_two_to_the_31_elements(shape, b_shape, dtypes):
    size, last = math.prod(shape), [length - 1 for length in shape]

    def ops(most, final):
        a = jax.lax.pad(jnp.full(size - 1, most, dtypes[0]), final.astype(dtypes[0]), [(0, 1, 0)])
        a, b = a.reshape(shape), jnp.ones(b_shape, dtypes[1])
        return jk.compare(a, b), jk.allclose(a, b)

    compiled = jit_calling("compare allclose", ops, 1, 1)
    assert compiled(1, 1)[1]
    for most, mismatches in [(1, 1), (2, min(size, 2**32 - 1))]:
        found, close = compiled(most, 4)
        assert_finds(found, jk.Comparison(mismatches, 3, 3, last))
        assert not close


@huge
def test_the_reference_and_the_report_past_two_to_the_32_elements():
    a, b = jnp.full((2**16, 1), 2.0).at[-1].set(3), jnp.ones(2**16 + 1).at[-1].set(0.5)
    for module in (jk, jk.reference):
        assert_finds(module.compare(a, b), jk.Comparison(2**32 - 1, 2.5, 5, [2**16 - 1, 2**16]))
    a = jax.lax.pad(jnp.ones(LONG, "int8"), jnp.int8(7), [(0, 1, 0)])
    with pytest.raises(AssertionError, match=rf"\({LONG},\) +7 +1 "):
        jk.assert_close(a, jnp.ones_like(a))


def test_an_axis_too_long_to_index():
    long = jax.ShapeDtypeStruct((2**32,), jnp.int8)
    with pytest.raises(ValueError, match=r"compare: a\[0\] and b\[0\] must have axes shorter"):
        jax.eval_shape(jk.compare, [long], [long])
