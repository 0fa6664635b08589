// Loads a tile of a pair and passes its elements to an accumulator, which has these members:
//
//   Tolerance<A> tolerance;
//   bool TryFastPath(Pack<A, N> a, Pack<A, N> b, int64_t at);  // false if it did not add them
//   void Add(Pack<A, N> a, Pack<A, N> b, int64_t at);  // floats that the fast path declined
//   void Add(Summary<A> summary);                      // one element of any dtypes
//
// `at` is the flat index of a pack's first element. A pack given to TryFastPath has a higher index
// than any that the thread has added, so the fast path needs no rule for ties.
#pragma once

#include "cuda/pack.cuh"
#include "ops/compare/cuda/table.cuh"

namespace jaxkern {

// Where element `at` of the broadcast shape lies in each operand.
__device__ __noinline__ inline Offsets Locate(const BroadcastAxes& axes, int64_t at) {
  const int64_t row = at / axes.sizes[0], column = at - row * axes.sizes[0];
  const Offsets start = axes.RowStart(row);
  return {start.a + column * axes.strides[0].a, start.b + column * axes.strides[0].b};
}

__device__ __forceinline__ uint64_t LoadBits(const char* data, Element type, int64_t at) {
  const int bytes = SizeOf(type);
  if (bytes == 1) return reinterpret_cast<const uint8_t*>(data)[at];
  if (bytes == 2) return reinterpret_cast<const uint16_t*>(data)[at];
  if (bytes == 4) return reinterpret_cast<const uint32_t*>(data)[at];
  return reinterpret_cast<const uint64_t*>(data)[at];
}

template <typename Value>
__device__ __forceinline__ Value Decode(uint64_t bits, Element type) {
  return VisitElement(type, [bits]<typename T>(T element) {
    memcpy(&element, &bits, sizeof(T));
    return LoadAs<Value>(&element);
  });
}

// One element of any dtypes. It is not inlined, to keep the kernels small.
template <typename A>
__device__ __noinline__ Summary<A> SummariseBits(Tolerance<A> tolerance, uint64_t a_bits,
                                                 Element a_type, uint64_t b_bits, Element b_type,
                                                 int64_t at) {
  const auto summarise = [&]<typename Value>(Value) -> Summary<A> {
    const Value a = Decode<Value>(a_bits, a_type), b = Decode<Value>(b_bits, b_type);
    return {!tolerance.IsClose(a, b), at, tolerance.Measure(a, b)};
  };
  return IsInteger(a_type) && IsInteger(b_type) ? summarise(WideInt<A>{}) : summarise(A{});
}

template <typename A, typename Accumulator>
class TileReader {
 public:
  __device__ TileReader(const Tile& tile, int64_t element, Accumulator& accumulator)
      : tile_(tile),
        entry_(tile.entry),
        a_(entry_.pair.a.For(element)),
        b_(entry_.pair.b.For(element)),
        accumulator_(accumulator) {}

  __device__ __forceinline__ void Run() {
    int64_t rest = tile_.begin;
    if (entry_.pack > 1) {
      rest = tile_.end & -int64_t{entry_.pack};  // a pack's size is a power of two
      VisitPackedTypes([&]<typename TA, typename TB>(TA, TB) { Packs<TA, TB>(rest); });
      if (tile_.begin > 0) return;  // the first tile takes what fills no pack
    }
    Elements(rest);
  }

  // From `begin` to the tile's end, with the dtypes known only at run time.
  __device__ __forceinline__ void Elements(int64_t begin) {
    const Pair& pair = entry_.pair;
#pragma unroll 1
    for (int64_t first = begin + threadIdx.x; first < tile_.end; first += tile_.stride) {
      uint64_t a[kPacksInFlight], b[kPacksInFlight];
#pragma unroll
      for (int k = 0; k < kPacksInFlight; ++k) {
        const Offsets at = OffsetsOf(min(first + k * kCompareThreads, tile_.end - 1));
        a[k] = LoadBits(a_, pair.a_type, at.a);
        b[k] = LoadBits(b_, pair.b_type, at.b);
      }
#pragma unroll
      for (int k = 0; k < kPacksInFlight; ++k) {
        if (const int64_t at = first + k * kCompareThreads; at < tile_.end) Add(a[k], b[k], at);
      }
    }
  }

 private:
  // Integers are visited as unsigned: packs of them are only tested for equality.
  template <typename F>
  __device__ __forceinline__ void VisitPackedTypes(const F& visit) const {
    const Element a_type = entry_.pair.a_type;
    if constexpr (std::is_same_v<A, double>) {
      IsInteger(a_type) ? visit(uint64_t{}, uint64_t{}) : visit(0.0, 0.0);
    } else if (IsInteger(a_type)) {
      SizeOf(a_type) == 1   ? visit(uint8_t{}, uint8_t{})
      : SizeOf(a_type) == 2 ? visit(uint16_t{}, uint16_t{})
                            : visit(uint32_t{}, uint32_t{});
    } else {
      const auto visit_float = [](Element type, const auto& next) {
        type == Element::kF32 ? next(0.f) : type == Element::kF16 ? next(Half{}) : next(BFloat16{});
      };
      visit_float(a_type,
                  [&](auto a) { visit_float(entry_.pair.b_type, [&](auto b) { visit(a, b); }); });
    }
  }

  __device__ __forceinline__ Offsets OffsetsOf(int64_t at) const {
    if (tile_.axes) return Locate(*tile_.axes, at);
    return {entry_.a_step ? at : 0, entry_.b_step ? at : 0};
  }

  template <typename TA, typename TB>
  __device__ __forceinline__ void Packs(int64_t end) {
    constexpr int N = std::min(kPackSize<TA>, kPackSize<TB>);
    constexpr int kStride = kCompareThreads * N;
    const TA* a = reinterpret_cast<const TA*>(a_);
    const TB* b = reinterpret_cast<const TB*>(b_);
    const bool is_dense = !tile_.axes && entry_.a_step && entry_.b_step;
#pragma unroll 1
    for (int64_t first = tile_.begin + threadIdx.x * N; first < end; first += tile_.stride) {
      const int left = min(end - first, int64_t{kStepPacks * N});
      Pack<TA, N> as[kPacksInFlight];
      Pack<TB, N> bs[kPacksInFlight];
      // Past the end a thread loads its first pack again, so that no load waits on a branch.
      const auto position = [&](int k) { return first + (k * kStride < left ? k * kStride : 0); };
      if (is_dense) {
#pragma unroll
        for (int k = 0; k < kPacksInFlight; ++k) {
          as[k] = LoadPack<N>(a + position(k));
          bs[k] = LoadPack<N>(b + position(k));
        }
      } else {
        Offsets at[kPacksInFlight];
#pragma unroll
        for (int k = 0; k < kPacksInFlight; ++k) at[k] = OffsetsOf(position(k));
#pragma unroll
        for (int k = 0; k < kPacksInFlight; ++k) {
          as[k] = Read<N>(a + at[k].a, entry_.a_step);
          bs[k] = Read<N>(b + at[k].b, entry_.b_step);
        }
      }
      unsigned needs_slow_path = 0;
#pragma unroll
      for (int k = 0; k < kPacksInFlight; ++k) {
        if (k * kStride < left && !TryFastPath(as[k], bs[k], first + k * kStride))
          needs_slow_path |= 1 << k;
      }
      // These are read again: keeping the packs in registers through a call would spill them.
#pragma unroll 1
      for (; needs_slow_path; needs_slow_path &= needs_slow_path - 1) {
        SlowPath<N>(a, b, first + (__ffs(needs_slow_path) - 1) * kStride);
      }
    }
  }

  template <typename TA, typename TB, int N>
  __device__ __forceinline__ bool TryFastPath(const Pack<TA, N>& a, const Pack<TB, N>& b,
                                              int64_t at) {
    if constexpr (std::is_integral_v<TA>) {
      const uint4 x = BitCast<uint4>(a), y = BitCast<uint4>(b);
      return x.x == y.x && x.y == y.y && x.z == y.z && x.w == y.w;
    } else {
      return accumulator_.TryFastPath(Widen(a), Widen(b), at);
    }
  }

  template <int N, typename TA, typename TB>
  __device__ __forceinline__ void SlowPath(const TA* a, const TB* b, int64_t at) {
    const Offsets from = OffsetsOf(at);
    if constexpr (std::is_integral_v<TA>) {
#pragma unroll 1
      for (int i = 0; i < N; ++i) {
        Add(a[from.a + i * entry_.a_step], b[from.b + i * entry_.b_step], at + i);
      }
    } else {
      accumulator_.Add(Widen(Read<N>(a + from.a, entry_.a_step)),
                       Widen(Read<N>(b + from.b, entry_.b_step)), at);
    }
  }

  template <int N, typename T>
  __device__ __forceinline__ static Pack<T, N> Read(const T* from, int step) {
    return step ? LoadPack<N>(from) : Splat<T, N>(*from);
  }

  __device__ __forceinline__ void Add(uint64_t a, uint64_t b, int64_t at) {
    accumulator_.Add(
        SummariseBits(accumulator_.tolerance, a, entry_.pair.a_type, b, entry_.pair.b_type, at));
  }

  const Tile& tile_;
  const Entry& entry_;
  const char* a_;
  const char* b_;
  Accumulator& accumulator_;
};

}  // namespace jaxkern
