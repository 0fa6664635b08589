#include "common/handler.h"
#include "compare/close.h"

namespace jaxkern {
namespace {

// The last `rank` axes of both operands have equal lengths, or length 1.
BroadcastAxes MergeAxes(Buffer a, Buffer b, int rank) {
  BroadcastAxes axes{};
  int64_t a_size = 1, b_size = 1;
  for (int axis = -1; axis >= -rank; --axis) {
    const int64_t size = std::max(Dim(a, axis), Dim(b, axis));
    if (size == 1) continue;
    const int64_t a_stride = Dim(a, axis) == 1 ? 0 : a_size;
    const int64_t b_stride = Dim(b, axis) == 1 ? 0 : b_size;
    a_size *= Dim(a, axis);
    b_size *= Dim(b, axis);
    const int last = axes.rank - 1;
    if (last >= 0 && !a_stride == !axes.a_strides[last] && !b_stride == !axes.b_strides[last]) {
      axes.sizes[last] *= size;
      continue;
    }
    if (axes.rank == BroadcastAxes::kMaxRank)
      throw std::invalid_argument("too many broadcast axes");
    axes.sizes[axes.rank] = size;
    axes.a_strides[axes.rank] = a_stride;
    axes.b_strides[axes.rank++] = b_stride;
  }
  return axes.rank > 0 ? axes : BroadcastAxes{1, {1}, {1}, {1}};
}

AllcloseParams DescribeAllclose(Buffer a, Buffer b, Buffer rtol, Buffer atol, Output results,
                                int64_t rank, bool equal_nan) {
  const int64_t batch_size = BatchSize(*results, 0);
  return {
      .a = Share<char>(a, rank, batch_size),
      .b = Share<char>(b, rank, batch_size),
      .rtol = Share<char>(rtol, 0, batch_size),
      .atol = Share<char>(atol, 0, batch_size),
      .results = Data<bool>(*results),
      .batch_size = batch_size,
      .axes = MergeAxes(a, b, rank),
      .a_type = TypeOf(a),
      .b_type = TypeOf(b),
      .element_bytes = ElementBytes(a),
      .equal_nan = equal_nan,
  };
}

JAXKERN_HANDLER(allclose, DescribeAllclose,
                Bind()
                    .Arg<Buffer>()  // a
                    .Arg<Buffer>()  // b
                    .Arg<Buffer>()  // rtol
                    .Arg<Buffer>()  // atol
                    .Ret<Buffer>()  // results
                    .Attr<int64_t>("rank")
                    .Attr<bool>("equal_nan"));

}  // namespace
}  // namespace jaxkern
