// Lets a test see which way the sampler took to a row's cut. That is decided on the device, so a
// copy of the f32 kernel notes its steps. The kernels that users run have no such code.
#pragma once

#include <cstdint>

namespace jaxkern {

// In the order in which a row can take them.
enum class SamplerStep {
  kWindowCrowded,
  kWindowMisplaced,
  kWindow,
  kShortlistOverflow,
  kShortlist,
  kRadixSelect,
};

constexpr const char* kSamplerStepNames[] = {
    "crowded window",     "misplaced window", "window",
    "shortlist overflow", "shortlist",        "radix select",
};

// Between these, filtered f32 calls on the current device launch that copy. The second gives a bit
// for each step that any row took. The caller waits for its results first.
void StartTracingSampler();
uint32_t StopTracingSampler();

}  // namespace jaxkern
