// Runs a backward kernel, and adds up the parameter sums that its parts leave.
#include "cuda/reduce.cuh"
#include "ops/norm/cuda/backward.cuh"

namespace jaxkern {
namespace {

constexpr int kMaxLines = 32;
constexpr int kBatch = 16;  // loads that a thread has in flight

// A block is a warp of columns by blockDim.y lines, each of which adds some of the parts.
template <typename A>
__global__ void __launch_bounds__(kMaxLines* kWarpSize)
    AddParts(const ParameterGradients gradients, const int64_t parts, const int64_t width,
             const A out_scale) {
  __shared__ A totals[kMaxLines * kWarpSize];
  void* const gradient = blockIdx.z ? gradients.bias : gradients.weight;
  const int64_t column = int64_t{blockIdx.x} * kWarpSize + threadIdx.x;
  GridDependencyWait();
  if (!gradient) return;
  for (int64_t group = blockIdx.y; group < gradients.groups; group += gridDim.y) {
    const A* sums = static_cast<const A*>(gradients.workspace) +
                    (group * gradients.parts * 2 + blockIdx.z) * width + column;
    A total = 0;
#pragma unroll 1
    for (int64_t first = threadIdx.y; column < width && first < parts;
         first += kBatch * blockDim.y) {
      Pack<A, kBatch> batch = {};
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int64_t part = first + i * blockDim.y;
        if (part < parts) batch[i] = sums[part * 2 * width];
      }
      total += PairwiseSum(batch);
    }
    totals[ThreadInBlock()] = total;
    SumLinesInPlace(totals, blockDim.y, kWarpSize);
    if (threadIdx.y == 0 && column < width) {
      VisitBeside<A>(gradients.type, [&]<typename T>(T) {
        Store(static_cast<T*>(gradient) + group * width + column, totals[threadIdx.x] * out_scale);
      });
    }
  }
}

}  // namespace

void LaunchAddParts(Stream stream, const ParameterGradients& gradients, int64_t parts,
                    int64_t width, DType input_type, double out_scale) {
  if (!gradients.AreWanted()) return;
  const Grid grid{
      .blocks = dim3(CeilDiv(width, kWarpSize), GridY(gradients.groups), 2),
      .threads = dim3(kWarpSize, std::min<int64_t>(CeilDiv(parts, kBatch), kMaxLines)),
      .dependent_launch = true,
  };
  VisitFloat(input_type, [&]<typename S>(S) {
    Launch(AddParts<Arithmetic<S>>, grid, stream, gradients, parts, width, out_scale);
  });
}

void LaunchOnCuda(Stream stream, const NormBackwardParams& params) {
  int64_t parts = TryLaunchPipeline(stream, params);
  if (parts == 0) parts = TryLaunchRows(stream, params);
  if (parts == 0) parts = LaunchColumns(stream, params);
  LaunchAddParts(stream, params.gradients, parts, params.shape.width, params.sum_type,
                 params.options.out_scale);
}

}  // namespace jaxkern
