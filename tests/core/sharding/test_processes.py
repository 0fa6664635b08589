"""What crosses from one process to another: collectives, and the compilation cache."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import jaxkern as jk

pytestmark = pytest.mark.xdist_group("processes")


def run_workers(arguments, devices, **settings):
    """Runs a worker for each list of `arguments`, all at once, and returns what each prints."""
    folders = Path(jk.__file__).parents[1], Path(__file__).parents[2]
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(map(str, folders)),
        "JAX_PLATFORMS": "cpu",
        "no_proxy": "127.0.0.1",
        "XLA_FLAGS": f"--xla_force_host_platform_device_count={devices}",
        **settings,
    }
    command = [sys.executable, "-m", "core.sharding.worker"]
    workers = [
        subprocess.Popen([*command, *more], env=environment, stdout=subprocess.PIPE, text=True)
        for more in arguments
    ]
    try:
        outputs = [worker.communicate(timeout=300)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert [worker.returncode for worker in workers] == [0] * len(workers)
    return [json.loads(output.splitlines()[-1]) for output in outputs]


@pytest.fixture(scope="module")
def cache_settings(tmp_path_factory):
    return {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path_factory.mktemp("cache")),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }


@pytest.fixture(scope="module")
def alone(cache_settings):
    return run_workers([[]], devices=2, **cache_settings)[0]


def test_two_processes_train_and_decode_as_one_does(alone):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    for report in run_workers([[address, "0"], [address, "1"]], devices=2):
        assert report["devices"] == 4
        assert report["decoding"] == {**alone["decoding"], "collectives": []}
        assert report["training"]["collectives"] == ["all-reduce"]
        for pair in zip(report["training"]["values"], alone["training"]["values"], strict=True):
            np.testing.assert_allclose(*pair, atol=1e-5)


def test_a_second_process_hits_the_compilation_cache(alone, cache_settings):
    (again,) = run_workers([[]], devices=2, **cache_settings)
    for program in ("training", "decoding"):
        assert not alone[program]["cached"]
        assert again[program] == {**alone[program], "cached": True}
