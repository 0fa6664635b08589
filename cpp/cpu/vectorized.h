// Run-time dispatch between AVX-512, AVX2 and the baseline instruction set.
//
// A kernel's body is compiled once for each, by being inlined into a function that has the target
// attribute. GCC's `flatten` inlines every call below it. Clang's inlines only one level, so
// CMakeLists.txt lifts its limits on inlining.
//
// A function that is not inlined is compiled for the baseline alone. That happens if it is
// recursive, or is [[gnu::noinline]] and does not call Vectorized itself. Clang also refuses to
// inline a function that passes a small struct of floats by value to a noinline one, so pass that
// by reference. scripts/check_vector_code.py finds all three.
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

// Runs `body`, and all that it calls, with this processor's widest vectors. ParallelFor calls it.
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
