// cap * tanh(logit / cap), in a form that vectorises on the host and is quick on the device.
#pragma once

#include <cmath>

#include "ffi/exp.h"

namespace jaxkern {

// Both branches are within two units in the last place. The GPU's own tanh has only 11 bits.
class SoftCap {
 public:
  explicit SoftCap(float cap) : cap_(cap), inverse_(cap > 0 ? 1 / cap : 0) {}

  JAXKERN_HD bool IsOn() const { return cap_ > 0; }

  // Whether OfSmall serves a logit. It does for NaN.
  JAXKERN_HD bool IsSmall(float logit) const { return !(fabsf(logit) * inverse_ >= 0.625f); }

  // A minimax fit of (tanh(x) / x - 1) / x^2, as a polynomial in x^2.
  JAXKERN_HD float OfSmall(float logit) const {
    const float x = logit * inverse_, s = x * x;
    const float fit =
        -0.33333284f +
        s * (0.13331491f + s * (-0.053743493f + s * (0.020650569f + s * -0.005717026f)));
    return logit + logit * (s * fit);
  }

  JAXKERN_HD float Of(float logit) const {
    const float decay = Exp<true>(fabsf(logit) * (inverse_ * -2));
#ifdef __CUDA_ARCH__
    const float shortfall = __fdividef(2 * decay, 1 + decay);
#else
    const float shortfall = 2 * decay / (1 + decay);
#endif
    const float small = OfSmall(logit), large = copysignf(cap_ - cap_ * shortfall, logit);
    return IsSmall(logit) ? small : large;
  }

  // The derivative, from the value.
  JAXKERN_HD float SlopeAt(float capped) const {
    return ((cap_ - capped) * inverse_) * ((cap_ + capped) * inverse_);
  }

 private:
  float cap_;
  float inverse_;
};

}  // namespace jaxkern
