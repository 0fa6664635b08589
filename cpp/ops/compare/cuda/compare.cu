// One launch summarises each tile of every pair into the workspace, and a second merges each
// pair's tiles.
#include "cuda/warp.cuh"
#include "ops/compare/cuda/tile_reader.cuh"

namespace jaxkern {

// For WarpReduce. Field by field, it spends no shuffle on the struct's padding.
template <typename A>
__device__ __forceinline__ Summary<A> ShuffleXor(const Summary<A>& summary, int distance) {
  const auto other = [&](auto value) { return ShuffleXor(value, distance); };
  const Difference<A>& largest = summary.largest;
  return {other(summary.mismatches),
          other(summary.worst_at),
          {other(largest.error), other(largest.relative), other(largest.excess)}};
}

namespace {

constexpr int kWarps = kCompareThreads / kWarpSize;
// Tiles for each resident block, when pairs are many and their tiles unequal.
constexpr int kWaves = 4;

template <typename A, int N>
__device__ __noinline__ Summary<A> SummariseSlowPath(Tolerance<A> tolerance, Pack<A, N> a,
                                                     Pack<A, N> b, int64_t at) {
  Summary<A> summary;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    summary.Merge({!tolerance.IsClose(a[i], b[i]), at + i, tolerance.Measure(a[i], b[i])});
  }
  return summary;
}

// For divisors up to 2^126, in two instructions.
__device__ __forceinline__ float ApproximateQuotient(float dividend, float divisor) {
  float inverse;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(divisor));
  return dividend * inverse;
}

__device__ __forceinline__ double ApproximateQuotient(double dividend, double divisor) {
  return dividend / divisor;
}

template <typename A>
struct SummaryAccumulator {
  Tolerance<A> tolerance;
  // The fast path counts every positive excess as a mismatch, which holds only for valid
  // tolerances. A traced one may be negative or NaN, and rtol may be infinite. This is then NaN,
  // which sends every pack to the slow path.
  A zero_or_nan = tolerance.rtol >= 0 && tolerance.atol >= 0 ? 0 * tolerance.rtol : NAN;
  Summary<A> summary;

  // Tolerance::Measure, without its special cases: at memory speed, bf16 leaves no time for them.
  template <int N>
  __device__ __forceinline__ bool TryFastPath(const Pack<A, N>& a, const Pack<A, N>& b,
                                              int64_t at) {
    // The sum is not finite if any value is not. It also overflows for any nonzero error beside a
    // `b` past 2^126, which is too large for ApproximateQuotient.
    A squares = zero_or_nan;
#pragma unroll
    for (int i = 0; i < N; ++i) squares += (a[i] - b[i]) * (a[i] - b[i]);
    if (!IsFinite(squares)) return false;

    A error = 0, relative = 0;
    float mismatches = 0;  // a float, because the integer units are the busier ones
    int worst = -1;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const A difference = std::abs(a[i] - b[i]), excess = tolerance.Excess(difference, b[i]);
      mismatches += excess > 0 ? 1.f : 0.f;
      error = fmax(error, difference);
      relative = fmax(relative,
                      ApproximateQuotient(difference, std::abs(b[i])));  // drops the NaN of 0 / 0
      worst = excess > summary.largest.excess ? i : worst;
      summary.largest.excess = fmax(summary.largest.excess, excess);
    }
    summary.mismatches += static_cast<uint32_t>(mismatches);
    summary.largest.error = LargerError(summary.largest.error, error);
    summary.largest.relative = LargerError(summary.largest.relative, relative);
    if (worst >= 0) summary.worst_at = at + worst;
    return true;
  }

  template <int N>
  __device__ __forceinline__ void Add(const Pack<A, N>& a, const Pack<A, N>& b, int64_t at) {
    Add(SummariseSlowPath(tolerance, a, b, at));
  }

  __device__ __forceinline__ void Add(const Summary<A>& other) { summary.Merge(other); }
};

template <int kLanes, typename A>
__device__ __forceinline__ Summary<A> MergeLanes(const Summary<A>& summary) {
  return WarpReduce<kLanes>(summary, [](Summary<A> merged, const Summary<A>& other) {
    merged.Merge(other);
    return merged;
  });
}

// Thread 0 gets the result.
template <typename A>
__device__ __forceinline__ Summary<A> MergeThreads(Summary<A> summary) {
  __shared__ alignas(Summary<A>) char storage[kWarps * sizeof(Summary<A>)];
  Summary<A>* of_warp = reinterpret_cast<Summary<A>*>(storage);
  summary = MergeLanes<kWarpSize>(summary);
  __syncthreads();  // the last call may still be reading
  if (threadIdx.x % kWarpSize == 0) of_warp[threadIdx.x / kWarpSize] = summary;
  __syncthreads();
  return threadIdx.x < kWarpSize ? MergeLanes<kWarps>(of_warp[threadIdx.x % kWarps]) : summary;
}

template <typename A, int kPairs>
__global__ void __launch_bounds__(kCompareThreads, 3)
    SummariseTiles(const __grid_constant__ Table<kPairs> table, Summary<A>* summaries) {
  LaunchDependents();  // MergeTiles always follows, and waits before it reads the summaries
  const Tile tile = table.TileAt(blockIdx.x);
#pragma unroll 1
  for (int64_t element = blockIdx.y; element < table.batch.size; element += gridDim.y) {
    SummaryAccumulator<A> accumulator{table.tolerances.template For<A>(element)};
    TileReader<A, SummaryAccumulator<A>>(tile, element, accumulator).Run();
    const Summary<A> summary = MergeThreads(accumulator.summary);
    if (threadIdx.x == 0) summaries[element * gridDim.x + blockIdx.x] = summary;
  }
}

template <int kPairs>
struct MergeTable {
  Batch batch;
  Stacks stacks;
  int first_tiles[kPairs + 1];
  Destination destinations[kPairs];
};
static_assert(sizeof(MergeTable<kManyPairs>) + 64 <= kMaxParameterBytes);

template <typename A, int kPairs>
__global__ void __launch_bounds__(kCompareThreads)
    MergeTiles(const __grid_constant__ MergeTable<kPairs> table, const Summary<A>* summaries) {
  const int begin = table.first_tiles[blockIdx.x], end = table.first_tiles[blockIdx.x + 1];
  const int tiles = table.first_tiles[gridDim.x];
  const Destination& destination = table.destinations[blockIdx.x];
  GridDependencyWait();
#pragma unroll 1
  for (int64_t element = blockIdx.y; element < table.batch.size; element += gridDim.y) {
    Summary<A> summary;
#pragma unroll 2
    for (int tile = begin + threadIdx.x; tile < end; tile += kCompareThreads) {
      summary.Merge(summaries[element * tiles + tile]);
    }
    summary = MergeThreads(summary);
    for (int64_t partial = threadIdx.x; partial < table.batch.partials;
         partial += kCompareThreads) {
      table.stacks.Write(element * table.batch.partials + partial, destination,
                         partial == 0 ? summary : Summary<A>{});
    }
  }
}

template <typename A, int kPairs>
void LaunchTable(Stream stream, const CompareParams& params, Table<kPairs>& table, size_t first) {
  int64_t steps = 0;
  for (int index = 0; index < table.count; ++index) steps += table.Steps(index);
  const int resident = ResidentBlocks(SummariseTiles<A, kPairs>, {.threads = kCompareThreads});
  const int64_t wanted = resident * (table.count == 1 && table.batch.size == 1 ? 1 : kWaves);
  // Rounding up may give each pair one tile more.
  const int64_t room = params.workspace_bytes / int64_t{sizeof(Summary<A>)} - table.count;
  if (room < 1) throw std::invalid_argument("the comparison's workspace is too small");
  table.CutIntoTiles(CeilDiv(steps, std::min(room, CeilDiv(wanted, table.batch.size))));

  MergeTable<kPairs> merges{table.batch, params.stacks};
  std::copy_n(table.first_tiles, table.count + 1, merges.first_tiles);
  std::copy_n(&params.destinations[first], table.count, merges.destinations);
  auto* summaries = static_cast<Summary<A>*>(params.workspace);
  const unsigned rows = GridY(table.batch.size);
  Launch(SummariseTiles<A, kPairs>, {dim3(table.Tiles(), rows), kCompareThreads}, stream, table,
         summaries);
  Launch(MergeTiles<A, kPairs>,
         {.blocks = dim3(table.count, rows), .threads = kCompareThreads, .dependent_launch = true},
         stream, merges, summaries);
}

}  // namespace

void LaunchOnCuda(Stream stream, const CompareParams& params) {
  VisitArithmetic(params.inputs.arithmetic, [&]<typename A>(A) {
    ForEachTable(params.inputs,
                 [&](auto& table, size_t first) { LaunchTable<A>(stream, params, table, first); });
  });
}

}  // namespace jaxkern
