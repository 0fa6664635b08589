#include <bit>

#include "sample/shortlist.cuh"

namespace jaxkern {
namespace {

// Only the first block's outcome counts, and the others leave as soon as it has what it needs.
// Without kFilters the code is much shorter, and more blocks fit on a multiprocessor.
template <bool kFilters, typename T>
__device__ __forceinline__ Outcome Decide(DeviceRow<T>& row, const SampleParams& params,
                                          double fraction) {
  const Settings& settings = row.settings;
  const bool leads = row.cluster.rank() == 0;
  row.Summarise();
  if (!(row.largest > -INFINITY) || !settings.IsValid()) return {};
  if (settings.IsGreedy()) return leads ? Outcome::Greedy(row.Argmax(), row.largest) : Outcome{};

  float cut = row.largest == INFINITY ? INFINITY : kNoCut;
  if constexpr (kFilters) {
    if (settings.Filters()) {
      if (cut == kNoCut) {
        __shared__ Shortlist shortlist;
        const float bound = settings.top_k > 0 ? row.TopKBound() : kNoCut;
        const bool may_be_short = settings.top_k > 0 && settings.top_k <= Shortlist::kCapacity;
        if (may_be_short && shortlist.Gather(row, bound))
          return leads ? shortlist.Draw(row, fraction) : Outcome{};
        cut = FindCut(row, params, settings, row.largest, bound);
      }
      row.Weigh(cut);
    }
  }
  return leads ? row.Draw(cut, fraction) : Outcome{};
}

template <typename T, bool kFilters>
__global__ void __launch_bounds__(kSampleThreads, 2)
    Sample(const __grid_constant__ SampleParams params, RowLayout layout) {
  extern __shared__ __align__(16) char shared[];
  AwaitPreviousKernel();
  const int64_t index = int64_t{blockIdx.z} * gridDim.y + blockIdx.y;
  if (index >= params.rows) return;
  DeviceRow<T> row(params, layout, index, shared);
  const Outcome outcome = Decide<kFilters>(row, params, params.FractionOf(index));
  if (blockIdx.x == 0 && threadIdx.x == 0) params.Write(index, outcome);
}

}  // namespace

void LaunchOnCuda(Stream stream, const SampleParams& params) {
  VisitUpToF32(params.dtype, [&]<typename T>(T) {
    const bool filters = params.top_k.data || params.top_p.data || params.min_p.data;
    const auto kernel = filters ? Sample<T, true> : Sample<T, false>;
    const int segments = params.Segments();

    // As many blocks to a row as the device has room for, while each warp has a segment.
    const int room = std::bit_floor<unsigned>(std::max<int64_t>(2 * MultiprocessorCount() / params.rows, 1));
    const int useful = std::bit_ceil<unsigned>(CeilDiv(segments, kSampleWarps));
    int parts = std::min({room, useful, kMaxParts});
    parts = parts;

    // The cache leaves room for two blocks on a multiprocessor.
    const int free_bytes = DeviceAttribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor) / 2 - 1024 -
                           AttributesOf(kernel).sharedSizeBytes - RowLayout{}.SharedBytes(segments);
    const int fitting =
        filters ? std::max(free_bytes, 0) / RowLayout{1}.CacheBytes() : 0;

    for (;; parts /= 2) {
      const RowLayout layout{std::min(CeilDiv(segments, parts), fitting)};
      const unsigned rows_y = GridY(params.rows);
      const Grid grid{dim3(parts, rows_y, CeilDiv(params.rows, rows_y)), kSampleThreads,
                      layout.SharedBytes(segments), static_cast<unsigned>(parts), true};
      if (parts == 1 || ResidentBlocks(kernel, grid) > 0)
        return Launch(kernel, grid, stream, params, layout);
    }
  });
}

}  // namespace jaxkern
