// Whether two arrays, broadcast against each other, are close everywhere.
#pragma once

#include <cmath>
#include <limits>

#include "common/backend.h"

namespace jaxkern {

// Floats follow numpy.isclose.
template <typename A>
struct Tolerance {
  A rtol;
  A atol;
  bool equal_nan;

  // A quicker test that most close pairs pass. An infinite `b` makes the margin NaN.
  JAXKERN_HD bool SurelyAccepts(A a, A b) const {
    return atol + rtol * std::abs(b) - std::abs(a - b) >= 0;
  }

  // Bitwise operators leave no branches, so loops over this vectorise.
  JAXKERN_HD bool Accepts(A a, A b) const {
    const A size = std::abs(b);
    const bool near =
        (std::abs(a - b) <= atol + rtol * size) & (size <= std::numeric_limits<A>::max());
    return near | (a == b) | (equal_nan & (a != a) & (b != b));
  }
};

// The axes of the broadcast shape, innermost first, merged wherever both operands allow.
struct BroadcastAxes {
  static constexpr int kMaxRank = 8;

  int rank;
  int64_t sizes[kMaxRank];
  int64_t a_strides[kMaxRank];  // the innermost is 0 or 1
  int64_t b_strides[kMaxRank];

  JAXKERN_HD int64_t Lines() const {
    int64_t lines = 1;
    for (int axis = 1; axis < rank; ++axis) lines *= sizes[axis];
    return lines;
  }

  // Adds the offsets at which a line of the innermost axis starts.
  JAXKERN_HD void Seek(int64_t line, int64_t& a_offset, int64_t& b_offset) const {
    for (int axis = 1; line > 0; ++axis) {
      const int64_t outer = axis + 1 < rank ? line / sizes[axis] : 0;
      const int64_t position = line - outer * sizes[axis];
      a_offset += position * a_strides[axis];
      b_offset += position * b_strides[axis];
      line = outer;
    }
  }
};

struct AllcloseParams {
  Shared<char> a;
  Shared<char> b;
  Shared<char> rtol;  // f64 for f64 operands, otherwise f32
  Shared<char> atol;
  bool* results;
  int64_t batch_size;
  BroadcastAxes axes;
  DType a_type;  // kOther for integers and bools, which have one dtype and compare exactly
  DType b_type;
  int64_t element_bytes;  // of `a`
  bool equal_nan;
};

// One batch element's operands, typed.
template <typename TA, typename TB>
struct Comparands {
  static constexpr bool kExact = std::is_integral_v<TA>;
  using A = Arithmetic<TA>;

  const TA* a;
  const TB* b;
  Tolerance<A> tolerance;

  JAXKERN_HD Comparands(const AllcloseParams& params, int64_t element)
      : a(reinterpret_cast<const TA*>(params.a.For(element))),
        b(reinterpret_cast<const TB*>(params.b.For(element))),
        tolerance{*reinterpret_cast<const A*>(params.rtol.For(element)),
                  *reinterpret_cast<const A*>(params.atol.For(element)), params.equal_nan} {}

  JAXKERN_HD bool Close(const TA* x, const TB* y) const {
    if constexpr (kExact) {
      return *x == *y;
    } else {
      return tolerance.Accepts(Load(x), Load(y));
    }
  }
};

// Calls visit(TA{}, TB{}) with the operands' element types.
template <typename F>
void VisitComparands(const AllcloseParams& params, const F& visit) {
  if (params.a_type == DType::kOther) {
    if (params.element_bytes == 1) return visit(uint8_t{}, uint8_t{});
    if (params.element_bytes == 2) return visit(uint16_t{}, uint16_t{});
    if (params.element_bytes == 4) return visit(uint32_t{}, uint32_t{});
    return visit(uint64_t{}, uint64_t{});
  }
  if (params.a_type == DType::kF64 && params.b_type == DType::kF64) return visit(0.0, 0.0);
  VisitUpToF32(params.a_type,
               [&](auto a) { VisitUpToF32(params.b_type, [&](auto b) { visit(a, b); }); });
}

void RunOnCpu(const Workers& workers, const AllcloseParams& params);
void LaunchOnCuda(Stream stream, const AllcloseParams& params);

}  // namespace jaxkern
