"""What a server asks of the ops: many threads, and no leak."""

import ctypes
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk
from support.cases import make_guide
from support.helpers import assert_same, jit_calling, normal

THREADS = 8
DECODE_KERNELS = "norm guide_bitmask sample guide_advance"


def decode_step(guide, state, key, hidden):
    logits, _ = jk.add_rms_norm(hidden, hidden)
    tokens = jk.sample(key, logits, top_k=40, top_p=0.9, bitmask=guide.bitmask(state))
    state = guide.advance(state, tokens)
    return guide.reset(state, state.done, 0, max_tokens=8), tokens


def test_eight_threads_at_once(rng):
    def everything(guide, key, x, weight):
        def loss(x, weight):
            hidden = jk.merge_embeddings(jk.splice(x, x[0, :9], 3), x[1], x[..., 0] > 2)
            return jnp.sin(jk.layer_norm(jk.residual_add(hidden, x), weight)).sum()

        state, tokens = decode_step(guide, guide.start(np.zeros(16, "int32")), key, x[:, 0])
        masked = guide.mask(x[:, 0], state)
        return tokens, masked, jk.allclose(x, x[0]), *jax.grad(loss, (0, 1))(x, weight)

    guide = make_guide()
    # Large enough for the CPU kernels to share the thread pool.
    inputs = [
        (guide, jax.random.key(i), jnp.asarray(normal(rng, (16, 128, 256))), normal(rng, 256))
        for i in range(THREADS)
    ]
    others = "norm_backward splice merge_embeddings residual_add apply_token_bitmask allclose"
    compiled = jit_calling(f"{DECODE_KERNELS} {others}", everything, *inputs[0])
    start = threading.Barrier(THREADS)

    def repeat(args):
        start.wait(timeout=60)
        return [jax.device_get(compiled(*args)) for _ in range(4)]

    with ThreadPoolExecutor(THREADS) as pool:
        repeats = list(pool.map(repeat, inputs))
    for args, results in zip(inputs, repeats, strict=True):
        alone = compiled(*args)
        assert np.isfinite(alone[-1]).all()
        for result in results:
            jax.tree.map(assert_same, result, alone)


class _MallocInfo(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_size_t * 10),)


_MAPPED, _ALLOCATED = 4, 7  # hblkhd and uordblks
_mallinfo = getattr(ctypes.CDLL(None), "mallinfo2", None)


def bytes_in_use():
    """On the host and on the device. A leak could fill freed memory and leave the RSS alone."""
    gc.collect()
    _mallinfo.restype = _MallocInfo
    host = _mallinfo().counts
    device = jax.devices()[0].memory_stats() or {}
    return np.array([host[_MAPPED] + host[_ALLOCATED], device.get("bytes_in_use", 0)])


@pytest.mark.skipif(_mallinfo is None, reason="needs glibc 2.33")
def test_100000_decode_steps_leak_nothing(rng):
    def hundred_steps(guide, hidden, state, key):
        keys = jax.random.split(key, 101)
        state, _ = jax.lax.scan(lambda s, k: decode_step(guide, s, k, hidden), state, keys[1:])
        return state, keys[0]

    guide, hidden = make_guide(), jnp.asarray(normal(rng, (2, 256)))
    carry = guide.start([0, 1]), jax.random.key(0)
    compiled = jit_calling(DECODE_KERNELS, hundred_steps, guide, hidden, *carry)
    in_use = []
    for calls in (50, 1000):
        for _ in range(calls):
            carry = jax.block_until_ready(compiled(guide, hidden, *carry))
        in_use.append(bytes_in_use())
    host_growth, device_growth = in_use[1] - in_use[0]
    # XLA's CPU runtime takes some 5 MB over a program's first 100,000 steps, with no kernel too.
    assert host_growth < 8 << 20
    assert device_growth <= 0
    assert not carry[0].done.any()
