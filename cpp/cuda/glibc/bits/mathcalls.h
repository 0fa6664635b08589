// glibc 2.42 and later declare rsqrt and rsqrtf as noexcept. nvcc before 13.2 declares them without
// it, and then compiles no file at all. A newer nvcc is no cure, because driver 580 cannot compile
// its PTX. So nvcc finds this header in place of glibc's, which it includes with those two renamed.
//
// There is no include guard: <math.h> includes this once for each floating-point type. The macros
// take an argument so that they leave alone the names that glibc pastes together from `rsqrt`.
#define rsqrt(x) glibc_rsqrt(x)
#define rsqrtf(x) glibc_rsqrtf(x)
#include_next <bits/mathcalls.h>
#undef rsqrt
#undef rsqrtf
