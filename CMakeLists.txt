cmake_minimum_required(VERSION 3.26)
project(jaxkern LANGUAGES CXX)

# packaging/backend.py sets this and CMAKE_CUDA_ARCHITECTURES from what it finds on the machine.
option(JAXKERN_CUDA "Build the CUDA module" "$ENV{JAXKERN_CUDA}")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module
             ${SKBUILD_SABI_COMPONENT})
# Build requirements are found as Python finds them. In an isolated build that hides the jaxlib and
# the nvcc of the environment being installed into, which may be newer than the pinned ones.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import sys; print(*filter(None, sys.path), sep=';', end='')"
  OUTPUT_VARIABLE PYTHON_PATH COMMAND_ERROR_IS_FATAL ANY)
list(APPEND CMAKE_PREFIX_PATH ${PYTHON_PATH})
find_package(nanobind CONFIG REQUIRED)
find_path(JAXLIB_DIR include/xla/ffi/api/ffi.h PATH_SUFFIXES jaxlib REQUIRED NO_CACHE)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import runpy, sys; print(runpy.run_path(sys.argv[1])['_version'], end='')"
          "${JAXLIB_DIR}/version.py"
  OUTPUT_VARIABLE JAXLIB_VERSION COMMAND_ERROR_IS_FATAL ANY)
# An editable install is rebuilt against whichever jaxlib is installed by then.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${JAXLIB_DIR}/version.py")

# Each op's handlers are compiled into both modules, and its kernels into one.
file(GLOB HANDLERS RELATIVE "${PROJECT_SOURCE_DIR}/cpp" CONFIGURE_DEPENDS cpp/ops/*/handlers.cc)
file(GLOB CPU_KERNELS CONFIGURE_DEPENDS cpp/cpu/*.cc cpp/ops/*/cpu/*.cc)
file(GLOB CUDA_KERNELS CONFIGURE_DEPENDS cpp/cuda/*.cu cpp/ops/*/cuda/*.cu)
# Handlers only unpack arguments, and XLA's headers are slow to parse and to optimise. So they are
# compiled as one file, and lightly.
list(TRANSFORM HANDLERS REPLACE "(.+)" "#include \"\\1\"\n")
list(JOIN HANDLERS "" HANDLER_INCLUDES)
set(HANDLERS "${CMAKE_CURRENT_BINARY_DIR}/handlers.cc")
file(CONFIGURE OUTPUT "${HANDLERS}" CONTENT "@HANDLER_INCLUDES@" @ONLY)
set_source_files_properties(${HANDLERS} PROPERTIES COMPILE_OPTIONS -O1)

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS jaxkern/_version.py)
file(STRINGS jaxkern/_version.py VERSION_LINE REGEX "^__version__")
string(REGEX MATCH "\".+\"" QUOTED_VERSION "${VERSION_LINE}")
set_source_files_properties(${HANDLERS} cpp/ffi/module_cpu.cc cpp/ffi/module_cuda.cc
                            PROPERTIES COMPILE_DEFINITIONS JAXKERN_VERSION=${QUOTED_VERSION})

function(add_native_module name)
  nanobind_add_module(${name} STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS ${HANDLERS} ${ARGN})
  target_include_directories(${name} PRIVATE cpp)
  target_include_directories(${name} SYSTEM PRIVATE "${JAXLIB_DIR}/include")
  target_compile_options(${name} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra>)
  install(TARGETS ${name} LIBRARY DESTINATION jaxkern)
endfunction()

# The kernels include no header of Python or XLA. As a target of their own they compile with the
# same command for every Python, so a compiler cache shares them.
add_library(cpu_kernels OBJECT ${CPU_KERNELS})
set_target_properties(cpu_kernels PROPERTIES POSITION_INDEPENDENT_CODE ON
                                             CXX_VISIBILITY_PRESET hidden)
target_include_directories(cpu_kernels PRIVATE cpp)
target_compile_options(cpu_kernels PRIVATE -Wall -Wextra -fno-stack-protector -ffunction-sections)
# These let loops with selects and square roots vectorise. None changes a result.
target_compile_options(cpu_kernels PUBLIC -fopenmp-simd -fno-math-errno -fno-trapping-math)
if(CMAKE_CXX_COMPILER_ID MATCHES "Clang")
  target_compile_options(cpu_kernels PRIVATE
    # Only code that is inlined gets AVX: see cpp/cpu/vectorized.h. Calls that clang takes to be
    # rare or frequent have limits of their own.
    "SHELL:-mllvm -inline-threshold=1000000"
    "SHELL:-mllvm -inline-cold-callsite-threshold=1000000"
    "SHELL:-mllvm -locally-hot-callsite-threshold=1000000"
    # Otherwise clang unrolls a chunk's loop into scalar code before its vectoriser sees it. Once
    # vectorised, the loop has at most 8 iterations, and is unrolled then.
    "SHELL:-mllvm -unroll-full-max-count=8"
    # Otherwise clang 19 spills vectors unaligned, and one that straddles a page halves the speed.
    -fno-omit-frame-pointer
    # GCC's default. Sums of products then round as they do there.
    -ffp-contract=fast
    # Some `omp simd` loops cannot be vectorised with the baseline's instructions.
    -Wno-pass-failed
    # `&` and `|` on bools are meant: they leave no branch.
    PUBLIC -Wno-bitwise-instead-of-logical)
endif()

add_native_module(_cpu cpp/ffi/module_cpu.cc)
target_link_libraries(_cpu PRIVATE cpu_kernels)
target_compile_definitions(_cpu PRIVATE JAXKERN_JAXLIB_VERSION="${JAXLIB_VERSION}")

if(JAXKERN_CUDA)
  # The module records this list, from which the package works out the GPUs that it covers.
  if(NOT CMAKE_CUDA_ARCHITECTURES MATCHES "^([0-9]+[af]?(-real|-virtual)?(;|$))+$")
    message(FATAL_ERROR "CMAKE_CUDA_ARCHITECTURES must be a list such as 80-real;90")
  endif()
  # The compiler from the build requirements comes first; without build isolation, the system's.
  find_program(CMAKE_CUDA_COMPILER nvcc PATH_SUFFIXES nvidia/cu13/bin
               PATHS /usr/local/cuda/bin REQUIRED)
  cmake_path(GET CMAKE_CUDA_COMPILER PARENT_PATH CUDA_BIN_DIR)
  string(APPEND CMAKE_CUDA_FLAGS " -L\"${CUDA_BIN_DIR}/../lib\"")  # the wheel has no lib64
  # CMake's own test of the compiler needs this header too, so it cannot be set on the target.
  string(APPEND CMAKE_CUDA_FLAGS " -I\"${PROJECT_SOURCE_DIR}/cpp/cuda/glibc\"")
  set(CMAKE_CUDA_STANDARD 20)
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
  set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
  enable_language(CUDA)

  add_native_module(_cuda cpp/ffi/module_cuda.cc ${CUDA_KERNELS})
  target_compile_definitions(_cuda PRIVATE JAXKERN_CUDA)
  target_compile_options(_cuda PRIVATE
    $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr --compress-mode=size>)
  list(JOIN CMAKE_CUDA_ARCHITECTURES "," ARCHITECTURES)
  set_property(SOURCE cpp/ffi/module_cuda.cc APPEND PROPERTY COMPILE_DEFINITIONS
               JAXKERN_CUDA_ARCHITECTURES="${ARCHITECTURES}"
               JAXKERN_NVCC_VERSION="${CMAKE_CUDA_COMPILER_VERSION}")
endif()
