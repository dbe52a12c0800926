#include "python/bindings/parameter_server_job.h"

#include "runtime/rank/rank_assignment.h"

namespace tugline {

void bind_parameter_server(py::module_& module) {
  using ServerPtr = std::unique_ptr<ParameterServerHandle, DeleteWithoutGil>;
  py::class_<ParameterServerHandle, ServerPtr>(module, "ParameterServerJob")
      .def(py::init([](const py::dict& fields, int workers) {
             JobOptions options = to_job_options(fields);
             options.workers = workers;
             return ServerPtr(without_gil([&] { return new ParameterServerHandle(options); }));
           }),
           py::arg("job"), py::arg("workers") = 0)
      .def("nodes",
           [](const ParameterServerHandle& self) {
             return to_list(without_gil([&] { return self.server()->nodes(); }));
           })
      .def(
          "default_threads",
          [](const ParameterServerHandle& self, const std::vector<int>& workers, int rank) {
            return default_threads(self.server()->nodes(), workers, rank);
          },
          ReleasesGil())
      .def("adopt_table_shards", &ParameterServerHandle::adopt_table_shards, ReleasesGil())
      .def("close", &ParameterServerHandle::close, ReleasesGil());
  bind_table(module);
}

}  // namespace tugline
