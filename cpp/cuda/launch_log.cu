#include "cuda/launch_log.h"

#include <cxxabi.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <utility>

#include "cuda/launch.cuh"

namespace jaxkern {
namespace {

std::atomic<bool> is_recording = false;
std::mutex records_mutex;
std::vector<LaunchRecord> records;

const char* MangledName(const void* kernel) {
  const char* name = nullptr;
  JAXKERN_CHECK(cudaFuncGetName(&name, kernel));
  return name;
}

void AppendToFile(const char* path, const void* kernel) {
  static std::FILE* const file = std::fopen(path, "a");
  if (!file) throw std::runtime_error(std::string("cannot write JAXKERN_LAUNCH_LOG, ") + path);
  std::fprintf(file, "%s\n", MangledName(kernel));
  std::fflush(file);
}

void Record(const void* kernel, unsigned cluster) {
  const char* const mangled = MangledName(kernel);
  const std::unique_ptr<char, void (*)(void*)> name(
      abi::__cxa_demangle(mangled, nullptr, nullptr, nullptr), std::free);
  const std::lock_guard lock(records_mutex);
  records.push_back({name ? name.get() : mangled, cluster, CompiledForHopper(kernel)});
}

}  // namespace

void LogLaunch(const void* kernel, unsigned cluster) {
  static const char* const path = std::getenv("JAXKERN_LAUNCH_LOG");
  if (path) AppendToFile(path, kernel);
  if (is_recording) Record(kernel, cluster);
}

void StartRecordingLaunches() { is_recording = true; }

std::vector<LaunchRecord> StopRecordingLaunches() {
  is_recording = false;
  const std::lock_guard lock(records_mutex);
  return std::exchange(records, {});
}

int CountMultiprocessors() { return MultiprocessorCount(); }

}  // namespace jaxkern
