// Logit bias and the repetition, frequency and presence penalties. They are applied in f32, with
// operations that round alike on every back end.
#pragma once

#include <bit>
#include <cfloat>
#include <cmath>

#include "ops/sample/per_row.h"

namespace jaxkern {

// A history has a mark of two bits for each token, so only a repeated token's count is ever read.
// The marks are packed into words, lowest id first. jaxkern/_ops/sample/history.py writes them.
enum class Mark : uint32_t { kUnseen, kOnlyInPrompt, kOutputOnce, kOutputRepeatedly };
constexpr int kMarkBits = 2;
constexpr int kMarksPerWord = 32 / kMarkBits;
constexpr uint32_t kLowBitOfEachMark = 0x55555555;

constexpr int kMaxBiases = 512;  // plain JAX adds a longer list

JAXKERN_HD uint32_t LowestBit(uint32_t word) {
#ifdef __CUDA_ARCH__
  return __ffs(word) - 1;
#else
  return std::countr_zero(word);
#endif
}

JAXKERN_HD bool IsValidBiasId(int32_t id, int vocabulary) { return id >= -1 && id < vocabulary; }

// No bias brings back a token that is masked.
JAXKERN_HD float AddBias(float logit, float bias) {
  return logit == -INFINITY ? logit : logit + bias;
}

// One row's three penalties.
struct RowPenalties {
  float repetition;
  float reciprocal;  // of `repetition`
  float frequency;
  float presence;
  const int32_t* counts;  // [vocabulary]; read only if `frequency` is not 0

  JAXKERN_HD bool IsValid() const {
    return repetition >= FLT_MIN && repetition <= FLT_MAX && fabsf(frequency) <= FLT_MAX &&
           fabsf(presence) <= FLT_MAX;
  }

  // Edits the logits of the tokens that a word of marks covers. The first has the id `first`.
  JAXKERN_HD void Apply(uint32_t marks, int first, float* logits) const {
    for (uint32_t seen = (marks | marks >> 1) & kLowBitOfEachMark; seen; seen &= seen - 1) {
      const uint32_t bit = LowestBit(seen), index = bit / kMarkBits;
      const Mark mark = static_cast<Mark>(marks >> bit & 3);
      logits[index] = Penalize(logits[index], mark, NeedsCount(mark) ? counts[first + index] : 1);
    }
  }

  JAXKERN_HD bool NeedsCount(Mark mark) const {
    return mark == Mark::kOutputRepeatedly && frequency != 0;
  }

  // For a token that was seen. A zero comes back with no sign, for KeyOf.
  JAXKERN_HD float Penalize(float logit, Mark mark, float count) const {
    logit = logit > 0 ? Divide(logit) : logit * repetition;
    if (mark != Mark::kOnlyInPrompt) logit = fmaf(-frequency, count, logit) - presence;
    return logit == 0 ? 0 : logit;
  }

 private:
  // Markstein's correction gives what `/` would, so that a quotient ties with an equal logit. On
  // the GPU `/` is a subroutine, for which the sampler has no registers to spare.
  JAXKERN_HD float Divide(float logit) const {
    const float estimate = logit * reciprocal;
    const float corrected = fmaf(fmaf(-estimate, repetition, logit), reciprocal, estimate);
    return estimate <= FLT_MAX ? corrected : estimate;
  }
};

// Those of all rows, and their biases. Each is absent when it is known to be off.
struct Penalties {
  const uint32_t* marks;  // [rows, mark_words]
  int mark_words;         // 0 with no history
  int biases;
  PerRow<int32_t> bias_ids;
  PerRow<float> bias_values;
  PerRow<float> repetition;
  PerRow<float> frequency;
  PerRow<float> presence;
  const int32_t* counts;  // [rows, vocabulary]

  JAXKERN_HD RowPenalties Row(int64_t row, int vocabulary) const {
    return Row(row, vocabulary, repetition.At(row, 1), frequency.At(row, 0), presence.At(row, 0));
  }

  // The same, for a caller that has loaded the row's three values.
  JAXKERN_HD RowPenalties Row(int64_t row, int vocabulary, float divisor, float per_output,
                              float if_output) const {
    return {divisor, 1 / divisor, per_output, if_output,
            counts ? counts + row * vocabulary : nullptr};
  }

  // The marks of the tokens from `index * kMarksPerWord` on.
  JAXKERN_HD uint32_t MarkWord(int64_t row, int index) const {
    return index < mark_words ? marks[row * mark_words + index] : 0;
  }
};

// `marks` without any that a damaged history has past the end, where `tokens` tokens are left.
JAXKERN_HD uint32_t MarksWithin(uint32_t marks, int tokens) {
  return tokens >= kMarksPerWord ? marks : marks & ((1u << kMarkBits * (tokens & 15)) - 1);
}

}  // namespace jaxkern
