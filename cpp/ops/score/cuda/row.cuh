// One thread's share of a row of logits: its sums, and its part of the gradient.
#pragma once

#include "cuda/rows.cuh"
#include "cuda/warp.cuh"
#include "ops/score/cuda/plan.h"
#include "ops/score/score.h"

namespace jaxkern {

// The sums over the logits that one thread has seen, relative to the largest of those.
struct ThreadSums {
  float largest = -FLT_MAX;
  SoftmaxSums<float> sums;
  int count = 0;

  __device__ void ShiftTo(float larger, float scale) {
    sums.Shift((largest - larger) * scale, count);
    largest = larger;
  }

  template <bool kQuick, int N>
  __device__ void Add(const Pack<float, N>& logits, float scale) {
    float larger = largest;
#pragma unroll
    for (int i = 0; i < N; ++i) larger = fmaxf(larger, logits[i]);
    if (larger > largest) ShiftTo(larger, scale);
    Pack<float, N> shifted, exps;
    float moment = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      shifted[i] = (logits[i] - largest) * scale;
      exps[i] = Exp<kQuick>(shifted[i]);
      moment += exps[i] * Bounded(shifted[i]);
    }
    sums.exps += PairwiseSum(exps);
    sums.moment += moment;
    sums.shifted += PairwiseSum(shifted);
    count += N;
  }
};

// `lanes` threads share a row, and this one is `lane`. They take its aligned packs in turn, and
// then the few logits before and after those. A plain row has no bias, soft cap or bitmask.
template <typename T, bool kPlain>
class LogitRow {
 public:
  static constexpr int N = kPackSize<T>;
  using Raw = Pack<T, N>;

  // `cache` is this thread's first pack of shared memory, and its others follow a block apart.
  __device__ LogitRow(const Logits& logits, int64_t row, int lane, int lanes, Raw* cache = nullptr,
                      int cached_packs = 0)
      : logits_(logits),
        row_(row),
        from_(logits.Row<T>(row)),
        split_(reinterpret_cast<uintptr_t>(from_) / sizeof(T), logits.vocabulary),
        lane_(lane),
        lanes_(lanes),
        cache_(cache),
        cached_packs_(cached_packs) {}

  __device__ bool IsShort() const { return split_.packs <= lanes_ * ScorePlan::kPacksInFlight; }

  // Reads the row, and fills the cache.
  __device__ ThreadSums Sum(float scale, ThreadSums sums = {}) const {
    ForEachPack([&](int, int column) { return LoadPack<N>(from_ + column); },
                [&]<int M>(int step, int column, const Pack<T, M>& raw) {
                  if constexpr (M == N) {
                    if (step < cached_packs_) cache_[step * ThreadsInBlock()] = raw;
                  }
                  sums.Add<sizeof(T) == 2>(Masked(Capped(raw, column), column), scale);
                });
    return sums;
  }

  // `dlogits` is aligned like the logits.
  template <typename Gradient>
  __device__ void WriteGradient(const Gradient& gradient, void* dlogits) const {
    T* const to = static_cast<T*>(dlogits) + row_ * logits_.vocabulary;
    if (gradient.IsZero()) {
      return ForEachPack(
          [](int, int) { return Raw{}; },
          [&]<int M>(int, int column, const Pack<T, M>&) { StorePack(to + column, Pack<T, M>{}); });
    }
    const unsigned token = logits_.tokens[row_];
    ForEachPack(
        [&](int step, int column) {
          return LoadPack<N>(step < cached_packs_ ? cache_[step * ThreadsInBlock()].items
                                                  : from_ + column);
        },
        [&]<int M>(int, int column, const Pack<T, M>& raw) {
          const Pack<float, M> capped = Capped(raw, column);
          Pack<float, M> values = Masked(capped, column);
#pragma unroll
          for (int i = 0; i < M; ++i) values[i] = gradient.template At<T>(values[i]);
          if (token - column < M) {
#pragma unroll
            for (int i = 0; i < M; ++i) values[i] += token - column == i ? gradient.of_chosen : 0;
          }
          if (!kPlain && logits_.soft_cap.IsOn()) {
#pragma unroll
            for (int i = 0; i < M; ++i) values[i] *= logits_.soft_cap.SlopeAt(capped[i]);
          }
          StorePack(to + column, Narrow<T>(values));
        });
  }

 private:
  // Calls body(step, column, load(step, column)) on this thread's packs, which `step` counts. Then
  // calls it on each of its other logits, as a pack of one.
  template <typename L, typename F>
  __device__ __forceinline__ void ForEachPack(const L& load, const F& body) const {
    constexpr int kAhead = kPlain ? ScorePlan::kPacksInFlight : 2;
    const int end = split_.head + split_.packs * N, stride = lanes_ * N;
#pragma unroll 1
    for (int step = 0, column = split_.head + lane_ * N; column < end;
         step += kAhead, column += kAhead * stride) {
      Raw raw[kAhead];
#pragma unroll
      for (int k = 0; k < kAhead; ++k) {
        if (column + k * stride < end) raw[k] = load(step + k, column + k * stride);
      }
#pragma unroll
      for (int k = 0; k < kAhead; ++k) {
        if (column + k * stride < end) body(step + k, column + k * stride, raw[k]);
      }
    }
#pragma unroll 1
    for (int i = lane_; split_.RemainderColumn(i) < logits_.vocabulary; i += lanes_) {
      body(0, split_.RemainderColumn(i), LoadPack<1>(from_ + split_.RemainderColumn(i)));
    }
  }

  template <int M>
  __device__ __forceinline__ Pack<float, M> Capped(const Pack<T, M>& raw, int column) const {
    Pack<float, M> values = Widen(raw);
    if constexpr (kPlain) return values;
    if (logits_.bias.data) {
      const float* bias = logits_.bias.For(row_) + column;
      if (reinterpret_cast<uintptr_t>(bias) % alignof(Pack<float, M>) == 0) {
        AddTo(values, LoadPack<M>(bias));
      } else {
#pragma unroll
        for (int i = 0; i < M; ++i) values[i] += bias[i];
      }
    }
    if (const SoftCap& cap = logits_.soft_cap; cap.IsOn()) {
      float magnitude = 0;
#pragma unroll
      for (int i = 0; i < M; ++i) magnitude = fmaxf(magnitude, fabsf(values[i]));
      if (cap.IsSmall(magnitude)) {
#pragma unroll
        for (int i = 0; i < M; ++i) values[i] = cap.OfSmall(values[i]);
      } else {
#pragma unroll
        for (int i = 0; i < M; ++i) values[i] = cap.Of(values[i]);
      }
    }
    return values;
  }

  template <int M>
  __device__ __forceinline__ Pack<float, M> Masked(Pack<float, M> values, int column) const {
    if (kPlain || !logits_.mask.words) return values;
    const TokenMask mask = logits_.mask.Row(row_);
    const unsigned word = static_cast<unsigned>(column) / kTokensPerWord;
    const uint32_t bits = __funnelshift_r(mask.Word(word), mask.Word(word + 1), column);
#pragma unroll
    for (int i = 0; i < M; ++i) values[i] = bits >> i & 1 ? values[i] : -INFINITY;
    return values;
  }

  const Logits& logits_;
  const int64_t row_;
  const T* const from_;
  const RowSplit<N, true> split_;
  const int lane_;
  const int lanes_;
  Raw* const cache_;
  const int cached_packs_;
};

}  // namespace jaxkern
