// Gives each call of group norm, in either direction, the first kernel that serves it.
#include "ops/group_norm/cuda/in_clusters.cuh"
#include "ops/group_norm/cuda/in_grid.cuh"
#include "ops/group_norm/cuda/in_tiles.cuh"

namespace jaxkern {
namespace group_norm {
namespace {

// `arrays` are those that are shaped like x.
template <template <typename> class Direction>
void LaunchDirection(Stream stream, const auto& params, const auto*... arrays) {
  const GroupNormShape& shape = params.shape;
  // No slab or group is empty, and a part has many elements, so this bounds every grid.
  if (shape.samples * shape.channels > INT32_MAX) {
    throw std::invalid_argument("group_norm takes fewer than 2^31 channels in all its samples");
  }
  const int64_t contiguous = shape.channels_last ? shape.channels : shape.positions;
  VisitFloat(params.type, [&]<typename T>(T) {
    using Typed = Direction<Arithmetic<T>>;
    const Typed direction{params};
    // f64 and odd sizes are rare, so they get only the general kernels, an element at a time.
    if constexpr (!std::is_same_v<T, double>) {
      if (contiguous % kPackSize<T> == 0 && Aligned(16, arrays...)) {
        if (TryLaunchClusters<Typed, T, kPackSize<T>>(stream, direction)) return;
        if (TryLaunchGrid<Typed, T, kPackSize<T>>(stream, direction)) return;
        return LaunchTiles<Typed, T, kPackSize<T>>(stream, direction);
      }
    }
    LaunchTiles<Typed, T, 1>(stream, direction);
  });
}

}  // namespace
}  // namespace group_norm

void LaunchOnCuda(Stream stream, const GroupNormParams& params) {
  group_norm::LaunchDirection<group_norm::Forward>(stream, params, params.x, params.y);
}

void LaunchOnCuda(Stream stream, const GroupNormBackwardParams& params) {
  group_norm::LaunchDirection<group_norm::Backward>(stream, params, params.x, params.dy, params.dx);
}

}  // namespace jaxkern
