// tugline._core. Its types are in python/tugline/_core.pyi.

#include "python/bindings/module.h"

#include "python/bindings/errors.h"
#include "python/bindings/messages.h"
#include "runtime/rank/rank_assignment.h"
#include "runtime/transport/address.h"
#include "runtime/transport/cpu_limits.h"

namespace tugline {

void check_signals() {
  const py::gil_scoped_acquire held;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

JobOptions to_job_options(const py::dict& fields) {
  return {.ranks = fields["ranks"].cast<int>(),
          .threads = fields["threads"].cast<int>(),
          .gpu = fields["gpu"].cast<std::optional<int>>(),
          .timeout = std::chrono::duration<double>(fields["timeout"].cast<double>()),
          .node_program = fields["node_program"].cast<std::string>(),
          .address = fields["address"].cast<std::string>(),
          .join_timeout = std::chrono::duration<double>(fields["join_timeout"].cast<double>()),
          .tls = fields["tls"].cast<bool>(),
          .restarts = fields["restarts"].cast<bool>(),
          .saves_on_sigterm = fields["saves_on_sigterm"].cast<bool>(),
          .torch_version = fields["torch_version"].cast<std::string>(),
          .check_interrupt = check_signals};
}

py::list to_list(const std::vector<pb::Join>& nodes) {
  py::list described;
  for (const pb::Join& node : nodes)
    described.append(py::make_tuple(to_text(node.host()), node.pid()));
  return described;
}

}  // namespace tugline

PYBIND11_MODULE(_core, module) {
  tugline::translate_errors();
  module.def("parse_address", [](const std::string& text) {
    const auto address = tugline::Address::parse(text);
    return std::pair(address.host, address.port);
  });
  module.def("usable_cpus", [] {
    tugline::pb::Join node;
    tugline::add_cpu_limits(node);
    node.clear_max_threads();
    return tugline::default_threads({node}, {0}, 0);
  });
  module.def("dismiss_nodes", [](const pybind11::dict& fields, bool has_failed) {
    const tugline::JobOptions options = tugline::to_job_options(fields);
    tugline::without_gil([&] { tugline::dismiss_nodes(options, has_failed); });
  });
  tugline::bind_layouts(module);
  tugline::bind_pipeline(module);
  tugline::bind_batch_cut(module);
  tugline::bind_program(module);
  tugline::bind_python_kernel(module);
  tugline::bind_fleet(module);
  tugline::bind_export(module);
  tugline::bind_serving(module);
  tugline::bind_data(module);
  tugline::bind_parameter_server(module);
  tugline::bind_trainer(module);
}
