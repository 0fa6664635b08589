#include <bit>

#include "sample/shortlist.cuh"

namespace jaxkern {
namespace {

constexpr int kSummaryWarps = 4;

// Rows lie along the grid's y and z axes.
__device__ int64_t RowIndex() { return int64_t{blockIdx.z} * gridDim.y + blockIdx.y; }

dim3 BlocksFor(int64_t rows, unsigned each) {
  return dim3(each, GridY(rows), CeilDiv(rows, GridY(rows)));
}

// A row's workspace: its segments' summaries, then the fraction that its key comes to.
__device__ SegmentSummary* WorkspaceOf(const SampleParams& params, int64_t row) {
  return static_cast<SegmentSummary*>(params.summaries) + row * (params.Segments() + 1);
}

// With no filter, one pass over the logits is enough. It is spread over the whole device, and a
// second kernel draws from the summaries.
template <typename T>
__global__ void __launch_bounds__(kSummaryWarps* kWarpSize)
    SummariseSegments(const __grid_constant__ SampleParams params) {
  AwaitPreviousKernel();
  AdmitNextKernel();  // in this order, so that the next kernel may read the operands at once
  const int64_t row = RowIndex();
  const int segment = blockIdx.x * kSummaryWarps + Warp();
  if (row >= params.rows || segment > params.Segments()) return;
  SegmentSummary* slot = WorkspaceOf(params, row) + segment;
  if (segment == params.Segments()) {
    if (Lane() == 0) *slot = BitCast<SegmentSummary>(params.FractionOf(row));
    return;
  }
  // Both loads are under way before the first is used.
  const float temperature = params.TemperatureOf(row);
  const LaneLogits logits = RowReader<T>(params, row).Segment(segment);
  const SegmentSummary summary = logits.Summarise(Settings::Of(temperature, 0, 1, 0), segment);
  if (Lane() == 0) *slot = summary;
}

template <typename T>
__global__ void __launch_bounds__(kSampleThreads)
    DrawFromSummaries(const __grid_constant__ SampleParams params) {
  extern __shared__ __align__(16) char shared[];
  const int64_t index = RowIndex();
  if (index >= params.rows) return;
  const int segments = params.Segments();
  const SegmentSummary* found = WorkspaceOf(params, index);
  SummarisedRow<T> row(params, index, reinterpret_cast<SegmentSummary*>(shared));
  AwaitPreviousKernel();
  const double fraction = BitCast<double>(found[segments]);
  for (int segment = threadIdx.x; segment < segments; segment += kSampleThreads)
    row.summaries[segment] = found[segment];

  Outcome outcome;
  if (row.FindLargest()) {
    outcome = row.settings.IsGreedy()
                  ? row.Greedy()
                  : row.Draw(row.largest == INFINITY ? INFINITY : kNoCut, fraction);
  }
  if (threadIdx.x == 0) params.Write(index, outcome);
}

// Only the first block's outcome counts, and the others leave as soon as it has what it needs.
template <typename T>
__device__ __forceinline__ Outcome Decide(ClusterRow<T>& row, const SampleParams& params,
                                          double fraction) {
  const Settings& settings = row.settings;
  const bool leads = row.team.rank() == 0;
  row.Summarise();
  if (!row.FindLargest()) return {};
  if (settings.IsGreedy()) return leads ? row.Greedy() : Outcome{};

  float cut = INFINITY;
  if (row.largest < INFINITY) {
    __shared__ Shortlist shortlist;
    const float bound = settings.top_k > 0 ? row.TopKBound() : kNoCut;
    if (settings.top_k > 0 && settings.top_k <= Shortlist::kCapacity &&
        shortlist.Gather(row, bound)) {
      return leads ? shortlist.Draw(row, fraction) : Outcome{};
    }
    cut = FindCut(row, params, settings, row.largest, bound);
  }
  row.Weigh(cut);
  return leads ? row.Draw(cut, fraction) : Outcome{};
}

template <typename T>
__global__ void __launch_bounds__(kSampleThreads, 2)
    SampleInClusters(const __grid_constant__ SampleParams params, SharedLayout layout) {
  extern __shared__ __align__(16) char shared[];
  AwaitPreviousKernel();
  const int64_t index = RowIndex();
  if (index >= params.rows) return;
  ClusterRow<T> row(params, index, layout, shared);
  const Outcome outcome = Decide(row, params, params.FractionOf(index));
  if (blockIdx.x == 0 && threadIdx.x == 0) params.Write(index, outcome);
}

template <typename T>
void LaunchUnfiltered(Stream stream, const SampleParams& params) {
  const int segments = params.Segments();
  Launch(SummariseSegments<T>,
         {.blocks = BlocksFor(params.rows, CeilDiv(segments + 1, kSummaryWarps)),
          .threads = kSummaryWarps * kWarpSize,
          .starts_early = true},
         stream, params);
  Launch(DrawFromSummaries<T>,
         {.blocks = BlocksFor(params.rows, 1),
          .threads = kSampleThreads,
          .shared_bytes = segments * sizeof(SegmentSummary),
          .starts_early = true},
         stream, params);
}

template <typename T>
void LaunchFiltered(Stream stream, const SampleParams& params) {
  const auto kernel = SampleInClusters<T>;
  const int segments = params.Segments();

  // Enough blocks to fill the device, while each warp has a segment.
  const int filling =
      std::bit_floor<unsigned>(std::max<int64_t>(MultiprocessorCount() / params.rows, 1));
  const int with_work = std::bit_ceil<unsigned>(CeilDiv(segments, kSampleWarps));
  const int wanted = std::min({filling, with_work, RowTeam::kMaxSize});

  // The cache leaves room for two blocks on a multiprocessor.
  const int free_bytes = DeviceAttribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor) / 2 -
                         DeviceAttribute(cudaDevAttrReservedSharedMemoryPerBlock) -
                         AttributesOf(kernel).sharedSizeBytes - SharedLayout{segments, 0}.Bytes();
  const int fitting = std::max(free_bytes, 0) / sizeof(float[kSegmentSize]);

  for (unsigned parts = wanted;; parts /= 2) {
    const SharedLayout layout{segments, std::min<int>(CeilDiv(segments, parts), fitting)};
    const Grid grid{.blocks = BlocksFor(params.rows, parts),
                    .threads = kSampleThreads,
                    .shared_bytes = layout.Bytes(),
                    .cluster = parts,
                    .starts_early = true};
    if (parts == 1 || ResidentBlocks(kernel, grid) > 0)
      return Launch(kernel, grid, stream, params, layout);
  }
}

}  // namespace

void LaunchOnCuda(Stream stream, const SampleParams& params) {
  VisitUpToF32(params.dtype, [&]<typename T>(T) {
    params.summaries ? LaunchUnfiltered<T>(stream, params) : LaunchFiltered<T>(stream, params);
  });
}

}  // namespace jaxkern
