// Three handlers: `allclose`, `compare`, which stacks the results of all its pairs, and
// `compare_unstack`, which gives each pair results of its own.
#include <numeric>

#include "ffi/handler.h"
#include "ops/compare/compare.h"

namespace jaxkern {
namespace {

constexpr int kFields = 4;  // as in Fields

Buffer Operand(ffi::RemainingArgs operands, size_t index) {
  auto operand = operands.get<Buffer>(index);
  if (!operand) throw std::invalid_argument("a comparison lacks an operand");
  return *operand;
}

Buffer Result(ffi::RemainingRets results, size_t index) {
  auto result = results.get<Buffer>(index);
  if (!result) throw std::invalid_argument("a comparison lacks a result");
  return **result;
}

Element ElementOf(Buffer buffer) {
  // clang-format off
  switch (buffer.element_type()) {
    case ffi::PRED:
    case ffi::U8: return Element::kU8;
    case ffi::U16: return Element::kU16;
    case ffi::U32: return Element::kU32;
    case ffi::U64: return Element::kU64;
    case ffi::S8: return Element::kI8;
    case ffi::S16: return Element::kI16;
    case ffi::S32: return Element::kI32;
    case ffi::S64: return Element::kI64;
    case ffi::F16: return Element::kF16;
    case ffi::BF16: return Element::kBF16;
    case ffi::F32: return Element::kF32;
    case ffi::F64: return Element::kF64;
    default: throw std::invalid_argument("no kernel for this dtype");
  }
  // clang-format on
}

struct Leaves {
  Buffer a;
  Buffer b;
  int rank;
};

// `operands` are a, b, a, b, ..., rtol, atol, and `ranks` has a digit for each pair.
Leaves PairAt(ffi::RemainingArgs operands, std::string_view ranks, size_t index) {
  const int rank = ranks[index] - '0';
  if (rank > kMaxComparedRank) throw std::invalid_argument("too many axes to compare");
  return {Operand(operands, 2 * index), Operand(operands, 2 * index + 1), rank};
}

// Of the last `rank` axes. Where two lengths differ, the shorter operand repeats its first entry.
BroadcastAxes MergeAxes(Buffer a, Buffer b, int rank) {
  BroadcastAxes axes{};
  Offsets sizes{1, 1};
  for (int axis = -1; axis >= -rank; --axis) {
    const int64_t size = std::max(Dim(a, axis), Dim(b, axis));
    if (size == 1) continue;
    const Offsets strides{Dim(a, axis) < size ? 0 : sizes.a, Dim(b, axis) < size ? 0 : sizes.b};
    sizes = {sizes.a * Dim(a, axis), sizes.b * Dim(b, axis)};
    const int last = axes.rank - 1;
    if (last >= 0 && strides.a == axes.strides[last].a * axes.sizes[last] &&
        strides.b == axes.strides[last].b * axes.sizes[last]) {
      axes.sizes[last] *= size;
    } else {
      axes.sizes[axes.rank] = size;
      axes.strides[axes.rank++] = strides;
    }
  }
  return axes.rank > 0 ? axes : BroadcastAxes{1, {1}, {{1, 1}}};
}

// `result` has batch axes, `partials_rank` axes of partials and `core_rank` more.
CompareInputs DescribeInputs(ffi::RemainingArgs operands, Buffer result, int core_rank,
                             std::string_view ranks, int partials_rank, bool equal_nan) {
  const Buffer rtol = Operand(operands, 2 * ranks.size());
  const Buffer atol = Operand(operands, 2 * ranks.size() + 1);
  const int64_t batch_size = BatchSize(result, partials_rank + core_rank);
  CompareInputs inputs{
      .pairs = {},
      .axes = {},
      .tolerances = {Share<char>(rtol, partials_rank, batch_size),
                     Share<char>(atol, partials_rank, batch_size), equal_nan},
      .arithmetic = TypeOf(rtol),
      .batch = {batch_size, BatchSize(result, core_rank) / batch_size},
  };
  for (size_t index = 0; index < ranks.size(); ++index) {
    const auto [a, b, rank] = PairAt(operands, ranks, index);
    const BroadcastAxes& axes = inputs.axes.emplace_back(MergeAxes(a, b, rank));
    inputs.pairs.push_back({
        .a = Share<char>(a, rank, batch_size),
        .b = Share<char>(b, rank, batch_size),
        .size = std::accumulate(axes.sizes, axes.sizes + axes.rank, int64_t{1}, std::multiplies{}),
        .a_type = ElementOf(a),
        .b_type = ElementOf(b),
    });
  }
  return inputs;
}

AllcloseParams DescribeAllclose(ffi::RemainingArgs operands, ffi::RemainingRets results,
                                std::string_view ranks, int64_t partials_rank, bool equal_nan) {
  const Buffer close = Result(results, 0);
  return {DescribeInputs(operands, close, 0, ranks, partials_rank, equal_nan), Data<bool>(close)};
}

std::vector<StackPosition> PositionsOf(std::string_view ranks) {
  std::vector<StackPosition> positions;
  for (int pair = 0, first_axis = 0; pair < std::ssize(ranks); ++pair) {
    first_axis += positions.emplace_back(StackPosition{pair, first_axis, ranks[pair] - '0'}).rank;
  }
  return positions;
}

// `data` maps a field's number to its memory.
template <typename F>
Fields FieldsOf(const F& data) {
  return {static_cast<uint32_t*>(data(0)), data(1), data(2), static_cast<uint32_t*>(data(3))};
}

template <typename F>
Stacks StacksOf(const F& buffer, void* worst_excess) {
  const auto data = [&](int field) { return Data(buffer(field)); };
  return {FieldsOf(data), worst_excess, static_cast<int>(Dim(buffer(0), -1)),
          static_cast<int>(Dim(buffer(3), -1))};
}

CompareParams DescribeCompare(ffi::RemainingArgs operands, ffi::RemainingRets results,
                              std::string_view ranks, int64_t partials_rank, bool equal_nan) {
  const auto result = [&](int index) { return Result(results, index); };
  const Buffer workspace = result(kFields + 1);
  CompareParams params{
      .inputs = DescribeInputs(operands, result(0), 1, ranks, partials_rank, equal_nan),
      .stacks = StacksOf(result, Data(result(kFields))),
      .destinations = {},
      .workspace = Data(workspace),
      .workspace_bytes = static_cast<int64_t>(workspace.size_bytes()),
  };
  params.workspace_bytes /= params.inputs.batch.size;
  for (const StackPosition& position : PositionsOf(ranks)) {
    const auto [a, b, rank] = PairAt(operands, ranks, position.pair);
    Destination& destination = params.destinations.emplace_back(Destination{position, {}});
    for (int axis = -rank; axis < 0; ++axis) {
      destination.shape[rank + axis] = std::max(Dim(a, axis), Dim(b, axis));
    }
  }
  return params;
}

// Each pair has one result for each digit of `fields`, which is a field's number.
UnstackParams DescribeUnstack(ffi::RemainingArgs operands, ffi::RemainingRets results,
                              std::string_view ranks, std::string_view fields) {
  const auto operand = [&](int index) { return Operand(operands, index); };
  UnstackParams params{
      .stacks = StacksOf(operand, nullptr),
      .results = {},
      .arithmetic = TypeOf(operand(1)),
      .batch_size = BatchSize(operand(0), 1),
  };
  for (const StackPosition& position : PositionsOf(ranks)) {
    const auto result = [&](int field) -> void* {
      const size_t index = fields.find('0' + field);
      if (index == fields.npos) return nullptr;
      return Data(Result(results, position.pair * fields.size() + index));
    };
    params.results.push_back({FieldsOf(result), position});
  }
  return params;
}

JAXKERN_HANDLER(allclose, DescribeAllclose, "ranks", "partials_rank", "equal_nan");
JAXKERN_HANDLER(compare_unstack, DescribeUnstack, "ranks", "fields");

// A program that exports `compare` allows the one custom call `jaxkern_compare`. So in an export
// the unstacking has that name too, and is recognised by its attribute `fields`.
XLA_FFI_Error* CompareOrExportedUnstack(XLA_FFI_CallFrame* frame) {
  if (frame->args.size > 0 && ffi::Dictionary(&frame->attrs).contains("fields")) {
    return compare_unstack_handler(frame);
  }
  return Handle<DescribeCompare>(frame, "ranks", "partials_rank", "equal_nan");
}

[[maybe_unused]] const bool compare_registered =
    Register<CompareOrExportedUnstack>("jaxkern_compare");

}  // namespace
}  // namespace jaxkern
