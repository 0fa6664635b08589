// A block's work on one tile, as plan.h describes it. `Direction` is one of directions.h.
#pragma once

#include <array>

#include "cuda/staging.cuh"
#include "ffi/exp.h"
#include "ops/group_norm/cuda/merge.cuh"
#include "ops/group_norm/cuda/plan.h"
#include "ops/group_norm/directions.h"

namespace jaxkern::group_norm {

// The device's Exp takes positive powers too.
__device__ __forceinline__ float Sigmoid(float z) { return QuickReciprocal(1 + Exp<true>(-z)); }
__device__ __forceinline__ double Sigmoid(double z) { return 1 / (1 + exp(-z)); }

// How much of a tile stays in shared memory from Reduce to Map. The rest passes through a ring.
enum class Keeps { kNothing, kWhatFits, kAll };

// Each channel of the slab has an owner among the first threads, which loads its parameters and
// gets its total. Arrays in shared memory are indexed by owner, in an order that spares the other
// threads bank conflicts.
template <typename Direction, typename T, int N, Keeps kKeeps>
class Tile {
 public:
  using A = typename Direction::Value;
  using Partial = typename Direction::Partial;
  using Summary = typename Direction::Summary;

  // `slab` counts through all samples. The first loads start here.
  __device__ Tile(const Direction& direction, const Plan& plan, unsigned slab, int part,
                  char* shared)
      : direction_(direction),
        plan_(plan),
        kept_(kKeeps == Keeps::kWhatFits ? max(plan.staged_steps - kDepth, 0) : 0),
        x_(&shared, plan.staged_steps, threadIdx.x, plan.threads),
        dy_(&shared, Direction::kIsBackward ? plan.staged_steps : 0, threadIdx.x, plan.threads),
        summaries_(reinterpret_cast<Summary*>(shared)),
        coefficients_(reinterpret_cast<Coefficients<A>*>(summaries_ + plan.channels)),
        rows_(reinterpret_cast<Partial*>(coefficients_ + plan.channels)) {
    const GroupNormShape& shape = direction.shape;
    sample_ = slab / unsigned(plan.slabs);
    first_channel_ = (slab - sample_ * plan.slabs) * plan.channels;
    channels_ = min(shape.channels - first_channel_, int64_t{plan.channels});

    const unsigned thread = threadIdx.x;
    lanes_ = shape.channels_last ? plan.channels / N : 0;
    const unsigned divisor = shape.channels_last ? lanes_ : plan.lines;
    const int slow = thread / divisor, fast = thread % divisor;
    column_ = shape.channels_last ? fast : slow;
    line_ = shape.channels_last ? slow : fast;
    owned_ = !shape.channels_last ? thread : line_ < N ? column_ * N + line_ : plan.channels;

    // These go first, or they would queue behind the tile's loads.
    if (IsOwner()) {
      group_ = unsigned(first_channel_ + owned_) / unsigned(shape.group_channels);
      stored_ = direction.LoadChannel(sample_, first_channel_ + owned_, group_);
    }

    const int channel = shape.channels_last ? column_ * N : column_;
    const int64_t at = int64_t{part} * plan.steps * plan.lines + line_;
    const int left = max(min(plan.length - at, int64_t{plan.steps * plan.lines}), int64_t{0});
    steps_ = line_ < plan.lines && channel < channels_ ? CeilDiv<unsigned>(left, plan.lines) : 0;
    if (shape.channels_last) {
      start_ = (sample_ * shape.positions + at) * shape.channels + first_channel_ + channel;
    } else {
      start_ = (sample_ * shape.channels + first_channel_ + channel) * shape.positions + at * N;
    }
    next_byte_ = start_ * sizeof(T);
#pragma unroll
    for (int step = 0; step < kDepth; ++step) Fetch(step);
  }

  __device__ int channels() const { return channels_; }
  __device__ bool IsOwner() const { return owned_ < channels_; }
  __device__ int owned() const { return owned_; }  // within the slab

  // The owned channel in [samples, channels].
  __device__ int64_t ChannelIndex() const {
    return sample_ * direction_.shape.channels + first_channel_ + owned_;
  }

  // Its group in [samples, groups]. A thread that owns none gets the sample's first.
  __device__ int64_t OwnedGroupIndex() const { return sample_ * direction_.shape.groups + group_; }

  // The slab's first group in [samples, groups], if it holds whole groups.
  __device__ int64_t FirstGroupIndex() const {
    const GroupNormShape& shape = direction_.shape;
    return sample_ * shape.groups + unsigned(first_channel_) / unsigned(shape.group_channels);
  }

  // The slab's first channel of the owned one's group, if the slab holds whole groups.
  __device__ int OwnedGroupBegin() const {
    return IsOwner() ? group_ * int(direction_.shape.group_channels) - int(first_channel_) : 0;
  }

  __device__ Channel<A> OwnedChannel() const { return stored_.Widened(direction_); }

  // Shared memory for the kernel: a summary for each channel, and any further rows of partials.
  __device__ Summary* summaries() const { return summaries_; }
  __device__ Partial* spare_rows() const { return rows_ + plan_.rows * plan_.channels; }

  // Gives each owner its channel's total over the tile.
  __device__ Partial Reduce() {
    std::array<Partial, N> partials{};
    if constexpr (Direction::kIsBackward) {
      const auto channels = Distribute(Direction::CoefficientsOf(OwnedChannel()));
      ForEachStep<true>([&](auto silu, int, const Values& x, const Values& dy) {
#pragma unroll
        for (int i = 0; i < N; ++i) {
          const A dz = channels[i].template Dz<silu>(x[i], dy[i], Sigmoid(channels[i].Z(x[i])));
          partials[i].plain += dz;
          partials[i].projected += dz * (x[i] - channels[i].mean);
        }
      });
    } else {
      // Welford's method.
      ForEachStep<true, false>([&](auto, int step, const Values& x, const Values&) {
        const A share = QuickReciprocal(A(step + 1));
#pragma unroll
        for (int i = 0; i < N; ++i) {
          const A gap = x[i] - partials[i].mean;
          partials[i].mean += gap * share;
          partials[i].squares += gap * (x[i] - partials[i].mean);
        }
      });
#pragma unroll
      for (int i = 0; i < N; ++i) partials[i].count = steps_;
    }
    return MergeInBlock(partials);
  }

  // Stores the tile's results, given each owner's coefficients.
  __device__ void Map(const Coefficients<A>& owned) {
    const auto channels = Distribute(owned);
    char* to = static_cast<char*>(direction_.results()) + start_ * sizeof(T);
    const auto store = [&](auto silu, int, const Values& x, const Values& dy) {
      Values results;
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const A sigmoid = Sigmoid(channels[i].Z(x[i]));
        results[i] = Direction::template Result<silu>(channels[i], x[i], dy[i], sigmoid);
      }
      if constexpr (kKeeps == Keeps::kWhatFits) {
        // Evicted first, so that the results do not displace the steps that are to be read again.
        __stcs(reinterpret_cast<uint4*>(to), BitCast<uint4>(Narrow<T>(results)));
        to -= plan_.step_bytes;
      } else {
        StorePack(reinterpret_cast<T*>(to), Narrow<T>(results));
        to += plan_.step_bytes;
      }
    };
    if constexpr (kKeeps == Keeps::kWhatFits) {
      to += (steps_ - 1) * plan_.step_bytes;
      ForEachStepBackwards(store);
    } else {
      ForEachStep<kKeeps == Keeps::kNothing>(store);
    }
  }

  // Brings to L2 the first steps of this block's tile in a later slab.
  __device__ void Prefetch(unsigned slab) const {
    const GroupNormShape& shape = direction_.shape;
    const int64_t sample = slab / unsigned(plan_.slabs);
    const int64_t first_channel = (slab - sample * plan_.slabs) * plan_.channels;
    if (first_channel + (shape.channels_last ? column_ * N : column_) >= shape.channels) return;
    const int64_t start =
        start_ + (sample - sample_) * shape.channels * shape.positions +
        (first_channel - first_channel_) * (shape.channels_last ? 1 : shape.positions);
    int64_t byte = start * sizeof(T);
#pragma unroll 1
    for (int step = 0; step < min(kDepth, steps_); ++step, byte += plan_.step_bytes) {
      PrefetchToL2(At(direction_.x, byte));
      if constexpr (Direction::kIsBackward) PrefetchToL2(At(direction_.dy, byte));
    }
  }

 private:
  using Values = Pack<A, N>;
  // How many steps are loading at once.
  static constexpr int kDepth =
      kPacksInFlight / (Direction::kIsBackward && kKeeps != Keeps::kAll ? 2 : 1);

  __device__ static const T* At(const void* array, int64_t byte) {
    return reinterpret_cast<const T*>(static_cast<const char*>(array) + byte);
  }

  // The first `kept` steps have slots of their own, and the others share the ring's. As a member
  // that is not static, this makes nvcc 13.0 spill registers.
  __device__ static int Slot(int step, int kept) {
    if (kKeeps == Keeps::kAll || (kKeeps == Keeps::kWhatFits && step < kept)) return step;
    return kept + ((step - kept) & (kDepth - 1));
  }

  // A tile that keeps what fits leaves L2 to the steps that it will read again.
  __device__ void Copy(int step, int64_t byte, [[maybe_unused]] bool is_read_again) const {
    const auto copy = [&](const StagingBuffer<T, N>& buffer, const void* array) {
      if constexpr (kKeeps == Keeps::kWhatFits) {
        if (!is_read_again) return buffer.CopyAsyncEvictFirst(Slot(step, kept_), At(array, byte));
      }
      buffer.CopyAsync(Slot(step, kept_), At(array, byte));
    };
    copy(x_, direction_.x);
    if constexpr (Direction::kIsBackward) copy(dy_, direction_.dy);
  }

  // Steps are fetched in order.
  __device__ void Fetch(int step) {
    if (step < steps_) Copy(step, next_byte_, kept_ <= step && step + kDepth < steps_);
    next_byte_ += plan_.step_bytes;
    __pipeline_commit();
  }

  // Calls body(silu, step, x, dy), where `silu` is a constant.
  template <bool kFetches, bool kActivates = true, typename F>
  __device__ __forceinline__ void ForEachStep(const F& body) {
    VisitActivation(kActivates && direction_.silu, [&](auto silu) {
#pragma unroll 1
      for (int step = 0; step < steps_; ++step) {
        if constexpr (kFetches) __pipeline_wait_prior(kDepth - 1);
        const Values x = Widen(x_[Slot(step, kept_)]);
        body(silu, step, x, Direction::kIsBackward ? Widen(dy_[Slot(step, kept_)]) : x);
        if constexpr (kFetches) Fetch(step + kDepth);
      }
    });
  }

  // Calls body(silu, step, x, dy) after Reduce. The ring still holds the last steps, and those that
  // it lost most recently are the likeliest to be in L2.
  template <typename F>
  __device__ __forceinline__ void ForEachStepBackwards(const F& body) {
    VisitActivation(direction_.silu, [&](auto silu) {
      int64_t byte = start_ * sizeof(T) + steps_ * plan_.step_bytes;
#pragma unroll 1
      for (int step = steps_ - 1; step >= 0; --step) {
        byte -= plan_.step_bytes;
        __pipeline_wait_prior(kDepth - 1);
        const Values x = Widen(x_[Slot(step, kept_)]);
        body(silu, step, x, Direction::kIsBackward ? Widen(dy_[Slot(step, kept_)]) : x);
        if (step - kDepth >= kept_) Copy(step - kDepth, byte - kDepth * plan_.step_bytes, false);
        __pipeline_commit();
      }
    });
  }

  // From the owners to the threads, each of which gets those of its pack's elements.
  __device__ std::array<Coefficients<A>, N> Distribute(const Coefficients<A>& owned) const {
    if (threadIdx.x < plan_.channels) coefficients_[threadIdx.x] = owned;
    __syncthreads();
    std::array<Coefficients<A>, N> own;
    const int first = steps_ > 0 ? column_ : 0;
#pragma unroll
    for (int i = 0; i < N; ++i) own[i] = coefficients_[first + i * lanes_];
    return own;
  }

  __device__ Partial MergeInBlock(std::array<Partial, N>& partials) const {
    if (direction_.shape.channels_last) {
      MergeLanes(partials, lanes_, kWarpSize);
      if (Lane() < lanes_) {
        Partial* const row = rows_ + Warp() * plan_.channels;
#pragma unroll
        for (int i = 0; i < N; ++i) row[column_ + i * lanes_] = partials[i];
      }
    } else {
#pragma unroll
      for (int half = N / 2; half > 0; half /= 2) {
#pragma unroll
        for (int i = 0; i < half; ++i) partials[i] = partials[i].Merge(partials[i + half]);
      }
      const Partial total = MergeTeam(partials[0], min(plan_.lines, kWarpSize));
      if (line_ % kWarpSize == 0 && column_ < plan_.channels) {
        rows_[line_ / kWarpSize * plan_.channels + column_] = total;
      }
    }
    __syncthreads();
    return MergeEvery(rows_, threadIdx.x, plan_.channels,
                      IsOwner() ? plan_.rows * plan_.channels : 0);
  }

  const Direction& direction_;
  const Plan& plan_;
  const int kept_;  // steps, beside those in the ring
  const StagingBuffer<T, N> x_, dy_;
  Summary* const summaries_;
  Coefficients<A>* const coefficients_;
  Partial* const rows_;  // [plan.rows, plan.channels]
  int64_t sample_, first_channel_;
  int channels_;  // fewer than the plan's in a sample's last slab
  int lanes_;     // packs across the slab, or 0 with channels first
  int column_, line_, owned_;
  int group_ = 0;  // of the owned channel
  StoredChannel<A> stored_{};
  int steps_;
  int64_t start_;      // the thread's first element
  int64_t next_byte_;  // of the inputs, to fetch
};

template <typename Direction, typename T, int N>
Planner PlannerFor(const DeviceLimits& limits, const Direction& direction) {
  return {limits,
          direction.shape,
          {N, sizeof(T), Direction::kIsBackward ? 2 : 1, sizeof(typename Direction::Value),
           sizeof(typename Direction::Partial)}};
}

}  // namespace jaxkern::group_norm
