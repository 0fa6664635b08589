// One row, shared by the blocks of a cluster; before Hopper a cluster is one block. Warps take
// whole segments. Every block holds all the summaries, so all of them reach the same decisions, and
// a pass can skip the segments that cannot matter to it.
#pragma once

#include "sample/row_team.cuh"
#include "sample/summarised_row.cuh"

namespace jaxkern {

// A block's dynamic shared memory: a cache of its first segments, all summaries, and a flag for
// each.
struct SharedLayout {
  int segments;
  int cached_segments;

  __host__ __device__ int SummariesAt() const {
    return cached_segments * sizeof(float[kSegmentSize]);
  }
  __host__ __device__ int FlagsAt() const {
    return SummariesAt() + segments * sizeof(SegmentSummary);
  }
  size_t Bytes() const { return FlagsAt() + segments; }
};

template <typename T>
class ClusterRow : public SummarisedRow<T> {
  using Base = SummarisedRow<T>;

 public:
  using Base::block, Base::largest, Base::reader, Base::segments, Base::settings, Base::summaries;
  RowTeam team;

  __device__ ClusterRow(const SampleParams& params, int64_t row, SharedLayout layout, char* shared)
      : Base(params, row, reinterpret_cast<SegmentSummary*>(shared + layout.SummariesAt())),
        cached_segments_(layout.cached_segments),
        cache_(reinterpret_cast<CachedSegment*>(shared)),
        settled_(reinterpret_cast<bool*>(shared + layout.FlagsAt())),
        weighed_cut_(settings.top_k == 0 ? kNoCut : NAN) {}

  // The first pass.
  __device__ void Summarise() {
    bool waited = false;
    team.Arrive();  // a block's shared memory may be written only once it has started
    ForEachOwnSegment([&](int segment, int slot) {
      const LaneLogits logits = reader.Segment(segment);
      if (slot < cached_segments_) {
#pragma unroll
        for (int pack = 0; pack < kLanePacks; ++pack)
          cache_[slot][pack][Lane()] = BitCast<float4>(logits.packs[pack]);
      }
      const SegmentSummary summary = logits.Summarise(settings, segment);
      if (!waited) team.Wait();
      waited = true;
      if (Lane() < team.size()) *team.In(Lane(), summaries + segment) = summary;
    });
    if (!waited) team.Wait();
    team.Sync();
  }

  // Just below the k-th largest of the segments' maxima, so at most the k-th largest logit.
  __device__ float TopKBound() {
    constexpr uint32_t kCloseEnough = 1 << 17;  // keys: about 1% of the value
    if (settings.top_k > segments) return kNoCut;
    uint32_t lowest = UINT32_MAX;
    this->ForEachSummary([&](SegmentSummary summary) {
      if (summary.max_key >= KeyOf(kNoCut)) lowest = min(lowest, summary.max_key);
    });
    KeyRange range = KeyRange::Between(ValueOf(block.Min(lowest)), largest);
    uint32_t target = settings.top_k;
    do {
      uint32_t* bins = NextHistogram();
      this->ForEachSummary([&](SegmentSummary summary) {
        const float most = ValueOf(summary.max_key);
        if (range.Contains(most)) atomicAdd(bins + range.BinOf(most), 1);
      });
      __syncthreads();
      const FoundBin found = block.FindBin(bins[kBins - 1 - threadIdx.x], target);
      if (found.bin < 0) return kNoCut;
      target -= found.above;
      range = range.Bin(found.bin);
    } while (range.span >= kCloseEnough);
    return ValueOf(range.low);
  }

  // Calls body(logit, token) on this block's logits in the segments that reach `bound`.
  template <typename F>
  __device__ __forceinline__ void ForEachOwnLogit(float bound, const F& body) const {
    ForEachOwnSegment([&](int segment, int slot) {
      if (summaries[segment].max_key >= KeyOf(bound)) Recall(segment, slot).ForEach(segment, body);
    });
  }

  // A segment with no logit in the range is settled: its mass is the same for any cut in there, so
  // it is weighed now, and skipped for as long as the ranges lie inside this one.
  template <typename Measure>
  __device__ FoundBin FindBin(const KeyRange& range, uint32_t target, const Measure& measure) {
    const float low = ValueOf(range.low), high = ValueOf(range.low + range.span);
    const bool narrows = IsSettledFor(low) && IsSettledFor(high);
    settled_range_ = range;
    weighed_cut_ = NAN;
    uint32_t* bins = NextHistogram();
    ForEachOwnSegment([&](int segment, int slot) {
      if (narrows && settled_[slot]) return;
      const float most = ValueOf(summaries[segment].max_key);
      bool undecided = false;
      float mass = 0;
      if (KeyOf(most) >= range.low) {
        const LaneLogits logits = Recall(segment, slot);
        undecided = range.Contains(most) || logits.HasBetween(low, high);
        if (undecided) {
          // Adding to a spare bin is quicker than a branch around each logit.
          logits.ForEach(segment, [&](float logit, int token) {
            atomicAdd(bins + umin(range.BinOf(logit), kBins + Lane()), measure(logit, token));
          });
        } else {
          mass = logits.Mass(settings, most, low);
        }
      }
      __syncwarp();
      if (Lane() == 0) settled_[slot] = !undecided, summaries[segment].mass = mass;
    });
    team.Sync();
    const uint32_t bin = kBins - 1 - threadIdx.x;
    uint32_t sum = 0;
#pragma unroll
    for (int rank = 0; rank < RowTeam::kMaxSize; ++rank) {
      if (rank < team.size() && bin <= range.LastBin()) sum += *team.In(rank, bins + bin);
    }
    return block.FindBin(sum, target);
  }

  // Brings every block's masses to this cut.
  __device__ void Weigh(float cut) {
    if (cut == weighed_cut_) return;
    weighed_cut_ = cut;
    team.Sync();  // no block still reads the old masses
    ForEachOwnSegment([&](int segment, int slot) {
      const float most = ValueOf(summaries[segment].max_key);
      const float mass = IsSettledFor(cut) && settled_[slot] ? summaries[segment].mass
                         : most >= cut ? Recall(segment, slot).Mass(settings, most, cut)
                                       : 0;
      __syncwarp();
      if (Lane() < team.size()) team.In(Lane(), summaries + segment)->mass = mass;
    });
    settled_range_ = NoKeys();
    team.Sync();
  }

  __device__ float Total(float cut) {
    Weigh(cut);
    return block.Scan(this->OwnWeight()).total;
  }

 private:
  using CachedSegment = float4[kLanePacks][kWarpSize];

  __device__ static KeyRange NoKeys() { return {0, 0}; }  // key 0 is a NaN's

  __device__ bool IsSettledFor(float cut) const { return settled_range_.Contains(cut); }

  // Calls body(segment, its place among this block's segments).
  template <typename F>
  __device__ __forceinline__ void ForEachOwnSegment(const F& body) const {
#pragma unroll 1
    for (int slot = Warp(); slot * team.size() + team.rank() < segments; slot += kSampleWarps) {
      body(slot * team.size() + team.rank(), slot);
    }
  }

  __device__ __forceinline__ LaneLogits Recall(int segment, int slot) const {
    if (slot >= cached_segments_) return reader.Segment(segment);
    LaneLogits logits;
#pragma unroll
    for (int pack = 0; pack < kLanePacks; ++pack) {
      const float4 cached = cache_[slot][pack][Lane()];
      logits.packs[pack] = {cached.x, cached.y, cached.z, cached.w};
    }
    return logits;
  }

  // Two take turns: other blocks may still be reading the last.
  __device__ uint32_t* NextHistogram() {
    __shared__ uint32_t histograms[2][kBins + kWarpSize];
    uint32_t* bins = histograms[histogram_turn_ ^= 1];
    bins[threadIdx.x] = 0;
    __syncthreads();
    return bins;
  }

  const int cached_segments_;
  CachedSegment* const cache_;
  bool* const settled_;
  KeyRange settled_range_ = NoKeys();
  float weighed_cut_;
  int histogram_turn_ = 0;
};

}  // namespace jaxkern
