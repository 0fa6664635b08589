// The handlers of the module being built. Each adds itself when the module is loaded.
#pragma once

#include <map>
#include <string>

namespace jaxkern {

inline std::map<std::string, void*>& Handlers() {
  static std::map<std::string, void*> handlers;
  return handlers;
}

}  // namespace jaxkern
