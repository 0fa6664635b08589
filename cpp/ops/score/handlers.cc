#include "ffi/handler.h"
#include "ops/score/score.h"

namespace jaxkern {
namespace {

Logits DescribeLogits(Buffer logits, Buffer bias, Buffer tokens, double soft_cap) {
  if (Dim(logits, -1) > 1 << 30) throw std::invalid_argument("the vocabulary is too large");
  const int64_t rows = BatchSize(logits, 1);
  return {
      .data = Data(logits),
      .dtype = TypeOf(logits),
      .rows = rows,
      .vocabulary = static_cast<int32_t>(Dim(logits, -1)),
      .bias = Share<float>(bias, 1, rows),
      .soft_cap = SoftCap(soft_cap),
      .mask = {},
      .tokens = Data<int32_t>(tokens),
      .temperatures = nullptr,
  };
}

Logits WithMaskAndTemperature(Logits logits, Buffer bitmask, Buffer temperature) {
  logits.mask = {Data<uint32_t>(bitmask), Dim(bitmask, -1)};
  logits.temperatures = Data<float>(temperature);
  return logits;
}

StatisticsParams WithResults(const Logits& logits, auto... results) {
  return {logits, Data<float>(*results)...};
}

StatisticsParams DescribeScore(Buffer logits, Buffer bias, Buffer bitmask, Buffer tokens,
                               Buffer temperature, Output largest, Output exp_sum, Output moment,
                               Output shifted_sum, Output chosen, double soft_cap) {
  return WithResults(
      WithMaskAndTemperature(DescribeLogits(logits, bias, tokens, soft_cap), bitmask, temperature),
      largest, exp_sum, moment, shifted_sum, chosen);
}

GradientParams DescribeScoreBackward(Buffer logits, Buffer bias, Buffer bitmask, Buffer tokens,
                                     Buffer temperature, Buffer largest, Buffer dexp_sum,
                                     Buffer dmoment, Buffer dshifted_sum, Buffer dchosen,
                                     Output dlogits, double soft_cap) {
  return {
      .logits = WithMaskAndTemperature(DescribeLogits(logits, bias, tokens, soft_cap), bitmask,
                                       temperature),
      .largest = Data<float>(largest),
      .dexp_sum = Data<float>(dexp_sum),
      .dmoment = Data<float>(dmoment),
      .dshifted_sum = Data<float>(dshifted_sum),
      .dchosen = Data<float>(dchosen),
      .dlogits = Data(*dlogits),
  };
}

CrossEntropyParams DescribeCrossEntropy(Buffer logits, Buffer bias, Buffer tokens,
                                        Buffer token_weights, Output largest, Output exp_sum,
                                        Output moment, Output shifted_sum, Output chosen,
                                        Output dlogits, double soft_cap, double label_smoothing,
                                        double z_loss) {
  return {
      .statistics = WithResults(DescribeLogits(logits, bias, tokens, soft_cap), largest, exp_sum,
                                moment, shifted_sum, chosen),
      .token_weights = Data<float>(token_weights),
      .label_smoothing = static_cast<float>(label_smoothing),
      .z_loss = static_cast<float>(z_loss),
      .dlogits = Data(*dlogits),
  };
}

JAXKERN_HANDLER(score, DescribeScore, "soft_cap");
JAXKERN_HANDLER(score_backward, DescribeScoreBackward, "soft_cap");
JAXKERN_HANDLER(cross_entropy, DescribeCrossEntropy, "soft_cap", "label_smoothing", "z_loss");

}  // namespace
}  // namespace jaxkern
