// A warp reads and summarises one segment of a row.
#pragma once

#include "common/pack.cuh"
#include "sample/block.cuh"

namespace jaxkern {

constexpr int kLanePacks = kSegmentSize / kWarpSize / 4;

struct alignas(8) SegmentSummary {
  uint32_t max_key;  // UINT32_MAX if the segment holds a NaN
  union {
    float mass;       // of its kept logits, beside a weight of 1 for its maximum
    uint32_t argmax;  // in a greedy row
  };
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

  // In any lane.
  __device__ __forceinline__ bool HasBetween(float low, float high) const {
    bool found = false;
    ForEach(0, [&](float logit, int) { found |= (logit >= low) & (logit <= high); });
    return __any_sync(kFullWarp, found);
  }

  __device__ __forceinline__ float Mass(const Settings& settings, float most, float cut) const {
    float sum = 0;
    ForEach(0, [&](float logit, int) { sum += settings.KeptWeight(logit, most, cut); });
    return WarpSum(sum);
  }

  // The mass is for no cut, and is left out where top-k would make it useless.
  __device__ __forceinline__ SegmentSummary Summarise(const Settings& settings, int segment) const {
    float most = -INFINITY;
    bool has_nan = false;
    ForEach(segment, [&](float logit, int) {
      most = fmaxf(most, logit);
      has_nan |= logit != logit;
    });
    SegmentSummary summary{WarpMax(has_nan ? UINT32_MAX : KeyOf(most))};
    most = ValueOf(summary.max_key);
    if (settings.IsGreedy()) {
      uint32_t first = UINT32_MAX;
      ForEach(segment, [&](float logit, uint32_t token) {
        first = logit == most ? min(first, token) : first;
      });
      summary.argmax = ~WarpMax(~first);
    } else if (settings.top_k == 0) {
      summary.mass = Mass(settings, most, kNoCut);
    }
    return summary;
  }
};

// One row in global memory. It gives masked f32 logits, whose zeros have no sign, for KeyOf.
template <typename T>
class RowReader {
 public:
  __device__ RowReader(const SampleParams& params, int64_t row)
      : logits_(static_cast<const T*>(params.logits) + row * params.vocabulary),
        mask_(params.mask.Row(row)),
        vocabulary_(params.vocabulary) {}

  __device__ float Logit(int token) const {
    if (token >= vocabulary_) return -INFINITY;
    const float logit = Load(logits_ + token) + 0.0f;
    return mask_.BitsFrom(token) & 1 ? logit : -INFINITY;
  }

  __device__ __forceinline__ LaneLogits Segment(int segment) const {
    const int first = segment * kSegmentSize;
    // Each lane loads one of the segment's words, and they are handed round below.
    const uint32_t word =
        mask_.Word(first / kTokensPerWord + Lane() % (kSegmentSize / kTokensPerWord));
    Pack<T, 4> raw[kLanePacks];
    if (reinterpret_cast<uintptr_t>(logits_) % sizeof(raw[0]) == 0 &&
        first + kSegmentSize <= vocabulary_) {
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

 private:
  const T* logits_;
  const TokenMask mask_;
  const int vocabulary_;
};

}  // namespace jaxkern
