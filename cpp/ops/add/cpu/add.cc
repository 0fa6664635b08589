#include "cpu/workers.h"

#include "ops/add/add.h"
#include "ops/add/cpu/add_chunks.h"

namespace jaxkern {

void RunOnCpu(const Workers& workers, const AddParams& params) {
  VisitSummands(params.summands, [&]<typename X, typename S>(X, S) {
    ParallelFor(workers, params.size, sizeof(X) + 2 * sizeof(S), [&](int64_t begin, int64_t end) {
      const X* x = static_cast<const X*>(params.summands.x) + begin;
      const S* residual = static_cast<const S*>(params.summands.residual) + begin;
      S* sum = static_cast<S*>(params.sum) + begin;
      const Arithmetic<S> x_scale = params.summands.x_scale;
      const Arithmetic<S> residual_scale = params.summands.residual_scale;
      ForEachChunk(end - begin, [=](int64_t at, int size) {
        Prefetch(x + at), Prefetch(residual + at), Prefetch(sum + at);
        AddChunks(x + at, x_scale, residual + at, residual_scale, size, sum + at);
      });
    });
  });
}

}  // namespace jaxkern
