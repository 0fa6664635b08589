// The CUDA kernels' planners, in the CPU module, so that tests can run them for any GPU without
// one. Each gives its plan's fields as a tuple, or None.
#pragma once

#include "cuda/tile_plan.h"
#include "nanobind/nanobind.h"
#include "ops/group_norm/cuda/plan.h"
#include "ops/norm/cuda/backward_plan.h"
#include "ops/norm/cuda/forward_plan.h"
#include "ops/norm/cuda/pipeline_plan.h"
#include "ops/sample/cuda/plan.h"
#include "ops/score/cuda/plan.h"

namespace jaxkern {

inline void ExportPlanners(nanobind::module_ module) {
  namespace nb = nanobind;
  nb::class_<DeviceLimits>(module, "DeviceLimits")
      .def(nb::init<int, int64_t, int64_t, int64_t, int, bool>());
  nb::class_<ForwardRows>(module, "ForwardRows")
      .def(nb::init<int64_t, int64_t, int, int, bool, int>());
  nb::class_<BackwardRows>(module, "BackwardRows").def(nb::init<int64_t, int, int, bool>());

  module.def("few_rows", [](const DeviceLimits& limits, const ForwardRows& call) -> nb::object {
    const auto plan = PlanFewRows(limits, call);
    if (!plan) return nb::none();
    return nb::make_tuple(plan->packs, plan->warps);
  });
  module.def("block_rows", [](const DeviceLimits& limits, const ForwardRows& call) -> nb::object {
    const auto plan = PlanBlockRows(limits, call);
    if (!plan) return nb::none();
    return nb::make_tuple(plan->block.lanes, plan->block.rows, plan->packs, plan->shared_bytes);
  });
  module.def("wide_rows", [](const DeviceLimits& limits, const ForwardRows& call) -> nb::object {
    const auto plan = PlanWideRows(limits, call);
    if (!plan) return nb::none();
    return nb::make_tuple(plan->block.lanes, plan->block.cluster, plan->shared_bytes);
  });
  module.def(
      "backward_rows", [](const DeviceLimits& limits, const BackwardRows& call) -> nb::object {
        const auto plan = PlanBackwardRows(limits, call);
        if (!plan) return nb::none();
        return nb::make_tuple(plan->block.lanes, plan->block.rows, plan->block.cluster, plan->packs,
                              plan->stages, plan->prefetch_rows, plan->shared_bytes);
      });
  module.def(
      "pipeline", [](const DeviceLimits& limits, int64_t width, bool backward) -> nb::object {
        const auto plan =
            PlanPipeline(limits, width, backward ? kBackwardPipeline : kForwardPipeline);
        if (!plan) return nb::none();
        return nb::make_tuple(plan->lanes, plan->cluster, plan->step_rows, plan->shared_bytes);
      });
  module.def("tiles", [](const DeviceLimits& limits, int64_t width, int64_t inner, int pack_size,
                         int staged_bytes, int value_bytes) {
    const auto plan = TilePlan::For(limits, width, inner, pack_size, staged_bytes, value_bytes);
    return nb::make_tuple(plan.lanes, plan.lines, plan.staged_steps, plan.steps, plan.tiles_per_row,
                          plan.shared_bytes);
  });
  module.def("group_norm", [](const DeviceLimits& limits, int64_t samples, int64_t positions,
                              int64_t channels, int64_t groups, bool channels_last, int pack_size,
                              int element_bytes, int inputs, int64_t max_parts) {
    const int value_bytes = std::max(element_bytes, 4);
    const group_norm::Planner planner(
        limits, {samples, positions, channels, groups, channels / groups, channels_last},
        {pack_size, element_bytes, inputs, value_bytes, (inputs == 1 ? 3 : 2) * value_bytes});
    const auto fields = [](const std::optional<group_norm::Plan>& plan) -> nb::object {
      if (!plan) return nb::none();
      return nb::make_tuple(plan->threads, plan->channels, plan->slabs, plan->lines, plan->parts,
                            plan->steps, plan->shared_bytes, plan->slabs_at_once);
    };
    return nb::make_tuple(fields(planner.InClusters()), fields(planner.InGrid(max_parts)),
                          fields(planner.ForPartials(max_parts)), fields(planner.ForResults()));
  });
  module.def(
      "sample", [](const DeviceLimits& limits, int64_t rows, int segments, int64_t static_bytes) {
        const SamplePlan plan = PlanSample(limits, rows, segments, static_bytes);
        return nb::make_tuple(plan.cluster, plan.layout.cached_segments, plan.layout.Bytes());
      });
  module.def("scores",
             [](const DeviceLimits& limits, int64_t rows, int64_t row_bytes, bool keeps_row) {
               const ScorePlan plan = PlanScores(limits, rows, row_bytes, keeps_row);
               return nb::make_tuple(plan.block.lanes, plan.block.rows, plan.block.cluster,
                                     plan.cached_packs, plan.shared_bytes);
             });
}

}  // namespace jaxkern
