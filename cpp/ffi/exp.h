// The exponentials that softmaxes are made of, for the host and the device.
#pragma once

#include <cmath>

#include "ffi/dtype.h"

namespace jaxkern {

constexpr float kLog2E = 1.44269504f;

// 2 to a power that is at most 0, with results below 2^-126 flushed to zero.
JAXKERN_HD float Exp2(float power) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(power));  // exp2f spends three more on subnormals
  return power;
#else
  // The library's function would keep loops from vectorising. This is within 2e-7 of it.
  const uint32_t bits = BitCast<uint32_t>(power), lowest = BitCast<uint32_t>(-127.f);
  const float bounded = BitCast<float>(bits < lowest ? bits : lowest);
  const int32_t whole = static_cast<int32_t>(bounded - 0.5f);
  const float y = (bounded - whole) * 0.69314718f;
  const float series =
      1 +
      y * (1 + y * (1 / 2.f + y * (1 / 6.f + y * (1 / 24.f + y * (1 / 120.f + y * (1 / 720.f))))));
  return series * BitCast<float>((whole + 127) << 23);
#endif
}

// e to a power that is at most 0, or is NaN. On the device, `kQuick` adds the rounding error of
// `power * kLog2E`, which shows only in small f32 results.
template <bool kQuick>
JAXKERN_HD float Exp(float power) {
#ifdef __CUDA_ARCH__
  return kQuick ? Exp2(power * kLog2E) : expf(power);
#else
  // Adding 1.5 * 2^23 rounds to an integer, and leaves that in the low bits.
  constexpr float kRounder = 0x1.8p23f + 127;
  const float bounded = power < -88 ? -88 : power;  // which makes the exponent's bits 0
  const float rounded = bounded * kLog2E + kRounder, whole = rounded - kRounder;
  const float y = (bounded - whole * 0.693359375f) + whole * 2.12194440e-4f;  // ln 2 in two parts
  const float tail = 1 / 24.f + y * (1 / 120.f + y * (1 / 720.f + y * (1 / 5040.f)));
  const float series = 1 + y * (1 + y * (1 / 2.f + y * (1 / 6.f + y * tail)));
  return series * BitCast<float>(BitCast<uint32_t>(rounded) << 23);
#endif
}

}  // namespace jaxkern
