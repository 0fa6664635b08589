// Tells the tests and the sanitizer script which kernels were launched.
#pragma once

#include <string>
#include <vector>

namespace jaxkern {

struct LaunchRecord {
  std::string kernel;  // demangled
  unsigned cluster;
  bool compiled_for_hopper;
};

// Appends the kernel's mangled name to the file that $JAXKERN_LAUNCH_LOG names, if it is set, and
// records the launch, if recording is on. The replay of a CUDA graph is not seen.
void LogLaunch(const void* kernel, unsigned cluster);

void StartRecordingLaunches();
std::vector<LaunchRecord> StopRecordingLaunches();

// Of the current device. Which kernel a call gets depends on it.
int CountMultiprocessors();

}  // namespace jaxkern
