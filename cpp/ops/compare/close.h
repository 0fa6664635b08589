// How far one value is from another, and the summary of many such differences. `A` is the type
// of the arithmetic: float, or double when an operand has 64 bits or the tolerances need its range.
#pragma once

#include <cmath>
#include <limits>

#include "ffi/dtype.h"

namespace jaxkern {

template <typename A>
constexpr A kInfinity = std::numeric_limits<A>::infinity();

template <typename A>
JAXKERN_HD bool IsFinite(A value) {
  return std::abs(value) < kInfinity<A>;
}

// Integers compare exactly, in a type that holds the difference of any two.
template <typename A>
using WideInt = std::conditional_t<std::is_same_v<A, float>, int64_t, __int128>;

// Errors are never negative, so they sort as their bits do. That puts NaN above infinity, and an
// integer maximum therefore propagates it.
template <typename A>
using ErrorBits = std::conditional_t<std::is_same_v<A, float>, uint32_t, uint64_t>;

template <typename A>
JAXKERN_HD A LargerError(A x, A y) {
  return BitCast<ErrorBits<A>>(x) > BitCast<ErrorBits<A>>(y) ? x : y;
}

template <typename A>
JAXKERN_HD A Quotient(A dividend, A divisor) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<A, float>) {
    float quotient;  // within 2 ulp like XLA's own division, and with no slow path
    asm("div.full.ftz.f32 %0, %1, %2;" : "=f"(quotient) : "f"(dividend), "f"(divisor));
    return quotient;
  }
#endif
  return dividend / divisor;
}

template <typename A>
struct Difference {
  A error;
  A relative;
  A excess;  // the error less the tolerance. The worst element has the largest. It is never NaN.
};

// Floats follow numpy.isclose. Bitwise operators and selects leave no branches, so that loops
// over these vectorise.
template <typename A>
struct Tolerance {
  A rtol;
  A atol;
  bool equal_nan;

  JAXKERN_HD A Allowed(A b) const { return atol + rtol * std::abs(b); }

  JAXKERN_HD bool Same(A a, A b) const { return (a == b) | (equal_nan & (a != a) & (b != b)); }

  // A quicker test that most close pairs pass. An infinite `b` makes the margin NaN.
  JAXKERN_HD bool IsSurelyClose(A a, A b) const { return Allowed(b) - std::abs(a - b) >= 0; }

  JAXKERN_HD bool IsClose(A a, A b) const {
    return ((std::abs(a - b) <= Allowed(b)) & IsFinite(b)) | Same(a, b);
  }

  JAXKERN_HD bool IsClose(WideInt<A> a, WideInt<A> b) const { return a == b; }

  JAXKERN_HD A Excess(A error, A b) const { return error - Allowed(b); }

  JAXKERN_HD Difference<A> Measure(A a, A b) const {
    constexpr A kLargest = std::numeric_limits<A>::max();  // non-finite mismatches stay above it
    const bool finite = IsFinite(a) & IsFinite(b);
    const A error = Same(a, b) ? 0 : std::abs(a - b);
    const A relative = Quotient(error, (finite & (error > 0)) ? std::abs(b) : 1);
    const A excess = Excess(error, b);
    const A finite_excess = excess < kLargest ? excess : kLargest;
    const A infinite_excess = IsClose(a, b) ? -kInfinity<A> : kInfinity<A>;
    return {error, relative, finite ? finite_excess : infinite_excess};
  }

  JAXKERN_HD Difference<A> Measure(WideInt<A> a, WideInt<A> b) const {
    if (a == b) return {0, 0, -kInfinity<A>};
    const A error = static_cast<A>(a < b ? b - a : a - b);
    return {error, Quotient(error, static_cast<A>(b < 0 ? -b : b)), error};
  }
};

// Merging is commutative and associative, so a result does not depend on how the work was split.
// The default value stands for no elements.
template <typename A>
struct Summary {
  int64_t mismatches = 0;
  int64_t worst_at = 0;  // in row-major order
  Difference<A> largest = {0, 0, -kInfinity<A>};

  JAXKERN_HD void Merge(const Summary& other) {
    mismatches += other.mismatches;
    largest.error = LargerError(largest.error, other.largest.error);
    largest.relative = LargerError(largest.relative, other.largest.relative);
    const bool is_worse = other.largest.excess > largest.excess ||
                          (other.largest.excess == largest.excess && other.worst_at < worst_at);
    worst_at = is_worse ? other.worst_at : worst_at;
    largest.excess = is_worse ? other.largest.excess : largest.excess;
  }
};

}  // namespace jaxkern
