"""Checks that no CPU kernel leaves its AVX code for baseline code. Needs objdump and x86-64.

    python -m scripts.check_vector_code BUILD_FOLDER

`Vectorized` compiles a body once for each instruction set, and that reaches only as far as the
compiler inlines. A function that is left out of line gives the right results, slowly, so no test
would notice it. This script finds such functions in the object files of a release build.
"""

import argparse
import dataclasses
import re
import subprocess
import sys
from pathlib import Path

AVX_ENTRY = re.compile(r"_ZN7jaxkern8internal\d+WithAvx")
# AVX's mnemonics start with "v", so these match the baseline's alone.
SSE_ARITHMETIC = re.compile(r"\t((add|sub|mul|div|sqrt|min|max)[ps][sd]|p(add|sub|cmp|s[lr]l)\w+) ")


@dataclasses.dataclass
class Function:
    callees: set[str] = dataclasses.field(default_factory=set)
    has_sse_arithmetic: bool = False


def disassemble(path: Path) -> dict[str, Function]:
    """Each function has a section of its own, so every call has a relocation that names it."""
    command = ["objdump", "--disassemble", "--reloc", "--no-show-raw-insn", str(path)]
    listing = subprocess.check_output(command, text=True)
    functions = {}
    for name, code in re.findall(r"^\w+ <(.+)>:\n((?:.+\n)*)", listing, re.MULTILINE):
        callees = re.findall(r"R_X86_64_\w+\t(?:\.text\.(?:unlikely\.)?)?(_Z[\w.$]+)", code)
        functions[name] = Function(set(callees), bool(SSE_ARITHMETIC.search(code)))
    return functions


def baseline_callees(functions: dict[str, Function]) -> list[str]:
    """The project's functions that AVX code calls, and that compute with SSE."""
    reached = {name for name in functions if AVX_ENTRY.match(name)}
    pending, found = list(reached), []
    while pending:
        for name in functions[pending.pop()].callees & functions.keys() - reached:
            reached.add(name)
            if any(AVX_ENTRY.match(callee) for callee in functions[name].callees):
                continue  # it calls Vectorized itself, and its SSE code is for old processors
            pending.append(name)
            if functions[name].has_sse_arithmetic and "7jaxkern" in name:
                found.append(name)
    return sorted(found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("build", type=Path, help="CMake's build folder")
    objects = parser.parse_args().build.glob("CMakeFiles/cpu_kernels.dir/**/*.o")
    entries, failures = 0, []
    for path in sorted(objects):
        functions = disassemble(path)
        entries += sum(bool(AVX_ENTRY.match(name)) for name in functions)
        failures += [f"{path.stem}: {name}" for name in baseline_callees(functions)]
    if not entries:
        sys.exit("found no CPU kernel with AVX code in that folder")
    if failures:
        names = subprocess.check_output(["c++filt"], input="\n".join(failures), text=True)
        sys.exit(f"not inlined, and so compiled without AVX (see cpp/cpu/vectorized.h):\n{names}")
    print(f"{entries} AVX functions call no baseline arithmetic")


if __name__ == "__main__":
    main()
