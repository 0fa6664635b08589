#include "common/cpu.h"

#include "add/add.h"

namespace jaxkern {

void RunOnCpu(const Workers& workers, const AddParams& params) {
  VisitSummands(params.summands, [&]<typename X, typename S>(X, S) {
    ParallelFor(workers, params.size, sizeof(X) + 2 * sizeof(S), [&](int64_t begin, int64_t end) {
      const X* x = static_cast<const X*>(params.summands.x);
      const S* residual = static_cast<const S*>(params.summands.residual);
      S* sum = static_cast<S*>(params.sum);
      const Arithmetic<S> x_scale = params.summands.x_scale;
      const Arithmetic<S> residual_scale = params.summands.residual_scale;
#pragma omp simd
      for (int64_t i = begin; i < end; ++i) {
        Store(sum + i, ScaledSum(Load(x + i), x_scale, Load(residual + i), residual_scale));
      }
    });
  });
}

}  // namespace jaxkern
