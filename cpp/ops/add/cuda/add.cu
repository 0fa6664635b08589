#include "cuda/launch.cuh"
#include "cuda/pack.cuh"
#include "ops/add/add.h"

namespace jaxkern {
namespace {

constexpr int kThreads = 256;

template <typename X, typename S>
__global__ void __launch_bounds__(kThreads)
    Add(const X* __restrict__ x, Arithmetic<S> x_scale, const S* __restrict__ residual,
        Arithmetic<S> residual_scale, S* __restrict__ sum, int64_t size, int64_t aligned_size) {
  constexpr int N = kPackSize<S>;
  const int64_t stride = int64_t{gridDim.x} * kThreads * N;
  int64_t at = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * N;
#pragma unroll 1
  for (; at + N <= aligned_size; at += stride) {
    auto values = Widen(LoadPack<N>(x + at));
    const auto residuals = Widen(LoadPack<N>(residual + at));
#pragma unroll
    for (int i = 0; i < N; ++i) {
      values[i] = ScaledSum(values[i], x_scale, residuals[i], residual_scale);
    }
    StorePack(sum + at, Narrow<S>(values));
  }
#pragma unroll 1
  for (; at < size; at += stride) {
#pragma unroll 1
    for (int64_t i = at; i < at + N && i < size; ++i) {
      Store(sum + i, ScaledSum(Load(x + i), x_scale, Load(residual + i), residual_scale));
    }
  }
}

}  // namespace

void LaunchOnCuda(Stream stream, const AddParams& params) {
  const Summands& in = params.summands;
  VisitSummands(in, [&]<typename X, typename S>(X, S) {
    const int64_t aligned_size = Aligned(16, in.x, in.residual, params.sum) ? params.size : 0;
    const Grid grid{GridX(CeilDiv(params.size, kThreads * kPackSize<S>)), kThreads};
    Launch(Add<X, S>, grid, stream, static_cast<const X*>(in.x), in.x_scale,
           static_cast<const S*>(in.residual), in.residual_scale, static_cast<S*>(params.sum),
           params.size, aligned_size);
  });
}

}  // namespace jaxkern
