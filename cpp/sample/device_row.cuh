// One row of logits, shared by the blocks of a cluster; before Hopper a cluster is one block.
// Warps take whole segments. Every block learns each segment's maximum and mass, so all of them
// reach the same decisions, and a pass can skip the segments that lie below its cut.
#pragma once

#include "sample/block.cuh"
#include "sample/row_cluster.cuh"

namespace jaxkern {

constexpr int kLanePacks = kSegmentSize / kWarpSize / 4;

struct SegmentSummary {
  uint32_t max_key;  // UINT32_MAX if the segment holds a NaN
  float mass;        // of its kept logits, beside a weight of 1 for its maximum
};

// A lane's share of a segment's masked logits.
struct LaneLogits {
  Pack<float, 4> packs[kLanePacks];

  __device__ static int Offset(int pack) { return (pack * kWarpSize + Lane()) * 4; }

  // Calls body(logit, token).
  template <typename F>
  __device__ __forceinline__ void ForEach(int segment, const F& body) const {
#pragma unroll
    for (int pack = 0; pack < kLanePacks; ++pack) {
#pragma unroll
      for (int i = 0; i < 4; ++i) body(packs[pack][i], segment * kSegmentSize + Offset(pack) + i);
    }
  }
};

// A block's dynamic shared memory: its cache, then the summaries.
struct RowLayout {
  int cached_segments;  // how many of its own a block keeps in shared memory

  __host__ __device__ size_t CacheBytes() const {
    return cached_segments * kSegmentSize * sizeof(float);
  }
  size_t SharedBytes(int segments) const {
    return CacheBytes() + segments * sizeof(SegmentSummary);
  }
};

template <typename T>
class DeviceRow {
 public:
  __device__ DeviceRow(const SampleParams& params, RowLayout layout, int64_t row, char* shared)
      : settings(params.SettingsOf(row)),
        logits_(static_cast<const T*>(params.logits) + row * params.vocabulary),
        mask_(params.mask.Row(row)),
        vocabulary_(params.vocabulary),
        cached_segments_(layout.cached_segments),
        cache_(reinterpret_cast<LaneCache*>(shared)),
        summaries_(reinterpret_cast<SegmentSummary*>(shared + layout.CacheBytes())) {}

  const Settings settings;
  RowCluster cluster;
  Block block;
  float largest;  // NaN if any allowed logit is

  __device__ int Segments() const { return CeilDiv(vocabulary_, kSegmentSize); }

  // The one pass over global memory. It leaves the masses for no cut, if those are of any use.
  __device__ void Summarise() {
    const bool weighs = !settings.IsGreedy() && settings.top_k == 0;
    bool waited = false;
    cluster.Arrive();  // a block's shared memory may be written only once it has started
    ForEachOwnSegment([&](int segment, int slot) {
      const LaneLogits logits = Read(segment);
      if (slot < cached_segments_) {
#pragma unroll
        for (int pack = 0; pack < kLanePacks; ++pack)
          cache_[slot][pack][Lane()] = BitCast<float4>(logits.packs[pack]);
      }
      float most = -INFINITY;
      bool has_nan = false;
      logits.ForEach(segment, [&](float logit, int) {
        most = fmaxf(most, logit);
        has_nan |= logit != logit;
      });
      const uint32_t key = WarpMax(has_nan ? UINT32_MAX : KeyOf(most));
      const SegmentSummary summary{key, weighs ? Mass(logits, ValueOf(key), kNoCut) : 0};
      if (!waited) cluster.Wait();
      waited = true;
      if (Lane() < cluster.size()) *cluster.In(Lane(), summaries_ + segment) = summary;
    });
    if (!waited) cluster.Wait();
    cluster.Sync();
    weighed_cut_ = weighs ? kNoCut : NAN;

    uint32_t key = 0;
    ForEachSummary([&](int, SegmentSummary summary) { key = max(key, summary.max_key); });
    largest = ValueOf(block.Max(key));
  }

  // The lowest id of the largest logit.
  __device__ int Argmax() {
    uint32_t first = UINT32_MAX;
    ForEachSummary([&](uint32_t segment, SegmentSummary summary) {
      if (summary.max_key == KeyOf(largest)) first = min(first, segment);
    });
    const uint32_t token = block.Min(first) * kSegmentSize + threadIdx.x;
    return block.Min(LogitOf(token) == largest ? token : UINT32_MAX);
  }

  // Just below the k-th largest of the segments' maxima, so at most the k-th largest logit.
  __device__ float TopKBound() {
    if (settings.top_k > Segments()) return kNoCut;
    uint32_t lowest = UINT32_MAX;
    ForEachSummary([&](int, SegmentSummary summary) {
      if (summary.max_key >= KeyOf(kNoCut)) lowest = min(lowest, summary.max_key);
    });
    KeyRange range = KeyRange::Between(ValueOf(block.Min(lowest)), largest);
    uint32_t target = settings.top_k;
    do {
      uint32_t* bins = NextHistogram();
      ForEachSummary([&](int, SegmentSummary summary) {
        const float most = ValueOf(summary.max_key);
        if (range.Contains(most)) atomicAdd(bins + range.BinOf(most), 1);
      });
      __syncthreads();
      const FoundBin found = block.FindBin(bins[kBins - 1 - threadIdx.x], target);
      if (found.bin < 0) return kNoCut;
      target -= found.above;
      range = range.Bin(found.bin);
    } while (range.span >= kCloseEnoughKeys);
    return ValueOf(range.low);
  }

  // Calls body(logit, token) on this block's logits in the segments that reach `low_key`.
  template <typename F>
  __device__ __forceinline__ void ForEachOwnLogit(uint32_t low_key, const F& body) const {
    ForEachOwnSegment([&](int segment, int slot) {
      if (summaries_[segment].max_key >= low_key) Recall(segment, slot).ForEach(segment, body);
    });
  }

  template <typename Measure>
  __device__ FoundBin FindBin(const KeyRange& range, uint32_t target, const Measure& measure) {
    uint32_t* bins = NextHistogram();
    ForEachOwnLogit(range.low, [&](float logit, int token) {
      if (range.Contains(logit)) atomicAdd(bins + range.BinOf(logit), measure(logit, token));
    });
    cluster.Sync();
    uint32_t sum = 0;
#pragma unroll 4
    for (int rank = 0; rank < cluster.size(); ++rank)
      sum += *cluster.In(rank, bins + kBins - 1 - threadIdx.x);
    return block.FindBin(sum, target);
  }

  // Brings every block's masses to this cut.
  __device__ void Weigh(float cut) {
    cluster.Sync();  // no block still reads the old masses, or another's histogram
    if (cut == weighed_cut_) return;
    weighed_cut_ = cut;
    ForEachOwnSegment([&](int segment, int slot) {
      const float most = ValueOf(summaries_[segment].max_key);
      const float mass = most >= cut ? Mass(Recall(segment, slot), most, cut) : 0;
      if (Lane() < cluster.size()) cluster.In(Lane(), summaries_ + segment)->mass = mass;
    });
    cluster.Sync();
  }

  __device__ float Total(float cut) {
    if (cut != weighed_cut_) Weigh(cut);
    return block.Scan(OwnWeight()).total;
  }

  // Draws from the masses as they were last weighed. One block is enough.
  __device__ Outcome Draw(float cut, double fraction) {
    const double own = OwnWeight();
    const Prefix<double> prefix = block.Scan(own);
    const int owner = block.Pick(own, prefix.before, fraction * prefix.total);
    double left = fraction * prefix.total - block.Broadcast(prefix.before, owner);
    int segment = 0;
    ForEachWeight(owner, [&](int candidate, double weight) {
      if (weight > 0 && left >= 0) segment = candidate, fraction = left / weight;
      left -= weight;
    });

    const float logit = LogitOf(segment * kSegmentSize + threadIdx.x);
    const double weight = settings.KeptWeight(logit, ValueOf(summaries_[segment].max_key), cut);
    const Prefix<double> within = block.Scan(weight);
    const int place = block.Pick(weight, within.before, fraction * within.total);
    return Outcome::Drawn(settings, segment * kSegmentSize + place, block.Broadcast(logit, place),
                          cut, largest, prefix.total);
  }

 private:
  using LaneCache = float4[kLanePacks][kWarpSize];

  // About 1% of a float's value.
  static constexpr uint32_t kCloseEnoughKeys = 1 << 17;

  // Calls body(segment, its place among this block's segments).
  template <typename F>
  __device__ __forceinline__ void ForEachOwnSegment(const F& body) const {
#pragma unroll 1
    for (int slot = Warp(); slot * cluster.size() + cluster.rank() < Segments();
         slot += kSampleWarps) {
      body(slot * cluster.size() + cluster.rank(), slot);
    }
  }

  template <typename F>
  __device__ __forceinline__ void ForEachSummary(const F& body) const {
#pragma unroll 1
    for (int segment = threadIdx.x; segment < Segments(); segment += kSampleThreads) {
      body(segment, summaries_[segment]);
    }
  }

  // For sums in the order of the ids, each thread has a run of segments.
  template <typename F>
  __device__ __forceinline__ void ForEachWeight(int thread, const F& body) const {
    const int run = CeilDiv(Segments(), kSampleThreads);
#pragma unroll 1
    for (int segment = thread * run; segment < min((thread + 1) * run, Segments()); ++segment) {
      const SegmentSummary summary = summaries_[segment];
      body(segment, summary.mass * settings.Weight(ValueOf(summary.max_key), largest));
    }
  }

  __device__ double OwnWeight() const {
    double sum = 0;
    ForEachWeight(threadIdx.x, [&](int, double weight) { sum += weight; });
    return sum;
  }

  __device__ float Mass(const LaneLogits& logits, float most, float cut) const {
    float sum = 0;
    logits.ForEach(0, [&](float logit, int) { sum += settings.KeptWeight(logit, most, cut); });
    return WarpSum(sum);
  }

  // Adding zero drops the sign of -0, for KeyOf.
  __device__ float LogitOf(int token) const {
    if (token >= vocabulary_) return -INFINITY;
    const float logit = Load(logits_ + token) + 0.0f;
    return mask_.BitsFrom(token) & 1 ? logit : -INFINITY;
  }

  __device__ __forceinline__ LaneLogits Read(int segment) const {
    const int first = segment * kSegmentSize;
    const bool is_aligned = reinterpret_cast<uintptr_t>(logits_) % sizeof(Pack<T, 4>) == 0;
    Pack<T, 4> raw[kLanePacks];
    if (is_aligned && first + kSegmentSize <= vocabulary_) {
#pragma unroll
      for (int pack = 0; pack < kLanePacks; ++pack)
        raw[pack] = LoadPack<4>(logits_ + first + LaneLogits::Offset(pack));
    } else {
#pragma unroll
      for (int i = 0; i < 4 * kLanePacks; ++i) {
        const int token = first + LaneLogits::Offset(i / 4) + i % 4;
        raw[i / 4][i % 4] = token < vocabulary_ ? logits_[token] : Narrow<T>(-INFINITY);
      }
    }
    // One word for each lane of the first half, handed round.
    const uint32_t word =
        mask_.Word(first / kTokensPerWord + Lane() % (kSegmentSize / kTokensPerWord));
    LaneLogits logits;
#pragma unroll
    for (int pack = 0; pack < kLanePacks; ++pack) {
      const int offset = LaneLogits::Offset(pack);
      const uint32_t allowed =
          __shfl_sync(kFullWarp, word, offset / kTokensPerWord) >> offset % kTokensPerWord;
      const Pack<float, 4> values = Widen(raw[pack]);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        logits.packs[pack][i] = allowed >> i & 1 ? values[i] + 0.0f : -INFINITY;
    }
    return logits;
  }

  __device__ __forceinline__ LaneLogits Recall(int segment, int slot) const {
    if (slot >= cached_segments_) return Read(segment);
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
    __shared__ uint32_t histograms[2][kBins];
    uint32_t* bins = histograms[histogram_turn_ ^= 1];
    bins[threadIdx.x] = 0;
    __syncthreads();
    return bins;
  }

  const T* logits_;
  const TokenMask mask_;
  const int vocabulary_;
  const int cached_segments_;
  LaneCache* cache_;
  SegmentSummary* summaries_;
  float weighed_cut_;
  int histogram_turn_ = 0;
};

}  // namespace jaxkern
