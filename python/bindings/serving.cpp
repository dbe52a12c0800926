#include "actors/dist_model.h"
#include "python/bindings/messages.h"
#include "python/bindings/module.h"
#include "python/bindings/tensors.h"
#include "runtime/serving/model_source.h"
#include "runtime/serving/plan.h"

namespace tugline {
namespace {

/// From the dict of `DistModelConfig._fields`.
DistModelConfig to_config(const py::dict& fields) {
  auto number = [&](const char* name) { return fields[name].cast<int>(); };
  return {.model_dir = fields["model_dir"].cast<std::string>(),
          .program_desc = fields["program_desc"].cast<std::optional<Program>>(),
          .scope = fields["scope"].cast<std::shared_ptr<Scope>>(),
          .place = fields["place"].cast<std::string>(),
          .device_id = number("device_id"),
          .trainer_endpoints = fields["trainer_endpoints"].cast<Names>(),
          .current_endpoint = fields["current_endpoint"].cast<std::string>(),
          .nranks = fields["nranks"].cast<std::optional<int>>(),
          .local_rank = fields["local_rank"].cast<std::optional<int>>(),
          .mp_degree = number("mp_degree"),
          .pp_degree = number("pp_degree"),
          .mp_ring_id = number("mp_ring_id"),
          .pp_upstream_ring_id = number("pp_upstream_ring_id"),
          .pp_downstream_ring_id = number("pp_downstream_ring_id"),
          .enable_timer = fields["enable_timer"].cast<bool>(),
          .max_in_flight = number("max_in_flight"),
          .max_queue = number("max_queue"),
          .kv_cache_mb = number("kv_cache_mb"),
          .max_batch_tokens = number("max_batch_tokens"),
          .gpu_bytes = fields["gpu_bytes"].cast<int64_t>(),
          .extensions = to_message<pb::Extensions>(fields["extensions"]),
          .job = to_job_options(fields["job"])};
}

TimeLimit to_limit(std::optional<double> seconds) {
  return seconds ? TimeLimit(*seconds) : std::nullopt;
}

std::vector<DistModelTensor> to_inputs(const py::list& objects) {
  std::vector<DistModelTensor> inputs;
  for (const py::handle object : objects) {
    auto [name, data, lod] =
        object.cast<std::tuple<std::string, py::object, decltype(DistModelTensor::lod)>>();
    inputs.push_back({std::move(name), from_python(data), std::move(lod)});
  }
  return inputs;
}

py::list run_model(DistModel& model, const py::list& objects, std::optional<double> seconds) {
  const std::vector<DistModelTensor> inputs = to_inputs(objects);
  py::list outputs;
  for (const auto& [name, data, lod] :
       without_gil([&] { return model.run(inputs, to_limit(seconds)); }))
    outputs.append(py::make_tuple(name, to_python(data), lod));
  return outputs;
}

}  // namespace

void bind_serving(py::module_& module) {
  module.def("estimate_serving", [](const std::string& folder, int pp_degree, int mp_degree) {
    return to_dict(plan_serving(read_exported(folder), {pp_degree, mp_degree}).estimate);
  });

  using CallPtr = std::unique_ptr<PendingCall, DeleteWithoutGil>;
  py::class_<PendingCall, CallPtr>(module, "PendingCall")
      .def("next_token", &PendingCall::next_token, ReleasesGil())
      .def("logprobs",
           [](const PendingCall& self) -> py::object {
             const auto& logprobs = self.logprobs();
             return logprobs ? py::object(to_dict(*logprobs)) : py::none();
           })
      .def("cached_tokens", &PendingCall::cached_tokens)
      .def("cancel", &PendingCall::cancel, ReleasesGil());

  using ModelPtr = std::unique_ptr<DistModel, DeleteWithoutGil>;
  py::class_<DistModel, ModelPtr>(module, "DistModel")
      .def(py::init(
          [](const py::dict& fields) { return ModelPtr(new DistModel(to_config(fields))); }))
      .def("init", &DistModel::init, ReleasesGil())
      .def("nodes", [](const DistModel& self) { return to_list(self.nodes()); })
      .def("run", &run_model)
      .def("generate",
           [](DistModel& self, const py::dict& fields, const py::list& objects,
              std::optional<double> seconds) {
             const auto generation = to_message<pb::Generation>(fields);
             const std::vector<DistModelTensor> inputs = to_inputs(objects);
             return CallPtr(without_gil(
                 [&] { return self.generate(generation, to_limit(seconds), inputs).release(); }));
           })
      .def("stats",
           [](const DistModel& self) { return to_dict(without_gil([&] { return self.stats(); })); })
      .def("end_tokens", &DistModel::end_tokens)
      .def("close", &DistModel::close, ReleasesGil());
}

}  // namespace tugline
