#include <tuple>

#include "cpu/reduce.h"
#include "cpu/tiles.h"
#include "cpu/transpose.h"
#include "cpu/workers.h"
#include "ops/norm/backward.h"
#include "ops/norm/cpu/affine.h"
#include "ops/norm/cpu/parameter_gradients.h"

namespace jaxkern {
namespace {

// Stores the summands' gradients. `ds` is the gradient that reaches the sum through the norm, to
// which this adds `dsum`. `spare` is a scratch line.
template <typename A>
[[gnu::noinline]] void StoreGradients(const NormBackwardParams& params, const Span& span, A* ds,
                                      A* spare) {
  Vectorized([&] {
    if (params.dsum) {
      LoadValues(params.dsum, params.sum_type, span, spare);
      ForEachPadded(span.count, [=](int64_t i) { ds[i] += spare[i]; });
    }
    const std::tuple<void*, DType, A> results[] = {
        {params.dx, params.x_type, params.x_scale},
        {params.dresidual, params.sum_type, params.residual_scale}};
#pragma GCC unroll 1
    for (const auto& [to, dtype, scale] : results) {
      if (to) StoreValues<A>(to, dtype, span, [ds, by = scale](int64_t i) { return by * ds[i]; });
    }
  });
}

// The values that the forward pass multiplied by the weight. If it rounded them first, they are
// rounded here into `spare`.
template <typename A>
const A* RoundedForWeight(DType round_to, int64_t count, const A* normalised, A* spare) {
  if (!Rounds<A>(round_to)) return normalised;
  std::copy_n(normalised, Padded(count), spare);
  RoundValues(round_to, count, spare);
  return spare;
}

template <typename A>
void BackwardRows(const NormBackwardParams& params, int64_t begin, int64_t end, PartSums<A>& sums) {
  const NormOptions<A> options = params.options.As<A>();
  const int64_t width = params.shape.width, batch = RowsPerBatch(width);
  const auto* saved = static_cast<const Statistics<A>*>(params.statistics);
  auto weights = WidenWeight(params.weight, params.weight_type, width, options);
  const Scratch<A> values(width, batch), gradients(width, batch), spare(kRowPiece);

  for (int64_t first = begin, rows; first < end; first += rows) {
    rows = std::min({batch, end - first, sums.end_of_part() - first});
    double gradient_sums[kMaxRowsPerBatch] = {}, projections[kMaxRowsPerBatch] = {};
    for (int64_t at = 0; at < width; at += kRowPiece) {
      const int64_t count = std::min(kRowPiece, width - at);
      ForEachRowSpan(first * width + at, rows, count, [&](const Span& span, int64_t k) {
        LoadValues(params.sum, params.sum_type, span, values.Line(k) + at);
        LoadValues(params.dy, params.y_type, span, gradients.Line(k) + at);
      });
      for (int64_t k = 0; k < rows; ++k) {
        A *n = values.Line(k) + at, *dy = gradients.Line(k) + at;
        const A* weight = weights.For(first + k) + at;
        projections[k] += SumOf<A>(count, [=, statistics = saved[first + k]](int64_t i) {
          n[i] = statistics.Normalise(n[i]);
          return dy[i] * weight[i] * n[i];
        });
        if (options.center)
          gradient_sums[k] += SumOf<A>(count, [=](int64_t i) { return dy[i] * weight[i]; });
        if (params.gradients.weight) {
          const A* weighted = RoundedForWeight(options.round_to, count, n, spare.Line());
          sums.weight.AddPiece(at, count, [=](int64_t i) { return dy[i] * weighted[i]; });
        }
        if (params.gradients.bias) sums.bias.AddPiece(at, count, [=](int64_t i) { return dy[i]; });
        if (at + count == width) sums.weight.EndLine(), sums.bias.EndLine();
      }
    }
    sums.FlushIfPartEnds(first + rows);

    for (int64_t at = 0; at < width; at += kRowPiece) {
      const int64_t count = std::min(kRowPiece, width - at);
      for (int64_t k = 0; k < rows; ++k) {
        A *n = values.Line(k) + at, *dy = gradients.Line(k) + at;
        const A* weight = weights.For(first + k) + at;
        const A gradient_mean = options.Mean(gradient_sums[k]);
        const A projection_mean = options.Mean(projections[k]);
        ForEachPadded(count, [=, statistics = saved[first + k]](int64_t i) {
          dy[i] = statistics.SumGradient(dy[i] * weight[i], n[i], gradient_mean, projection_mean);
        });
      }
      ForEachRowSpan(first * width + at, rows, count, [&](const Span& span, int64_t k) {
        StoreGradients(params, span, gradients.Line(k) + at, values.Line(k) + at);
      });
    }
  }
}

template <typename A>
void BackwardTiles(const NormBackwardParams& params, int64_t begin, int64_t end,
                   PartSums<A>& sums) {
  const NormOptions<A> options = params.options.As<A>();
  const int64_t width = params.shape.width;
  const Tiling tiling(params.shape);
  auto weights = WidenWeight(params.weight, params.weight_type, width, options);
  ColumnSums<A> gradient_sums(tiling.columns()), projections(tiling.columns());
  const Scratch<A> values(tiling.columns(), width), gradients(tiling.columns(), width);
  const Scratch<A> per_column(tiling.columns(), 4), spare(tiling.columns());
  A *means = per_column.Line(0), *inverses = per_column.Line(1);
  A *gradient_means = per_column.Line(2), *projection_means = per_column.Line(3);
  Fill(means, 4 * Padded(tiling.columns()), 0);
  const auto statistics = [=](int64_t i) { return Statistics<A>{means[i], inverses[i]}; };

  for (int64_t index = begin; index < end; ++index) {
    const Tile tile = tiling[index];
    const int64_t columns = tile.columns;
    const auto* saved = static_cast<const Statistics<A>*>(params.statistics) + tile.first_column;
    for (int64_t i = 0; i < columns; ++i) {
      means[DeinterleavedIndex(i)] = saved[i].mean,
      inverses[DeinterleavedIndex(i)] = saved[i].inverse_deviation;
    }
    const A* weight = weights.For(tile.row);
    for (int64_t line = 0; line < width; ++line) {
      A *n = values.Line(line), *dy = gradients.Line(line);
      LoadValues(params.sum, params.sum_type, tile.Line(line), n);
      LoadValues(params.dy, params.y_type, tile.Line(line), dy);
      const A factor = weight[DeinterleavedIndex(line)];
      projections.Add(columns, [=](int64_t i) {
        n[i] = statistics(i).Normalise(n[i]);
        return dy[i] * factor * n[i];
      });
      if (options.center) gradient_sums.Add(columns, [=](int64_t i) { return dy[i] * factor; });
      if (params.gradients.weight) {
        const A* weighted = RoundedForWeight(options.round_to, columns, n, spare.Line());
        sums.weight.partials()[DeinterleavedIndex(line)] +=
            SumOf<A>(columns, [=](int64_t i) { return dy[i] * weighted[i]; });
      }
      if (params.gradients.bias)
        sums.bias.partials()[DeinterleavedIndex(line)] +=
            SumOf<A>(columns, [=](int64_t i) { return dy[i]; });
    }
    sums.weight.EndLine(), sums.bias.EndLine();
    sums.FlushIfPartEnds(index + 1);
    const auto mean_of = [=](A sum) { return options.Mean(sum); };
    gradient_sums.Finish(gradient_means, mean_of);
    projections.Finish(projection_means, mean_of);

    for (int64_t line = 0; line < width; ++line) {
      A *n = values.Line(line), *dy = gradients.Line(line);
      ForEachPadded(columns, [=, factor = weight[DeinterleavedIndex(line)]](int64_t i) {
        dy[i] =
            statistics(i).SumGradient(dy[i] * factor, n[i], gradient_means[i], projection_means[i]);
      });
      StoreGradients(params, tile.Line(line), dy, n);
    }
  }
}

// Runs the parts [begin, end). They share their scratch memory, because the page faults of a fresh
// allocation would cost as much as a part.
template <typename A>
[[gnu::noinline]] void BackwardParts(const NormBackwardParams& params, Parts parts, int64_t begin,
                                     int64_t end) {
  Vectorized([&] {
    PartSums<A> sums(params.gradients, params.shape.width, parts, begin);
    if (params.shape.inner == 1) {
      BackwardRows(params, parts.FirstTile(begin), parts.FirstTile(end), sums);
    } else {
      BackwardTiles(params, parts.FirstTile(begin), parts.FirstTile(end), sums);
    }
  });
}

template <typename A>
void Backward(const Workers& workers, const NormBackwardParams& params) {
  const ParameterGradients& gradients = params.gradients;
  const Tiling tiling(params.shape);
  const int64_t width = params.shape.width, tile_bytes = 4 * sizeof(A) * width * tiling.columns();
  const auto run = [&](int64_t groups, Parts parts) {
    ParallelFor(workers, groups * parts.per_group, tile_bytes * parts.FirstTile(1),
                [&](int64_t begin, int64_t end) { BackwardParts<A>(params, parts, begin, end); });
  };
  if (!gradients.weight && !gradients.bias) return run(tiling.size(), {1, 1});

  // The parts follow from the shape alone, so the sums do not depend on the number of threads.
  // Each is long enough to be worth a task, and to read much more than it leaves in the workspace.
  constexpr int64_t kMaxParts = 64, kMinVectors = 16;
  const int64_t per_group = tiling.size() / gradients.groups;
  const int64_t min_tiles =
      std::max(CeilDiv(kMinTaskBytes, tile_bytes), CeilDiv(kMinVectors, tiling.columns()));
  const int64_t parts = std::min({gradients.parts, kMaxParts, CeilDiv(per_group, min_tiles)});
  run(gradients.groups, {per_group, parts});
  ReduceParts<A>(workers, gradients, width, parts, params.options.out_scale);
}

void RunTransposed(const Workers& workers, NormBackwardParams params) {
  Transposition rows(workers, params.shape);
  params.sum = rows.Input(params.sum, params.sum_type);
  params.weight = rows.Parameter(params.weight);
  params.dy = rows.Input(params.dy, params.y_type);
  params.dsum = rows.Input(params.dsum, params.sum_type);
  params.dx = rows.Output(params.dx, params.x_type);
  params.dresidual = rows.Output(params.dresidual, params.sum_type);
  params.shape = rows.shape();
  RunOnCpu(workers, params);
  rows.WriteOutputs();
}

}  // namespace

void RunOnCpu(const Workers& workers, const NormBackwardParams& params) {
  if (Transposition::IsWorthwhile(params.shape)) return RunTransposed(workers, params);
  if (params.sum_type == DType::kF64) return Backward<double>(workers, params);
  Backward<float>(workers, params);
}

}  // namespace jaxkern
