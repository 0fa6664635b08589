"""Fails if a kernel calls a function of the CUDA driver.

Usage: python -m scripts.check_cuda_imports MODULE

For sm_120, ptxas turns `cp.async.bulk.shared::cluster` into a call to the driver, which is reported
to reserve gigabytes of device memory for it. Nothing in the source or the build's output shows
this. MODULE is the built CUDA module, an object file or a cubin, and must hold sm_120 machine code.

It needs no GPU, only cuobjdump: `pip install nvidia-cuda-cuobjdump`, or the CUDA toolkit's.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ARCHITECTURE = "sm_120"


def cuobjdump(option: str, module: Path) -> str:
    folders = [str(Path(entry, "nvidia/cu13/bin")) for entry in sys.path] + os.get_exec_path()
    program = shutil.which("cuobjdump", path=os.pathsep.join(folders))
    if program is None:
        sys.exit("cuobjdump was not found: pip install nvidia-cuda-cuobjdump")
    return subprocess.check_output([program, option, module], text=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("module", type=Path)
    module = parser.parse_args().module
    if not re.search(rf"\.{ARCHITECTURE}[af]?\.cubin", cuobjdump("--list-elf", module)):
        sys.exit(f"{module} has no {ARCHITECTURE} machine code, so there is nothing to check")
    symbols = cuobjdump("--dump-elf-symbols", module)
    # cuobjdump 13.2 prints STT_FUNC and STO_ENTRY, and 13.5 leaves out the prefixes.
    kernels = set(re.findall(r"^(?:STT_)?FUNC .* (?:STO_)?ENTRY +(\S+)$", symbols, re.M))
    if not kernels:
        sys.exit(f"cuobjdump lists no kernel in {module}")
    if imports := set(re.findall(r"^(?:STT_)?FUNC .* U +(\S+)$", symbols, re.M)):
        sys.exit(f"kernels in {module} call the driver: {', '.join(sorted(imports))}")
    print(f"None of the {len(kernels)} kernels in {module.name} calls the driver")


if __name__ == "__main__":
    main()
