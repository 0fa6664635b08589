#include "ops/sample/cuda/shortlist.cuh"
#include "ops/sample/cuda/window.cuh"

namespace jaxkern {
namespace {

constexpr int kSummaryWarps = 4;

// Rows lie along the grid's y and z axes.
__device__ int64_t RowIndex() { return int64_t{blockIdx.z} * gridDim.y + blockIdx.y; }

dim3 BlocksFor(int64_t rows, unsigned each) {
  return dim3(each, GridY(rows), CeilDiv(rows, GridY(rows)));
}

__device__ SegmentSummary* WorkspaceOf(const SampleParams& params, int64_t row) {
  return static_cast<SegmentSummary*>(params.summaries) + row * params.Segments();
}

// With no filter, one pass over the logits is enough. It is spread over the whole device, and a
// second kernel draws from the summaries. That is quicker than one cluster, even for a lone row.
template <typename T, bool kGreedy>
__global__ void __launch_bounds__(kSummaryWarps* kWarpSize)
    SummariseSegments(const __grid_constant__ SampleParams params) {
  GridDependencyWait();
  LaunchDependents();  // in this order, so that the next kernel may read the operands at once
  const int64_t row = RowIndex();
  const int segment = blockIdx.x * kSummaryWarps + Warp();
  if (row >= params.rows || segment >= params.Segments()) return;
  // Both loads are under way before the first is used.
  const float temperature = kGreedy ? 0 : params.temperature.At(row, 1);
  const LaneLogits logits = RowReader<T>(params, row).Segment(segment);
  const SegmentSummary summary = logits.Summarise(Settings::Of(temperature, 0, 1, 0), segment);
  if (Lane() == 0) WorkspaceOf(params, row)[segment] = summary;
}

template <typename T, bool kGreedy, int kRun>
__global__ void __launch_bounds__(kSampleThreads)
    DrawFromSummaries(const __grid_constant__ SampleParams params) {
  const int64_t index = RowIndex();
  if (index >= params.rows) return;
  const Settings settings = Settings::Of(kGreedy ? 0 : params.temperature.At(index, 1), 0, 1, 0);
  SummarisedRow<T, kRun> row(params, index, settings, WorkspaceOf(params, index));
  uint32_t random = kGreedy ? 0 : params.RandomOf(index);
  asm volatile("" : "+r"(random));  // or the compiler would put its arithmetic after the wait
  GridDependencyWait();
  const auto run = row.OwnRun();
  if (row.NeedsDraw(run)) row.Draw(run, row.largest == INFINITY ? INFINITY : kNoCut, random);
}

// Only the first block draws, and the others leave as soon as it has what it needs.
template <typename T>
__device__ __forceinline__ void Decide(ClusterRow<T>& row, uint32_t random) {
  const Settings& settings = row.settings;
  const bool leads = row.team.rank() == 0;
  Window<T> window(row);
  row.Summarise([&](const LaneLogits& logits, float most) {
    if (window.Applies()) window.Count(logits, most);
  });
  if (!row.NeedsDraw(row.OwnRun())) return;

  float cut = INFINITY;
  const bool is_finite = row.largest < INFINITY;
  if (!(is_finite && window.Applies() && window.TryCut(&cut))) {
    if (is_finite) {
      __shared__ Shortlist shortlist;
      const float bound = settings.top_k > 0 ? row.TopKBound() : kNoCut;
      if (settings.top_k > 0 && settings.top_k <= Shortlist::kCapacity &&
          shortlist.Gather(row, bound)) {
        if (leads) shortlist.Draw(row, random);
        return;
      }
      cut = FindCut(row, row.params, settings, row.largest, bound);
    }
    row.Weigh(cut);
  }
  if (leads) row.Draw(row.OwnRun(), cut, random);
}

template <typename T>
__global__ void __launch_bounds__(kSampleThreads, 2)
    SampleInClusters(const __grid_constant__ SampleParams params, SharedLayout layout) {
  extern __shared__ __align__(16) char shared[];
  GridDependencyWait();
  const int64_t index = RowIndex();
  if (index >= params.rows) return;
  ClusterRow<T> row(params, index, layout, shared);
  Decide(row, params.RandomOf(index));
}

template <typename T, bool kGreedy, int kRun>
void LaunchTwoKernels(Stream stream, const SampleParams& params) {
  const unsigned segments = params.Segments();
  Launch(SummariseSegments<T, kGreedy>,
         {.blocks = BlocksFor(params.rows, CeilDiv(segments, kSummaryWarps)),
          .threads = kSummaryWarps * kWarpSize,
          .dependent_launch = true},
         stream, params);
  Launch(DrawFromSummaries<T, kGreedy, kRun>,
         {.blocks = BlocksFor(params.rows, 1),
          .threads = kGreedy ? CeilDiv(segments, kRun * kWarpSize) * kWarpSize : kSampleThreads,
          .dependent_launch = true},
         stream, params);
}

// For a lone row, each special case saves about a twentieth of the time.
template <typename T>
void LaunchUnfiltered(Stream stream, const SampleParams& params) {
  if (params.IsAllGreedy()) return LaunchTwoKernels<T, true, kLongestRun>(stream, params);
  if (params.Segments() <= kSampleThreads) return LaunchTwoKernels<T, false, 1>(stream, params);
  LaunchTwoKernels<T, false, kLongestRun>(stream, params);
}

template <typename T>
void LaunchFiltered(Stream stream, const SampleParams& params) {
  const auto kernel = SampleInClusters<T>;
  const int segments = params.Segments(), multiprocessors = MultiprocessorCount();
  const size_t static_bytes = AttributesOf(kernel).sharedSizeBytes;
  const size_t most_bytes = DeviceAttribute(cudaDevAttrMaxSharedMemoryPerBlockOptin) - static_bytes;
  const auto grid_of = [&](unsigned parts, size_t shared_bytes) {
    return Grid{.blocks = BlocksFor(params.rows, parts),
                .threads = kSampleThreads,
                .shared_bytes = shared_bytes,
                .cluster = parts,
                .dependent_launch = true};
  };

  // As many blocks as can each have a multiprocessor, while each warp has a segment. Clusters do
  // not pack perfectly, and two blocks that shared one would hold up the whole batch.
  unsigned parts =
      std::clamp<int64_t>(multiprocessors / params.rows, 1,
                          std::min<int>(CeilDiv(segments, kSampleWarps), RowTeam::kMaxSize));
  while (parts > 1 && ResidentBlocks(kernel, grid_of(parts, most_bytes)) < params.rows * parts)
    --parts;

  // With more rows than that, the cache leaves room for two blocks on a multiprocessor.
  const int64_t room = params.rows <= multiprocessors
                           ? most_bytes
                           : DeviceAttribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor) / 2 -
                                 DeviceAttribute(cudaDevAttrReservedSharedMemoryPerBlock) -
                                 static_bytes;
  const int fitting =
      std::max<int64_t>(room - SharedLayout{segments, 0}.Bytes(), 0) / sizeof(float[kSegmentSize]);
  const SharedLayout layout{segments, std::min<int>(CeilDiv(segments, parts), fitting)};
  Launch(kernel, grid_of(parts, layout.Bytes()), stream, params, layout);
}

}  // namespace

void LaunchOnCuda(Stream stream, const SampleParams& params) {
  VisitUpToF32(params.dtype, [&]<typename T>(T) {
    // A row of one segment gains nothing from two kernels.
    if (params.filtered || params.Segments() == 1) return LaunchFiltered<T>(stream, params);
    LaunchUnfiltered<T>(stream, params);
  });
}

}  // namespace jaxkern
