#include "python/bindings/site.h"

#include "runtime/node/seating.h"

namespace tugline {

void bind_site(py::module_& module) {
  using SitePtr = std::unique_ptr<SiteHandle, DeleteWithoutGil>;
  py::class_<SiteHandle, SitePtr>(module, "Site")
      .def(py::init([](const py::dict& fields, int workers) {
             JobOptions options = to_job_options(fields);
             options.workers = workers;
             return SitePtr(without_gil([&] { return new SiteHandle(options); }));
           }),
           py::arg("job"), py::arg("workers") = 0)
      .def("nodes",
           [](const SiteHandle& self) {
             return to_list(without_gil([&] { return self.site()->nodes(); }));
           })
      .def(
          "default_threads",
          [](const SiteHandle& self, const std::vector<int>& workers, int rank) {
            return default_threads(self.site()->nodes(), workers, rank);
          },
          ReleasesGil())
      .def("adopt_table_shards", &SiteHandle::adopt_table_shards, ReleasesGil())
      .def("close", &SiteHandle::close, ReleasesGil());
  bind_table(module);
}

}  // namespace tugline
