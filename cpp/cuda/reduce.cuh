// Reductions across warps: over a block, a row, a cluster or a tile's columns. Each works in a
// fixed order, so that results repeat bit for bit. Every thread must make the same calls.
#pragma once

#include <concepts>

#include "cuda/mbarrier.cuh"
#include "cuda/warp.cuh"

namespace jaxkern {

template <typename T>
struct Prefix {
  T before;  // the sum over the earlier threads
  T total;
};

// Reductions over a one-dimensional block of whole warps, at one barrier each. Its shared memory is
// static and double-buffered, so a kernel must make all its calls through one BlockReducer.
class BlockReducer {
 public:
  template <std::unsigned_integral T>
  __device__ T Max(T value) {
    return WarpMax(Exchange(WarpMax(value)));
  }

  __device__ uint32_t Min(uint32_t value) { return ~Max(~value); }

  template <typename T>
  __device__ T Sum(T value) {
    return WarpSum(Exchange(WarpSum(value)));
  }

  template <std::integral T>
  __device__ Prefix<T> Scan(T value) {
    const T of_warp = Exchange(WarpSum(value));
    const T inclusive = WarpInclusiveSum(value);
    return {WarpSum(Lane() < Warp() ? of_warp : 0) + inclusive - value, WarpSum(of_warp)};
  }

  // The value of the one thread that `owns` it.
  template <typename T>
  __device__ T Broadcast(T value, bool owns) {
    T* shared = NextBuffer<T>();
    if (owns) *shared = value;
    __syncthreads();
    return *shared;
  }

 private:
  // Lane i gets the value of warp i, or zero if there is none.
  template <typename T>
  __device__ T Exchange(T value) {
    T* partials = NextBuffer<T>();
    if (Lane() == 0) partials[Warp()] = value;
    __syncthreads();
    return Lane() * kWarpSize < blockDim.x ? partials[Lane()] : 0;
  }

  template <typename T>
  __device__ T* NextBuffer() {
    static_assert(sizeof(T) <= sizeof(uint64_t));
    return static_cast<T*>(Buffer(parity_ ^= 1));
  }

  __device__ static void* Buffer(int parity) {
    __shared__ uint64_t buffers[2][kWarpSize];
    return buffers[parity];
  }

  int parity_ = 0;
};

// The sum over a block of kWarps, with the least latency: every thread adds up the warps' sums
// itself, which is quicker than more shuffles. `partials` is shared memory that no other call uses.
template <typename T, int kWarps>
__device__ __forceinline__ T BlockSum(T value, Pack<T, kWarps>& partials) {
  value = WarpSum(value);
  if (Lane() == 0) partials[Warp()] = value;
  __syncthreads();
  return PairwiseSum(partials);
}

// Reduces K values at once over the threads of a row, as a RowPlan lays them out: part of a warp,
// some warps of a block, or a cluster. All of them get the result. T is a number, or a struct of 4,
// 8 or 16 bytes.
template <typename T, int K, bool kMayCluster>
class RowReducer {
 public:
  using Values = Pack<T, K>;

  // `shared` has RowPlan::ReducerBytes(sizeof(Values)).
  __device__ RowReducer(void* shared, int cluster)
      : shared_(static_cast<Values*>(shared)), cluster_(cluster) {
    if constexpr (kMayCluster) {
      if (IsClustered()) {
        if (threadIdx.x == 0) Mbarrier::Init<2>(Mbarriers());
        ClusterSync();
      }
    }
  }

  __device__ Values Sum(Values values) { return Reduce(values, Plus{}, T{}); }

  template <typename Op>
  __device__ Values Reduce(Values values, const Op& op, T identity) {
    if (!IsClustered() && blockDim.x < kWarpSize) return WarpReduceEach(values, op, blockDim.x);
    values = WarpReduceEach(values, op, kWarpSize);
    if (!IsClustered() && blockDim.x == kWarpSize) return values;

    // The warps' results are double-buffered, so that one wait a call is enough.
    const unsigned parity = calls_ % 2, phase = calls_ / 2;
    ++calls_;
    const int warps = blockDim.x / kWarpSize * cluster_;
    Values* partials = shared_ + (2 * threadIdx.y + parity) * warps;
    if (IsClustered()) {
      values = ExchangeInCluster(values, op, identity, partials, warps, parity, phase);
    } else {
      values = ExchangeInBlock(values, identity, partials, warps);
    }
    return WarpReduceEach(values, op, kWarpSize);
  }

 private:
  __device__ bool IsClustered() const { return kMayCluster && cluster_ > 1; }

  __device__ static Mbarrier* Mbarriers() {
    __shared__ Mbarrier mbarriers[2];
    return mbarriers;
  }

  // These two deal out the results of all the row's warps to the lanes of each warp.
  __device__ static Values ExchangeInBlock(const Values& values, T identity, Values* partials,
                                           int warps) {
    const int lane = Lane();
    if (lane == 0) partials[Warp()] = values;
    __syncthreads();
    return lane < warps ? partials[lane] : Splat<T, K>(identity);
  }

  template <typename Op>
  __device__ Values ExchangeInCluster(const Values& values, const Op& op, T identity,
                                      Values* partials, int warps, unsigned parity,
                                      unsigned phase) const {
    Values result = Splat<T, K>(identity);
    if constexpr (kMayCluster) {
      Mbarrier& mbarrier = Mbarriers()[parity];
      const int lane = Lane();
      const int warp = ((blockIdx.x & (cluster_ - 1)) * blockDim.x + threadIdx.x) / kWarpSize;
      if (threadIdx.x == 0) mbarrier.ArriveAndExpect(warps * sizeof(Values));
      if (lane < cluster_) mbarrier.StoreToRank(lane, partials + warp, values);
      mbarrier.Wait(phase);
#pragma unroll 1
      for (int i = lane; i < warps; i += kWarpSize) {
#pragma unroll
        for (int k = 0; k < K; ++k) result[k] = op(result[k], partials[i][k]);
      }
    }
    return result;
  }

  Values* shared_;
  int cluster_;  // a power of two
  unsigned calls_ = 0;
};

// The sum of what each block of a portable cluster has at this address. A Cluster::Sync must come
// between the stores and this.
__device__ __forceinline__ uint32_t ClusterSum(const Cluster& cluster, const uint32_t* local) {
  uint32_t sum = 0;
#pragma unroll
  for (int rank = 0; rank < kPortableCluster; ++rank) {
    if (rank < cluster.size()) sum += *cluster.Map(local, rank);
  }
  return sum;
}

// Sums each value over threadIdx.y, in a block that a TilePlan lays out, and gives finish(sum).
template <typename A, int N, typename F>
__device__ __forceinline__ Pack<A, N> ColumnSum(Pack<A, N> values, void* shared, const F& finish) {
  values = WarpReduceStrided(values, Plus{}, blockDim.x, kWarpSize);
  // The results come first, and then each warp's sums.
  Pack<A, N>* const packs = static_cast<Pack<A, N>*>(shared);
  const int thread = ThreadInBlock(), columns = blockDim.x * N;
  if (thread % kWarpSize < blockDim.x) {
    packs[(1 + thread / kWarpSize) * blockDim.x + threadIdx.x] = values;
  }
  __syncthreads();
  if (thread < columns) {
    A* const column = static_cast<A*>(shared) + thread;
    A total = 0;
#pragma unroll 4
    for (int warp = 1; warp <= ThreadsInBlock() / kWarpSize; ++warp)
      total += column[warp * columns];
    *column = finish(total);
  }
  __syncthreads();
  return packs[threadIdx.x];
}

// Adds all lines of a [lines, columns] matrix in shared memory into the first, pairwise for
// accuracy. It starts and ends with a barrier.
template <typename A>
__device__ __forceinline__ void SumLinesInPlace(A* values, int lines, int columns) {
  __syncthreads();
#pragma unroll 1
  while (lines > 1) {
    const int kept = CeilDiv(lines, 2);
    for (int i = ThreadInBlock(); i < (lines - kept) * columns; i += ThreadsInBlock()) {
      values[i] += values[kept * columns + i];
    }
    __syncthreads();
    lines = kept;
  }
}

}  // namespace jaxkern
