// One small launch sets the results from the first few elements. A second searches the rest, and
// its blocks stop as soon as any of them has found a mismatch.
#include "ops/compare/cuda/tile_reader.cuh"

namespace jaxkern {
namespace {

constexpr int kTilesPerCheck = 4;  // every block polls one address, so not too often

template <typename A, int N>
__device__ __noinline__ bool AllClose(Tolerance<A> tolerance, Pack<A, N> a, Pack<A, N> b) {
  bool close = true;
#pragma unroll
  for (int i = 0; i < N; ++i) close &= tolerance.IsClose(a[i], b[i]);
  return close;
}

template <typename A>
struct AllcloseAccumulator {
  Tolerance<A> tolerance;
  bool close = true;

  template <int N>
  __device__ __forceinline__ bool TryFastPath(const Pack<A, N>& a, const Pack<A, N>& b,
                                              int64_t) const {
    bool is_sure = true;
#pragma unroll
    for (int i = 0; i < N; ++i) is_sure &= tolerance.IsSurelyClose(a[i], b[i]);
    return is_sure;
  }

  template <int N>
  __device__ __forceinline__ void Add(const Pack<A, N>& a, const Pack<A, N>& b, int64_t) {
    close &= AllClose(tolerance, a, b);
  }

  __device__ __forceinline__ void Add(const Summary<A>& summary) { close &= !summary.mismatches; }
};

// Sets each result from the first few elements. When arrays differ throughout, no more is read.
//
// It triggers the dependent launch early only for a search, which is known to wait before it reads
// the results. Otherwise the next kernel is XLA's, and must not start until they are written.
template <typename A>
__global__ void __launch_bounds__(kCompareThreads)
    Probe(const __grid_constant__ Table<1> table, bool* results, bool search_follows) {
  if (search_follows) LaunchDependents();
  Tile tile = table.TileAt(0);
  tile.end = min(tile.end, int64_t{kCompareThreads});
#pragma unroll 1
  for (int64_t element = blockIdx.x; element < table.batch.size; element += gridDim.x) {
    AllcloseAccumulator<A> accumulator{table.tolerances.For<A>(element)};
    TileReader<A, AllcloseAccumulator<A>>(tile, element, accumulator).Elements(0);
    const bool close = __syncthreads_and(accumulator.close);
    for (int64_t partial = threadIdx.x; partial < table.batch.partials;
         partial += kCompareThreads) {
      results[element * table.batch.partials + partial] = close || partial > 0;
    }
  }
}

template <typename A, int kPairs>
__global__ void __launch_bounds__(kCompareThreads, 3)
    FindMismatch(const __grid_constant__ Table<kPairs> table, bool* results) {
  GridDependencyWait();
#pragma unroll 1
  for (int64_t element = blockIdx.y; element < table.batch.size; element += gridDim.y) {
    volatile bool* result = results + element * table.batch.partials;
    AllcloseAccumulator<A> accumulator{table.tolerances.template For<A>(element)};
    int tiles = 0;
#pragma unroll 1
    for (int64_t index = blockIdx.x; index < table.Tiles(); index += gridDim.x) {
      if (tiles++ % kTilesPerCheck == 0 && __syncthreads_or(threadIdx.x == 0 && !*result)) break;
      const Tile tile = table.TileAt(index);
      TileReader<A, AllcloseAccumulator<A>>(tile, element, accumulator).Run();
      if (!accumulator.close) *result = false;
    }
  }
}

// One dense pair of one float type. With no table to look in, it needs fewer registers, so more
// blocks are resident to hide each other's waits.
template <typename T>
__global__ void __launch_bounds__(kCompareThreads)
    FindMismatchDense(const T* a, const T* b, int64_t packs, Tolerances tolerances,
                      volatile bool* result) {
  constexpr int N = kPackSize<T>;
  GridDependencyWait();
  const Tolerance<float> tolerance = tolerances.For<float>(0);
  int steps = 0;
#pragma unroll 1
  for (int64_t first = int64_t{blockIdx.x} * kStepPacks; first < packs;
       first += int64_t{gridDim.x} * kStepPacks) {
    if (steps++ % kTilesPerCheck == 0 && __syncthreads_or(threadIdx.x == 0 && !*result)) break;
    Pack<T, N> as[kPacksInFlight], bs[kPacksInFlight];
#pragma unroll
    for (int k = 0; k < kPacksInFlight; ++k) {
      const int64_t pack = min(first + k * kCompareThreads + threadIdx.x, packs - 1);
      as[k] = LoadPack<N>(a + pack * N);
      bs[k] = LoadPack<N>(b + pack * N);
    }
    bool close = true;
#pragma unroll
    for (int k = 0; k < kPacksInFlight; ++k) {
      const auto x = Widen(as[k]), y = Widen(bs[k]);
      if (AllcloseAccumulator<float>{tolerance}.TryFastPath(x, y, 0)) continue;
#pragma unroll
      for (int i = 0; i < N; ++i) close &= tolerance.IsClose(x[i], y[i]);
    }
    if (!close) *result = false;
  }
}

// Returns whether the call is one that FindMismatchDense serves.
bool LaunchIfOneDensePair(Stream stream, const AllcloseParams& params, const Entry& entry) {
  const CompareInputs& inputs = params.inputs;
  const Pair& pair = entry.pair;
  const bool is_dense = inputs.pairs.size() == 1 && inputs.batch.size == 1 && entry.layout < 0 &&
                        entry.a_step && entry.b_step && entry.pack > 1 &&
                        pair.size % entry.pack == 0;
  if (!is_dense || pair.a_type != pair.b_type || pair.IsExact() || pair.a_type == Element::kF64) {
    return false;
  }
  const auto launch = [&]<typename T>(T) {
    Grid grid{.threads = kCompareThreads, .dependent_launch = true};
    const int64_t resident = ResidentBlocks(FindMismatchDense<T>, grid);
    grid.blocks = GridX(std::min(CeilDiv(pair.size, entry.StepSize()), resident));
    Launch(FindMismatchDense<T>, grid, stream, reinterpret_cast<const T*>(pair.a.data),
           reinterpret_cast<const T*>(pair.b.data), pair.size / entry.pack, inputs.tolerances,
           params.results);
  };
  pair.a_type == Element::kF32   ? launch(0.f)
  : pair.a_type == Element::kF16 ? launch(Half{})
                                 : launch(BFloat16{});
  return true;
}

template <typename A, int kPairs>
void LaunchSearch(Stream stream, Table<kPairs>& table, bool* results) {
  table.CutIntoTiles(1);
  Grid grid{.threads = kCompareThreads, .dependent_launch = true};
  const int64_t resident = ResidentBlocks(FindMismatch<A, kPairs>, grid);
  grid.blocks = dim3(GridX(std::min(table.Tiles(), CeilDiv(resident, table.batch.size))),
                     GridY(table.batch.size));
  Launch(FindMismatch<A, kPairs>, grid, stream, table, results);
}

}  // namespace

void LaunchOnCuda(Stream stream, const AllcloseParams& params) {
  const CompareInputs& inputs = params.inputs;
  VisitArithmetic(inputs.arithmetic, [&]<typename A>(A) {
    Table<1> first_pair = FillTable<1>(inputs, 0);
    first_pair.CutIntoTiles(1);
    const bool needs_search = inputs.pairs.size() > 1 || inputs.pairs[0].size > kCompareThreads;
    Launch(Probe<A>, {GridX(inputs.batch.size), kCompareThreads}, stream, first_pair,
           params.results, needs_search);
    if (!needs_search) return;
    if (LaunchIfOneDensePair(stream, params, first_pair.entries[0])) return;
    ForEachTable(inputs,
                 [&](auto& table, size_t) { LaunchSearch<A>(stream, table, params.results); });
  });
}

}  // namespace jaxkern
