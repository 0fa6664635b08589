#include "common/launch.cuh"
#include "common/pack.cuh"
#include "compare/close.h"

namespace jaxkern {
namespace {

constexpr int kThreads = 256;
constexpr int kPacksInFlight = 4;
constexpr int kStepPacks = kThreads * kPacksInFlight;
constexpr int kStepsPerCheck = 4;  // every block polls one address, so not too often

struct Offsets {
  int64_t a;
  int64_t b;
};

// Where element `at` of the broadcast shape lies in each operand.
__device__ __noinline__ Offsets Locate(const BroadcastAxes& axes, int64_t at) {
  const int64_t line = at / axes.sizes[0], column = at - line * axes.sizes[0];
  Offsets offsets{column * axes.a_strides[0], column * axes.b_strides[0]};
  axes.Seek(line, offsets.a, offsets.b);
  return offsets;
}

template <typename TA, typename TB, int N>
__device__ __forceinline__ bool PackIsClose(const Comparands<TA, TB>& pair, const Pack<TA, N>& as,
                                            const Pack<TB, N>& bs) {
  bool close = true;
  if constexpr (Comparands<TA, TB>::kExact) {
    using Word = std::conditional_t<N == 1, TA, uint32_t>;
    constexpr int kWords = sizeof(as) / sizeof(Word);
    const auto a = BitCast<Pack<Word, kWords>>(as), b = BitCast<Pack<Word, kWords>>(bs);
#pragma unroll
    for (int i = 0; i < kWords; ++i) close &= a[i] == b[i];
  } else {
    const auto a = Widen(as), b = Widen(bs);
#pragma unroll
    for (int i = 0; i < N; ++i) close &= pair.tolerance.SurelyAccepts(a[i], b[i]);
    if (close) return true;
    close = true;
#pragma unroll
    for (int i = 0; i < N; ++i) close &= pair.tolerance.Accepts(a[i], b[i]);
  }
  return close;
}

// Compares this thread's share of the kStepPacks packs from `first` on, in row-major order.
template <int N, bool kBroadcast, typename TA, typename TB>
__device__ __forceinline__ bool StepIsClose(const Comparands<TA, TB>& pair,
                                            const BroadcastAxes& axes, int64_t first,
                                            int64_t packs) {
  Pack<TA, N> as[kPacksInFlight] = {};  // a pack past the end compares zero with zero
  Pack<TB, N> bs[kPacksInFlight] = {};
#pragma unroll
  for (int k = 0; k < kPacksInFlight; ++k) {
    const int64_t pack = first + k * kThreads + threadIdx.x;
    if (pack >= packs) continue;
    const Offsets at = kBroadcast ? Locate(axes, pack * N) : Offsets{pack * N, pack * N};
    as[k] =
        !kBroadcast || axes.a_strides[0] ? LoadPack<N>(pair.a + at.a) : Splat<TA, N>(pair.a[at.a]);
    bs[k] =
        !kBroadcast || axes.b_strides[0] ? LoadPack<N>(pair.b + at.b) : Splat<TB, N>(pair.b[at.b]);
  }
  bool close = true;
#pragma unroll
  for (int k = 0; k < kPacksInFlight; ++k) close &= PackIsClose(pair, as[k], bs[k]);
  return close;
}

// It runs twice. The opening launch sets each result from the first step and from the tail that
// fills no pack; when arrays differ throughout, that is all that is read. The second takes the
// rest.
template <typename TA, typename TB, int N, bool kBroadcast>
__global__ void __launch_bounds__(kThreads)
    Compare(const __grid_constant__ AllcloseParams params, int64_t packs, bool opening) {
  const BroadcastAxes& axes = params.axes;
#pragma unroll 1
  for (int64_t element = blockIdx.y; element < params.batch_size; element += gridDim.y) {
    const Comparands<TA, TB> pair(params, element);
    volatile bool* result = params.results + element;
    if (opening) {
      const int64_t at = packs * N + threadIdx.x;
      const bool close =
          __syncthreads_and(at >= axes.sizes[0] || pair.Close(pair.a + at * axes.a_strides[0],
                                                              pair.b + at * axes.b_strides[0]));
      if (threadIdx.x == 0) *result = close;
    }
    const int64_t end = opening ? 1 : packs;
    int steps = 0;
#pragma unroll 1
    for (int64_t first = (int64_t{blockIdx.x} + !opening) * kStepPacks; first < end;
         first += int64_t{gridDim.x} * kStepPacks) {
      if (steps++ % kStepsPerCheck == 0 && __syncthreads_or(threadIdx.x == 0 && !*result)) break;
      if (!StepIsClose<N, kBroadcast>(pair, axes, first, packs)) *result = false;
    }
  }
}

}  // namespace

void LaunchOnCuda(Stream stream, const AllcloseParams& params) {
  VisitComparands(params, [&]<typename TA, typename TB>(TA, TB) {
    constexpr int N = std::min(kPackSize<TA>, kPackSize<TB>);
    const BroadcastAxes& axes = params.axes;
    const bool is_one_line = axes.rank == 1 && params.batch_size == 1;
    const bool packed =
        (is_one_line || axes.sizes[0] % N == 0) && Aligned(16, params.a.data, params.b.data);
    const bool broadcast = axes.rank > 1 || !axes.a_strides[0] || !axes.b_strides[0];
    const auto kernel = !packed     ? Compare<TA, TB, 1, true>
                        : broadcast ? Compare<TA, TB, N, true>
                                    : Compare<TA, TB, N, false>;
    const int64_t packs = axes.Lines() * axes.sizes[0] / (packed ? N : 1);

    Grid grid{dim3(1, GridY(params.batch_size)), kThreads};
    Launch(kernel, grid, stream, params, packs, true);
    if (packs <= kStepPacks) return;
    const int64_t resident = ResidentBlocks(kernel, grid);
    grid.blocks.x =
        GridX(std::min(CeilDiv(packs, kStepPacks) - 1, CeilDiv(resident, params.batch_size)));
    Launch(kernel, grid, stream, params, packs, false);
  });
}

}  // namespace jaxkern
