"""Runs the tests on a GPU under compute-sanitizer.

It fails unless they pass, the sanitizer reports nothing, and every kernel in the CUDA module was
launched. Arguments that it does not know go to pytest.
"""

import argparse
import collections
import functools
import importlib.util
import math
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

TOOLS = {
    "memcheck": "--kernel-name kns=jaxkern --padding 256 --track-stream-ordered-races no"
    " --report-api-errors no"  # XLA probes the driver with calls that fail; Launch checks ours
    " --destroy-on-device-error kernel",
    "initcheck": "",  # no filter: it must see XLA's kernels write what ours read
    "racecheck": "--kernel-name kns=jaxkern --racecheck-num-workers 2",
    "none": "",
}
CANARY_REPORTS = {"memcheck": "Invalid __global__ read", "initcheck": "Uninitialized __global__"}
ENVIRONMENT = {
    # The only one of XLA's allocators that shows the sanitizer each buffer's true size.
    # `platform` and `address` round up to 2 MB, and the default has one large pool.
    "XLA_PYTHON_CLIENT_ALLOCATOR": "cuda_async",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "XLA_FLAGS": "--xla_gpu_enable_command_buffer= --xla_gpu_autotune_level=0",
    "JAX_PLATFORMS": "cuda,cpu",  # fail rather than fall back to the CPU
    "OMP_NUM_THREADS": "1",
    "PYTHONUNBUFFERED": "1",
}
GRACE_SECONDS = 20


def kernels_in_module() -> set[str]:
    """The names that the module registers with CUDA, which are its only mangled strings."""
    spec = importlib.util.find_spec("jaxkern._cuda")
    if spec is None or spec.origin is None:
        sys.exit("this build of jaxkern has no CUDA kernels: install it with JAXKERN_CUDA=ON")
    names = re.findall(rb"(?<=\0)_ZN7jaxkern\w+", Path(spec.origin).read_bytes())
    return {name.decode() for name in names}


def demangled(names: set[str]) -> list[str]:
    text = subprocess.check_output(["c++filt", "-p"], input="\n".join(names), text=True)
    return sorted(re.sub(r"jaxkern::|\(anonymous namespace\)::", "", text).splitlines())


@functools.cache
def tool_options(tool: str) -> str:
    """An older initcheck takes every copy of a scalar constant of XLA's to be uninitialised."""
    if tool == "initcheck":
        version = subprocess.check_output(["compute-sanitizer", "--version"], text=True)
        if int(re.findall(r"Version (\d+)", version)[0]) < 2026:
            print("initcheck: copies are not checked, which takes compute-sanitizer 2026.1")
            return "--check-api-memory-access no"
    return TOOLS[tool]


def start(tool: str, index: int, arguments: list[str], log: Path, **more: str) -> subprocess.Popen:
    command = [sys.executable, "-m", *arguments]
    if tool != "none":
        # Sanitizers that start together would compete for the default ports.
        options = f"--tool {tool} {tool_options(tool)} --port {20000 + 10 * index}"
        options += " --launch-timeout 120 --target-processes application-only"
        options += " --show-backtrace device --print-limit 200 --error-exitcode 1"
        command = ["compute-sanitizer", *options.split(), *command]
    with log.open("w") as output:
        return subprocess.Popen(
            command,
            env=ENVIRONMENT | os.environ | more,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )


def finish(processes: list[subprocess.Popen], deadline: float) -> None:
    try:
        while time.time() < deadline and any(process.poll() is None for process in processes):
            time.sleep(0.2)
    finally:
        for process in processes:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()


def sanitizer_reports(log: str) -> list[str]:
    """The first two lines of each report, less what differs between repeats of it."""
    lines = re.findall(r"(?<!=)={9} (?!COMPUTE-SANITIZER|\w+ SUMMARY)(.*)(?<!=)$", log, re.M)
    heads = re.findall(r"^(\S.*)(?:\n +(.*))?", "\n".join(lines), re.M)
    noise = r"jaxkern::|<unnamed>::|\+0x\w+| at 0x\w+| \[\d+ hazards\]"
    return [re.sub(noise, "", f"{what} {where}").strip() for what, where in heads]


def check(tool: str, kernels: set[str], options: argparse.Namespace, extra: list[str]) -> bool:
    folder = options.logs / tool
    shutil.rmtree(folder, ignore_errors=True)
    (folder / "claims").mkdir(parents=True)
    launches, canary = folder / "launches", folder / "canary"
    launches.touch()
    began = time.time()
    deadline = began + options.seconds
    logs = [folder / f"{index}.log" for index in range(options.jobs)]
    megabytes = options.racecheck_megabytes if tool == "racecheck" else math.inf
    limits = map(str, (deadline, megabytes))
    worker = [f"{__package__}.worker", str(folder / "claims"), *limits, *extra]
    workers = [
        start(tool, index, worker, log, JAXKERN_LAUNCH_LOG=str(launches))
        for index, log in enumerate(logs)
    ]
    canaries = []
    if tool in CANARY_REPORTS:
        canaries.append(start(tool, options.jobs, [f"{__package__}.canary", tool], canary))
    finish(workers + canaries, deadline + GRACE_SECONDS)

    texts = [log.read_text(errors="replace") for log in logs]
    text = "\n".join(texts)
    faults = collections.Counter(sanitizer_reports(text))
    faults.update(re.findall(r"^(?:FAILED|ERROR) \S+\.py.*", text, re.M))
    for process, output in zip(workers, texts, strict=True):
        if process.returncode == -signal.SIGKILL:
            last_test = re.findall(r"^\S+\.py::\S+", output, re.M)[-1:]
            faults[f"a worker was killed in {last_test}"] += 1
        elif process.returncode:
            faults[f"a worker ended with status {process.returncode}"] += 1
    if canaries and CANARY_REPORTS[tool] not in canary.read_text(errors="replace"):
        faults[f"the sanitizer missed a planted fault: see {canary}"] += 1
    missed = kernels - set(launches.read_text().split())

    ran = len(re.findall(r"^\S+\.py::\S", text, re.M))
    skipped = len(re.findall(r"^\S+\.py::.* SKIPPED", text, re.M))
    total = "".join(path.read_text() for path in folder.glob("claims/total")) or 0
    print(
        f"{tool}: {'NOT CLEAN' if faults else 'clean'}; of {total} tests, {ran - skipped} ran and "
        f"{skipped} were skipped; they launched {len(kernels) - len(missed)} of {len(kernels)} "
        f"kernels in {time.time() - began:.0f} s"
    )
    for fault, count in faults.most_common(15):
        print(f"  {count} x {fault[:220]}")
    if missed:
        print("  not launched:", "; ".join(demangled(missed))[:1500])
    sys.stdout.flush()
    return not faults and not missed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--tool", action="append", choices=TOOLS, help="default: the three tools")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 14))
    parser.add_argument(
        "--seconds", type=float, default=math.inf, help="for each tool, start no test after this"
    )
    parser.add_argument(
        "--racecheck-megabytes", type=float, default=1, help="racecheck skips larger programs"
    )
    parser.add_argument("--logs", type=Path, default=Path("build/sanitize-cuda"))
    options, extra = parser.parse_known_args()
    tools = options.tool or ["memcheck", "initcheck", "racecheck"]
    if tools != ["none"] and not shutil.which("compute-sanitizer"):
        parser.error("compute-sanitizer, from the CUDA toolkit, is not on the PATH")
    kernels = kernels_in_module()
    outcomes = [check(tool, kernels, options, extra) for tool in tools]
    print(f"The logs are in {options.logs}")
    return 0 if all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
