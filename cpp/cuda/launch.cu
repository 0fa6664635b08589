#include <cstdio>
#include <cstdlib>

#include "cuda/launch.cuh"

namespace jaxkern {

void LogLaunch(const void* kernel) {
  static const char* const path = std::getenv("JAXKERN_LAUNCH_LOG");
  if (!path) return;
  static std::FILE* const file = std::fopen(path, "a");
  if (!file) throw std::runtime_error(std::string("cannot write JAXKERN_LAUNCH_LOG, ") + path);
  const char* name = nullptr;
  JAXKERN_CHECK(cudaFuncGetName(&name, kernel));
  std::fprintf(file, "%s\n", name);
  std::fflush(file);
}

}  // namespace jaxkern
