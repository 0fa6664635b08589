// What the backward kernels share.
#pragma once

#include "cuda/launch.cuh"
#include "ops/norm/backward.h"
#include "ops/norm/cuda/arithmetic.cuh"
#include "ops/norm/cuda/backward_plan.h"

namespace jaxkern {

// Each of these writes dx and dresidual, and leaves the parameters' sums in the workspace, not yet
// multiplied by out_scale. It returns how many parts of each group it used.

// 0, with nothing launched, unless the rows are wide and of 16-bit floats, with the usual options.
int64_t TryLaunchPipeline(Stream stream, const NormBackwardParams& params);

// 0, with nothing launched, if the rows are not contiguous and aligned or do not fit on chip.
int64_t TryLaunchRows(Stream stream, const NormBackwardParams& params);

// Serves any shape.
int64_t LaunchColumns(Stream stream, const NormBackwardParams& params);

// Adds up each group's first `parts` in the workspace, and stores the gradients that are wanted.
void LaunchAddParts(Stream stream, const ParameterGradients& gradients, int64_t parts,
                    int64_t width, DType input_type, double out_scale);

// The most parts into which a kernel that has `workers` in all should divide each group.
inline int64_t PartsPerGroup(const ParameterGradients& gradients, int64_t workers) {
  const int64_t share = std::max<int64_t>(workers / gradients.groups, 1);
  return gradients.AreWanted() ? std::min(share, gradients.parts) : share;
}

// Calls visit(S{}, Y{}) with the element types of the sum and of dy.
template <typename F>
void VisitSumAndDy(DType sum_type, DType y_type, const F& visit) {
  VisitFloat(sum_type, [&]<typename S>(S) {
    VisitFloat(y_type, [&]<typename Y>(Y) {
      if constexpr (std::is_same_v<S, Y> || sizeof(S) + sizeof(Y) == 6) {
        visit(S{}, Y{});
      } else {
        throw std::invalid_argument("no kernel for this pair of dtypes");
      }
    });
  });
}

template <typename F>
void VisitSumAndDy(const NormBackwardParams& params, const F& visit) {
  VisitSumAndDy(params.sum_type, params.y_type, visit);
}

template <typename S, typename Y>
constexpr int kBackwardPackSize = BackwardPackSize(sizeof(S), sizeof(Y));

// The parameters with their types, and scalars that need no conversion on the device.
template <typename S, typename Y>
struct TypedBackward {
  using A = Arithmetic<S>;

  const S* sum;
  const Statistics<A>* statistics;
  const Y* dy;
  const S* dsum;
  void* dx;
  S* dresidual;
  A* partial_sums;  // null if neither parameter's gradient is wanted
  Shared<char> weight;
  int64_t size;  // in elements
  int64_t group_rows;
  int64_t workspace_parts;
  A x_scale;
  A residual_scale;
  DType weight_type;
  DType x_type;
  bool wants_dweight;
  bool wants_dbias;
  NormOptions<A> options;

  explicit TypedBackward(const NormBackwardParams& params)
      : sum(static_cast<const S*>(params.sum)),
        statistics(static_cast<const Statistics<A>*>(params.statistics)),
        dy(static_cast<const Y*>(params.dy)),
        dsum(static_cast<const S*>(params.dsum)),
        dx(params.dx),
        dresidual(static_cast<S*>(params.dresidual)),
        partial_sums(params.gradients.AreWanted() ? static_cast<A*>(params.gradients.workspace)
                                                  : nullptr),
        weight(params.weight),
        size(params.shape.rows * params.shape.width * params.shape.inner),
        group_rows(params.shape.rows / params.gradients.groups),
        workspace_parts(params.gradients.parts),
        x_scale(params.x_scale),
        residual_scale(params.residual_scale),
        weight_type(params.weight_type),
        x_type(params.x_type),
        wants_dweight(params.gradients.weight),
        wants_dbias(params.gradients.bias),
        options(params.options.As<A>()) {}

  bool IsAligned() const { return Aligned(16, sum, dy, dsum, dx, dresidual); }

  // What dy is multiplied by.
  __device__ A Gain(A weight) const { return options.out_scale * (weight + options.weight_offset); }

  // A part's sums for the weight; those for the bias follow them.
  __device__ A* PartSums(int64_t group, int64_t part, int64_t width) const {
    return partial_sums + (group * workspace_parts + part) * 2 * width;
  }

  // Calls store(address, pack) for dx and for dresidual, from element `at` on.
  template <int N, typename F>
  __device__ __forceinline__ void StoreGradients(int64_t at, const Pack<A, N>& ds,
                                                 const F& store) const {
    const auto store_scaled = [&]<typename T>(T* to, A scale) {
      Pack<A, N> scaled;
#pragma unroll
      for (int i = 0; i < N; ++i) scaled[i] = ds[i] * scale;
      store(to + at, Narrow<T>(scaled));
    };
    if constexpr (std::is_same_v<S, float>) {
      VisitBeside<A>(x_type, [&]<typename X>(X) { store_scaled(static_cast<X*>(dx), x_scale); });
    } else {
      store_scaled(static_cast<S*>(dx), x_scale);
    }
    if (dresidual) store_scaled(dresidual, residual_scale);
  }
};

}  // namespace jaxkern
