// Copies each pair's part of the stacks into results of its own.
#include "ops/compare/cuda/table.cuh"

namespace jaxkern {
namespace {

template <int kPairs>
struct UnstackTable {
  Unstacked results[kPairs];
};
static_assert(sizeof(UnstackTable<kManyPairs>) + sizeof(Stacks) + 64 <= kMaxParameterBytes);

template <typename A, int kPairs>
__global__ void __launch_bounds__(kWarpSize)
    Unstack(const __grid_constant__ UnstackTable<kPairs> table, Stacks stacks, int64_t batch_size) {
#pragma unroll 1
  for (int64_t entry = blockIdx.y * kWarpSize + threadIdx.x; entry < batch_size;
       entry += gridDim.y * kWarpSize) {
    table.results[blockIdx.x].template Fill<A>(entry, stacks);
  }
}

template <typename A, int kPairs>
void LaunchUnstack(Stream stream, const UnstackParams& params) {
  const unsigned rows = GridY(CeilDiv(params.batch_size, kWarpSize));
  for (size_t first = 0; first < params.results.size(); first += kPairs) {
    const unsigned count = std::min<size_t>(params.results.size() - first, kPairs);
    UnstackTable<kPairs> table{};
    std::copy_n(&params.results[first], count, table.results);
    Launch(Unstack<A, kPairs>, {dim3(count, rows), kWarpSize}, stream, table, params.stacks,
           params.batch_size);
  }
}

}  // namespace

void LaunchOnCuda(Stream stream, const UnstackParams& params) {
  VisitArithmetic(params.arithmetic, [&]<typename A>(A) {
    params.results.size() > kFewPairs ? LaunchUnstack<A, kManyPairs>(stream, params)
                                      : LaunchUnstack<A, kFewPairs>(stream, params);
  });
}

}  // namespace jaxkern
