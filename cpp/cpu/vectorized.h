// Run-time dispatch between AVX-512, AVX2 and the baseline instruction set.
#pragma once

namespace jaxkern {

namespace internal {

#ifdef __x86_64__
template <typename F>
[[gnu::target("avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,bmi,bmi2,popcnt"), gnu::flatten]]
void WithAvx512(const F& body) {
  body();
}

template <typename F>
[[gnu::target("avx2,fma,bmi,bmi2,popcnt"), gnu::flatten]] void WithAvx2(const F& body) {
  body();
}
#endif

}  // namespace internal

// Runs `body`, with all that it calls, as compiled for this processor's widest vectors.
template <typename F>
void Vectorized(const F& body) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
    return internal::WithAvx512(body);
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    return internal::WithAvx2(body);
  }
#endif
  body();
}

}  // namespace jaxkern
