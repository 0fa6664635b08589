// What one block can tell from the summaries of a row's segments.
#pragma once

#include "sample/segment.cuh"

namespace jaxkern {

template <typename T>
struct SummarisedRow {
  const Settings settings;
  const RowReader<T> reader;
  const int segments;
  SegmentSummary* const summaries;
  Block block;
  float largest;  // NaN if any allowed logit is

  __device__ SummarisedRow(const SampleParams& params, int64_t row, SegmentSummary* summaries)
      : settings(params.SettingsOf(row)),
        reader(params, row),
        segments(params.Segments()),
        summaries(summaries) {}

  template <typename F>
  __device__ __forceinline__ void ForEachSummary(const F& body) const {
#pragma unroll 1
    for (int segment = threadIdx.x; segment < segments; segment += kSampleThreads)
      body(summaries[segment]);
  }

  // False if the row has no token.
  __device__ bool FindLargest() {
    uint32_t key = 0;
    ForEachSummary([&](SegmentSummary summary) { key = max(key, summary.max_key); });
    largest = ValueOf(block.Max(key));
    return largest > -INFINITY && settings.IsValid();
  }

  __device__ Outcome Greedy() {
    uint32_t first = UINT32_MAX;
    ForEachSummary([&](SegmentSummary summary) {
      if (summary.max_key == KeyOf(largest)) first = min(first, summary.argmax);
    });
    return Outcome::Greedy(block.Min(first), largest);
  }

  __device__ double OwnWeight() const {
    double sum = 0;
    ForEachWeight(threadIdx.x, [&](int, double weight) { sum += weight; });
    return sum;
  }

  // The masses must be for `cut`.
  __device__ Outcome Draw(float cut, double fraction) {
    const double own = OwnWeight();
    const Prefix<double> prefix = block.Scan(own);
    const int owner = block.Pick(own, prefix.before, fraction * prefix.total);
    double left = fraction * prefix.total - block.Broadcast(prefix.before, owner);
    int segment = 0;
    float within = 0;
    ForEachWeight(owner, [&](int candidate, float weight) {
      if (weight > 0 && left >= 0) segment = candidate, within = static_cast<float>(left) / weight;
      left -= weight;
    });

    const float logit = reader.Logit(segment * kSegmentSize + threadIdx.x);
    const float weight = settings.KeptWeight(logit, ValueOf(summaries[segment].max_key), cut);
    const Prefix<float> tokens = block.Scan(weight);
    const int place = block.Pick(weight, tokens.before, within * tokens.total);
    return Outcome::Drawn(settings, segment * kSegmentSize + place, block.Broadcast(logit, place),
                          cut, largest, prefix.total);
  }

 private:
  // For sums in the order of the ids, each thread has a run of segments.
  template <typename F>
  __device__ __forceinline__ void ForEachWeight(int thread, const F& body) const {
    const int run = CeilDiv(segments, kSampleThreads);
#pragma unroll 1
    for (int segment = thread * run; segment < min((thread + 1) * run, segments); ++segment) {
      const SegmentSummary summary = summaries[segment];
      body(segment, summary.mass * settings.Weight(ValueOf(summary.max_key), largest));
    }
  }
};

}  // namespace jaxkern
