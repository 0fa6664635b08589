// Compares any number of pairs of arrays, each of its own dtypes and shapes, in one call.
#pragma once

#include <vector>

#include "ffi/backend.h"
#include "ops/compare/close.h"
#include "ops/compare/results.h"

namespace jaxkern {

// The low two bits are the logarithm of the size. A bool is a kU8.
enum class Element : uint8_t {
  kU8 = 0,
  kU16,
  kU32,
  kU64,
  kI8 = 4,
  kI16,
  kI32,
  kI64,
  kF16 = 9,
  kF32,
  kF64,
  kBF16 = 13,
};

JAXKERN_HD int SizeOf(Element type) { return 1 << (static_cast<int>(type) & 3); }
JAXKERN_HD bool IsInteger(Element type) { return type <= Element::kI64; }

// Calls visit(T{}) with the type that `type` names.
template <typename F>
JAXKERN_HD auto VisitElement(Element type, const F& visit) {
  // clang-format off
  switch (type) {
    case Element::kU8: return visit(uint8_t{});
    case Element::kU16: return visit(uint16_t{});
    case Element::kU32: return visit(uint32_t{});
    case Element::kU64: return visit(uint64_t{});
    case Element::kI8: return visit(int8_t{});
    case Element::kI16: return visit(int16_t{});
    case Element::kI32: return visit(int32_t{});
    case Element::kI64: return visit(int64_t{});
    case Element::kF16: return visit(Half{});
    case Element::kBF16: return visit(BFloat16{});
    case Element::kF32: return visit(float{});
    default: return visit(double{});
  }
  // clang-format on
}

// Reads an element as the type it is compared in: A, or WideInt<A> when both sides are integers.
template <typename Value, typename T>
JAXKERN_HD Value LoadAs(const T* from) {
  if constexpr (std::is_integral_v<T>) {
    return static_cast<Value>(*from);
  } else if constexpr (std::is_floating_point_v<Value>) {
    return static_cast<Value>(Load(from));
  } else {
    return 0;  // floats are never compared as integers
  }
}

// In elements, for each operand.
struct Offsets {
  int64_t a;
  int64_t b;

  bool operator==(const Offsets&) const = default;
};

// The axes of a pair's broadcast shape, innermost first, merged wherever both operands allow.
struct BroadcastAxes {
  int rank;
  int64_t sizes[kMaxComparedRank];
  Offsets strides[kMaxComparedRank];  // the innermost are 0 or 1

  bool operator==(const BroadcastAxes&) const = default;

  // Where a row of the innermost axis starts.
  JAXKERN_HD Offsets RowStart(int64_t row) const {
    Offsets start{0, 0};
    for (int axis = 1; row > 0; ++axis) {
      const int64_t outer = axis + 1 < rank ? row / sizes[axis] : 0;
      const int64_t position = row - outer * sizes[axis];
      start.a += position * strides[axis].a;
      start.b += position * strides[axis].b;
      row = outer;
    }
    return start;
  }
};

struct Pair {
  Shared<char> a;
  Shared<char> b;
  int64_t size;  // of the broadcast shape
  Element a_type;
  Element b_type;

  JAXKERN_HD bool IsExact() const { return IsInteger(a_type) && IsInteger(b_type); }
};

struct Tolerances {
  Shared<char> rtol;
  Shared<char> atol;
  bool equal_nan;

  template <typename A>
  JAXKERN_HD Tolerance<A> For(int64_t element) const {
    return {*reinterpret_cast<const A*>(rtol.For(element)),
            *reinterpret_cast<const A*>(atol.For(element)), equal_nan};
  }
};

// Each batch element has `partials` consecutive entries in every result. There are several only on
// a mesh, where XLA reduces them afterwards. The first gets this shard's result, and the others get
// the reduction's identity.
struct Batch {
  int64_t size;
  int64_t partials;
};

struct CompareInputs {
  std::vector<Pair> pairs;
  std::vector<BroadcastAxes> axes;  // one for each pair
  Tolerances tolerances;
  DType arithmetic;  // kF32 or kF64, which the tolerances and the errors have
  Batch batch;
};

// Calls visit(A{}).
template <typename F>
void VisitArithmetic(DType arithmetic, const F& visit) {
  arithmetic == DType::kF64 ? visit(double{}) : visit(float{});
}

struct AllcloseParams {
  CompareInputs inputs;
  bool* results;  // for all the pairs together
};

struct CompareParams {
  CompareInputs inputs;
  Stacks stacks;
  std::vector<Destination> destinations;  // one for each pair
  void* workspace;
  int64_t workspace_bytes;  // for each batch element: room for more Summaries than there are pairs
};

struct UnstackParams {
  Stacks stacks;
  std::vector<Unstacked> results;
  DType arithmetic;
  int64_t batch_size;
};

void RunOnCpu(const Workers& workers, const AllcloseParams& params);
void LaunchOnCuda(Stream stream, const AllcloseParams& params);
void RunOnCpu(const Workers& workers, const CompareParams& params);
void LaunchOnCuda(Stream stream, const CompareParams& params);
void RunOnCpu(const Workers& workers, const UnstackParams& params);
void LaunchOnCuda(Stream stream, const UnstackParams& params);

}  // namespace jaxkern
