#include "actors/api/pipeline.h"

#include "python/bindings/messages.h"
#include "python/bindings/module.h"
#include "python/bindings/tensors.h"
#include "runtime/base/error.h"
#include "runtime/exec/optimizer_ops.h"
#include "runtime/kernels/optimizers.h"

namespace tugline {
namespace {

using PipelinePtr = std::unique_ptr<Pipeline, DeleteWithoutGil>;

PipelinePtr open_pipeline(const py::dict& fields, const py::dict& job_fields) {
  const auto options = to_message<pb::PipelineOptions>(fields);
  JobOptions job = to_job_options(job_fields);
  job.links_late = job_fields["links_late"].cast<bool>();
  job.equal_threads = job_fields["equal_threads"].cast<bool>();
  return PipelinePtr(without_gil([&] { return new Pipeline(options, job); }));
}

StepResult step(Pipeline& pipeline, const std::vector<std::tuple<int, int64_t, size_t>>& fields,
                const std::vector<py::list>& objects, const py::list& hyperparameters,
                StepKind kind) {
  std::vector<MicroBatch> micro_batches;
  micro_batches.reserve(fields.size());
  for (const auto& [program, rows, batch] : fields) micro_batches.push_back({program, rows, batch});
  Batches batches(objects.size());
  std::ranges::transform(objects, batches.begin(), to_tensors);
  const std::vector<at::Tensor> feeds = to_tensors(hyperparameters);
  return without_gil([&] { return pipeline.step(micro_batches, batches, feeds, kind); });
}

/// Returns each reply's tensors, or else its message.
template <class Request>
py::list call_snapshot_stores(Pipeline& pipeline,
                              const std::vector<std::pair<int, py::dict>>& fields) {
  std::vector<std::pair<int, Request>> requests;
  requests.reserve(fields.size());
  for (const auto& [rank, each] : fields) requests.emplace_back(rank, to_message<Request>(each));
  py::list replies;
  for (const auto& reply : without_gil([&] { return pipeline.call_snapshot_stores(requests); })) {
    reply.tensors ? replies.append(to_list(reply.tensors->tensors))
                  : replies.append(to_dict(reply.message));
  }
  return replies;
}

/// Returns each part's rank, and the fields of its `StoredShard` that say which elements it has.
py::list parts_of(const Pipeline& pipeline, const std::string& name) {
  py::list parts;
  for (const auto& [rank, slice, rows] : pipeline.parts_of(name)) {
    py::dict placement;
    if (slice) placement["slice"] = to_dict(*slice);
    if (rows)
      placement["rows"] = py::dict(py::arg("begin") = rows->first, py::arg("end") = rows->second);
    parts.append(py::make_tuple(rank, placement));
  }
  return parts;
}

py::list load_feeds(Pipeline& pipeline, const py::dict& fields,
                    const std::vector<py::list>& objects) {
  const auto load = to_message<pb::LoadFeeds>(fields);
  std::vector<std::vector<at::Tensor>> arguments(objects.size());
  std::ranges::transform(objects, arguments.begin(), to_tensors);
  py::list replies;
  for (const auto& each : without_gil([&] { return pipeline.load_feeds(load, arguments); }))
    replies.append(to_list(each));
  return replies;
}

Planner::Shares shares_of(const Pipeline& pipeline, const std::vector<int>& programs) {
  std::vector<MicroBatch> micro_batches;
  micro_batches.reserve(programs.size());
  for (const int program : programs) micro_batches.push_back({program, 1});
  return pipeline.shares_of(micro_batches);
}

void bind_steps(py::module_& module) {
  py::enum_<StepKind>(module, "StepKind")
      .value("EVALUATE", StepKind::kEvaluate)
      .value("DRY", StepKind::kDry)
      .value("TRAIN", StepKind::kTrain)
      .value("TRAIN_AND_EXPLAIN", StepKind::kTrainAndExplain);
  py::class_<GradientNames>(module, "GradientNames")
      .def_readonly("values", &GradientNames::values)
      .def_readonly("norm", &GradientNames::norm)
      .def_readonly("presence", &GradientNames::presence);
  py::class_<StepResult>(module, "StepResult")
      .def_readonly("loss", &StepResult::loss)
      .def_readonly("metrics", &StepResult::metrics)
      .def_readonly("divisor", &StepResult::divisor)
      .def_property_readonly("outputs",
                             [](const StepResult& self) { return to_list(self.outputs); })
      .def_property_readonly("not_finite",
                             [](const StepResult& self) { return to_text(self.not_finite); });
}

void bind_optimizers(py::module_& module) {
  py::class_<OptimizerSchema>(module, "OptimizerSchema")
      .def_readonly("hyperparameters", &OptimizerSchema::hyperparameters)
      .def_readonly("state", &OptimizerSchema::state);
  module.def("optimizer_schema", [](const std::string& name) {
    pb::Optimizer::Kind kind{};
    TUGLINE_CHECK(pb::Optimizer::Kind_Parse(name, &kind), "no optimiser '", name, "'");
    return schema_of(kind);
  });
  module.def("optimizer_state_name", &optimizer_state_name);
}

/// On its own, with no ranks to take its commands.
void bind_planner(py::module_& module) {
  py::class_<Planner::Planned>(module, "Planned")
      .def_readonly("id", &Planner::Planned::id)
      .def_readonly("state", &Planner::Planned::state)
      .def_readonly("changing", &Planner::Planned::changing);
  py::class_<Planner>(module, "Planner")
      .def(py::init(
          [](const py::dict& fields) { return Planner(to_message<pb::PipelineOptions>(fields)); }))
      .def("add_program",
           [](Planner& self, const py::dict& fields) {
             RankCommands commands;
             return self.add_program(to_message<pb::Program>(fields), commands);
           })
      .def("drop_program", [](Planner& self, int id) { self.drop_program(id); })
      .def("lay_out",
           [](Planner& self, const py::dict& fields) {
             self.lay_out(to_message<pb::PipelineOptions>(fields));
           })
      .def("set_optimizer",
           [](Planner& self, const py::dict& fields) {
             self.set_optimizer(to_message<pb::Optimizer>(fields));
           })
      .def("estimate", [](const Planner& self, std::optional<int> micro_batches) {
        return to_dict(self.estimate(micro_batches));
      });
}

}  // namespace

void bind_pipeline(py::module_& module) {
  bind_optimizers(module);
  bind_planner(module);
  bind_steps(module);
  py::class_<Pipeline, PipelinePtr>(module, "Pipeline")
      .def(py::init(&open_pipeline))
      .def_property_readonly("steps_done", &Pipeline::steps_done)
      .def_property_readonly("seed", &Pipeline::seed)
      .def("resume", &Pipeline::resume)
      .def("restart", &Pipeline::restart, ReleasesGil())
      .def(
          "lay_out",
          [](Pipeline& self, const py::dict& fields, bool keeps_programs) {
            const auto options = to_message<pb::PipelineOptions>(fields);
            without_gil([&] { self.lay_out(options, keeps_programs); });
          },
          py::arg("options"), py::arg("keeps_programs") = false)
      .def("rank_share", &Pipeline::share)
      .def("is_whole_on_rank_0", &Pipeline::is_whole_on_rank_0)
      .def("take_snapshot", &Pipeline::take_snapshot, ReleasesGil())
      .def("parts_of", &parts_of)
      .def("readers_of",
           [](const Pipeline& self, const py::dict& fields) {
             return self.readers_of(to_message<pb::Load>(fields));
           })
      .def("read_snapshots", &call_snapshot_stores<pb::ReadSnapshot>)
      .def("write_snapshots", &call_snapshot_stores<pb::WriteSnapshot>)
      .def("inspect_files", &call_snapshot_stores<pb::InspectFiles>)
      .def("throw_first_cause", &Pipeline::throw_first_cause, ReleasesGil())
      .def("nodes", [](const Pipeline& self) { return to_list(self.nodes()); })
      .def(
          "estimate",
          [](const Pipeline& self, std::optional<int> micro_batches) {
            return to_dict(self.estimate(micro_batches));
          },
          py::arg("micro_batches") = py::none())
      .def("begin_trace", &Pipeline::begin_trace)
      .def("end_trace", &Pipeline::end_trace)
      .def("add_program",
           [](Pipeline& self, const py::dict& fields) {
             auto program = to_message<pb::Program>(fields);
             return without_gil([&] { return self.add_program(std::move(program)); });
           })
      .def("drop_program", &Pipeline::drop_program, ReleasesGil())
      .def("close", &Pipeline::close, ReleasesGil())
      .def("set_optimizer",
           [](Pipeline& self, const py::dict& fields) {
             self.set_optimizer(to_message<pb::Optimizer>(fields));
           })
      .def("store",
           [](Pipeline& self, const Names& names, const py::list& objects) {
             const std::vector<at::Tensor> tensors = to_tensors(objects);
             without_gil([&] { self.store(names, tensors); });
           })
      .def("share",
           [](Pipeline& self, const Names& names, const py::list& objects) {
             const std::vector<at::Tensor> tensors = to_tensors(objects);
             without_gil([&] { self.store(names, tensors, /*shared=*/true); });
           })
      .def(
          "forget",
          [](Pipeline& self, const Names& names) {
            self.store(names, std::vector<at::Tensor>(names.size()));
          },
          ReleasesGil())
      .def("share_with_rank_0",
           [](Pipeline& self, const Names& names, const py::list& objects) {
             const std::vector<at::Tensor> tensors = to_tensors(objects);
             without_gil([&] { self.share_with_rank_0(names, tensors); });
           })
      .def(
          "load",
          [](Pipeline& self, const py::dict& fields, bool skips_rank_0) {
            const auto load = to_message<pb::Load>(fields);
            without_gil([&] { self.load(load, skips_rank_0); });
          },
          py::arg("load"), py::arg("skips_rank_0") = false)
      .def(
          "fetch",
          [](Pipeline& self, const Names& names, int replica) {
            return to_list(without_gil([&] { return self.fetch(names, replica); }));
          },
          py::arg("names"), py::arg("replica") = 0)
      .def("shares_of", &shares_of)
      .def("load_feeds", &load_feeds)
      .def("step", &step)
      .def("gradient_names", &Pipeline::gradient_names);
}

}  // namespace tugline
