// The backward pass with threads along the inner axis. A block takes every so-many-th tile of a
// group. Each line belongs to one of its threads, which alone adds to that line's parameter sums.
#include "ops/norm/cuda/backward.cuh"
#include "ops/norm/cuda/columns.cuh"

namespace jaxkern {
namespace {

// Up to this width the parameters' sums stay in shared memory until the group ends.
constexpr int kMaxWidthOnChip = 1024;

__device__ __forceinline__ void PrefetchToL2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

template <typename S, typename Y, int N>
__global__ void __maxnreg__(80)
    DifferentiateColumns(const __grid_constant__ TypedBackward<S, Y> in, const NormShape shape,
                         const TilePlan plan, const int64_t groups) {
  using A = Arithmetic<S>;
  using Values = Pack<A, N>;
  extern __shared__ __align__(16) char shared[];
  char* unused = shared;
  A* const sums_on_chip = reinterpret_cast<A*>(shared + plan.shared_bytes);
  const bool is_on_chip = in.workspace && shape.width <= kMaxWidthOnChip;
  const StagingBuffer<S, N> sums(&unused, plan.slots);
  const StagingBuffer<Y, N> dys(&unused, plan.slots);
  const int64_t group_tiles = in.group_rows * plan.tiles_per_row;

  const auto differentiate = [&](const Tile<N>& tile, A* part_sums, bool adds) {
    const char* weights = in.weight.For(tile.row);
    const auto gain_of = [&](int64_t line) {
      return in.Gain(LoadParameter<A>(weights, in.weight_type, line, 1));
    };
    Statistics<A> statistics[N] = {};
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (tile.turns > 0) statistics[i] = in.statistics[tile.row * shape.inner + tile.column + i];
    }
    const auto stage = [&](int64_t first, int count) {
      tile.Fetch(sums, in.sum, first, count);
      tile.Fetch(dys, in.dy, first, count);
      CpAsyncCommit();
      // It is read only once, and staging it too would narrow the tile.
      for (int slot = 0; in.dsum && slot < count; ++slot)
        PrefetchToL2(in.dsum + tile.At(first + slot));
      CpAsyncWait();
    };
    const auto normalise = [&](int slot) {
      Values values = Widen(sums[slot]);
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = statistics[i].Normalise(values[i]);
      return values;
    };

    Values means = {}, projections = {};
    tile.Pass(plan, true, stage, [&](int64_t first, int count, int most) {
#pragma unroll 1
      for (int slot = 0; slot < most; ++slot) {
        const int64_t line = tile.Line(first + slot);
        const bool owns_line = in.workspace && threadIdx.x == 0 && slot < count;
        A dweight = 0, dbias = 0, earlier_dweight = 0, earlier_dbias = 0;
        if (owns_line && adds) {
          earlier_dweight = part_sums[line], earlier_dbias = part_sums[shape.width + line];
        }
        if (slot < count) {
          const A gain = gain_of(line);
          const Values dy = Widen(dys[slot]);
          Values normalised = normalise(slot);
#pragma unroll
          for (int i = 0; i < N; ++i) {
            means[i] += dy[i] * gain;
            projections[i] += dy[i] * gain * normalised[i];
          }
          VisitRounding<A>(in.options.round_to, [&](const auto& round) { round(normalised); });
#pragma unroll
          for (int i = 0; i < N; ++i) dweight += dy[i] * normalised[i], dbias += dy[i];
        }
        for (int distance = 1; distance < blockDim.x; distance *= 2) {
          dweight += __shfl_xor_sync(kFullWarp, dweight, distance);
          dbias += __shfl_xor_sync(kFullWarp, dbias, distance);
        }
        if (owns_line) {
          part_sums[line] = earlier_dweight + dweight;
          part_sums[shape.width + line] = earlier_dbias + dbias;
        }
      }
    });
    const auto mean = [&](A sum) { return in.options.Mean(sum); };
    means = in.options.center ? ColumnSum(means, unused, mean) : Values{};
    projections = ColumnSum(projections, unused, mean);

    tile.Pass(plan, false, stage, [&](int64_t first, int count, int) {
#pragma unroll 1
      for (int slot = 0; slot < count; ++slot) {
        const int64_t at = tile.At(first + slot);
        const Pack<S, N> dsum = in.dsum ? LoadPack<N>(in.dsum + at) : Pack<S, N>{};
        const A gain = gain_of(tile.Line(first + slot));
        const Values normalised = normalise(slot);
        Values ds = Widen(dys[slot]);
#pragma unroll
        for (int i = 0; i < N; ++i) {
          ds[i] = statistics[i].SumGradient(ds[i] * gain, normalised[i], means[i], projections[i]);
        }
        if (in.dsum) AddTo(ds, dsum);
        in.Emit(at, ds, [](auto* to, const auto& pack) { StorePack(to, pack); });
      }
    });
  };

#pragma unroll 1
  for (int64_t group = blockIdx.y; group < groups; group += gridDim.y) {
    A* const part_sums = in.PartSums(group, blockIdx.x, shape.width);
#pragma unroll 1
    for (int64_t index = blockIdx.x; index < group_tiles; index += gridDim.x) {
      differentiate(Tile<N>(shape, plan, group * group_tiles + index),
                    is_on_chip ? sums_on_chip : part_sums, index != blockIdx.x);
    }
    for (int line = threadIdx.y; is_on_chip && threadIdx.x == 0 && line < shape.width;
         line += blockDim.y) {
      part_sums[line] = sums_on_chip[line];
      part_sums[shape.width + line] = sums_on_chip[shape.width + line];
    }
  }
}

}  // namespace

int64_t LaunchColumns(Stream stream, const NormBackwardParams& params) {
  int64_t parts = 0;
  VisitSumAndDy(params, [&]<typename S, typename Y>(S, Y) {
    constexpr int N = kBackwardPackSize<S, Y>;
    const TypedBackward<S, Y> in(params);
    const bool packed = params.shape.inner % N == 0 && in.IsAligned();
    const auto kernel = packed ? DifferentiateColumns<S, Y, N> : DifferentiateColumns<S, Y, 1>;
    const TilePlan plan =
        TilePlan::For(params.shape, packed ? N : 1, sizeof(S) + sizeof(Y), sizeof(Arithmetic<S>));
    Grid grid{{}, dim3(plan.lanes, plan.lines), plan.shared_bytes};
    if (params.shape.width <= kMaxWidthOnChip)
      grid.shared_bytes += 2 * params.shape.width * sizeof(Arithmetic<S>);
    parts = std::min(PartsPerGroup(params.gradients, ResidentBlocks(kernel, grid)),
                     in.group_rows * plan.tiles_per_row);
    grid.blocks = dim3(parts, GridY(params.gradients.groups));
    Launch(kernel, grid, stream, in, params.shape, plan, params.gradients.groups);
  });
  return parts;
}

}  // namespace jaxkern
