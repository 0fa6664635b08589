// Short runs of elements that a thread moves with one instruction.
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

// The compiler may split a plain assignment into a store for each 32 bits.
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

}  // namespace jaxkern
