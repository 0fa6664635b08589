import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk

TABLE = """\
assert_close: mismatches in 3 of 4 leaves, worst first

path         type                 mismatches  max abs  max rel  worst at  actual      expected  rtol, atol
['w'][1]     bfloat16/float32[4]  1 (25%)     nan      nan      (2,)      nan         1.0       0.016, 1e-05
['step']     int64[]              1 (100%)    4.29e+09 inf      ()        4294967296  0         exact
['w'][0]     float32[2, 3]        2 (33.3%)   0.5      0.5      (1, 2)    1.5         1.0       1.3e-06, 1e-05"""  # noqa: E501


@pytest.mark.parametrize("module", [jk, jk.reference], ids=["op", "reference"])
def test_the_table(module):
    first = jnp.array([[1, 1.25, 1], [1, 1, 1.5]])
    second = jnp.array([1, 1, jnp.nan, 1], jnp.bfloat16)
    actual = {"ok": jnp.ones(2), "step": np.int64(2**32), "w": [first, second]}
    expected = {"ok": np.ones(2), "step": np.int64(0), "w": [jnp.ones((2, 3)), jnp.ones(4)]}
    with pytest.raises(AssertionError) as caught:
        module.assert_close(actual, expected)
    lines = str(caught.value).splitlines()
    assert [line.split() for line in lines] == [line.split() for line in TABLE.splitlines()]
    assert {line.index("(", line.index("%)")) for line in lines[3:]} == {lines[2].index("worst at")}


@pytest.mark.parametrize(
    "dtypes, passes, fails",
    [
        (["float16"] * 2, 2**-10, 2**-9),
        (["bfloat16"] * 2, 2**-6, 3 * 2**-7),
        (["float32"] * 2, 1.1e-5, 1.2e-5),
        (["complex64"] * 2, 1.1e-5, 1.2e-5),
        (["float64"] * 2, 1.9e-7, 2.1e-7),
        (["float64", "bfloat16"], 0.016, 0.0161),
        (["float32", "int32"], 1.1e-5, 1.2e-5),
        (["int32"] * 2, 0, 1),
    ],
    ids=str,
)
def test_default_tolerances(dtypes, passes, fails):
    expected = np.ones(3, dtypes[1])
    assert jk.assert_close(np.full(3, 1 + passes, dtypes[0]), expected) is None
    with pytest.raises(AssertionError, match=r"\(array\) .* 3 \(100%\)"):
        jk.assert_close(np.full(3, 1 + fails, dtypes[0]), expected)


def test_given_settings():
    jk.assert_close([1.1, 1e-8], [1.0, 0.0], rtol=jnp.float32(0.2))  # atol keeps its default
    jk.assert_close(np.nan, np.nan, equal_nan=True)
    with pytest.raises(AssertionError, match=r"1\.1 +1\.0 +1e-07, 0\.05"):
        jk.assert_close(1.1, 1.0, atol=0.05)


def test_a_long_table_is_cut():
    with pytest.raises(
        AssertionError, match=r"(?s)in 99 of 100 .*\n\[99\].*\n\[60\].*\nand 59 more"
    ):
        jk.assert_close([np.float32(i) for i in range(100)], [np.float32(0)] * 100)


def test_only_summaries_leave_the_device(monkeypatch):
    sizes, a = [], jnp.arange(1000.0)
    array_type, to_host = type(a), type(a).__array__

    def watched(array, *args, **kwargs):
        sizes.append(array.size)
        return to_host(array, *args, **kwargs)

    monkeypatch.setattr(array_type, "__array__", watched)
    with pytest.raises(AssertionError, match=r"\(999,\) +999\.0 +-999\.0"):
        jk.assert_close(a, -a)
    assert max(sizes) == 1


def test_bad_arguments():
    with pytest.raises(
        ValueError, match=r"actual and expected must have one shape, got \(3,\) and"
    ):
        jk.assert_close(jnp.ones(3), 1.0)
    with pytest.raises(ValueError, match="assert_close: rtol must be at least 0"):
        jk.assert_close(1.0, 1.0, rtol=-1.0)
    with pytest.raises(TypeError, match="assert_close: its arguments must be concrete"):
        jax.jit(jk.assert_close)(1.0, 1.0)
