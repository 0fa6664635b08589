// Refuses a custom call that another version of jaxkern wrote, as one in an export may be. Its
// buffers could have the same shapes and another meaning.
#pragma once

#include <string>
#include <string_view>

#include "xla/ffi/api/ffi.h"

namespace jaxkern {

// Reads the attribute "version" straight from the call frame, because XLA's own decoding would
// first fail on any other difference, with an error that does not name the cause.
inline std::string_view VersionOf(const XLA_FFI_Attrs& attributes) {
  const auto text = [](const XLA_FFI_ByteSpan* span) {
    return std::string_view(span->ptr, span->len);
  };
  for (int64_t i = 0; i < attributes.size; ++i) {
    if (attributes.types[i] == XLA_FFI_AttrType_STRING && text(attributes.names[i]) == "version") {
      return text(static_cast<const XLA_FFI_ByteSpan*>(attributes.attrs[i]));
    }
  }
  return "0.2.0 or earlier";
}

template <XLA_FFI_Handler* handler>
XLA_FFI_Error* ForThisVersion(XLA_FFI_CallFrame* frame) {
  // A frame with no operands is XLA asking for the handler's traits.
  if (frame->args.size == 0 || VersionOf(frame->attrs) == JAXKERN_VERSION) return handler(frame);
  const auto refuse = [&] {
    return xla::ffi::Error::InvalidArgument(
        "jaxkern: this program was exported with jaxkern " + std::string(VersionOf(frame->attrs)) +
        ", and cannot run on " JAXKERN_VERSION ". Export it again, or install that version");
  };
  return xla::ffi::Ffi::Bind().To(refuse)->Call(frame);
}

}  // namespace jaxkern
