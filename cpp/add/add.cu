#include "add/add.h"
#include "common/launch.cuh"
#include "common/pack.cuh"

namespace jaxkern {
namespace {

constexpr int kThreads = 256;

template <typename X, typename S, int N>
__global__ void __launch_bounds__(kThreads)
    Add(const X* __restrict__ x, Arithmetic<S> x_scale, const S* __restrict__ residual,
        Arithmetic<S> residual_scale, S* __restrict__ sum, int64_t size) {
  const int64_t stride = int64_t{gridDim.x} * kThreads * N;
  int64_t at = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * N;
#pragma unroll 1
  for (; at + N <= size; at += stride) {
    auto values = Widen(LoadPack<N>(x + at));
    const auto residuals = Widen(LoadPack<N>(residual + at));
#pragma unroll
    for (int i = 0; i < N; ++i) {
      values[i] = ScaledSum(values[i], x_scale, residuals[i], residual_scale);
    }
    StorePack(sum + at, Narrow<S>(values));
  }
  for (; at < size; ++at) {
    Store(sum + at, ScaledSum(Load(x + at), x_scale, Load(residual + at), residual_scale));
  }
}

}  // namespace

void LaunchOnCuda(Stream stream, const AddParams& params) {
  const Summands& in = params.summands;
  VisitSummands(in, [&]<typename X, typename S>(X, S) {
    constexpr int N = kPackSize<S>;
    const bool packed = Aligned(16, in.x, in.residual, params.sum);
    const Grid grid{GridX(CeilDiv(params.size, kThreads * (packed ? N : 1))), kThreads};
    Launch(packed ? Add<X, S, N> : Add<X, S, 1>, grid, stream, static_cast<const X*>(in.x),
           in.x_scale, static_cast<const S*>(in.residual), in.residual_scale,
           static_cast<S*>(params.sum), params.size);
  });
}

}  // namespace jaxkern
