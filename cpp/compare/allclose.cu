#include "common/launch.cuh"
#include "common/pack.cuh"
#include "compare/close.h"

namespace jaxkern {
namespace {

constexpr int kThreads = 256;
constexpr int kPacksInFlight = 2;
constexpr int kStepPacks = kThreads * kPacksInFlight;
constexpr int kStepsPerCheck = 8;  // every block polls one address, so not too often

template <int N, typename T>
__device__ __forceinline__ Pack<T, N> LoadOrRepeat(const T* from, bool is_strided) {
  return is_strided ? LoadPack<N>(from) : Splat<T, N>(*from);
}

// Compares this thread's share of the kStepPacks packs from `first` on. Packs are numbered in
// row-major order. N divides a line, unless there is just one: its tail is the caller's.
template <int N, typename TA, typename TB>
__device__ __forceinline__ bool StepIsClose(const Comparands<TA, TB>& pair,
                                            const BroadcastAxes& axes, int64_t first,
                                            int64_t packs) {
  Pack<TA, N> as[kPacksInFlight] = {};
  Pack<TB, N> bs[kPacksInFlight] = {};
#pragma unroll
  for (int k = 0; k < kPacksInFlight; ++k) {
    int64_t pack = first + k * kThreads + threadIdx.x, a_offset = 0, b_offset = 0;
    if (pack >= packs) continue;
    if (axes.rank > 1) {
      const int64_t line = pack / (axes.sizes[0] / N);
      pack -= line * (axes.sizes[0] / N);
      axes.Seek(line, a_offset, b_offset);
    }
    const bool a_moves = axes.a_strides[0], b_moves = axes.b_strides[0];
    as[k] = LoadOrRepeat<N>(pair.a + a_offset + (a_moves ? pack * N : 0), a_moves);
    bs[k] = LoadOrRepeat<N>(pair.b + b_offset + (b_moves ? pack * N : 0), b_moves);
  }
  bool close = true;  // a pack past the end compares zero with zero
#pragma unroll
  for (int k = 0; k < kPacksInFlight; ++k) {
    if constexpr (Comparands<TA, TB>::kExact) {
#pragma unroll
      for (int i = 0; i < N; ++i) close &= as[k][i] == bs[k][i];
    } else {
      const auto a = Widen(as[k]), b = Widen(bs[k]);
#pragma unroll
      for (int i = 0; i < N; ++i) close &= pair.tolerance.Accepts(a[i], b[i]);
    }
  }
  return close;
}

// Sets each result from the first step and the tail. When arrays differ throughout, that is all
// that is read.
template <typename TA, typename TB, int N>
__global__ void __launch_bounds__(kThreads)
    CompareEnds(const __grid_constant__ AllcloseParams params, int64_t packs) {
  const BroadcastAxes& axes = params.axes;
  for (int64_t element = blockIdx.x; element < params.batch_size; element += gridDim.x) {
    const Comparands<TA, TB> pair(params, element);
    bool close = StepIsClose<N>(pair, axes, 0, packs);
    if (const int64_t at = packs * N + threadIdx.x; at < axes.sizes[0]) {
      close &= pair.Close(pair.a + at * axes.a_strides[0], pair.b + at * axes.b_strides[0]);
    }
    close = __syncthreads_and(close);
    if (threadIdx.x == 0) params.results[element] = close;
  }
}

template <typename TA, typename TB, int N>
__global__ void __launch_bounds__(kThreads)
    CompareRest(const __grid_constant__ AllcloseParams params, int64_t packs) {
  for (int64_t element = blockIdx.y; element < params.batch_size; element += gridDim.y) {
    const Comparands<TA, TB> pair(params, element);
    volatile bool* result = params.results + element;
    int steps = 0;
#pragma unroll 1
    for (int64_t first = (blockIdx.x + int64_t{1}) * kStepPacks; first < packs;
         first += int64_t{gridDim.x} * kStepPacks) {
      if (steps++ % kStepsPerCheck == 0 && __syncthreads_or(threadIdx.x == 0 && !*result)) break;
      if (!StepIsClose<N>(pair, params.axes, first, packs)) *result = false;
    }
  }
}

template <typename TA, typename TB, int N>
void LaunchComparison(Stream stream, const AllcloseParams& params) {
  const int64_t packs = params.axes.Lines() * params.axes.sizes[0] / N;
  Launch(CompareEnds<TA, TB, N>, {GridX(params.batch_size), kThreads}, stream, params, packs);
  if (packs <= kStepPacks) return;
  const auto kernel = CompareRest<TA, TB, N>;
  const int64_t resident = ResidentBlocks(kernel, {{}, kThreads});
  const int64_t blocks =
      std::min(CeilDiv(packs, kStepPacks) - 1, CeilDiv(resident, params.batch_size));
  Launch(kernel, {dim3(GridX(blocks), GridY(params.batch_size)), kThreads}, stream, params, packs);
}

}  // namespace

void LaunchOnCuda(Stream stream, const AllcloseParams& params) {
  VisitComparands(params, [&]<typename TA, typename TB>(TA, TB) {
    constexpr int N = std::min(kPackSize<TA>, kPackSize<TB>);
    const bool is_one_line = params.axes.rank == 1 && params.batch_size == 1;
    if ((is_one_line || params.axes.sizes[0] % N == 0) &&
        Aligned(16, params.a.data, params.b.data)) {
      LaunchComparison<TA, TB, N>(stream, params);
    } else {
      LaunchComparison<TA, TB, 1>(stream, params);
    }
  });
}

}  // namespace jaxkern
