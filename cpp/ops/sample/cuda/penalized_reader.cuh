// Reads a row as RowReader does, and applies its bias and penalties. Those touch a few tokens at
// arbitrary places, and registers cannot be indexed, so a warp edits its segment in shared memory.
// All else that it needs is there too, so a segment still takes one trip to global memory.
#pragma once

#include "ops/sample/cuda/segment.cuh"

namespace jaxkern {

// A row's biases, in shared memory. Each has a tag of a byte, which says roughly what segment it is
// in. A lane looks after 16 of them, so one load tells a warp which few may concern its segment.
class BiasList {
 public:
  struct alignas(8) Bias {
    int32_t token;
    float value;
  };

  // Each thread loads one.
  __device__ __forceinline__ static Bias LoadOwn(const Penalties& all, int64_t row) {
    static_assert(kMaxBiases == kSampleThreads);
    if (static_cast<int>(threadIdx.x) >= all.biases) return {-1, 0};
    return {all.bias_ids.For(row, all.biases)[threadIdx.x],
            all.bias_values.For(row, all.biases)[threadIdx.x]};
  }

  // A barrier must follow.
  __device__ __forceinline__ void Put(Bias own) {
    biases_[threadIdx.x] = own;
    tags_[Lane()][Warp()] =
        own.token < 0 ? kUnused : TagOf(static_cast<uint32_t>(own.token) / kSegmentSize);
  }

  // A bit for each of this lane's biases that may be in the segment, for AddTo.
  __device__ __forceinline__ uint32_t Find(int segment) const {
    const auto words = *reinterpret_cast<const Pack<uint32_t, 4>*>(tags_[Lane()]);
    uint32_t found = 0;
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      // This sets the top bit of each byte that is zero, and of a few others.
      const uint32_t differences = words[word] ^ TagOf(segment) * 0x01010101u;
      found |= ((differences - 0x01010101u) & ~differences & 0x80808080u) >> (7 - word);
    }
    return found;
  }

  // Of the lanes that hold the same id, the lowest goes first, so the order of a sum is fixed.
  __device__ __forceinline__ void AddTo(float* logits, int segment, uint32_t found) const {
    while (const uint32_t busy = __ballot_sync(kFullWarp, found)) {
      if (found) {
        const uint32_t bit = LowestBit(found);
        const Bias bias = biases_[(bit % 8 * 4 + bit / 8) * kWarpSize + Lane()];
        if (!(busy & (busy - 1)) || LowestBit(__match_any_sync(busy, bias.token)) == Lane()) {
          const uint32_t offset = static_cast<uint32_t>(bias.token) - segment * kSegmentSize;
          if (offset < kSegmentSize) logits[offset] = AddBias(logits[offset], bias.value);
          found &= found - 1;
        }
      }
      __syncwarp();
    }
  }

 private:
  static constexpr uint32_t kUnused = 255;
  __device__ static uint32_t TagOf(uint32_t segment) { return segment % kUnused; }

  alignas(16) uint8_t tags_[kWarpSize][kMaxBiases / kWarpSize];
  Bias biases_[kMaxBiases];
};

struct alignas(16) PenaltyStorage {
  BiasList biases;
  RowPenalties penalties;
  bool is_valid[kSampleWarps];

  __device__ static PenaltyStorage& OfBlock() {
    __shared__ PenaltyStorage storage;
    return storage;
  }
};

template <typename T>
class PenalizedReader {
 public:
  static constexpr int kSharedBytesPerWarp = sizeof(float[kSegmentSize]);
  static constexpr int kWarps = kSampleWarps;
  static constexpr int kMaxRegisters = RowReader<T>::kMaxRegisters;
  static constexpr bool kSpillsInClusters = sizeof(T) == 4;
  static constexpr int kMaxTokens = kMaxPenalizedVocabulary;

  // All threads of the block must make one. `params` is SampleParams or PenalizeParams.
  __device__ __forceinline__ PenalizedReader(const auto& params, int64_t row)
      : PenalizedReader(params, row, [](const PenalizedReader&) {}) {}

  // All threads of the block must call it. The logits are loaded together with the row's settings.
  __device__ __forceinline__ static LaneLogits OnlySegment(const auto& params, int64_t row,
                                                           int segment) {
    uint32_t marks;
    const PenalizedReader reader(params, row,
                                 [&](const PenalizedReader& self) { marks = self.Stage(segment); });
    return reader.Edit(segment, marks);
  }

  // All lanes must call it, for different tokens of one segment of a row whose settings are valid.
  // The count is loaded before the mark tells whether it is needed, which saves a trip.
  __device__ float Logit(int token) const {
    const PenaltyStorage& storage = PenaltyStorage::OfBlock();
    const RowPenalties penalties = storage.penalties;
    const bool exists = token < vocabulary_;
    const uint32_t marks = exists ? all_.MarkWord(row_, token / kMarksPerWord) : 0;
    const bool has_count = exists && penalties.counts && penalties.frequency != 0;
    const int32_t count = has_count ? penalties.counts[token] : 1;
    const int segment = token / kSegmentSize;
    const uint32_t found = storage.biases.Find(segment);
    float& staged = Staged()[token % kSegmentSize];
    __syncwarp();  // Edit reads what other lanes stage here
    staged = reader_.Logit(token);
    __syncwarp();
    storage.biases.AddTo(Staged(), segment, found);
    const Mark mark = static_cast<Mark>(marks >> token % kMarksPerWord * kMarkBits & 3);
    if (mark == Mark::kUnseen) return staged;
    return penalties.Penalize(staged, mark, penalties.NeedsCount(mark) ? count : 1);
  }

  __device__ __forceinline__ LaneLogits Segment(int segment) const {
    return Edit(segment, Stage(segment));
  }

 private:
  static_assert(kSegmentSize == kWarpSize * kMarksPerWord, "a lane takes one word of marks");

  // Calls meanwhile(*this) while the row's settings are on their way to shared memory.
  __device__ __forceinline__ PenalizedReader(const auto& params, int64_t row, const auto& meanwhile)
      : reader_(params, row), all_(params.penalties), row_(row), vocabulary_(params.vocabulary) {
    // The last warp has the fewest biases. Its lanes take a penalty each, to hold one register.
    const bool loads_penalties = Warp() == kSampleWarps - 1;
    float penalty = 0;
    if (loads_penalties) {
      const auto& own = Lane() == 0   ? all_.repetition
                        : Lane() == 1 ? all_.frequency
                                      : all_.presence;
      penalty = own.At(row, Lane() == 0 ? 1 : 0);
    }
    const auto bias = BiasList::LoadOwn(all_, row);
    meanwhile(*this);

    PenaltyStorage& storage = PenaltyStorage::OfBlock();
    storage.biases.Put(bias);
    bool is_valid = IsValidBiasId(bias.token, vocabulary_);
    if (loads_penalties) {
      const auto of_lane = [&](int lane) { return __shfl_sync(kFullWarp, penalty, lane); };
      const auto penalties = all_.Row(row, vocabulary_, of_lane(0), of_lane(1), of_lane(2));
      if (Lane() == 0) storage.penalties = penalties;
      is_valid &= penalties.IsValid();
    }
    is_valid = __syncthreads_and(is_valid);
    if (Lane() == 0) storage.is_valid[Warp()] = is_valid;  // for this thread alone to read
  }

  __device__ static float* Staged() {
    extern __shared__ __align__(16) char shared[];
    return reinterpret_cast<float*>(shared) + Warp() * kSegmentSize;
  }

  __device__ static Pack<float, 4>& StagedPack(int pack) {
    return *reinterpret_cast<Pack<float, 4>*>(Staged() + LaneLogits::Offset(pack));
  }

  // Puts a segment's masked logits in shared memory, and gives this lane's word of its marks.
  __device__ __forceinline__ uint32_t Stage(int segment) const {
    uint32_t marks = all_.MarkWord(row_, segment * kWarpSize + Lane());
    const LaneLogits logits = reader_.Segment(segment);
#pragma unroll
    for (int pack = 0; pack < kLanePacks; ++pack) StagedPack(pack) = logits.packs[pack];
    asm volatile("" : "+r"(marks));  // or the compiler would wait for them before it loads logits
    return marks;
  }

  __device__ __forceinline__ LaneLogits Edit(int segment, uint32_t marks) const {
    const PenaltyStorage& storage = PenaltyStorage::OfBlock();
    const int first = segment * kSegmentSize + Lane() * kMarksPerWord;
    const uint32_t found = storage.biases.Find(segment);
    const RowPenalties penalties = storage.penalties;
    marks = MarksWithin(marks, vocabulary_ - first);
    __syncwarp();
    storage.biases.AddTo(Staged(), segment, found);
    penalties.Apply(marks, first, Staged() + Lane() * kMarksPerWord);
    if (first == 0 && !storage.is_valid[Warp()]) Staged()[0] = NAN;
    __syncwarp();
    LaneLogits logits;
#pragma unroll
    for (int pack = 0; pack < kLanePacks; ++pack) logits.packs[pack] = StagedPack(pack);
    return logits;
  }

  const RowReader<T> reader_;
  const Penalties& all_;
  const int64_t row_;
  const int vocabulary_;
};

}  // namespace jaxkern
