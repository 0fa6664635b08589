// Glue between XLA's FFI and the kernels. A file that includes it is compiled once for each back
// end, and `Context` is that back end's thread pool or stream.
#pragma once

#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

#include "cpu/workers.h"
#include "ffi/backend.h"
#include "ffi/registry.h"
#include "ffi/version.h"
#include "xla/ffi/api/ffi.h"

namespace jaxkern {

namespace ffi = xla::ffi;

using Buffer = ffi::AnyBuffer;
using Output = ffi::Result<ffi::AnyBuffer>;

#ifdef JAXKERN_CUDA
using Context = Stream;
using BoundContext = ffi::PlatformStream<Stream>;
// A handler only launches kernels, so XLA may capture it in a CUDA graph.
constexpr std::initializer_list<ffi::Traits> kTraits = {ffi::Traits::kCmdBufferCompatible};

template <typename Params>
void Run(Context stream, const Params& params) {
  LaunchOnCuda(stream, params);
}
#else
using Context = ffi::ThreadPool;
using BoundContext = ffi::ThreadPool;
constexpr std::initializer_list<ffi::Traits> kTraits = {};

template <typename Params>
void Run(Context pool, const Params& params) {
  const auto schedule = [&](std::function<void()> task) { pool.Schedule(std::move(task)); };
  RunOnCpu(Workers(pool.num_threads(), schedule), params);
}
#endif

// Runs the kernel whose parameters `describe` makes of the call. An exception that reached XLA
// would end the process.
template <auto describe>
constexpr auto kHandler =
    [](Context context, std::string_view /*version*/, auto... arguments) -> ffi::Error {
  try {
    Run(context, describe(arguments...));
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(std::string("jaxkern: ") + error.what());
  } catch (const std::exception& error) {
    return ffi::Error::Internal(std::string("jaxkern: ") + error.what());
  }
  return ffi::Error::Success();
};

template <typename... Parameters>
struct Signature {};

template <typename Params, typename... Parameters>
Signature<Parameters...> SignatureOf(Params (*)(Parameters...));

// Tells XLA what each parameter of `describe` is. One that is not a buffer is an attribute, and
// takes the next of `names`.
template <auto describe>
auto BindParameters(auto&& binding, Signature<>) {
  return std::move(binding).To(kHandler<describe>, kTraits).release();
}

template <auto describe, typename First, typename... Rest>
auto BindParameters(auto&& binding, Signature<First, Rest...>, auto... names) {
  const auto bind_rest = [](auto&& binding, auto... names) {
    return BindParameters<describe>(binding, Signature<Rest...>{}, names...);
  };
  if constexpr (std::is_same_v<First, Buffer>) {
    return bind_rest(std::move(binding).template Arg<Buffer>(), names...);
  } else if constexpr (std::is_same_v<First, Output>) {
    return bind_rest(std::move(binding).template Ret<Buffer>(), names...);
  } else if constexpr (std::is_same_v<First, ffi::RemainingArgs>) {
    return bind_rest(std::move(binding).RemainingArgs(), names...);
  } else if constexpr (std::is_same_v<First, ffi::RemainingRets>) {
    return bind_rest(std::move(binding).RemainingRets(), names...);
  } else {
    static_assert(sizeof...(names) > 0, "JAXKERN_HANDLER needs a name for each attribute");
    return [&](const char* name, auto... others) {
      return bind_rest(std::move(binding).template Attr<First>(name), others...);
    }(names...);
  }
}

template <auto describe>
XLA_FFI_Error* Handle(XLA_FFI_CallFrame* frame, auto... attribute_names) {
  static auto* const handler = BindParameters<describe>(
      ffi::Ffi::Bind().Ctx<BoundContext>().template Attr<std::string_view>("version"),
      decltype(SignatureOf(describe)){}, attribute_names...);
  return handler->Call(frame);
}

template <XLA_FFI_Handler* handler>
bool Register(const char* target) {
  return Handlers().emplace(target, reinterpret_cast<void*>(ForThisVersion<handler>)).second;
}

// Defines the custom call "jaxkern_<name>". `describe` takes the call's operands, its results and
// its attributes, and returns the kernel's parameters. The attributes' names follow it, in order.
#define JAXKERN_HANDLER(name, describe, ...)                   \
  XLA_FFI_Error* name##_handler(XLA_FFI_CallFrame* frame) {    \
    return Handle<describe>(frame __VA_OPT__(, ) __VA_ARGS__); \
  }                                                            \
  [[maybe_unused]] const bool name##_registered = Register<name##_handler>("jaxkern_" #name)

inline DType TypeOf(Buffer buffer) {
  switch (buffer.element_type()) {
    case ffi::F16:
      return DType::kF16;
    case ffi::BF16:
      return DType::kBF16;
    case ffi::F32:
      return DType::kF32;
    case ffi::F64:
      return DType::kF64;
    default:
      return DType::kOther;
  }
}

inline int64_t ElementBytes(Buffer buffer) { return ffi::ByteWidth(buffer.element_type()); }

// Null for an absent operand or result, which arrives as an empty buffer.
template <typename T = void>
T* Data(Buffer buffer) {
  return buffer.element_count() == 0 ? nullptr : static_cast<T*>(buffer.untyped_data());
}

// The length of an axis counted from the end: -1 is the last.
inline int64_t Dim(Buffer buffer, int axis) {
  return buffer.dimensions()[buffer.dimensions().size() + axis];
}

// The number of batch elements: the product of all axes but the last `core_rank`.
inline int64_t BatchSize(Buffer buffer, int core_rank) {
  int64_t size = 1;
  for (size_t axis = 0; axis + core_rank < buffer.dimensions().size(); ++axis) {
    size *= buffer.dimensions()[axis];
  }
  return size;
}

template <typename T>
Shared<T> Share(Buffer buffer, int core_rank, int64_t batch_size) {
  const int64_t entries = buffer.element_count() == 0 ? 1 : BatchSize(buffer, core_rank);
  const int64_t entry_size = entries == 1 ? 0 : buffer.size_bytes() / sizeof(T) / entries;
  return {Data<T>(buffer), entry_size, batch_size / entries};
}

}  // namespace jaxkern
