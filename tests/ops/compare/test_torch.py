"""PyTorch's tensors as leaves. All but the first two tests need torch."""

import subprocess
import sys
import types

import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk
from support.oracles.compare import ATOL, RTOL, assert_finds, coarse, expected


def test_torch_is_never_imported(tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    script = "import sys; sys.path.insert(0, sys.argv[1]); import jaxkern; jaxkern.allclose({}, {})"
    script += "; print(jaxkern.allclose(1.0, 1.0))"
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True)
    assert output == "True\n"


def test_a_tensor_that_cannot_be_read_is_refused_by_its_path(monkeypatch):
    class Tensor:
        def detach(self):
            raise RuntimeError("it has no data")

    monkeypatch.setitem(sys.modules, "torch", types.SimpleNamespace(Tensor=Tensor))
    with pytest.raises(TypeError, match=r"compare: b\[0\] is a torch tensor .*: it has no data"):
        jk.compare([1.0], [Tensor()])


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(params=["cpu", "cuda"])
def device(request, torch):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs torch with CUDA")
    return request.param


@pytest.mark.parametrize(
    "dtype", ["bfloat16", "float16", "float32", "float64", "float8_e4m3fn", "int64", "bool"]
)
def test_dtypes_and_strides(rng, torch, device, dtype):
    a, b = coarse(rng, (6, 8), dtype), coarse(rng, (8, 3))
    tensor = torch.tensor(a.astype("float64")).to(getattr(torch, dtype)).to(device)
    assert_finds(jk.compare(tensor[::2].T, b, RTOL, ATOL), expected(a[::2].T, b))
    assert jk.allclose(tensor[1, 2].expand(5), a[1, 2], 0, 0)
    jk.assert_close([tensor, tensor[0, 0]], [a, a[0, 0]], rtol=0, atol=0)


def test_a_state_dict_and_parameters(torch, device):
    layer = torch.nn.Linear(2, 3, dtype=torch.bfloat16, device=device)
    torch.nn.init.constant_(layer.weight, 0.5)
    torch.nn.init.ones_(layer.bias)
    ported = {"bias": jnp.ones(3), "weight": jnp.full((3, 2), 0.505)}  # within bf16's tolerance
    for original in (layer.state_dict(), dict(layer.named_parameters())):
        jk.assert_close(ported, original)
        with pytest.raises(AssertionError, match=r"\['bias'\] +float32/bfloat16\[3\] .* 2\.0 +1 "):
            jk.assert_close({**ported, "bias": jnp.full(3, 2.0)}, original)
    assert jk.allclose(layer(torch.ones_like(layer.weight[0])), 2.0)


def test_64_bits_are_kept_without_x64(torch):
    assert not jk.allclose(torch.tensor([2**32]), jnp.zeros(1, "int32"))
    assert not jk.allclose(torch.tensor([1 + 1e-12], dtype=torch.float64), 1.0, 0, 0)


def test_lazy_and_sparse_tensors(torch):
    z = torch.tensor([1 + 2j])
    tensors = [z.conj(), z.conj().imag, torch.eye(2).to_sparse()]
    jk.assert_close(tensors, [np.array([1 - 2j]), np.array([-2.0]), np.eye(2)])
    with pytest.raises(TypeError, match="allclose: a is a torch tensor that cannot be read"):
        jk.allclose(torch.ones(1, device="meta"), 1.0)


def test_a_tensor_may_be_updated_once_the_call_returns(torch):
    tensor, ones = torch.ones(1 << 22), jnp.ones(1 << 22)
    for _ in range(3):
        found = jk.compare(tensor.fill_(1), ones)
        tensor[-1] = 2
        assert found.mismatches == 0
