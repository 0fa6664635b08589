#include <bit>

#include "cuda/pack.cuh"
#include "cuda/reduce.cuh"
#include "ops/splice/splice.h"

namespace jaxkern {
namespace {

constexpr int kCopyThreads = 256;
constexpr int kWordsInFlight = 2;
constexpr int kListThreads = 1024;
constexpr int kMaxSpans = 64;

// The true flags among `size`, shared out over the block's threads.
__device__ int CountFlags(const uint8_t* flags, int64_t size) {
  const int64_t head = min(size, static_cast<int64_t>(-reinterpret_cast<uintptr_t>(flags) % 16));
  const int64_t packs = (size - head) / 16, tail = head + packs * 16 + threadIdx.x;
  int count = (threadIdx.x < head && flags[threadIdx.x]) + (tail < size && flags[tail]);
#pragma unroll 4
  for (int64_t pack = threadIdx.x; pack < packs; pack += kListThreads) {
    const auto words = LoadPack<4>(reinterpret_cast<const uint32_t*>(flags + head) + pack * 4);
#pragma unroll
    for (int i = 0; i < 4; ++i) count += __popc(__vsetne4(words[i], 0));
  }
  return count;
}

// Lists each sequence's true positions. A block takes one span of tokens, and counts the spans
// before it again for itself: a mask is so small that this is quicker than a second launch.
__global__ void __launch_bounds__(kListThreads) ListPositions(MergeParams params, int64_t span) {
  BlockReducer block;
  const int64_t tokens = params.copy.tokens;
  const int64_t begin = blockIdx.x * span, end = min(begin + span, tokens);
  for (int64_t sequence = blockIdx.y; sequence < params.copy.sequences; sequence += gridDim.y) {
    const uint8_t* mask = params.mask + sequence * tokens;
    int32_t* positions = params.Positions(sequence);
    int count = block.Sum(CountFlags(mask, begin));
    for (int64_t first = begin; first < end; first += kListThreads) {
      const int64_t token = first + threadIdx.x;
      const int flag = token < end && mask[token];
      const Prefix<int> found = block.Scan(flag);
      if (flag) positions[1 + count + found.before] = token;
      count += found.total;
    }
    if (end == tokens && threadIdx.x == 0) positions[0] = count;
  }
}

// A block is blockDim.x threads along a row by blockDim.y rows.
template <typename Params, int kBytes>
__global__ void __launch_bounds__(kCopyThreads)
    CopyRows(Params params, Pack<uint64_t, 2> fill_bytes) {
  using Word = MachineWord<kBytes>;
  const RowCopy& copy = params.copy;
  const int64_t words = copy.row_bytes / kBytes;
  Word fill;
  memcpy(&fill, &fill_bytes, kBytes);

  for (int64_t sequence = blockIdx.y; sequence < copy.sequences; sequence += gridDim.y) {
    const RowRun run = params.Run(sequence);
    for (int64_t k = int64_t{blockIdx.x} * blockDim.y + threadIdx.y; k < run.count;
         k += int64_t{gridDim.x} * blockDim.y) {
      const Word* source =
          reinterpret_cast<const Word*>(copy.Source(sequence, run.first_index + k));
      Word* target = reinterpret_cast<Word*>(copy.Target(sequence, params.Token(sequence, k)));
#pragma unroll 1
      for (int64_t first = threadIdx.x; first < words; first += kWordsInFlight * blockDim.x) {
        Word loaded[kWordsInFlight];
#pragma unroll
        for (int i = 0; i < kWordsInFlight; ++i) {
          const int64_t at = first + i * blockDim.x;
          loaded[i] = source && at < words ? source[at] : fill;
        }
#pragma unroll
        for (int i = 0; i < kWordsInFlight; ++i) {
          const int64_t at = first + i * blockDim.x;
          if (at < words) StoreWord(target + at, loaded[i]);
        }
      }
    }
  }
}

// The grid covers `expected_rows` a sequence, and the kernel's loop covers any more.
template <typename Params>
void LaunchCopy(Stream stream, const Params& params, int64_t expected_rows, uint64_t fill) {
  const RowCopy& copy = params.copy;
  if (copy.result != copy.hidden) {
    JAXKERN_CHECK(cudaMemcpyAsync(copy.result, copy.hidden, copy.HiddenBytes(),
                                  cudaMemcpyDeviceToDevice, stream));
  }
  constexpr int kNarrowest = std::is_same_v<Params, MergeParams> ? 2 : 1;  // merges take floats
  int bytes = 16;
  while (copy.row_bytes % bytes != 0 || !Aligned(bytes, copy.result, copy.embeddings.data))
    bytes /= 2;
  const auto kernel = bytes == 16  ? CopyRows<Params, 16>
                      : bytes == 8 ? CopyRows<Params, 8>
                      : bytes == 4 ? CopyRows<Params, 4>
                      : bytes == 2 ? CopyRows<Params, 2>
                                   : CopyRows<Params, kNarrowest>;
  const unsigned lanes = std::bit_ceil<unsigned>(
      std::min<int64_t>(CeilDiv(copy.row_bytes / bytes, kWordsInFlight), kCopyThreads));
  const dim3 threads(lanes, kCopyThreads / lanes);
  const int64_t rows = std::min(copy.tokens, expected_rows);
  const dim3 blocks(GridX(CeilDiv(rows, threads.y)), GridY(copy.sequences));
  Launch(kernel, {blocks, threads}, stream, params, Pack<uint64_t, 2>{fill, fill});
}

}  // namespace

void LaunchOnCuda(Stream stream, const SpliceParams& params) {
  LaunchCopy(stream, params, params.copy.embedding_rows, 0);
}

void LaunchOnCuda(Stream stream, const MergeParams& params) {
  const int64_t tokens = params.copy.tokens;
  const int64_t span = CeilDiv(tokens, kMaxSpans * kListThreads) * kListThreads;
  const dim3 blocks(GridX(CeilDiv(tokens, span)), GridY(params.copy.sequences));
  Launch(ListPositions, {blocks, kListThreads}, stream, params, span);
  // Sequences that share their embeddings usually take a part each, though one may take all.
  const RowCopy& copy = params.copy;
  const int64_t sharers = std::min<int64_t>(copy.embeddings.elements_per_entry, 8);
  LaunchCopy(stream, params, CeilDiv(copy.embedding_rows, sharers), params.nan_bytes);
}

}  // namespace jaxkern
