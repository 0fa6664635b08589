// Packs: short vectors of elements that a thread loads or stores with one instruction.
#pragma once

#include "ffi/dtype.h"

namespace jaxkern {

// How many T fill the widest load.
template <typename T>
constexpr int kPackSize = 16 / sizeof(T);

template <typename T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T items[N];

  __device__ T& operator[](int i) { return items[i]; }
  __device__ const T& operator[](int i) const { return items[i]; }
};

// Held as words: the compiler would give each element a register wherever two branches meet.
template <typename T, int N>
  requires(sizeof(T) == 2 && N % 2 == 0)
struct alignas(2 * N < 16 ? 2 * N : 16) Pack<T, N> {
  union {
    uint32_t pairs[N / 2];
    T items[N];
  };

  __device__ T& operator[](int i) { return items[i]; }
  __device__ const T& operator[](int i) const { return items[i]; }
};

// Copying through plain words keeps a pack of 16-bit elements two to a register.
template <int kBytes>
using MachineWord = std::conditional_t<
    kBytes >= 16, uint4,
    std::conditional_t<kBytes == 8, uint2,
                       std::conditional_t<kBytes == 4, uint32_t,
                                          std::conditional_t<kBytes == 2, uint16_t, uint8_t>>>>;

template <typename T, int N>
using MachineWords = Pack<MachineWord<sizeof(T) * N>, (sizeof(T) * N + 15) / 16>;

// Inline PTX, because the compiler may split a plain assignment into 32-bit stores, and the
// libraries' stores clobber memory, which keeps later loads from moving ahead of them.
__device__ __forceinline__ void StoreWord(uint4* to, uint4 word) {
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global(to)),
               "r"(word.x), "r"(word.y), "r"(word.z), "r"(word.w));
}

__device__ __forceinline__ void StoreWord(uint2* to, uint2 word) {
  asm volatile("st.global.v2.b32 [%0], {%1, %2};" ::"l"(__cvta_generic_to_global(to)), "r"(word.x),
               "r"(word.y));
}

template <typename Word>
__device__ __forceinline__ void StoreWord(Word* to, Word word) {
  *to = word;
}

// `from` and `to` are aligned like the pack, and `to` is global memory that this launch does not
// read back.
template <int N, typename T>
__device__ __forceinline__ Pack<T, N> LoadPack(const T* from) {
  const MachineWords<T, N> words = *reinterpret_cast<const MachineWords<T, N>*>(from);
  return BitCast<Pack<T, N>>(words);
}

template <typename T, int N>
__device__ __forceinline__ void StorePack(T* to, const Pack<T, N>& pack) {
  using Word = MachineWord<sizeof(T) * N>;
  const auto words = BitCast<MachineWords<T, N>>(pack);
#pragma unroll
  for (int i = 0; i < sizeof(words) / sizeof(Word); ++i) {
    StoreWord(reinterpret_cast<Word*>(to) + i, words[i]);
  }
}

// Loads the aligned words around a pack, up to a pack's length past it, and shifts them into place.
template <int N, typename T>
__device__ __forceinline__ Pack<T, N> LoadUnaligned(const T* from) {
  constexpr int kWords = sizeof(T) * N / 4;
  constexpr int kStep = kWords < 4 ? kWords : 4;
  const unsigned offset = reinterpret_cast<uintptr_t>(from) % (4 * kStep);
  const auto* aligned =
      reinterpret_cast<const uint32_t*>(reinterpret_cast<const char*>(from) - offset);
  uint32_t words[kWords + kStep];
#pragma unroll
  for (int at = 0; at < kWords + kStep; at += kStep) {
    const auto step = LoadPack<kStep>(aligned + at);
#pragma unroll
    for (int i = 0; i < kStep; ++i) words[at + i] = step[i];
  }
#pragma unroll
  for (int shift = kStep / 2; shift > 0; --shift) {  // by two words, and then by one
    const bool is_shifted = offset & 4 * shift;
#pragma unroll
    for (int i = 0; i < kWords + shift; ++i) {
      // Both are read first, or the compiler would select an index, and use local memory for it.
      const uint32_t word = words[i], later = words[i + shift];
      words[i] = is_shifted ? later : word;
    }
  }
  Pack<uint32_t, kWords> shifted;
#pragma unroll
  for (int i = 0; i < kWords; ++i) {
    shifted[i] = sizeof(T) == 2 ? __funnelshift_r(words[i], words[i + 1], offset * 8) : words[i];
  }
  return BitCast<Pack<T, N>>(shifted);
}

// Stores the elements of a pack from `first` up to `last`, either of which may lie outside it.
template <typename T, int N>
__device__ __forceinline__ void StoreRange(T* to, const Pack<T, N>& pack, int first, int last) {
  if (first <= 0 && last >= N) return StorePack(to, pack);
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (first <= i && i < last) to[i] = pack[i];
  }
}

template <typename T, int N>
__device__ __forceinline__ Pack<T, N> Splat(T value) {
  if constexpr (sizeof(T) == 2 && N % 2 == 0) {  // in whole words, or later uses unpack them
    return BitCast<Pack<T, N>>(Splat<uint32_t, N / 2>(BitCast<uint16_t>(value) * 0x10001u));
  } else {
    Pack<T, N> pack;
#pragma unroll
    for (int i = 0; i < N; ++i) pack[i] = value;
    return pack;
  }
}

template <typename T, int N>
__device__ __forceinline__ Pack<Arithmetic<T>, N> Widen(const Pack<T, N>& pack) {
  Pack<Arithmetic<T>, N> wide;
  if constexpr (sizeof(T) == 2 && N % 2 == 0) {
    const auto pairs = BitCast<Pack<uint32_t, N / 2>>(pack);
#pragma unroll
    for (int i = 0; i < N / 2; ++i) {
      if constexpr (std::is_same_v<T, Half>) {
        wide[2 * i] = __low2float(BitCast<__half2>(pairs[i]));
        wide[2 * i + 1] = __high2float(BitCast<__half2>(pairs[i]));
      } else {
        wide[2 * i] = __uint_as_float(pairs[i] << 16);
        wide[2 * i + 1] = __uint_as_float(pairs[i] & 0xffff0000);
      }
    }
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) wide[i] = Widen(pack[i]);
  }
  return wide;
}

template <typename T, int N>
__device__ __forceinline__ Pack<T, N> Narrow(const Pack<Arithmetic<T>, N>& wide) {
  if constexpr (sizeof(T) == 2 && N % 2 == 0) {
    Pack<uint32_t, N / 2> pairs;  // one instruction rounds two values
#pragma unroll
    for (int i = 0; i < N / 2; ++i) {
      if constexpr (std::is_same_v<T, Half>) {
        pairs[i] = BitCast<uint32_t>(__floats2half2_rn(wide[2 * i], wide[2 * i + 1]));
      } else {
        pairs[i] = BitCast<uint32_t>(__floats2bfloat162_rn(wide[2 * i], wide[2 * i + 1]));
      }
    }
    return BitCast<Pack<T, N>>(pairs);
  } else {
    Pack<T, N> pack;
#pragma unroll
    for (int i = 0; i < N; ++i) pack[i] = Narrow<T>(wide[i]);
    return pack;
  }
}

template <typename A, typename T, int N>
__device__ __forceinline__ void AddTo(Pack<A, N>& totals, const Pack<T, N>& pack) {
  const Pack<A, N> values = Widen(pack);
#pragma unroll
  for (int i = 0; i < N; ++i) totals[i] += values[i];
}

}  // namespace jaxkern
