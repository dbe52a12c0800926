#include "runtime/ctr/trainer.h"

#include <ATen/ops/tensor.h>

#include "python/bindings/messages.h"
#include "python/bindings/parameter_server_job.h"
#include "python/bindings/tensors.h"
#include "runtime/device/gpu_library.h"

namespace tugline {
namespace {

/// A trainer refers to its job's router, and so is used only while the job is open.
struct ServerTrainer {
  template <class Work>
  auto use(const Work& work) {
    return server.with_rpc([&](RpcRouter&) { return work(trainer); });
  }

  const ParameterServerHandle& server;
  Trainer trainer;
};

Trainer::OnPass with_gil(const py::function& on_pass) {
  return [&on_pass](PassResult result) {
    const py::gil_scoped_acquire held;
    on_pass(std::move(result));
  };
}

void bind_results(py::module_& module) {
  py::class_<Scores>(module, "Scores")
      .def_readonly("examples", &Scores::examples)
      .def_readonly("auc", &Scores::auc)
      .def_readonly("log_loss", &Scores::log_loss)
      .def_readonly("predicted_rate", &Scores::predicted_rate)
      .def_readonly("actual_rate", &Scores::actual_rate);
  py::class_<PassResult>(module, "PassResult")
      .def_readonly("scores", &PassResult::scores)
      .def_readonly("steps_done", &PassResult::steps_done)
      .def_property_readonly(
          "labels",
          [](const PassResult& self) { return to_python(at::tensor(self.labels, at::kFloat)); })
      .def_property_readonly("ids",
                             [](const PassResult& self) {
                               py::list ids;
                               for (const std::string& id : self.ids) ids.append(to_text(id));
                               return ids;
                             })
      .def_property_readonly("outputs",
                             [](const PassResult& self) { return to_list(self.outputs); });
}

}  // namespace

void bind_trainer(py::module_& module) {
  bind_results(module);
  module.def("require_gpu", [](int index) {
    const GpuLibrary& library = require_gpu(index);
    return std::pair(library.count(), c10::DeviceTypeName(library.type, /*lower_case=*/true));
  });
  py::class_<ServerTrainer>(module, "Trainer")
      .def(py::init([](const ParameterServerHandle& server, const py::dict& table_fields,
                       const py::dict& option_fields, const py::dict& model_fields) {
             const auto table = to_message<pb::TableSpec>(table_fields);
             const auto options = to_message<pb::TrainerOptions>(option_fields);
             const auto model = to_message<pb::DenseModel>(model_fields);
             return server.with_rpc([&](RpcRouter& rpc) {
               return std::make_unique<ServerTrainer>(
                   server, Trainer(rpc, table, options, model, check_signals));
             });
           }),
           py::keep_alive<1, 2>())
      .def_property(
          "steps_done", [](const ServerTrainer& self) { return self.trainer.steps_done; },
          [](ServerTrainer& self, uint64_t steps) { self.trainer.steps_done = steps; })
      .def("store",
           [](ServerTrainer& self, const Names& names, const py::list& objects) {
             const std::vector<at::Tensor> tensors = to_tensors(objects);
             self.use([&](Trainer& trainer) { trainer.store(names, tensors); });
           })
      .def("fetch",
           [](ServerTrainer& self, const Names& names) {
             return to_list(self.use([&](Trainer& trainer) { return trainer.fetch(names); }));
           })
      .def("store_in_worker",
           [](ServerTrainer& self, int worker, const Names& names, const py::list& objects) {
             const std::vector<at::Tensor> tensors = to_tensors(objects);
             self.use([&](Trainer& trainer) { trainer.store_in_worker(worker, names, tensors); });
           })
      .def("fetch_from_worker",
           [](ServerTrainer& self, int worker, const Names& names) {
             return to_list(self.use(
                 [&](Trainer& trainer) { return trainer.fetch_from_worker(worker, names); }));
           })
      .def("tally",
           [](const ServerTrainer& self) {
             return to_python(at::tensor(self.trainer.score_counters(), at::kDouble));
           })
      .def("train",
           [](ServerTrainer& self, ExampleSource& source, uint64_t epoch, size_t shuffle_window,
              std::vector<int64_t> stops, const py::function& on_pass, int64_t steps,
              const py::object& tally) {
             const EpochPlan plan{epoch, shuffle_window, std::move(stops)};
             EpochProgress progress{steps};
             if (!tally.is_none()) {
               const at::Tensor given = from_python(tally).contiguous();
               const auto* values = given.const_data_ptr<double>();
               progress.score_counters.assign(values, values + given.numel());
             }
             return self.use([&](Trainer& trainer) {
               return trainer.train(source, plan, with_gil(on_pass), progress);
             });
           })
      .def("predict", [](ServerTrainer& self, ExampleSource& source, const py::function& on_pass) {
        return self.use(
            [&](Trainer& trainer) { return trainer.predict(source, with_gil(on_pass)); });
      });
}

}  // namespace tugline
