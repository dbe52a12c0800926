#include "python/bindings/messages.h"
#include "python/bindings/module.h"
#include "runtime/compiler/planner/layout_model.h"
#include "runtime/rank/rank_assignment.h"
#include "runtime/transport/identity.h"

namespace tugline {
namespace {

LayoutTrial to_trial(const py::kwargs& fields) {
  auto number = [&](const char* name) { return fields[name].cast<int>(); };
  auto flag = [&](const char* name) { return fields[name].cast<bool>(); };
  return {.mesh = {number("replicas"), number("stages"), number("tensor_parallel")},
          .hardware = {flag("on_gpus") ? Processor::kGpu : Processor::kCpu, number("threads"),
                       fields["oversubscription"].cast<double>(), number("ranks_per_host")},
          .shard_weights = flag("shard_weights"),
          .micro_batches = number("micro_batches"),
          .scale = fields["scale"].cast<double>(),
          .forward_passes = number("forward_passes"),
          .fills_bubbles = flag("fills_bubbles"),
          .holds_all = flag("holds_all")};
}

}  // namespace

void bind_layouts(py::module_& module) {
  py::class_<RankShare>(module, "RankShare")
      .def_readonly("threads", &RankShare::threads)
      .def_readonly("oversubscription", &RankShare::oversubscription)
      .def_readonly("ranks_per_host", &RankShare::ranks_per_host)
      .def_readonly("memory_bytes", &RankShare::memory_bytes);
  module.def("share_of_this_host", [](int ranks, int threads) {
    return least_share(std::vector(ranks, this_node("")), threads);
  });
  py::class_<Forecast>(module, "Forecast")
      .def_readonly("seconds", &Forecast::seconds)
      .def_readonly("peak_bytes", &Forecast::peak_bytes)
      .def_readonly("recomputing_seconds", &Forecast::recomputing_seconds)
      .def_readonly("recomputing_peak_bytes", &Forecast::recomputing_peak_bytes);
  py::class_<LayoutModel>(module, "LayoutModel")
      .def(
          py::init([](const py::dict& program, const py::dict& options, const py::dict& optimizer) {
            return std::make_unique<LayoutModel>(to_message<pb::Program>(program),
                                                 to_message<pb::PipelineOptions>(options),
                                                 to_message<pb::Optimizer>(optimizer));
          }))
      .def("forecast", [](LayoutModel& self, const py::kwargs& fields) {
        return self.forecast(to_trial(fields));
      });
}

}  // namespace tugline
