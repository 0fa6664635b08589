#include <tuple>

#include "cpu/workers.h"
#include "ops/norm/backward.h"
#include "ops/norm/cpu/tiles.h"
#include "ops/norm/cpu/transpose.h"

namespace jaxkern {
namespace {

// Stores the summands' gradients. `ds` is the sum's, before `dsum` is added, and `spare` is a
// scratch line.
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

// Each group's tiles fall into parts of nearly equal length.
struct Parts {
  int64_t tiles_in_group;
  int64_t in_group;

  int64_t FirstTile(int64_t part) const { return part * tiles_in_group / in_group; }
};

// Σ dy * n and Σ dy over consecutive parts, each bound for its [2, width] of the workspace.
template <typename A>
class PartSums {
 public:
  PartSums(const NormBackwardParams& params, Parts parts, int64_t first_part)
      : weight(params.gradients.weight ? params.shape.width : 0),
        bias(params.gradients.bias ? params.shape.width : 0),
        workspace_(static_cast<A*>(params.gradients.workspace)),
        width_(params.shape.width),
        parts_(parts),
        part_(first_part),
        end_(workspace_ ? parts.FirstTile(first_part + 1) : INT64_MAX),
        totals_(std::max(weight.columns(), bias.columns())) {}

  int64_t end_of_part() const { return end_; }

  // To be called when the tiles before `tile` have been added.
  void Reach(int64_t tile) {
    if (tile < end_) return;
    A *to = workspace_ + 2 * part_ * width_, *totals = totals_.Line();
    for (ColumnSums<A>* sums : {&weight, &bias}) {
      sums->Take(totals, [](A sum) { return sum; });
      StoreValues(to, {0, sums->columns()}, [=](int64_t i) { return totals[i]; });
      to += width_;
    }
    end_ = parts_.FirstTile(++part_ + 1);
  }

  ColumnSums<A> weight, bias;  // with no columns if that gradient is not wanted

 private:
  A* const workspace_;
  const int64_t width_;
  const Parts parts_;
  int64_t part_, end_;
  const Scratch<A> totals_;
};

// `normalised` as the weight multiplied it, in `spare` if that differs.
template <typename A>
const A* AsWeighted(DType round_to, int64_t count, const A* normalised, A* spare) {
  if (!Rounds<A>(round_to)) return normalised;
  std::copy_n(normalised, Padded(count), spare);
  RoundValues(round_to, count, spare);
  return spare;
}

template <typename A>
void DifferentiateRows(const NormBackwardParams& params, int64_t begin, int64_t end,
                       PartSums<A>& sums) {
  const NormOptions<A> options = params.options.As<A>();
  const int64_t width = params.shape.width, batch = RowsPerBatch(width);
  const auto* saved = static_cast<const Statistics<A>*>(params.statistics);
  auto weights = WideParameter<A>::Weight(params.weight, params.weight_type, width, options);
  const Scratch<A> values(width, batch), gradients(width, batch), spare(kPiece);

  for (int64_t first = begin, rows; first < end; first += rows) {
    rows = std::min({batch, end - first, sums.end_of_part() - first});
    double gradient_sums[kMaxBatch] = {}, projections[kMaxBatch] = {};
    for (int64_t at = 0; at < width; at += kPiece) {
      const int64_t count = std::min(kPiece, width - at);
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
          const A* weighted = AsWeighted(options.round_to, count, n, spare.Line());
          sums.weight.AddPiece(at, count, [=](int64_t i) { return dy[i] * weighted[i]; });
        }
        if (params.gradients.bias) sums.bias.AddPiece(at, count, [=](int64_t i) { return dy[i]; });
        if (at + count == width) sums.weight.EndTerm(), sums.bias.EndTerm();
      }
    }
    sums.Reach(first + rows);

    for (int64_t at = 0; at < width; at += kPiece) {
      const int64_t count = std::min(kPiece, width - at);
      for (int64_t k = 0; k < rows; ++k) {
        A *n = values.Line(k) + at, *dy = gradients.Line(k) + at;
        const A* weight = weights.For(first + k) + at;
        const A mean = options.Mean(gradient_sums[k]), slope = options.Mean(projections[k]);
        ForEachPadded(count, [=, statistics = saved[first + k]](int64_t i) {
          dy[i] = statistics.SumGradient(dy[i] * weight[i], n[i], mean, slope);
        });
      }
      ForEachRowSpan(first * width + at, rows, count, [&](const Span& span, int64_t k) {
        StoreGradients(params, span, gradients.Line(k) + at, values.Line(k) + at);
      });
    }
  }
}

template <typename A>
void DifferentiateTiles(const NormBackwardParams& params, int64_t begin, int64_t end,
                        PartSums<A>& sums) {
  const NormOptions<A> options = params.options.As<A>();
  const int64_t width = params.shape.width;
  const Tiling tiling(params.shape);
  auto weights = WideParameter<A>::Weight(params.weight, params.weight_type, width, options);
  ColumnSums<A> gradient_sums(tiling.columns()), projections(tiling.columns());
  const Scratch<A> values(tiling.columns(), width), gradients(tiling.columns(), width);
  const Scratch<A> per_column(tiling.columns(), 4), spare(tiling.columns());
  A *centres = per_column.Line(0), *inverses = per_column.Line(1);
  A *means = per_column.Line(2), *slopes = per_column.Line(3);
  Fill(centres, 4 * Padded(tiling.columns()), 0);
  const auto statistics = [=](int64_t i) { return Statistics<A>{centres[i], inverses[i]}; };

  for (int64_t index = begin; index < end; ++index) {
    const Tile tile = tiling[index];
    const int64_t columns = tile.columns;
    const auto* saved = static_cast<const Statistics<A>*>(params.statistics) + tile.first_statistic;
    for (int64_t i = 0; i < columns; ++i) {
      centres[PlaceOf(i)] = saved[i].mean, inverses[PlaceOf(i)] = saved[i].inverse_deviation;
    }
    const A* weight = weights.For(tile.row);
    for (int64_t line = 0; line < width; ++line) {
      A *n = values.Line(line), *dy = gradients.Line(line);
      LoadValues(params.sum, params.sum_type, tile.Line(line), n);
      LoadValues(params.dy, params.y_type, tile.Line(line), dy);
      const A factor = weight[PlaceOf(line)];
      projections.Add(columns, [=](int64_t i) {
        n[i] = statistics(i).Normalise(n[i]);
        return dy[i] * factor * n[i];
      });
      if (options.center) gradient_sums.Add(columns, [=](int64_t i) { return dy[i] * factor; });
      if (params.gradients.weight) {
        const A* weighted = AsWeighted(options.round_to, columns, n, spare.Line());
        sums.weight.run()[PlaceOf(line)] +=
            SumOf<A>(columns, [=](int64_t i) { return dy[i] * weighted[i]; });
      }
      if (params.gradients.bias)
        sums.bias.run()[PlaceOf(line)] += SumOf<A>(columns, [=](int64_t i) { return dy[i]; });
    }
    sums.weight.EndTerm(), sums.bias.EndTerm();
    sums.Reach(index + 1);
    const auto mean_of = [=](A sum) { return options.Mean(sum); };
    gradient_sums.Take(means, mean_of);
    projections.Take(slopes, mean_of);

    for (int64_t line = 0; line < width; ++line) {
      A *n = values.Line(line), *dy = gradients.Line(line);
      ForEachPadded(columns, [=, factor = weight[PlaceOf(line)]](int64_t i) {
        dy[i] = statistics(i).SumGradient(dy[i] * factor, n[i], means[i], slopes[i]);
      });
      StoreGradients(params, tile.Line(line), dy, n);
    }
  }
}

// One task's parts share their scratch memory, whose page faults would cost as much as a part.
template <typename A>
[[gnu::noinline]] void Differentiate(const NormBackwardParams& params, Parts parts, int64_t begin,
                                     int64_t end) {
  Vectorized([&] {
    PartSums<A> sums(params, parts, begin);
    if (params.shape.inner == 1) {
      DifferentiateRows(params, parts.FirstTile(begin), parts.FirstTile(end), sums);
    } else {
      DifferentiateTiles(params, parts.FirstTile(begin), parts.FirstTile(end), sums);
    }
  });
}

// Adds the parts of each group in order.
template <typename A>
void FinishParameters(const Workers& workers, const NormBackwardParams& params, int64_t parts) {
  const ParameterGradients& gradients = params.gradients;
  const int64_t width = params.shape.width;
  const double scale = params.options.out_scale;
  const auto finish = [&](int64_t group, int64_t first, int64_t last) {
    const int64_t count = last - first;
    const Scratch<double> scratch(count);
    const Scratch<A> loaded(count);
    double* totals = scratch.Line();
    A* sums = loaded.Line();
    for (int line = 0; line < 2; ++line) {
      void* to = line == 0 ? gradients.weight : gradients.bias;
      if (!to) continue;
      Fill(totals, count, 0);
      for (int64_t part = group * parts; part < (group + 1) * parts; ++part) {
        const Span span{(2 * part + line) * width + first, count};
        LoadValues(static_cast<const A*>(gradients.workspace), span, sums);
        ForEachPadded(count, [=](int64_t i) { totals[i] += sums[i]; });
      }
      StoreValues<A>(to, gradients.type, {group * width + first, count},
                     [=](int64_t i) { return A(scale * totals[i]); });
    }
  };
  ParallelFor(workers, gradients.groups * width, 2 * (parts + 1) * sizeof(A),
              [&](int64_t begin, int64_t end) { ForEachRowPiece(begin, end, width, finish); });
}

template <typename A>
void Backward(const Workers& workers, const NormBackwardParams& params) {
  const ParameterGradients& gradients = params.gradients;
  const Tiling tiling(params.shape);
  const int64_t width = params.shape.width, tile_bytes = 4 * sizeof(A) * width * tiling.columns();
  const auto run = [&](int64_t groups, Parts parts) {
    ParallelFor(workers, groups * parts.in_group, tile_bytes * parts.FirstTile(1),
                [&](int64_t begin, int64_t end) { Differentiate<A>(params, parts, begin, end); });
  };
  if (!gradients.workspace) return run(tiling.size(), {1, 1});

  // The parts follow from the shape alone, so the sums do not depend on the number of threads.
  // Each is long enough to be worth a task, and to read much more than it leaves in the workspace.
  constexpr int64_t kMaxParts = 64, kMinVectors = 16;
  const int64_t per_group = tiling.size() / gradients.groups;
  const int64_t min_tiles =
      std::max(CeilDiv(kMinTaskBytes, tile_bytes), CeilDiv(kMinVectors, tiling.columns()));
  const int64_t parts = std::min({gradients.parts, kMaxParts, CeilDiv(per_group, min_tiles)});
  run(gradients.groups, {per_group, parts});
  FinishParameters<A>(workers, params, parts);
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
  if (Transposition::Pays(params.shape)) return RunTransposed(workers, params);
  if (params.sum_type == DType::kF64) return Backward<double>(workers, params);
  Backward<float>(workers, params);
}

}  // namespace jaxkern
