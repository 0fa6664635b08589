// The scaled sum of one chunk, which the residual add and the fused norms share.
#pragma once

#include "cpu/chunks.h"
#include "ops/add/summands.h"

namespace jaxkern {

template <typename X, typename S>
void AddChunks(const X* x, Arithmetic<S> x_scale, const S* residual, Arithmetic<S> residual_scale,
               int size, S* sum) {
  const ChunkReader xs(x, size);
  const ChunkReader residuals(residual, size);
  StoreChunk(sum, size, [&](int64_t lane) {
    return ScaledSum(xs[lane], x_scale, residuals[lane], residual_scale);
  });
}

}  // namespace jaxkern
