import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk
from support.helpers import LOGIT_DTYPES, f64, jit_calling, normal, run

both = pytest.mark.parametrize(
    "allclose", [jk.allclose, jk.reference.allclose], ids=["op", "reference"]
)
FLOAT_PAIRS = [*itertools.product(LOGIT_DTYPES, repeat=2), ("float64", "float64")]


@pytest.mark.parametrize("a_dtype, b_dtype", FLOAT_PAIRS)
@pytest.mark.parametrize("equal_nan", [False, True])
def test_each_pair_of_values_is_judged_as_by_numpy(rng, x64, a_dtype, b_dtype, equal_nan):
    values = np.array([0.0, -0.0, 1, -1, 6e4, np.inf, -np.inf, np.nan, *rng.normal(1, 0.3, 24)])
    a, b = np.repeat(values, 32).astype(a_dtype), np.tile(values, 32).astype(b_dtype)

    def each(a, b, rtol, atol):
        ops = (jk.allclose, jk.reference.allclose)
        return [jax.vmap(lambda x, y, op=op: op(x, y, rtol, atol, equal_nan))(a, b) for op in ops]

    expected = np.isclose(f64(a), f64(b), 0.125, 0.0625, equal_nan)
    for result in run("allclose", each, a, b, 0.125, 0.0625):
        np.testing.assert_array_equal(result, expected, strict=True)


@pytest.mark.parametrize(
    "dtype", ["bfloat16", "float32", "float64", "bool", "int16", "uint32", "int64"]
)
@pytest.mark.parametrize("size", [1, 7, 4096, 8197, 3_000_005])
def test_one_mismatch_is_found_anywhere(rng, x64, dtype, size):
    a = rng.integers(0, 2, size).astype(jnp.dtype(dtype))
    allclose = jit_calling("allclose", jk.allclose, a, a)
    assert allclose(a, a)
    for at in {0, size // 2, size - 1, *rng.integers(0, size, 3)}:
        b = a.copy()
        b[at] = not a[at]
        assert not allclose(a, b)


@pytest.mark.parametrize(
    "a_shape, b_shape",
    [
        ((300, 64), (64,)),
        ((300, 63), (300, 1)),
        ((), (9001,)),
        ((50, 1, 16), (1, 40, 16)),
        ((7, 1, 5, 1), (3, 1, 800)),
        ((1, 1), ()),
    ],
    ids=str,
)
def test_broadcasting(rng, a_shape, b_shape):
    a, b = normal(rng, a_shape), normal(rng, b_shape)
    allclose = jit_calling("allclose", jk.allclose, a, b, 0.0, 0.0)
    for _ in range(4):
        a, b = np.asarray(normal(rng, a_shape)), np.asarray(normal(rng, b_shape))
        widest = float(np.abs(a - b).max())
        assert allclose(a, b, 0.0, widest)
        assert not allclose(a, b, 0.0, widest * (1 - 1e-6))


def test_broadcast_operands_are_not_copied():
    compiled = jit_calling("allclose", jk.allclose, jnp.ones((4096, 1)), jnp.ones((1, 4096)))
    assert compiled.memory_analysis().temp_size_in_bytes < 4096


def test_more_broadcast_axes_than_the_kernel_takes():
    assert jk.allclose(jnp.ones((2, 1) * 5), jnp.ones((1, 2) * 5))
    assert not jk.allclose(jnp.ones((2, 1) * 5), jnp.zeros((1, 2) * 5))


@both
@pytest.mark.parametrize(
    "a, b, close",
    [
        (np.inf, np.inf, True),
        (np.inf, -np.inf, False),
        (1.0, np.inf, False),
        (np.nan, 1.0, False),
        (np.array([140499600015872]), np.array([140499600015360]), False),
        (np.array([2**32]), np.array([0]), False),
        (np.array([2**32]), np.array([0], "int32"), False),
        (np.array([2**32]), 2**32, True),
        (np.array([0], "int32"), 2**32, False),
        (np.array([2**64 - 1], "uint64"), np.array([-1]), False),
        (np.array([-1], "int32"), np.array([2**32 - 1], "uint32"), False),
        (np.array([-1], "int8"), np.array([-1], "int32"), True),
        (np.array([1_000_000], "int32"), np.array([1_000_001], "int32"), False),
        (np.array([1_000_000], "int32"), np.array([1_000_001], "float32"), True),
        (np.array([True]), np.array([1], "uint8"), True),
        (np.array([1e300]), np.array([2e300]), False),
        (np.array([257], "float32"), np.array([256], jnp.bfloat16), False),
        (np.array([256], jnp.bfloat16), 257.0, False),
        (np.array([1 + 1j], "complex64"), np.array([1 + 1.000001j], "complex64"), True),
        (np.array([1 + 1j], "complex64"), np.array([1], "float32"), False),
        (np.array([1.5], jnp.float8_e4m3fn), np.array([1.5], "float32"), True),
        (np.array([1.5], jnp.float8_e5m2), np.array([1], jnp.float8_e4m3fn), False),
        (np.ones((0, 3), "float32"), np.zeros(3, "float32"), True),
    ],
    ids=repr,
)
def test_hard_pairs_without_x64(allclose, a, b, close):
    for result in (allclose(a, b), jax.jit(lambda: allclose(a, b))()):
        assert (result.shape, result.dtype, bool(result)) == ((), bool, close)


def test_a_traced_array_against_a_64_bit_numpy_one():
    assert not jax.jit(lambda a: jk.allclose(a, np.array([2**32])))(jnp.zeros(1, "int32"))
    assert jax.jit(lambda a, rtol: jk.allclose(a, np.array([0.1]), rtol))(jnp.full(1, 0.1), 1e-6)
    assert not jk.allclose(jnp.full(1, 0.1), np.array([0.1]), rtol=1e-12, atol=0)


@both
def test_pytrees(allclose):
    tree = {"w": jnp.ones((2, 3)), "steps": [jnp.arange(3), None]}
    assert allclose(tree, tree)
    assert allclose({}, {})
    assert not allclose(tree, {**tree, "w": jnp.zeros(3)})


def test_works_on_values_that_are_being_differentiated():
    gradient = jax.grad(lambda x: jnp.where(jk.allclose(x, 2.0), x * 3, x))
    assert (gradient(2.0), run("allclose", gradient, 5.0)) == (3, 1)


@pytest.mark.parametrize(
    "arguments, error, message",
    [
        ({"b": {"w": np.ones(4)}}, ValueError, r"a\['w'\] and b\['w'\] .* got \(3,\) and \(4,\)"),
        ({"b": {"v": np.ones(3)}}, ValueError, "a and b must have one structure"),
        ({"b": {"w": "text"}}, TypeError, r"b\['w'\] must be an array, got str"),
        ({"b": {"w": jax.random.key(0)}}, TypeError, "a.* must hold numbers, got float32 and key"),
        ({"rtol": -1}, ValueError, "rtol must be at least 0, got -1"),
        ({"atol": np.ones(3)}, ValueError, r"atol must have shape \(\)"),
        ({"equal_nan": "yes"}, TypeError, "equal_nan must be a static bool"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=f"allclose: {message}"):
        jk.allclose(**{"a": {"w": jnp.ones(3)}, "b": {"w": jnp.ones(3)}, **arguments})
