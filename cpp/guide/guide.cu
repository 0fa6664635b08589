#include "common/launch.cuh"
#include "guide/guide.h"

namespace jaxkern::guide {
namespace {

constexpr int kMaskThreads = 256;
// The tokens to walk are listed in runs, short so that small buckets leave few lanes idle.
constexpr uint32_t kRunTokens = 8;
constexpr uint32_t kMaxRuns = kNotPlainBucket + kSliceTokens / kRunTokens;

// A block builds one slice of one row's mask in shared memory.
__global__ void __launch_bounds__(kMaskThreads) MaskSlice(BitmaskParams params, int64_t first_row) {
  __shared__ uint32_t walked[kSliceWords];
  __shared__ Span runs[kMaxRuns];
  __shared__ uint32_t run_count;

  const int64_t row = first_row + blockIdx.y;
  const uint32_t slice = blockIdx.x;
  Frame scratch[kMaxDepth];
  const RowGuide guide(params.in, row, scratch);
  const Tokens& tokens = guide.tokens();
  for (uint32_t word = threadIdx.x; word < kSliceWords; word += kMaskThreads) walked[word] = 0;
  if (threadIdx.x == 0) run_count = 0;
  __syncthreads();

  const auto allow = [&](uint32_t token) {
    atomicOr(&walked[token % kSliceTokens / kTokensPerWord], 1u << token % kTokensPerWord);
  };
  if (guide.Walks()) {
    const bool open = guide.InOpenText();
    Span span = tokens.Bucket(slice, kNotPlainBucket);
    uint32_t items = span.end - span.begin;
    if (!open) {
      for (uint32_t bucket = threadIdx.x; bucket < kNotPlainBucket; bucket += kMaskThreads) {
        const Span members = tokens.Bucket(slice, bucket);
        if (!guide.MayAllow(bucket) || members.begin == members.end) continue;
        const uint32_t count = (members.end - members.begin + kRunTokens - 1) / kRunTokens;
        const uint32_t first = atomicAdd(&run_count, Min(count, kMaxRuns));
        for (uint32_t run = 0; run < count && first + run < kMaxRuns; ++run) {
          runs[first + run] = {members.begin + run * kRunTokens, members.end};
        }
      }
      __syncthreads();
      items = Min(run_count, kMaxRuns) * kRunTokens;
    }
    for (uint32_t item = threadIdx.x; item < items; item += kMaskThreads) {
      if (!open) span = runs[item / kRunTokens];
      const uint32_t at = span.begin + (open ? item : item % kRunTokens);
      if (at >= span.end) continue;
      const auto entry = Load<TokenEntry>(tokens.entries + at);
      if (guide.Allows(entry)) allow(entry.token);
    }
    for (uint32_t index = threadIdx.x; index < guide.SpecialCount(); index += kMaskThreads) {
      const uint32_t token = guide.Special(index);
      if (token / kSliceTokens == slice && guide.AllowsSpecial(index)) allow(token);
    }
    __syncthreads();
  }
  for (uint32_t local = threadIdx.x; local < kSliceWords; local += kMaskThreads) {
    const uint32_t word = slice * kSliceWords + local;
    if (word >= tokens.sizes.mask_words) break;
    params.bitmask[row * tokens.sizes.mask_words + word] = guide.SettledWord(word) | walked[local];
  }
}

// A warp copies a row, and then its first lane walks the token.
__global__ void __launch_bounds__(kWarpSize) AdvanceRows(AdvanceParams params) {
  __shared__ Frame scratch[kMaxDepth];
  for (int64_t row = blockIdx.x; row < params.in.row_count; row += gridDim.x) {
    const uint32_t token = params.tokens[row];
    const RowGuide guide(params.in, row, scratch);
    const auto* from = reinterpret_cast<const uint4*>(params.in.rows + row);
    auto* to = reinterpret_cast<uint4*>(params.advanced + row);
    for (uint32_t i = threadIdx.x; i < sizeof(Row) / sizeof(uint4); i += kWarpSize) to[i] = from[i];
    __syncwarp();
    if (threadIdx.x == 0) guide.Advance(token, params.advanced[row]);
  }
}

}  // namespace

void LaunchOnCuda(Stream stream, const BitmaskParams& params) {
  for (int64_t first_row = 0; first_row < params.in.row_count;) {
    const dim3 blocks(params.in.sizes.slices, GridY(params.in.row_count - first_row));
    Launch(MaskSlice, {blocks, kMaskThreads}, stream, params, first_row);
    first_row += blocks.y;
  }
}

void LaunchOnCuda(Stream stream, const AdvanceParams& params) {
  Launch(AdvanceRows, {GridX(params.in.row_count), kWarpSize}, stream, params);
}

}  // namespace jaxkern::guide
