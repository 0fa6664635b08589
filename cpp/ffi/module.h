// What the CPU and the CUDA module both export.
#pragma once

#include "ffi/registry.h"
#include "nanobind/nanobind.h"

namespace jaxkern {

inline void ExportHandlers(nanobind::module_& module) {
  nanobind::dict capsules;
  for (const auto& [name, handler] : Handlers()) {
    capsules[name.c_str()] = nanobind::capsule(handler);
  }
  module.attr("handlers") = capsules;
  module.attr("version") = JAXKERN_VERSION;
}

}  // namespace jaxkern
