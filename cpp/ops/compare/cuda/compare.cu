// One launch summarises each tile of every pair into the workspace, and a second merges each
// pair's tiles.
#include "ops/compare/cuda/walk.cuh"

namespace jaxkern {
namespace {

constexpr int kWarps = kCompareThreads / kWarpSize;
// Tiles for each resident block, when pairs are many and their tiles unequal.
constexpr int kWaves = 4;

template <typename A, int N>
__device__ __noinline__ Summary<A> SummariseCarefully(Tolerance<A> tolerance, Pack<A, N> a,
                                                      Pack<A, N> b, int64_t at) {
  Summary<A> summary;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    summary.Merge({!tolerance.Accepts(a[i], b[i]), at + i, tolerance.Measure(a[i], b[i])});
  }
  return summary;
}

// For divisors up to 2^126, in two instructions.
__device__ __forceinline__ float QuickQuotient(float dividend, float divisor) {
  float inverse;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(divisor));
  return dividend * inverse;
}

__device__ __forceinline__ double QuickQuotient(double dividend, double divisor) {
  return dividend / divisor;
}

template <typename A>
struct Tally {
  Tolerance<A> tolerance;
  // NaN for tolerances under which a mismatch is not just a positive excess. Traced ones have not
  // been checked.
  A zero_if_usual = tolerance.rtol >= 0 && tolerance.atol >= 0 ? 0 * tolerance.rtol : NAN;
  Summary<A> summary;

  // Tolerance::Measure, without its special cases: at memory speed, bf16 leaves no time for them.
  template <int N>
  __device__ __forceinline__ bool Settle(const Pack<A, N>& a, const Pack<A, N>& b, int64_t at) {
    A squares = zero_if_usual;  // they also overflow for any error beside a `b` past 2^126
#pragma unroll
    for (int i = 0; i < N; ++i) squares += (a[i] - b[i]) * (a[i] - b[i]);
    if (!IsFinite(squares)) return false;

    A error = 0, relative = 0;
    float mismatches = 0;  // the integer units are the busier ones
    int worst = -1;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const A gap = std::abs(a[i] - b[i]), excess = tolerance.Excess(gap, b[i]);
      mismatches += excess > 0 ? 1.f : 0.f;
      error = fmax(error, gap);
      relative = fmax(relative, QuickQuotient(gap, std::abs(b[i])));  // drops the NaN of 0 / 0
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
  __device__ __forceinline__ void Take(const Pack<A, N>& a, const Pack<A, N>& b, int64_t at) {
    Take(SummariseCarefully(tolerance, a, b, at));
  }

  __device__ __forceinline__ void Take(const Summary<A>& other) { summary.Merge(other); }
};

template <typename A>
__device__ __forceinline__ Summary<A> MergeLanes(Summary<A> summary, int lanes) {
#pragma unroll
  for (int distance = lanes / 2; distance > 0; distance /= 2) {
    const auto other = [&](auto value) { return __shfl_xor_sync(kFullWarp, value, distance); };
    const Gap<A>& gap = summary.largest;
    summary.Merge({other(summary.mismatches),
                   other(summary.worst_at),
                   {other(gap.error), other(gap.relative), other(gap.excess)}});
  }
  return summary;
}

// Thread 0 gets the result.
template <typename A>
__device__ __forceinline__ Summary<A> MergeThreads(Summary<A> summary) {
  __shared__ alignas(Summary<A>) char storage[kWarps * sizeof(Summary<A>)];
  Summary<A>* of_warp = reinterpret_cast<Summary<A>*>(storage);
  summary = MergeLanes(summary, kWarpSize);
  __syncthreads();  // the last call may still be reading
  if (threadIdx.x % kWarpSize == 0) of_warp[threadIdx.x / kWarpSize] = summary;
  __syncthreads();
  return threadIdx.x < kWarpSize ? MergeLanes(of_warp[threadIdx.x % kWarps], kWarps) : summary;
}

template <typename A, int kPairs>
__global__ void __launch_bounds__(kCompareThreads, 3)
    SummariseTiles(const __grid_constant__ Table<kPairs> table, Summary<A>* summaries) {
  LaunchDependents();
  const Tile tile = table.TileAt(blockIdx.x);
#pragma unroll 1
  for (int64_t element = blockIdx.y; element < table.batch.size; element += gridDim.y) {
    Tally<A> tally{table.tolerances.template For<A>(element)};
    Walk<A, Tally<A>>(tile, element, tally).Run();
    const Summary<A> summary = MergeThreads(tally.summary);
    if (threadIdx.x == 0) summaries[element * gridDim.x + blockIdx.x] = summary;
  }
}

template <int kPairs>
struct Reports {
  Batch batch;
  Stacks stacks;
  int first_tiles[kPairs + 1];
  Report reports[kPairs];
};
static_assert(sizeof(Reports<kManyPairs>) + 64 <= kMaxParameterBytes);

template <typename A, int kPairs>
__global__ void __launch_bounds__(kCompareThreads)
    MergeTiles(const __grid_constant__ Reports<kPairs> table, const Summary<A>* summaries) {
  const int begin = table.first_tiles[blockIdx.x], end = table.first_tiles[blockIdx.x + 1];
  const int tiles = table.first_tiles[gridDim.x];
  const Report& report = table.reports[blockIdx.x];
  GridDependencyWait();
#pragma unroll 1
  for (int64_t element = blockIdx.y; element < table.batch.size; element += gridDim.y) {
    Summary<A> summary;
#pragma unroll 2
    for (int tile = begin + threadIdx.x; tile < end; tile += kCompareThreads) {
      summary.Merge(summaries[element * tiles + tile]);
    }
    summary = MergeThreads(summary);
    for (int64_t slot = threadIdx.x; slot < table.batch.slots; slot += kCompareThreads) {
      table.stacks.Write(element * table.batch.slots + slot, report,
                         slot == 0 ? summary : Summary<A>{});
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

  Reports<kPairs> reports{table.batch, params.stacks};
  std::copy_n(table.first_tiles, table.count + 1, reports.first_tiles);
  std::copy_n(&params.reports[first], table.count, reports.reports);
  auto* summaries = static_cast<Summary<A>*>(params.workspace);
  const unsigned rows = GridY(table.batch.size);
  Launch(SummariseTiles<A, kPairs>, {dim3(table.Tiles(), rows), kCompareThreads}, stream, table,
         summaries);
  Launch(MergeTiles<A, kPairs>,
         {.blocks = dim3(table.count, rows), .threads = kCompareThreads, .dependent_launch = true},
         stream, reports, summaries);
}

}  // namespace

void LaunchOnCuda(Stream stream, const CompareParams& params) {
  VisitArithmetic(params.comparands.arithmetic, [&]<typename A>(A) {
    ForEachTable(params.comparands,
                 [&](auto& table, size_t first) { LaunchTable<A>(stream, params, table, first); });
  });
}

}  // namespace jaxkern
