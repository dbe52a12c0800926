#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <memory>

#include "actors/job/job.h"

/// What the parts of tugline._core share.
namespace tugline {

namespace py = pybind11;

using Names = std::vector<std::string>;
using ReleasesGil = py::call_guard<py::gil_scoped_release>;

/// A compute thread may need the GIL to free a tensor, so never wait for one while holding it.
/// A forked child has no such thread to wait for, and leaves its parent's object as it is.
struct DeleteWithoutGil {
  template <class Object>
  void operator()(Object* object) const {
    if (!home.is_current()) return;
    const py::gil_scoped_release released;
    delete object;
  }

  OwningProcess home;
};

template <class Work>
auto without_gil(const Work& work) {
  const py::gil_scoped_release released;
  return work();
}

/// Call it without the GIL. It throws on Ctrl-C.
void check_signals();

/// From the dict of `_cluster.ranks.job_options`. Waits then end on Ctrl-C.
JobOptions to_job_options(const py::dict& fields);

/// The host and pid of each.
py::list to_list(const std::vector<pb::Join>& nodes);

void bind_pipeline(py::module_& module);
void bind_layouts(py::module_& module);
void bind_batch_cut(py::module_& module);
void bind_program(py::module_& module);
void bind_python_kernel(py::module_& module);
void bind_fleet(py::module_& module);
void bind_parameter_server(py::module_& module);
void bind_trainer(py::module_& module);
void bind_export(py::module_& module);
void bind_serving(py::module_& module);
void bind_data(py::module_& module);

}  // namespace tugline
