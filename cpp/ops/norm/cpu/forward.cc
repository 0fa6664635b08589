#include "cpu/reduce.h"
#include "cpu/tiles.h"
#include "cpu/transpose.h"
#include "cpu/workers.h"
#include "ops/add/cpu/add_chunks.h"
#include "ops/norm/cpu/affine.h"
#include "ops/norm/norm.h"

namespace jaxkern {
namespace {

// Fills `values` with the sum of a span's summands, rounded to S, and stores it if it is a result.
template <typename X, typename S>
void LoadSum(const NormParams& params, const Span& span, Arithmetic<S>* values) {
  const Summands& in = params.summands;
  const Arithmetic<S> x_scale = in.x_scale, residual_scale = in.residual_scale;
  if (!in.residual) {
    LoadValues(static_cast<const X*>(in.x), span, values);
    if (x_scale != 1) {
      ForEachPadded(span.count,
                    [=](int64_t i) { values[i] = Widen(Narrow<S>(values[i] * x_scale)); });
    }
    if (params.sum)
      StoreValues(static_cast<S*>(params.sum), span, [=](int64_t i) { return values[i]; });
    return;
  }

  const X* x = static_cast<const X*>(in.x) + span.at;
  const S* residual = static_cast<const S*>(in.residual) + span.at;
  S* sum = params.sum ? static_cast<S*>(params.sum) + span.at : nullptr;
  ForEachChunk(span.count, [=](int64_t at, int size) {
    S discarded[kChunk];
    S* rounded = sum ? sum + at : discarded;
    Prefetch(x + at, span.prefetch_distance);
    Prefetch(residual + at, span.prefetch_distance);
    Prefetch(rounded, span.prefetch_distance);
    AddChunks(x + at, x_scale, residual + at, residual_scale, size, rounded);
    LoadChunk(rounded, size, values + at);
  });
}

// Widened copies of the weight and bias would push a wide row out of the L1 cache. For such a row
// they are widened chunk by chunk, as they are used.
bool ReadsParametersDirectly(const NormParams& params) {
  return params.shape.width > 1024 && params.weight.data &&
         params.parameter_type == params.y_type && params.options.out_scale == 1;
}

template <typename T, typename F>
void StoreWideRow(const NormParams& params, int64_t row, const F normalised) {
  using A = Arithmetic<T>;
  const T* weight = reinterpret_cast<const T*>(params.weight.For(row));
  const T* bias = reinterpret_cast<const T*>(params.bias.For(row));
  T* y = static_cast<T*>(params.y) + row * params.shape.width;
  const A offset = params.options.weight_offset;
  static constexpr T kZeros[kChunk] = {};
  ForEachChunk(params.shape.width, [=](int64_t at, int size) {
    const ChunkReader weights(weight + at, size), biases(bias ? bias + at : kZeros, size);
    Prefetch(y + at);
    StoreChunk(y + at, size, [&](int64_t lane) {
      return normalised(at + lane) * (weights[lane] + offset) + biases[lane];
    });
  });
}

template <typename A>
using SumLoader = void (*)(const NormParams&, const Span&, A*);

template <typename A>
void NormaliseRows(const NormParams& params, SumLoader<A> load_sum, int64_t begin, int64_t end) {
  const NormOptions<A> options = params.options.As<A>();
  const int64_t width = params.shape.width, batch = RowsPerBatch(width);
  auto weights = WidenWeight(params.weight, params.parameter_type, width, options);
  auto biases = WidenBias(params.bias, params.parameter_type, width, options);
  const Scratch<A> scratch(width, batch);
  A means[kMaxRowsPerBatch] = {}, squares[kMaxRowsPerBatch] = {}, inverses[kMaxRowsPerBatch];
  auto* saved = static_cast<Statistics<A>*>(params.statistics);
  for (int64_t first = begin; first < end; first += batch) {
    const int64_t rows = std::min(batch, end - first);
    ForEachRowSpan(first * width, rows, width,
                   [&](const Span& span, int64_t k) { load_sum(params, span, scratch.Line(k)); });
    for (int64_t k = 0; options.center && k < rows; ++k) {
      const A* values = scratch.Line(k);
      means[k] = options.Mean(SumOf<A>(width, [=](int64_t i) { return values[i]; }));
    }
    for (int64_t k = 0; k < rows; ++k) {
      const A *values = scratch.Line(k), mean = means[k];
      squares[k] =
          SumOf<A>(width, [=](int64_t i) { return (values[i] - mean) * (values[i] - mean); });
    }
#pragma omp simd
    for (int64_t k = 0; k < kMaxRowsPerBatch; ++k)
      inverses[k] = options.InverseDeviation(squares[k]);
    for (int64_t k = 0; saved && k < rows; ++k) saved[first + k] = {means[k], inverses[k]};

    for (int64_t k = 0; k < rows; ++k) {
      A *values = scratch.Line(k), mean = means[k], inverse = inverses[k];
      if (Rounds<A>(options.round_to)) {
        ForEachPadded(width, [=](int64_t i) { values[i] = (values[i] - mean) * inverse; });
        RoundValues(options.round_to, width, values);
        mean = 0, inverse = 1;
      }
      const auto normalised = [=](int64_t i) { return (values[i] - mean) * inverse; };
      if (ReadsParametersDirectly(params)) {
        VisitBeside<A>(params.y_type,
                       [&]<typename T>(T) { StoreWideRow<T>(params, first + k, normalised); });
        continue;
      }
      const A *weight = weights.For(first + k), *bias = biases.For(first + k);
      StoreValues<A>(params.y, params.y_type, {(first + k) * width, width},
                     [=](int64_t i) { return normalised(i) * weight[i] + bias[i]; });
    }
  }
}

template <typename A>
void NormaliseTiles(const NormParams& params, SumLoader<A> load_sum, int64_t begin, int64_t end) {
  const NormOptions<A> options = params.options.As<A>();
  const int64_t width = params.shape.width;
  const Tiling tiling(params.shape);
  auto weights = WidenWeight(params.weight, params.parameter_type, width, options);
  auto biases = WidenBias(params.bias, params.parameter_type, width, options);
  const Scratch<A> scratch(tiling.columns(), width), statistics(tiling.columns(), 2);
  A *means = statistics.Line(0), *inverses = statistics.Line(1);
  Fill(means, tiling.columns(), 0);
  ColumnSums<A> sums(tiling.columns());
  auto* saved = static_cast<Statistics<A>*>(params.statistics);

  for (int64_t index = begin; index < end; ++index) {
    const Tile tile = tiling[index];
    const auto add_squares = [&](const A* values) {
      sums.Add(tile.columns,
               [=](int64_t i) { return (values[i] - means[i]) * (values[i] - means[i]); });
    };
    for (int64_t line = 0; line < width; ++line) {
      A* values = scratch.Line(line);
      load_sum(params, tile.Line(line), values);
      if (options.center) {
        sums.Add(tile.columns, [=](int64_t i) { return values[i]; });
      } else {
        add_squares(values);
      }
    }
    if (options.center) {
      sums.Finish(means, [=](A sum) { return options.Mean(sum); });
      for (int64_t line = 0; line < width; ++line) add_squares(scratch.Line(line));
    }
    sums.Finish(inverses, [=](A sum) { return options.InverseDeviation(sum); });
    for (int64_t i = 0; saved && i < tile.columns; ++i) {
      saved[tile.first_column + i] = {means[DeinterleavedIndex(i)],
                                      inverses[DeinterleavedIndex(i)]};
    }

    const A *weight = weights.For(tile.row), *bias = biases.For(tile.row);
    for (int64_t line = 0; line < width; ++line) {
      A* values = scratch.Line(line);
      const auto store = [&](const auto normalised) {
        StoreValues<A>(
            params.y, params.y_type, tile.Line(line),
            [=, w = weight[DeinterleavedIndex(line)],
             b = bias[DeinterleavedIndex(line)]](int64_t i) { return normalised(i) * w + b; });
      };
      const auto normalised = [=](int64_t i) { return (values[i] - means[i]) * inverses[i]; };
      if (Rounds<A>(options.round_to)) {
        ForEachPadded(tile.columns, [=](int64_t i) { values[i] = normalised(i); });
        RoundValues(options.round_to, tile.columns, values);
        store([=](int64_t i) { return values[i]; });
      } else {
        store(normalised);
      }
    }
  }
}

template <typename A>
void Normalise(const Workers& workers, const NormParams& params, SumLoader<A> load_sum) {
  const Tiling tiling(params.shape);
  const int64_t tile_bytes = 4 * sizeof(A) * params.shape.width * tiling.columns();
  if (params.shape.inner == 1) {
    return ParallelFor(workers, tiling.size(), tile_bytes, [&](int64_t begin, int64_t end) {
      NormaliseRows(params, load_sum, begin, end);
    });
  }
  ParallelFor(workers, tiling.size(), tile_bytes,
              [&](int64_t begin, int64_t end) { NormaliseTiles(params, load_sum, begin, end); });
}

void RunTransposed(const Workers& workers, NormParams params) {
  Transposition rows(workers, params.shape);
  Summands& in = params.summands;
  in.x = rows.Input(in.x, in.x_type);
  in.residual = rows.Input(in.residual, in.sum_type);
  params.weight = rows.Parameter(params.weight);
  params.bias = rows.Parameter(params.bias);
  params.y = rows.Output(params.y, params.y_type);
  params.sum = rows.Output(params.sum, in.sum_type);
  params.shape = rows.shape();
  RunOnCpu(workers, params);
  rows.WriteOutputs();
}

}  // namespace

void RunOnCpu(const Workers& workers, const NormParams& params) {
  if (Transposition::IsWorthwhile(params.shape)) return RunTransposed(workers, params);
  VisitSummands(params.summands, [&]<typename X, typename S>(X, S) {
    using A = Arithmetic<S>;
    // The loader is a function pointer, so that the rest is compiled once for each A and not once
    // for each pair of dtypes.
    Normalise<A>(workers, params, [](const NormParams& params, const Span& span, A* values) {
      Vectorized([&] { LoadSum<X, S>(params, span, values); });
    });
  });
}

}  // namespace jaxkern
