#include "cpu/workers.h"

#include "cpu/chunks.h"
#include "ops/bitmask/apply.h"

namespace jaxkern {
namespace {

template <typename Bits>
void MaskWord(const Bits* __restrict logits, uint32_t word, Bits minus_infinity, uint32_t count,
              Bits* __restrict masked) {
#pragma omp simd
  for (uint32_t i = 0; i < count; ++i) {
    const Bits logit = logits[i];
    masked[i] = word >> i & 1 ? logit : minus_infinity;
  }
}

}  // namespace

void RunOnCpu(const Workers& workers, const ApplyBitmaskParams& params) {
  const int64_t words = CeilDiv(params.vocabulary, kTokensPerWord);
  VisitMaskedBits(params.dtype, [&]<typename Bits>(Bits minus_infinity) {
    const auto mask_words = [&](int64_t row, int64_t first, int64_t last) {
      const TokenMask mask = params.mask.Row(row);
      const Bits* logits = static_cast<const Bits*>(params.logits) + row * params.vocabulary;
      Bits* masked = static_cast<Bits*>(params.masked) + row * params.vocabulary;
      for (int64_t word = first; word < last; ++word) {
        const int64_t at = word * kTokensPerWord, left = params.vocabulary - at;
        Prefetch(logits + at), Prefetch(masked + at);
        if (left >= kTokensPerWord) {  // with a constant count, the loop is fully unrolled
          MaskWord(logits + at, mask.Word(word), minus_infinity, kTokensPerWord, masked + at);
        } else {
          MaskWord(logits + at, mask.Word(word), minus_infinity, left, masked + at);
        }
      }
    };
    ParallelFor(
        workers, params.rows * words, 2 * kTokensPerWord * sizeof(Bits),
        [&](int64_t begin, int64_t end) { ForEachRowPiece(begin, end, words, mask_words); });
  });
}

}  // namespace jaxkern
