// The sampler's kernels: two for rows with no filter, and one in which a cluster finds a row's cut.
// Each is a template on the reader of a row, which is a RowReader or a PenalizedReader.
#pragma once

#include "ops/sample/cuda/shortlist.cuh"
#include "ops/sample/cuda/window.cuh"

namespace jaxkern {

// Rows lie along the grid's y and z axes.
__device__ inline int64_t RowIndex() { return int64_t{blockIdx.z} * gridDim.y + blockIdx.y; }

inline dim3 BlocksFor(int64_t rows, unsigned each) {
  return dim3(each, GridY(rows), CeilDiv(rows, GridY(rows)));
}

__device__ inline SegmentSummary* WorkspaceOf(const SampleParams& params, int64_t row) {
  return static_cast<SegmentSummary*>(params.summaries) + row * params.Segments();
}

// With no filter, one pass over the logits is enough. It is spread over the whole device, and a
// second kernel draws from the summaries. That is quicker than one cluster, even for a lone row.
template <typename Reader, bool kGreedy>
__global__ void __maxnreg__(Reader::kMaxRegisters)
    SummariseSegments(const __grid_constant__ SampleParams params) {
  // DrawFromSummaries always follows. It reads the operands before its own wait, which is safe
  // because it cannot start until this kernel has waited for them.
  GridDependencyWait();
  LaunchDependents();
  const int64_t row = RowIndex();
  const int segment = blockIdx.x * Reader::kWarps + Warp();
  if (row >= params.rows) return;
  // Both loads are under way before the first is used.
  const float temperature = kGreedy ? 0 : params.temperature.At(row, 1);
  const LaneLogits logits = Reader::OnlySegment(params, row, segment);
  const SegmentSummary summary = logits.Summarise(Settings::Of(temperature, 0, 1, 0), segment);
  if (Lane() == 0 && segment < params.Segments()) WorkspaceOf(params, row)[segment] = summary;
}

template <typename Reader, bool kGreedy, int kRun>
__global__ void __launch_bounds__(kSampleThreads)
    DrawFromSummaries(const __grid_constant__ SampleParams params) {
  const int64_t index = RowIndex();
  if (index >= params.rows) return;
  const Settings settings = Settings::Of(kGreedy ? 0 : params.temperature.At(index, 1), 0, 1, 0);
  SummarisedRow<Reader, kRun> row(params, index, settings, WorkspaceOf(params, index));
  uint32_t random = kGreedy ? 0 : params.RandomOf(index);
  asm volatile("" : "+r"(random));  // or the compiler would put its arithmetic after the wait
  GridDependencyWait();
  const auto run = row.OwnRun();
  if (row.NeedsDraw(run)) row.Draw(run, row.largest == INFINITY ? INFINITY : kNoCut, random);
}

struct Untraced {
  __device__ void operator()(SamplerStep) const {}
};

// Only the first block draws, and the others leave as soon as it has what it needs.
template <typename Trace, typename Reader>
__device__ __forceinline__ void SampleRow(ClusterRow<Reader>& row, uint32_t random) {
  const Trace trace{};
  const Settings& settings = row.settings;
  const bool leads = row.cluster.rank() == 0;
  Window<Reader> window(row);
  row.Summarise([&](const LaneLogits& logits, float most) {
    if (window.Applies()) window.Count(logits, most);
  });
  if (!row.NeedsDraw(row.OwnRun())) return;

  float cut = INFINITY;
  const bool is_finite = row.largest < INFINITY;
  if (is_finite && window.Applies() && window.TryCut(&cut, trace)) {
    trace(SamplerStep::kWindow);
  } else {
    if (is_finite) {
      __shared__ Shortlist shortlist;
      const float bound = settings.top_k > 0 ? row.TopKBound() : kNoCut;
      if (settings.top_k > 0 && settings.top_k <= Shortlist::kCapacity) {
        if (shortlist.Gather(row, bound)) {
          trace(SamplerStep::kShortlist);
          if (leads) shortlist.Draw(row, random);
          return;
        }
        trace(SamplerStep::kShortlistOverflow);
      }
      trace(SamplerStep::kRadixSelect);
      cut = FindCut(row, row.params, settings, row.largest, bound);
    }
    row.Weigh(cut);
  }
  if (leads) row.Draw(row.OwnRun(), cut, random);
}

// A multiprocessor has registers for kBlocks.
template <typename Reader, int kBlocks, typename Trace>
__global__ void __launch_bounds__(kSampleThreads, kBlocks)
    SampleInClusters(const __grid_constant__ SampleParams params, SharedLayout layout) {
  extern __shared__ __align__(16) char shared[];
  GridDependencyWait();
  const int64_t index = RowIndex();
  if (index >= params.rows) return;
  ClusterRow<Reader> row(params, index, layout,
                         shared + kSampleWarps * Reader::kSharedBytesPerWarp);
  SampleRow<Trace>(row, params.RandomOf(index));
}

template <typename Reader, bool kGreedy, int kRun>
void LaunchTwoKernels(Stream stream, const SampleParams& params) {
  const unsigned segments = params.Segments();
  Launch(SummariseSegments<Reader, kGreedy>,
         {.blocks = BlocksFor(params.rows, CeilDiv(segments, Reader::kWarps)),
          .threads = Reader::kWarps * kWarpSize,
          .shared_bytes = Reader::kWarps * Reader::kSharedBytesPerWarp,
          .dependent_launch = true},
         stream, params);
  // A greedy draw reads no logits.
  using Drawn = std::conditional_t<kGreedy, RowReader<float>, Reader>;
  Launch(DrawFromSummaries<Drawn, kGreedy, kRun>,
         {.blocks = BlocksFor(params.rows, 1),
          .threads = kGreedy ? CeilDiv(segments, kRun * kWarpSize) * kWarpSize : kSampleThreads,
          .shared_bytes = kSampleWarps * Drawn::kSharedBytesPerWarp,
          .dependent_launch = true},
         stream, params);
}

// For a lone row, each special case saves about a twentieth of the time.
template <typename Reader>
void LaunchUnfiltered(Stream stream, const SampleParams& params) {
  if (params.greedy) return LaunchTwoKernels<Reader, true, kLongestRun>(stream, params);
  if constexpr (Reader::kMaxTokens > kSampleThreads * kSegmentSize) {
    if (params.Segments() > kSampleThreads)
      return LaunchTwoKernels<Reader, false, kLongestRun>(stream, params);
  }
  LaunchTwoKernels<Reader, false, 1>(stream, params);
}

template <typename Reader, typename Trace>
void LaunchClusters(Stream stream, const SampleParams& params) {
  auto kernel = SampleInClusters<Reader, 2, Trace>;
  if constexpr (Reader::kSpillsInClusters) {
    if (params.rows <= MultiprocessorCount()) kernel = SampleInClusters<Reader, 1, Trace>;
  }
  constexpr int kReaderBytes = kSampleWarps * Reader::kSharedBytesPerWarp;
  const int64_t static_bytes = AttributesOf(kernel).sharedSizeBytes + kReaderBytes;
  DeviceLimits limits = LimitsFor(kernel);
  const auto grid_of = [&](unsigned cluster, size_t shared_bytes) {
    return Grid{.blocks = BlocksFor(params.rows, cluster),
                .threads = kSampleThreads,
                .shared_bytes = kReaderBytes + shared_bytes,
                .cluster = cluster,
                .dependent_launch = true};
  };

  // Clusters do not pack perfectly, and two blocks on one multiprocessor would hold up the whole
  // batch. So clusters shrink until all blocks would be resident with a multiprocessor each.
  const auto all_fit = [&](int cluster) {
    const Grid one_each = grid_of(cluster, limits.shared_bytes_per_block - static_bytes);
    return ResidentBlocks(kernel, one_each) >= params.rows * cluster;
  };
  SamplePlan plan = PlanSample(limits, params.rows, params.Segments(), static_bytes);
  while (plan.cluster > 1 && !all_fit(plan.cluster)) {
    limits.max_cluster = plan.cluster - 1;
    plan = PlanSample(limits, params.rows, params.Segments(), static_bytes);
  }
  Launch(kernel, grid_of(plan.cluster, plan.layout.Bytes()), stream, params, plan.layout);
}

template <typename Reader>
void LaunchSampler(Stream stream, const SampleParams& params) {
  // A row of one segment gains nothing from two kernels.
  if (params.filtered || params.Segments() == 1)
    return LaunchClusters<Reader, Untraced>(stream, params);
  LaunchUnfiltered<Reader>(stream, params);
}

void LaunchPenalizedSampler(Stream stream, const SampleParams& params);

}  // namespace jaxkern
