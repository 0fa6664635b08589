#!/usr/bin/env bash
# Builds the CPU kernels with AddressSanitizer and UBSan, and runs their tests. It needs GCC, and a
# Python with jaxkern's test extra. Arguments go to pytest, in place of the list of tests.
set -euo pipefail
cd "$(dirname "$0")/.."
site=$PWD/build/sanitize-cpu/site

flags="-O1 -g1 -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"
JAXKERN_CUDA=OFF python -m pip install --quiet --no-deps --upgrade --target "$site" . \
  -C build-dir=build/sanitize-cpu/cmake -C install.strip=false \
  -C cmake.build-type=None -C cmake.define.CMAKE_CXX_FLAGS="$flags"

# Python is not built with the sanitizer, so its runtime is loaded first, with the C++ library whose
# exceptions it wraps. Python frees little at exit, so leaks are left to a test of their own.
preload="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)"
tests=(tests/ops tests/guide)
[ $# -eq 0 ] || tests=("$@")
# -P and the two paths put the build before the source folder. A report ends the process, so pytest
# must not hold its output back. XLA's compiler allocates often, so little is kept of each allocation.
LD_PRELOAD=$preload JAX_PLATFORMS=cpu PYTHONPATH=$site UBSAN_OPTIONS=print_stacktrace=1 \
  ASAN_OPTIONS=detect_leaks=0:malloc_context_size=0:quarantine_size_mb=16 \
  python -P -m pytest -o pythonpath="$site tests ." --capture=sys "${tests[@]}"
