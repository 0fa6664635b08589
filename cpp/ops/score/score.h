// The sums over a row of logits that token scores and losses are made of, and their gradient.
//
// A row's logits get the bias, the soft cap and the bitmask, in that order. With
// `shifted = (logit - largest) / temperature`, the sums are of exp(shifted), of
// shifted * exp(shifted) and of shifted. They are found in one pass, as in an online softmax.
#pragma once

#include <cfloat>

#include "ffi/backend.h"
#include "ops/bitmask/bitmask.h"
#include "ops/score/soft_cap.h"

namespace jaxkern {

// A row with this token is not read. Its statistics are those of one logit of 0, and its gradient
// is 0. Any other token outside the row chooses a logit of 0, which has no gradient.
constexpr int32_t kSkippedToken = INT32_MIN;

// Its exponential is 0. Raising -inf to it keeps 0 * -inf out of the sums.
constexpr float kLowestShifted = -200;

JAXKERN_HD float Bounded(float shifted) {
  return shifted < kLowestShifted ? kLowestShifted : shifted;
}

// The three sums over some of a row.
template <typename A>
struct SoftmaxSums {
  A exps = 0;
  A moment = 0;
  A shifted = 0;

  // Adds `shift`, which is at most 0, to each of the `count` shifted logits so far.
  JAXKERN_HD void Shift(float shift, int count) {
    const A factor = sizeof(A) == 4 ? Exp<false>(shift) : exp(A{shift});
    moment = (moment + exps * Bounded(shift)) * factor;
    exps *= factor;
    if (count > 0) shifted += count * A{shift};
  }
};

struct RowStatistics {
  float largest;  // at least -FLT_MAX
  float exp_sum;
  float moment;
  float shifted_sum;
  float chosen;  // the token's logit

  JAXKERN_HD static RowStatistics Skipped() { return {0, 1, 0, 0, 0}; }

  template <typename A>
  JAXKERN_HD static RowStatistics Of(float largest, const SoftmaxSums<A>& sums, float chosen) {
    return {largest, static_cast<float>(sums.exps), static_cast<float>(sums.moment),
            static_cast<float>(sums.shifted), chosen};
  }
};

// A row's gradient is exp(shifted) * (of_exp + of_moment * shifted) + constant, and `of_chosen`
// more at its token. That is before the soft cap's slope.
struct RowGradient {
  float largest;
  float scale;  // 1 / temperature
  float of_exp;
  float of_moment;
  float constant;
  float of_chosen;

  JAXKERN_HD bool IsZero() const {
    return of_exp == 0 && of_moment == 0 && constant == 0 && of_chosen == 0;
  }

  template <typename T>
  JAXKERN_HD float At(float logit) const {
    // A logit that was computed again may have been rounded to above `largest`.
    const float unbounded = (logit - largest) * scale;
#ifdef __CUDA_ARCH__
    const float shifted = fminf(fmaxf(unbounded, kLowestShifted), 0);
#else
    // The same without a conditional, which GCC would turn into a branch.
    const float shifted =
        BitCast<float>(BitCast<uint32_t>(Bounded(unbounded)) & -uint32_t{unbounded < 0});
#endif
    return Exp<sizeof(T) == 2>(shifted) * (of_exp + of_moment * shifted) + constant;
  }
};

// The same with no temperature and no moment, for the very logits that gave `largest`. The kernel
// that takes each exponential twice is limited by its instructions, and this has half as many.
struct LossGradient : RowGradient {
  template <typename T>
  JAXKERN_HD float At(float logit) const {
    return Exp<sizeof(T) == 2>(logit - largest) * of_exp + constant;
  }
};

struct Logits {
  const void* data;  // [rows, vocabulary]
  DType dtype;
  int64_t rows;
  int32_t vocabulary;
  Shared<float> bias;
  SoftCap soft_cap;
  TokenMask mask;  // of the first row
  const int32_t* tokens;
  const float* temperatures;  // null for 1

  template <typename T>
  JAXKERN_HD const T* Row(int64_t row) const {
    return static_cast<const T*>(data) + row * vocabulary;
  }
  JAXKERN_HD float Scale(int64_t row) const { return temperatures ? 1 / temperatures[row] : 1; }

  // Whether the row's token is one of its logits, and the bitmask allows it.
  JAXKERN_HD bool AllowsToken(int64_t row) const {
    return IsInRow(tokens[row]) && mask.Row(row).BitsFrom(tokens[row]) & 1;
  }

  template <typename T>
  JAXKERN_HD float Chosen(int64_t row) const {
    const int32_t token = tokens[row];
    if (!AllowsToken(row)) return IsInRow(token) ? -INFINITY : 0;
    const float logit = Load(Row<T>(row) + token) + (bias.data ? bias.For(row)[token] : 0);
    return soft_cap.IsOn() ? soft_cap.Of(logit) : logit;
  }

 private:
  JAXKERN_HD bool IsInRow(int32_t token) const { return 0 <= token && token < vocabulary; }
};

struct StatisticsParams {
  Logits logits;
  float* largest;
  float* exp_sum;
  float* moment;  // may be null
  float* shifted_sum;
  float* chosen;

  JAXKERN_HD void Write(int64_t row, const RowStatistics& statistics) const {
    largest[row] = statistics.largest;
    exp_sum[row] = statistics.exp_sum;
    if (moment) moment[row] = statistics.moment;
    shifted_sum[row] = statistics.shifted_sum;
    chosen[row] = statistics.chosen;
  }
};

// The gradient of the statistics, with `largest` held fixed. A null cotangent is zero.
struct GradientParams {
  Logits logits;
  const float* largest;
  const float* dexp_sum;
  const float* dmoment;
  const float* dshifted_sum;
  const float* dchosen;
  void* dlogits;  // may be the logits

  JAXKERN_HD RowGradient GradientOf(int64_t row) const {
    if (logits.tokens[row] == kSkippedToken) return {};
    const auto at = [&](const float* cotangents) { return cotangents ? cotangents[row] : 0; };
    const float scale = logits.Scale(row);
    return {.largest = largest[row],
            .scale = scale,
            .of_exp = (at(dexp_sum) + at(dmoment)) * scale,
            .of_moment = at(dmoment) * scale,
            .constant = at(dshifted_sum) * scale,
            .of_chosen = logits.AllowsToken(row) ? at(dchosen) : 0};
  }
};

// The statistics, and the gradient of each row's weighted cross-entropy, from one read of the
// logits. They have no temperature and no bitmask, and the moment is not wanted.
struct CrossEntropyParams {
  StatisticsParams statistics;
  const float* token_weights;
  float label_smoothing;
  float z_loss;
  void* dlogits;  // may be the logits

  JAXKERN_HD LossGradient GradientOf(int64_t row, const RowStatistics& found) const {
    if (statistics.logits.tokens[row] == kSkippedToken) return {};
    const float weight = token_weights[row], logsumexp = found.largest + logf(found.exp_sum);
    return {{.largest = found.largest,
             .scale = 1,
             .of_exp = weight * (1 + 2 * z_loss * logsumexp) / found.exp_sum,
             .of_moment = 0,
             .constant = -weight * label_smoothing / statistics.logits.vocabulary,
             .of_chosen = -weight * (1 - label_smoothing)}};
  }
};

void RunOnCpu(const Workers& workers, const StatisticsParams& params);
void RunOnCpu(const Workers& workers, const GradientParams& params);
void RunOnCpu(const Workers& workers, const CrossEntropyParams& params);
void LaunchOnCuda(Stream stream, const StatisticsParams& params);
void LaunchOnCuda(Stream stream, const GradientParams& params);
void LaunchOnCuda(Stream stream, const CrossEntropyParams& params);

}  // namespace jaxkern
