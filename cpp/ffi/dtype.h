// Element types, and conversions between them that work on the host and on the device.
#pragma once

#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <type_traits>

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#define JAXKERN_HD __host__ __device__ __forceinline__
#else
#define JAXKERN_HD inline
#endif

namespace jaxkern {

enum class DType : int32_t { kF16, kBF16, kF32, kF64, kOther };

struct Half {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

// The type in which arithmetic on T is done.
template <typename T>
using Arithmetic = std::conditional_t<std::is_same_v<T, double>, double, float>;

JAXKERN_HD constexpr int SizeOf(DType dtype) {
  return dtype == DType::kF64 ? 8 : dtype == DType::kF32 ? 4 : 2;
}

template <typename T>
JAXKERN_HD constexpr T CeilDiv(T dividend, std::type_identity_t<T> divisor) {
  return (dividend + divisor - 1) / divisor;
}

template <typename To, typename From>
JAXKERN_HD To BitCast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// The host's conversions have no branches and work on whole words, so that loops over them
// vectorise. They never pass through a subnormal float, which XLA's threads flush to zero.
inline float WidenHalfBits(uint32_t bits) {
  constexpr uint32_t kRebias = (127 - 15) << 23;
  const int32_t magnitude = bits & 0x7fff;
  const uint32_t normal = (magnitude << 13) + (magnitude >= 0x7c00 ? 2 * kRebias : kRebias);
  const uint32_t subnormal = BitCast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24f);
  return BitCast<float>((magnitude < 0x400 ? subnormal : normal) | (bits & 0x8000) << 16);
}

inline uint32_t RoundToHalfBits(float value) {
  constexpr int32_t kRebias = (127 - 15) << 23;
  constexpr int32_t kSmallestNormal = (127 - 14) << 23;
  const uint32_t bits = BitCast<uint32_t>(value);
  const int32_t magnitude = bits & 0x7fffffff;
  const int32_t normal = (magnitude - kRebias + 0xfff + (magnitude >> 13 & 1)) >> 13;
  // Floats near 0.5 are spaced like subnormal halves, so the addition does the rounding.
  const int32_t subnormal =
      BitCast<int32_t>(BitCast<float>(magnitude) + 0.5f) - BitCast<int32_t>(0.5f);
  int32_t half = magnitude < kSmallestNormal ? subnormal : normal;
  half = half < 0x7c00 ? half : 0x7c00;
  half = magnitude > 0x7f800000 ? 0x7e00 : half;
  return half | (bits >> 16 & 0x8000);
}

// A word whose high half is the nearest bf16.
inline uint32_t RoundHighHalf(float value) {
  const uint32_t bits = BitCast<uint32_t>(value);
  return value != value ? 0x7fc00000 : bits + 0x7fff + (bits >> 16 & 1);
}

JAXKERN_HD float Widen(float value) { return value; }
JAXKERN_HD double Widen(double value) { return value; }
JAXKERN_HD float Widen(BFloat16 value) { return BitCast<float>(uint32_t{value.bits} << 16); }

JAXKERN_HD float Widen(Half value) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(value.bits));
#else
  return WidenHalfBits(value.bits);
#endif
}

JAXKERN_HD BFloat16 RoundToBFloat16(float value) {
#ifdef __CUDA_ARCH__
  return {__bfloat16_as_ushort(__float2bfloat16_rn(value))};
#else
  return {static_cast<uint16_t>(RoundHighHalf(value) >> 16)};
#endif
}

JAXKERN_HD Half RoundToHalf(float value) {
#ifdef __CUDA_ARCH__
  return {__half_as_ushort(__float2half_rn(value))};
#else
  return {static_cast<uint16_t>(RoundToHalfBits(value))};
#endif
}

// Rounds to the nearest T, ties to even.
template <typename T>
JAXKERN_HD T Narrow(Arithmetic<T> value) {
  if constexpr (std::is_same_v<T, Half>) {
    return RoundToHalf(value);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return RoundToBFloat16(value);
  } else {
    return value;
  }
}

// In a loop that should vectorise, use these: GCC gives up on one that copies a struct.
template <typename T>
JAXKERN_HD Arithmetic<T> Load(const T* from) {
  if constexpr (sizeof(T) == 2) {
    return Widen(T{from->bits});
  } else {
    return *from;
  }
}

template <typename T>
JAXKERN_HD void Store(T* to, Arithmetic<T> value) {
  if constexpr (sizeof(T) == 2) {
    to->bits = Narrow<T>(value).bits;
  } else {
    *to = value;
  }
}

// Calls visit(T{}) for the type that `dtype` names, which is f16, bf16 or f32.
template <typename F>
auto VisitUpToF32(DType dtype, F&& visit) {
  if (dtype == DType::kF16) return visit(Half{});
  if (dtype == DType::kBF16) return visit(BFloat16{});
  if (dtype == DType::kF32) return visit(float{});
  throw std::invalid_argument("no kernel for this dtype");
}

// The same, with f64 too.
template <typename F>
auto VisitFloat(DType dtype, F&& visit) {
  return dtype == DType::kF64 ? visit(double{}) : VisitUpToF32(dtype, visit);
}

// Calls visit(T{}) for a buffer that goes with arithmetic in A: it is f64 just when A is.
template <typename A, typename F>
JAXKERN_HD void VisitBeside([[maybe_unused]] DType dtype, const F& visit) {
  if constexpr (std::is_same_v<A, double>) {
    visit(double{});
  } else if (dtype == DType::kBF16) {
    visit(BFloat16{});
  } else if (dtype == DType::kF32) {
    visit(float{});
  } else {
    visit(Half{});
  }
}

}  // namespace jaxkern
