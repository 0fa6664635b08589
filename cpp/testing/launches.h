// Shows the tests which CUDA kernels were launched, and which way the sampler went.
#pragma once

#include <iterator>

#include "cuda/launch_log.h"
#include "nanobind/nanobind.h"
#include "ops/sample/cuda/trace.h"

namespace jaxkern {

inline void ExportLaunchRecords(nanobind::module_ module) {
  module.def("multiprocessors", CountMultiprocessors);
  module.def("start_recording", StartRecordingLaunches);
  module.def("stop_recording", [] {
    nanobind::list launches;
    for (const auto& [kernel, cluster, compiled_for_hopper] : StopRecordingLaunches()) {
      launches.append(nanobind::make_tuple(kernel.c_str(), cluster, compiled_for_hopper));
    }
    return launches;
  });
  module.def("start_tracing_sampler", StartTracingSampler);
  module.def("stop_tracing_sampler", [] {
    const uint32_t taken = StopTracingSampler();
    nanobind::list names;
    for (size_t step = 0; step < std::size(kSamplerStepNames); ++step) {
      if (taken >> step & 1) names.append(kSamplerStepNames[step]);
    }
    return names;
  });
}

}  // namespace jaxkern
