#include "ops/guide/cuda/runs.cuh"
#include "ops/guide/cuda/search.cuh"

namespace jaxkern::guide {
namespace {

// One row may have a thousand times as many tokens to walk as the next. To balance that load, a
// mask takes two kernels. PlanMasks writes the precomputed bits and lists each row's runs of tokens
// to walk. WalkRuns then spreads the runs of all rows over the device. For a row or two, the second
// launch would cost more than the list saves, so MaskTokens does it all.
//
// Operands are read by non-coherent loads, which the compiler may move above GridDependencyWait. So
// only WalkRuns is a programmatic dependent launch. Its operands were complete before PlanMasks
// began, and it reads what PlanMasks wrote by ordinary loads.
constexpr uint32_t kMaxRowsByToken = 2;
constexpr uint32_t kThreads = 256, kWarps = kThreads / kWarpSize;  // of MaskTokens and WalkRuns
constexpr uint32_t kBlocksPerSm = 5;

// Caps the blocks wanted on one SM. Turing's holds 1,024 threads, and later ones at least 1,536.
constexpr uint32_t BlocksThatFit(uint32_t wanted, uint32_t threads) {
#if __CUDA_ARCH__ == 750
  return std::min(wanted, 1024 / threads);
#else
  return std::min(wanted, 1536 / threads);
#endif
}

// Only vmap gives rows different guides. A kernel for one guide leaves the addresses of its arrays
// in the parameters, which saves a dozen registers.
template <bool kManyGuides>
__device__ Matcher MatcherOf(Operands in, int64_t row, Frame* scratch) {
  if constexpr (!kManyGuides) {
    in.tables.entry_size = in.masks.entry_size = in.offsets.entry_size = 0;
    in.text.entry_size = in.buckets.entry_size = in.entries.entry_size = 0;
  }
  return Matcher(in, row, scratch);
}

bool HasManyGuides(const Operands& in) {
  return in.tables.entry_size || in.masks.entry_size || in.offsets.entry_size ||
         in.text.entry_size || in.buckets.entry_size || in.entries.entry_size;
}

__device__ uint32_t* MaskOf(const BitmaskParams& params, int64_t row) {
  return params.bitmask + row * params.in.sizes.mask_words;
}

__device__ void Allow(uint32_t* mask, uint32_t token) {
  atomicOr(mask + token / kTokensPerWord, 1u << token % kTokensPerWord);
}

__device__ void Refuse(uint32_t* mask, uint32_t token) {
  atomicAnd(mask + token / kTokensPerWord, ~(1u << token % kTokensPerWord));
}

// Adds the special tokens that lie in `words` of the mask, which this block has written.
__device__ void AllowSpecialTokens(const Matcher& matcher, uint32_t* mask, Span words) {
  if (matcher.SpecialCount() == 0) [[likely]]
    return;
  __syncthreads();
#pragma unroll 1
  for (uint32_t index = threadIdx.x; index < matcher.SpecialCount(); index += blockDim.x) {
    const uint32_t token = matcher.Special(index), word = token / kTokensPerWord;
    if (words.begin <= word && word < words.end && matcher.AllowsSpecial(index)) Allow(mask, token);
  }
}

// For a row that OwesTokens: takes the stop tokens out of `words`, unless nothing else is allowed.
__device__ void HoldStopTokens(const BitmaskParams& params, int64_t row, Span words,
                               Frame* scratch) {
  if (!AllowsSomeToken(params.in, row, scratch)) return;
  const uint32_t* stops = params.in.masks.For(row) + kStopMask * params.in.sizes.mask_words;
#pragma unroll 1
  for (uint32_t word = words.begin + threadIdx.x; word < words.end; word += blockDim.x) {
    if (stops[word] != 0) atomicAnd(MaskOf(params, row) + word, ~stops[word]);
  }
}

// A thread for each token, and so a warp for each word of the mask. It serves one guide.
__global__ void __launch_bounds__(kThreads, BlocksThatFit(kBlocksPerSm, kThreads))
    MaskTokens(const __grid_constant__ BitmaskParams params) {
  Frame scratch[kMaxDepth];
  const TokenSizes& sizes = params.in.sizes;
  const int64_t row = blockIdx.y;
  const uint32_t token = blockIdx.x * kThreads + threadIdx.x;
  const uint32_t word = Min(token / kTokensPerWord, sizes.mask_words - 1);
  const Matcher matcher = MatcherOf<false>(params.in, row, scratch);
  const uint32_t stops = matcher.StopWord(word);
  const bool is_allowed = token < sizes.tokens && matcher.Allows(token, matcher.JudgePlain());
  const uint32_t others = __ballot_sync(kFullWarp, is_allowed);
  uint32_t* mask = MaskOf(params, row);
  if (Lane() == 0 && token < sizes.tokens) mask[word] = others | stops;
  const Span words{blockIdx.x * kWarps, Min((blockIdx.x + 1) * kWarps, sizes.mask_words)};
  AllowSpecialTokens(matcher, mask, words);
  if (matcher.OwesTokens() && __syncthreads_or(stops != 0))
    HoldStopTokens(params, row, words, scratch);
}

// All of a row's mask but the tokens that must be walked.
__device__ void WritePrecomputedWords(const BitmaskParams& params, int64_t row,
                                      const Matcher& matcher, Plain plain, Frame* scratch) {
  constexpr uint32_t kAtOnce = 10;  // one turn then covers 163,840 tokens
  const uint32_t width = params.in.sizes.mask_words;
  uint32_t* mask = MaskOf(params, row);
#pragma unroll 1
  for (uint32_t first = threadIdx.x; first < width; first += kAtOnce * kListThreads) {
    uint32_t words[kAtOnce];
#pragma unroll
    for (uint32_t i = 0; i < kAtOnce; ++i) {
      words[i] = matcher.PrecomputedWord(Min(first + i * kListThreads, width - 1), plain);
    }
#pragma unroll
    for (uint32_t i = 0; i < kAtOnce; ++i) {
      words[i] |= matcher.StopWord(Min(first + i * kListThreads, width - 1));
    }
#pragma unroll
    for (uint32_t i = 0; i < kAtOnce; ++i) {
      if (first + i * kListThreads < width) mask[first + i * kListThreads] = words[i];
    }
  }
  AllowSpecialTokens(matcher, mask, {0, width});
  if (matcher.OwesTokens()) HoldStopTokens(params, row, {0, width}, scratch);
}

// Each row has two blocks: one lists its runs, and the other writes its mask.
template <bool kManyGuides>
__global__ void __launch_bounds__(kListThreads, BlocksThatFit(2, kListThreads))
    PlanMasks(const __grid_constant__ BitmaskParams params) {
  Frame scratch[kMaxDepth];
  LaunchDependents();
  const int64_t row = blockIdx.x;
  const Matcher matcher = MatcherOf<kManyGuides>(params.in, row, scratch);
  const Plain plain = matcher.JudgePlain();
  if (blockIdx.y == 0) {
    const uint32_t count =
        ListRuns(matcher, plain, params.runs + row * params.max_runs, params.max_runs);
    if (threadIdx.x == 0) params.run_counts[row] = count;
  } else {
    WritePrecomputedWords(params, row, matcher, plain, scratch);
  }
}

// Blocks with the same blockIdx.x share the runs of kThreads rows. A warp takes a run at a time,
// and a block's warps take neighbouring runs, which mostly read the same table from L1.
template <bool kManyGuides>
__global__ void __launch_bounds__(kThreads, BlocksThatFit(kBlocksPerSm, kThreads))
    WalkRuns(const __grid_constant__ BitmaskParams params) {
  struct alignas(8) Task {
    uint32_t row;  // from `first_row`
    Run run;
  };
  __shared__ Task tasks[kWarps][kWarpSize];
  __shared__ uint32_t runs_before[kThreads];
  Frame scratch[kMaxDepth];

  const int64_t first_row = int64_t{blockIdx.x} * kThreads;
  const bool has_row = first_row + threadIdx.x < params.in.row_count;
  GridDependencyWait();
  const auto [before, total] =
      BlockReducer().Scan(has_row ? params.run_counts[first_row + threadIdx.x] : 0);
  runs_before[threadIdx.x] = before;
  __syncthreads();

  const uint32_t stride = gridDim.y * kWarps;
#pragma unroll 1
  for (uint32_t first = blockIdx.y * kWarps + Warp(); first < total; first += kWarpSize * stride) {
    // Each lane looks up one of the warp's next runs, so that the warp waits once for them all.
    const uint32_t item = first + Lane() * stride;
    if (item < total) {
      const uint32_t row = IndexOfItem(runs_before, item);
      const Run* runs = params.runs + (first_row + row) * params.max_runs;
      tasks[Warp()][Lane()] = {row, runs[item - runs_before[row]]};
    }
    const uint32_t count = __popc(__ballot_sync(kFullWarp, item < total));
    __syncwarp();
#pragma unroll 1
    for (uint32_t index = 0; index < count; ++index) {
      const Task task = tasks[Warp()][index];
      const int64_t row = first_row + task.row;
      const Matcher matcher = MatcherOf<kManyGuides>(params.in, row, scratch);
      if (Lane() <= task.run.last_lane) {
        const TokenEntry entry = matcher.tokens().Entry(task.run.first_entry + Lane());
        if (matcher.Allows(entry)) {
          Allow(MaskOf(params, row), entry.token);
        } else if (task.run.clears) {
          Refuse(MaskOf(params, row), entry.token);
        }
      }
      __syncwarp();
    }
  }
}

// A warp copies a row, unless it is updated in place, and then its first lane walks the token.
template <bool kManyGuides>
__global__ void __launch_bounds__(kWarpSize, 1)
    AdvanceRows(const __grid_constant__ AdvanceParams params) {
  __shared__ Frame scratch[kMaxDepth];
  const int64_t row = blockIdx.x;
  const uint32_t id = params.tokens[row];
  const Matcher matcher = MatcherOf<kManyGuides>(params.in, row, scratch);
  const Token token = matcher.tokens().Lookup(id);
  if (params.advanced != params.in.rows) {
    const auto* from = reinterpret_cast<const uint4*>(params.in.rows + row);
    auto* to = reinterpret_cast<uint4*>(params.advanced + row);
    constexpr uint32_t kPacks = sizeof(Row) / sizeof(uint4);
    static_assert(kWarpSize <= kPacks && kPacks <= 2 * kWarpSize);
    const uint32_t second = Min(threadIdx.x + kWarpSize, kPacks - 1);
    const uint4 packs[] = {from[threadIdx.x], from[second]};
    to[threadIdx.x] = packs[0];
    to[second] = packs[1];
  }
  Frame own_scratch[kMaxDepth];
  const bool is_held =
      token.is_stop && matcher.OwesTokens() && AllowsSomeToken(params.in, row, own_scratch);
  __syncwarp();
  if (threadIdx.x == 0) matcher.Advance(token, is_held, params.advanced[row]);
}

unsigned RowBlocks(const Operands& in) {
  if (in.row_count > INT32_MAX) throw std::invalid_argument("a guide takes under 2^31 rows");
  return in.row_count;
}

}  // namespace

void LaunchOnCuda(Stream stream, const BitmaskParams& params) {
  const unsigned rows = RowBlocks(params.in);
  const bool has_many_guides = HasManyGuides(params.in);
  if (rows <= kMaxRowsByToken && !has_many_guides) {
    const dim3 blocks(CeilDiv(params.in.sizes.tokens, kThreads), rows);
    return Launch(MaskTokens, {.blocks = blocks, .threads = kThreads}, stream, params);
  }
  Launch(has_many_guides ? PlanMasks<true> : PlanMasks<false>,
         {.blocks = dim3(rows, 2), .threads = kListThreads}, stream, params);
  const dim3 walk(CeilDiv(rows, kThreads), std::min(rows, kBlocksPerSm) * MultiprocessorCount());
  Launch(has_many_guides ? WalkRuns<true> : WalkRuns<false>,
         {.blocks = walk, .threads = kThreads, .dependent_launch = true}, stream, params);
}

void LaunchOnCuda(Stream stream, const AdvanceParams& params) {
  Launch(HasManyGuides(params.in) ? AdvanceRows<true> : AdvanceRows<false>,
         {.blocks = RowBlocks(params.in), .threads = kWarpSize}, stream, params);
}

}  // namespace jaxkern::guide
