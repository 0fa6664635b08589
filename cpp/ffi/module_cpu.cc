#include "ffi/module.h"

NB_MODULE(_cpu, module) {
  jaxkern::ExportHandlers(module);
  module.attr("jaxlib_version") = JAXKERN_JAXLIB_VERSION;
}
