// The sampler with penalties, and the kernel that writes penalized logits out.
#include "ops/sample/cuda/kernels.cuh"
#include "ops/sample/cuda/penalized_reader.cuh"

namespace jaxkern {
namespace {

template <typename T>
__global__ void __launch_bounds__(kSampleThreads)
    Penalize(const __grid_constant__ PenalizeParams params) {
  const int64_t row = RowIndex();
  const int segment = blockIdx.x * kSampleWarps + Warp();
  if (row >= params.rows) return;
  const LaneLogits logits = PenalizedReader<T>::OnlySegment(params, row, segment);
  float* const result = params.result + row * params.vocabulary;
  const bool is_packed =
      reinterpret_cast<uintptr_t>(result) % sizeof(float4) == 0 && params.vocabulary % 4 == 0;
  if (!is_packed) {
    return logits.ForEach(segment, [&](float logit, int token) {
      if (token < params.vocabulary) result[token] = logit;
    });
  }
#pragma unroll
  for (int pack = 0; pack < kLanePacks; ++pack) {
    const int token = segment * kSegmentSize + LaneLogits::Offset(pack);
    if (token < params.vocabulary) StorePack(result + token, logits.packs[pack]);
  }
}

}  // namespace

void LaunchPenalizedSampler(Stream stream, const SampleParams& params) {
  VisitUpToF32(params.dtype,
               [&]<typename T>(T) { LaunchSampler<PenalizedReader<T>>(stream, params); });
}

void LaunchOnCuda(Stream stream, const PenalizeParams& params) {
  VisitUpToF32(params.dtype, [&]<typename T>(T) {
    Launch(Penalize<T>,
           {.blocks = BlocksFor(params.rows, CeilDiv(params.Segments(), kSampleWarps)),
            .threads = kSampleThreads,
            .shared_bytes = kSampleWarps * PenalizedReader<T>::kSharedBytesPerWarp},
           stream, params);
  });
}

}  // namespace jaxkern
