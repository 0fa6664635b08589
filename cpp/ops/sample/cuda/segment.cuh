// A warp reads and summarises one segment of a row.
#pragma once

#include "cuda/reduce.cuh"
#include "ops/sample/cuda/plan.h"
#include "ops/sample/cut.h"

namespace jaxkern {

constexpr int kPackStride = 4 * kWarpSize;
constexpr int kLanePacks = kSegmentSize / kPackStride;

// `pack[index]`, which as written would move the pack from registers to memory.
__device__ __forceinline__ float Choose(const Pack<float, 4>& pack, int index) {
  const float low = index & 1 ? pack[1] : pack[0], high = index & 1 ? pack[3] : pack[2];
  return index & 2 ? high : low;
}

// If either is a NaN, it gives the one whose key is UINT32_MAX.
__device__ __forceinline__ float MaxOrNan(float a, float b) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));  // there is no intrinsic for it
  return a;
#else
  return a != a || b != b ? ValueOf(UINT32_MAX) : fmaxf(a, b);
#endif
}

struct alignas(8) SegmentSummary {
  uint32_t max_key;  // UINT32_MAX if the segment holds a NaN
  union {
    float mass;       // of its kept logits, where its maximum weighs 1
    uint32_t argmax;  // in a greedy row
  };
};
static_assert(sizeof(SegmentSummary) == SharedLayout::kSummaryBytes);

struct alignas(8) Candidate {
  float logit;
  int token;
};

// A lane's share of a segment's masked logits.
struct LaneLogits {
  Pack<float, 4> packs[kLanePacks];

  __device__ static int Offset(int pack) { return pack * kPackStride + Lane() * 4; }

  // Calls body(logit, token).
  template <typename F>
  __device__ __forceinline__ void ForEach(int segment, const F& body) const {
#pragma unroll
    for (int pack = 0; pack < kLanePacks; ++pack) {
#pragma unroll
      for (int i = 0; i < 4; ++i) body(packs[pack][i], segment * kSegmentSize + Offset(pack) + i);
    }
  }

  // ForEach where low < logit <= high. It is quick when few are, as the rest cost no branch.
  template <typename F>
  __device__ __forceinline__ void ForEachWithin(float low, float high, int segment,
                                                const F& body) const {
    uint32_t found = 0;
#pragma unroll
    for (int i = 0; i < 4 * kLanePacks; ++i) {
      if ((packs[i / 4][i % 4] > low) & (packs[i / 4][i % 4] <= high)) found |= 1 << i;
    }
    for (; found; found &= found - 1) {
      const int i = __ffs(found) - 1;
      Pack<float, kLanePacks> column;
#pragma unroll
      for (int pack = 0; pack < kLanePacks; ++pack) column[pack] = Choose(packs[pack], i % 4);
      body(Choose(column, i / 4), segment * kSegmentSize + Offset(i / 4) + i % 4);
    }
  }

  // Whether any lane has a logit from `low` to `high`.
  __device__ __forceinline__ bool HasBetween(float low, float high) const {
    bool found = false;
    ForEach(0, [&](float logit, int) { found |= (logit >= low) & (logit <= high); });
    return __any_sync(kFullWarp, found);
  }

  template <typename F>
  __device__ __forceinline__ float Sum(const F& term) const {
    float sum = 0;
    ForEach(0, [&](float logit, int) { sum += term(logit); });
    return WarpSum(sum);
  }

  __device__ __forceinline__ float Mass(const Settings& settings, float most, float cut) const {
    return Sum([&](float logit) { return settings.KeptWeight(logit, most, cut); });
  }

  // The mass is for no cut, and is left out where top-k would make it useless.
  __device__ __forceinline__ SegmentSummary Summarise(const Settings& settings, int segment) const {
    float most = -INFINITY;
    ForEach(segment, [&](float logit, int) { most = MaxOrNan(most, logit); });
    SegmentSummary summary{WarpMax(KeyOf(most))};
    most = ValueOf(summary.max_key);
    if (settings.IsGreedy()) {
      uint32_t first = kSegmentSize;
#pragma unroll
      for (int i = 4 * kLanePacks - 1; i >= 0; --i) {
        if (packs[i / 4][i % 4] == most) first = i / 4 * kPackStride + i % 4;
      }
      summary.argmax = segment * kSegmentSize + ~WarpMax(~(first + Offset(0)));
    } else if (settings.top_k == 0) {
      summary.mass = Sum([&](float logit) { return settings.Weight(logit, most); });
    }
    return summary;
  }
};

// One row in global memory. It gives masked f32 logits, whose zeros have no sign, for KeyOf.
template <typename T>
class RowReader {
 public:
  // A reader may ask for the start of the block's dynamic shared memory.
  static constexpr int kSharedBytesPerWarp = 0;
  static constexpr int kWarps = 4;  // in a block that reads a segment with each
  static constexpr int kMaxRegisters = sizeof(T) == 2 ? 32 : 40;  // of a thread in that block
  static constexpr bool kSpillsInClusters = false;   // if two blocks share a multiprocessor
  static constexpr int kMaxTokens = kMaxVocabulary;  // for the sampler

  __device__ RowReader(const LogitRows& params, int64_t row)
      : logits_(static_cast<const T*>(params.logits) + row * params.vocabulary),
        mask_(params.mask.Row(row)),
        vocabulary_(params.vocabulary),
        is_packed_(reinterpret_cast<uintptr_t>(logits_) % sizeof(Pack<T, 4>) == 0 &&
                   vocabulary_ % 4 == 0) {}

  // For a warp that reads no other. The segment may lie past the row's end.
  __device__ __forceinline__ static LaneLogits OnlySegment(const LogitRows& params, int64_t row,
                                                           int segment) {
    return RowReader(params, row).Segment(segment);
  }

  __device__ float Logit(int token) const {
    if (token >= vocabulary_) return -INFINITY;
    const float logit = Load(logits_ + token) + 0.0f;
    return mask_.BitsFrom(token) & 1 ? logit : -INFINITY;
  }

  __device__ __forceinline__ LaneLogits Segment(int segment) const {
    // Each lane loads one of the segment's words, and OwnBits shuffles them.
    constexpr int kWords = kSegmentSize / kTokensPerWord;
    const int index = segment * kWords + Lane() % kWords;
    const uint32_t word = mask_.Word(index);
    const int first = segment * kSegmentSize + LaneLogits::Offset(0), left = vocabulary_ - first;
    Pack<T, 4> raw[kLanePacks] = {};
    if (is_packed_) {
#pragma unroll
      for (int pack = 0; pack < kLanePacks; ++pack) {
        const int at = pack * kPackStride;
        if (at < left) raw[pack] = LoadPack<4>(logits_ + first + at);
      }
    } else {
#pragma unroll
      for (int i = 0; i < 4 * kLanePacks; ++i) {
        const int at = i / 4 * kPackStride + i % 4;
        if (at < left) raw[i / 4][i % 4] = (logits_ + first)[at];
      }
    }
    const uint32_t inside = __funnelshift_lc(~0u, 0, max(vocabulary_ - index * kTokensPerWord, 0));
    const uint32_t allowed = OwnBits(word & inside);
    LaneLogits logits;
#pragma unroll
    for (int pack = 0; pack < kLanePacks; ++pack) {
      const Pack<float, 4> values = Widen(raw[pack]);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        logits.packs[pack][i] = allowed & 1 << (8 * pack + i) ? values[i] + 0.0f : -INFINITY;
    }
    return logits;
  }

 private:
  // A byte for each pack, with its bits lowest. One instruction turns a byte into predicates.
  __device__ static uint32_t OwnBits(uint32_t word) {
    const auto of_pack = [&](int pack) {
      return __shfl_sync(kFullWarp, word, LaneLogits::Offset(pack) / kTokensPerWord);
    };
    const uint32_t bit = LaneLogits::Offset(0) % kTokensPerWord, bytes = 0x40 + bit / 8 * 0x11;
    return __byte_perm(__byte_perm(of_pack(0), of_pack(1), bytes),
                       __byte_perm(of_pack(2), of_pack(3), bytes), 0x5410) >>
           bit % 8;
  }

  const T* logits_;
  const TokenMask mask_;
  const int vocabulary_;
  const bool is_packed_;
};

}  // namespace jaxkern
