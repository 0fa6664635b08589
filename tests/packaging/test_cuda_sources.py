"""What the build needs of the CUDA sources."""

import operator
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

import cuda_plan
from jaxkern._core.gpus import Architecture

ROOT = Path(__file__).parents[2]
OPERATORS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<=": operator.le,
    ">=": operator.ge,
    "<": operator.lt,
    ">": operator.gt,
}


def test_ci_compiles_the_code_of_every_architecture():
    sources = "".join(path.read_text("utf-8") for path in ROOT.glob("cpp/**/*.*"))
    comparisons = sorted(set(re.findall(r"__CUDA_ARCH__ *([=!<>]=?) *(\d+)", sources)))
    assert comparisons

    def branches(architecture):
        major, minor = Architecture.parse(architecture).capability
        return tuple(OPERATORS[op](100 * major + 10 * minor, int(n)) for op, n in comparisons)

    script = (ROOT / ".ci/run").read_text("utf-8")
    in_ci = re.search(r'^ARCHITECTURES="(.*)"', script, re.MULTILINE)[1].split(";")
    assert sorted(map(branches, in_ci)) == sorted(set(map(branches, cuda_plan.EVERY_GPU)))


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.skipif("gnu" not in sysconfig.get_config_var("SOABI"), reason="needs glibc")
def test_nvcc_compiles_where_glibc_declares_rsqrt(tmp_path):
    # Adds to this machine's glibc the declaration that 2.42 has, by glibc's own macro.
    (tmp_path / "bits").mkdir()
    (tmp_path / "bits/mathcalls.h").write_text(
        "#include_next <bits/mathcalls.h>\n__MATHCALL (rsqrt,, (_Mdouble_ __x));\n"
    )
    source = tmp_path / "kernel.cu"
    source.write_text("__global__ void Kernel(float* x) { *x = rsqrtf(*x); }\n")
    includes = ["-I", ROOT / "cpp/cuda/glibc", "-isystem", tmp_path]
    ptx = subprocess.check_output(["nvcc", *includes, "--ptx", source, "-o", "-"], text=True)
    assert "rsqrt.approx.f32" in ptx
