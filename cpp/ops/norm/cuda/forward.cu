// Chooses the forward kernel.
#include "cuda/launch.cuh"
#include "ops/norm/cuda/forward.cuh"

namespace jaxkern {
namespace {

bool SuitsRowKernels(const NormParams& params) {
  const Summands& in = params.summands;
  const int64_t group_rows = GroupRows(params), groups = params.shape.rows / group_rows;
  const auto follows_groups = [&](const Shared<char>& parameter) {
    return parameter.entry_size == 0 || parameter.elements_per_entry == group_rows;
  };
  return params.shape.inner == 1 && follows_groups(params.weight) && follows_groups(params.bias) &&
         group_rows <= INT32_MAX && groups == GridY(groups) &&
         Aligned(16, in.x, in.residual, params.weight.data, params.bias.data, params.y, params.sum);
}

}  // namespace

void LaunchOnCuda(Stream stream, const NormParams& params) {
  const bool launched = SuitsRowKernels(params) &&
                        (TryLaunchPipeline(stream, params) ||
                         (PrefersWideRows(RowsOf(params)) && TryLaunchWideRows(stream, params)) ||
                         TryLaunchFewRows(stream, params) || TryLaunchRows(stream, params) ||
                         TryLaunchWideRows(stream, params));
  if (!launched) LaunchColumns(stream, params);
}

}  // namespace jaxkern
