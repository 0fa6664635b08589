"""Python numbers and tolerances that the other side's dtype cannot hold."""

import enum
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk
from support.helpers import jit_calling, run
from support.oracles.compare import assert_finds, coarse, expected

both = pytest.mark.parametrize("module", [jk, jk.reference], ids=["op", "reference"])
EXACT = {"rtol": 0, "atol": 0}


class Size(enum.IntEnum):
    LARGE = 2**40


class Real(float):
    pass


def passes(assert_close, *args, **kwargs):
    try:
        assert_close(*args, **kwargs)
    except AssertionError:
        return False
    return True


def answers(module, a, b, **tolerances):
    """Whether each of the three functions finds the pair close."""
    return [
        bool(module.allclose(a, b, **tolerances)),
        not module.compare(a, b, **tolerances).mismatches,
        passes(module.assert_close, a, b, **tolerances),
    ]


@both
@pytest.mark.parametrize(
    "value, dtype, number, tolerances, close",
    [
        (np.inf, "float32", 1e300, {}, False),
        (-np.inf, "bfloat16", -1e39, {}, False),
        (np.inf, "float32", 10**40, {}, False),
        (np.inf, "float32", Real(1e300), {}, False),
        (np.inf, "float32", np.inf, {}, True),
        (3.4e38, "float32", 3.41e38, {"rtol": 0.01}, True),
        (0, "float32", 1e-300, {"atol": 0}, False),
        (0, "float32", 1e-40, {"atol": 0}, False),
        (0, "float32", 1e-300, {}, True),
        (1 / 3, "float32", 1 / 3, EXACT, True),
        (2**24, "float32", 2**24 + 1, EXACT, False),
        (123456792, "float32", 123456790, EXACT, False),
        (2**70, "float32", 2**70, EXACT, True),
        (0.1, "float32", 0.1, EXACT, True),
        (0.1, "bfloat16", 0.1, EXACT, False),
        (0, "int32", Size.LARGE, {}, False),
        (2**24 + 1, "int32", 2.0**24, EXACT, False),
    ],
    ids=str,
)
def test_a_number_keeps_its_value(module, value, dtype, number, tolerances, close):
    array = jnp.asarray(np.array(value, jnp.dtype(dtype)))
    assert answers(module, array, number, **tolerances) == [close] * 3
    assert answers(module, number, array, **tolerances) == [close] * 3


def test_a_number_beside_a_traced_array():
    assert not run("allclose", lambda a: jk.allclose(a, 1e300), jnp.array([jnp.inf]))
    assert not run("allclose", lambda a, t: jk.allclose(a, 1e-300, t, t), jnp.zeros(1), 0.0)
    found = run("compare", lambda a: jk.compare(a, 1e-300), jnp.zeros(2))
    assert_finds(found, jk.Comparison(0, 0, 1, [0]))


def test_an_ordinary_number_is_compared_in_f32():
    compiled = jit_calling("allclose", lambda a: jk.allclose(a, math.pi), jnp.ones(3))
    assert "f64" not in compiled.as_text()


def test_two_numbers():
    assert jk.allclose([2**70, 2.0**70], [2.0**70, 2**70], **EXACT)
    assert not jk.allclose(2**63 + 1, 2**63)


@pytest.mark.parametrize("op", [jk.allclose, jk.compare, jk.assert_close])
def test_an_int_that_no_dtype_holds_is_refused_by_its_path(op):
    where = rf"{op.__name__}: \w+\['n'\] must"
    with pytest.raises(TypeError, match=f"{where} fit in 64 bits .* of 65 bits"):
        op({"n": jnp.int32(1)}, {"n": 2**64})
    with pytest.raises(OverflowError, match=f"{where} be within the range of f64"):
        op({"n": jnp.float32(1)}, {"n": 10**400})


@both
@pytest.mark.parametrize(
    "a, b, rtol, atol, close",
    [
        (np.inf, 1, 0, 1e300, False),
        (np.inf, 1, 0, np.float64(1e300), False),
        (np.inf, 1, 0, 10**400, False),
        (np.inf, 1, 1e300, 0, False),
        (np.inf, 1e10, 1e30, 0, False),
        (1, 0, 1e300, 2, True),
        (1e10, 1e-30, 1e39, 0, False),
        (3e38, -3e38, 0, 5e38, False),
        (3e38, -3e38, 0, 7e38, True),
        (3e38, -3e38, 1.5, 0, False),
        (2**39, 0, 0, 2**40, True),
        (1, 1, 1e-300, 1e-300, True),
    ],
    ids=lambda value: str(value)[:8],
)
def test_tolerances_past_the_range_of_f32(module, a, b, rtol, atol, close):
    assert answers(module, jnp.float32(a), jnp.float32(b), rtol=rtol, atol=atol) == [close] * 3


def test_an_f64_tolerance_does_not_become_infinite(x64):
    a, b = jnp.float32(jnp.inf), jnp.float32(1)
    assert not run("allclose", jk.allclose, a, b, 0.0, 1e300)
    assert not jk.allclose(a, b, jnp.float64(1e300))


def test_narrow_floats_in_f64_arithmetic(rng, x64):
    """An rtol above 1 calls for it. The errors keep the dtype that the leaves give them."""
    dtypes = [("float32", "float32"), ("bfloat16", "bfloat16"), ("float16", "float32")]
    a, b = ([coarse(rng, 9000, pair[side], 0.001) for pair in dtypes] for side in range(2))

    def ops(a, b):
        return jk.compare(a, b, 2, 0.25), jk.allclose(a[0], a[0], 2, equal_nan=True)

    found, close = run("compare allclose", ops, a, b)
    assert close
    for one, x, y in zip(found, a, b, strict=True):
        assert one.max_abs_error.dtype == jnp.float32
        assert_finds(one, expected(x, y, 2, 0.25))


def test_a_symbolic_size_is_a_number():
    def ops(x):
        return jk.allclose(x, x.shape[0]), jk.allclose(x, 0.0, atol=x.shape[0])

    call = jax.export.export(
        jax.jit(ops),
        disabled_checks=[jax.export.DisabledSafetyCheck.custom_call("jaxkern_allclose")],
    )(jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), jnp.float32)).call
    assert list(call(jnp.full(3, 3.0))) == [True, True]
    assert list(call(jnp.full(3, 4.0))) == [False, False]
