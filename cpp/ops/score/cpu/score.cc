#include "ops/score/score.h"

#include "cpu/reduce.h"
#include "cpu/workers.h"

namespace jaxkern {
namespace {

// A row is widened a block at a time, and its lanes' sums are added to the row's in f64.
constexpr int kBlock = kTermsPerPartial * kChunk;

// Widens `count` logits of a row from column `first` on, and applies the bias and the soft cap.
template <typename T>
void LoadCapped(const Logits& logits, int64_t row, int64_t first, int count, float* block) {
  const T* from = logits.Row<T>(row) + first;
  ForEachChunk(count, [=](int64_t at, int size) {
    Prefetch(from + at);
    LoadChunk(from + at, size, block + at);
  });
  if (logits.bias.data) {
    ForEachChunk(count, [=, bias = logits.bias.For(row) + first](int64_t at, int size) {
      alignas(kCacheLine) float biases[kChunk];
      LoadChunk(bias + at, size, biases);
      ForEachLane(0, [&](int lane) { block[at + lane] += biases[lane]; });
    });
  }
  if (const SoftCap cap = logits.soft_cap; cap.IsOn()) {
    ForEachPadded(count, [=](int64_t i) { block[i] = cap.Of(block[i]); });
  }
}

// Sets the masked logits of a block, and its padding, to -inf.
void Mask(const TokenMask mask, int64_t first, int count, float* block) {
  static_assert(kChunk == kTokensPerWord);
  if (!mask.words && count % kChunk == 0) return;
  ForEachChunk(count, [=](int64_t at, int size) {
    const uint32_t allowed = mask.Word((first + at) / kChunk) & ~0u >> (kChunk - size);
    ForEachLane(0, [=](int lane) {
      const float logit = block[at + lane];
      block[at + lane] = allowed >> InterleavedIndex(lane) & 1 ? logit : -INFINITY;
    });
  });
}

// The larger of `largest` and the block's largest logit.
float Largest(const float* block, int count, float largest) {
  alignas(kCacheLine) float lanes[kChunk];
  ForEachLane(0, [&](int lane) { lanes[lane] = largest; });
  for (int at = 0; at < count; at += kChunk) {
    ForEachLane(0, [&](int lane) {
      lanes[lane] = block[at + lane] > lanes[lane] ? block[at + lane] : lanes[lane];
    });
  }
  // Most blocks hold no new maximum, and this test vectorises where the search would not.
  int larger = 0;
  for (int lane = 0; lane < kChunk; ++lane) larger += lanes[lane] > largest;
  return larger ? *std::max_element(lanes, lanes + kChunk) : largest;
}

template <typename T>
RowStatistics StatisticsOf(const Logits& logits, int64_t row) {
  if (logits.tokens[row] == kSkippedToken) return RowStatistics::Skipped();
  const float scale = logits.Scale(row);
  float largest = -FLT_MAX;
  SoftmaxSums<double> sums;
  for (int32_t first = 0; first < logits.vocabulary; first += kBlock) {
    const int count = std::min(kBlock, logits.vocabulary - first);
    alignas(kCacheLine) float block[kBlock], exps[kBlock];
    LoadCapped<T>(logits, row, first, count, block);
    Mask(logits.mask.Row(row), first, count, block);
    if (const float larger = Largest(block, count, largest); larger > largest) {
      sums.Shift((largest - larger) * scale, first);
      largest = larger;
    }
    ForEachPadded(count, [&, largest](int64_t i) {
      block[i] = (block[i] - largest) * scale;
      exps[i] = Exp<false>(block[i]);
    });
    sums.exps += SumOf<float>(count, [&](int64_t i) { return exps[i]; });
    sums.moment += SumOf<float>(count, [&](int64_t i) { return exps[i] * Bounded(block[i]); });
    sums.shifted += SumOf<float>(count, [&](int64_t i) { return block[i]; });
  }
  return RowStatistics::Of(largest, sums, logits.Chosen<T>(row));
}

template <typename T>
void WriteGradient(const Logits& logits, int64_t row, const RowGradient gradient, void* dlogits) {
  T* const to = static_cast<T*>(dlogits) + row * logits.vocabulary;
  if (gradient.IsZero()) return static_cast<void>(memset(to, 0, logits.vocabulary * sizeof(T)));
  const SoftCap cap = logits.soft_cap;
  for (int32_t first = 0; first < logits.vocabulary; first += kBlock) {
    const int count = std::min(kBlock, logits.vocabulary - first);
    alignas(kCacheLine) float block[kBlock], slopes[kBlock];
    LoadCapped<T>(logits, row, first, count, block);
    if (cap.IsOn()) ForEachPadded(count, [&](int64_t i) { slopes[i] = cap.SlopeAt(block[i]); });
    Mask(logits.mask.Row(row), first, count, block);
    ForEachPadded(count, [&](int64_t i) { block[i] = gradient.At<T>(block[i]); });
    if (const int64_t token = int64_t{logits.tokens[row]} - first; 0 <= token && token < count) {
      block[DeinterleavedIndex(token)] += gradient.of_chosen;
    }
    if (cap.IsOn()) ForEachPadded(count, [&](int64_t i) { block[i] *= slopes[i]; });
    ForEachChunk(count, [&](int64_t at, int size) {
      StoreChunk(to + first + at, size, [&](int lane) { return block[at + lane]; });
    });
  }
}

// Calls body(T{}, row) on each row.
template <typename F>
void ForEachRow(const Workers& workers, const Logits& logits, const F& body) {
  VisitUpToF32(logits.dtype, [&]<typename T>(T) {
    ParallelFor(workers, logits.rows, logits.vocabulary * sizeof(float),
                [&](int64_t begin, int64_t end) {
                  for (int64_t row = begin; row < end; ++row) body(T{}, row);
                });
  });
}

}  // namespace

void RunOnCpu(const Workers& workers, const StatisticsParams& params) {
  ForEachRow(workers, params.logits, [&]<typename T>(T, int64_t row) {
    params.Write(row, StatisticsOf<T>(params.logits, row));
  });
}

void RunOnCpu(const Workers& workers, const GradientParams& params) {
  ForEachRow(workers, params.logits, [&]<typename T>(T, int64_t row) {
    WriteGradient<T>(params.logits, row, params.GradientOf(row), params.dlogits);
  });
}

void RunOnCpu(const Workers& workers, const CrossEntropyParams& params) {
  const Logits& logits = params.statistics.logits;
  ForEachRow(workers, logits, [&]<typename T>(T, int64_t row) {
    const RowStatistics statistics = StatisticsOf<T>(logits, row);
    params.statistics.Write(row, statistics);
    WriteGradient<T>(logits, row, params.GradientOf(row, statistics), params.dlogits);
  });
}

}  // namespace jaxkern
