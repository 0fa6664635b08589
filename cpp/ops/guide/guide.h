// The parameters of the guide's two kernels: a token bitmask for each row, and a step by one token.
#pragma once

#include "ffi/backend.h"
#include "ops/guide/row.h"
#include "ops/guide/token_index.h"

namespace jaxkern::guide {

struct Operands {
  const Row* rows;
  int64_t row_count;
  Shared<uint32_t> tables;  // [slots, table_words]
  uint32_t slots;
  uint32_t table_words;
  Shared<uint32_t> masks;
  Shared<uint32_t> offsets;
  Shared<uint8_t> text;
  Shared<uint32_t> buckets;
  Shared<TokenEntry> entries;
  TokenSizes sizes;
};

// A run is up to this many consecutive entries of a bucket, which one warp walks together.
constexpr uint32_t kRunTokens = 32;

struct Run {
  uint32_t last_lane : 5;
  uint32_t clears : 1;        // whether the mask may already hold a token that the walk refuses
  uint32_t first_entry : 26;  // a vocabulary has up to 2^24 tokens, and lists some twice
};
static_assert(sizeof(Run) == sizeof(uint32_t));

struct BitmaskParams {
  Operands in;
  uint32_t* bitmask;  // [rows, mask_words]
  // Scratch memory, for the GPU's lists of runs of tokens to walk.
  uint32_t* run_counts;  // [rows]
  Run* runs;             // [rows, max_runs]
  uint32_t max_runs;
};

struct AdvanceParams {
  Operands in;
  const uint32_t* tokens;
  Row* advanced;  // may be `in.rows`
};

void RunOnCpu(const Workers& workers, const BitmaskParams& params);
void RunOnCpu(const Workers& workers, const AdvanceParams& params);
void LaunchOnCuda(Stream stream, const BitmaskParams& params);
void LaunchOnCuda(Stream stream, const AdvanceParams& params);

}  // namespace jaxkern::guide
