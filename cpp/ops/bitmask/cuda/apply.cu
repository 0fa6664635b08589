#include "cuda/launch.cuh"
#include "cuda/pack.cuh"
#include "ops/bitmask/apply.h"

namespace jaxkern {
namespace {

constexpr int kThreads = 256;

// N divides the vocabulary and the word size, so a pack's bits lie in one word.
template <typename Bits, int N>
__global__ void __launch_bounds__(kThreads)
    ApplyBitmask(ApplyBitmaskParams params, Bits minus_infinity) {
  const int64_t token = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * N;
  if (token >= params.vocabulary) return;
  for (int64_t row = blockIdx.y; row < params.rows; row += gridDim.y) {
    const int64_t at = row * params.vocabulary + token;
    auto logits = LoadPack<N>(static_cast<const Bits*>(params.logits) + at);
    const uint32_t allowed = params.mask.Row(row).BitsFrom(token);
#pragma unroll
    for (int i = 0; i < N; ++i) logits[i] = allowed >> i & 1 ? logits[i] : minus_infinity;
    StorePack(static_cast<Bits*>(params.masked) + at, logits);
  }
}

}  // namespace

void LaunchOnCuda(Stream stream, const ApplyBitmaskParams& params) {
  VisitMaskedBits(params.dtype, [&]<typename Bits>(Bits minus_infinity) {
    constexpr int N = kPackSize<Bits>;
    const bool packed = params.vocabulary % N == 0 && Aligned(16, params.logits, params.masked);
    const dim3 blocks(GridX(CeilDiv(params.vocabulary, kThreads * (packed ? N : 1))),
                      GridY(params.rows));
    Launch(packed ? ApplyBitmask<Bits, N> : ApplyBitmask<Bits, 1>, {blocks, kThreads}, stream,
           params, minus_infinity);
  });
}

}  // namespace jaxkern
