#include "runtime/compiler/sharding/batch_cut.h"

#include <pybind11/functional.h>

#include "python/bindings/messages.h"
#include "python/bindings/module.h"
#include "python/bindings/tensors.h"
#include "runtime/program/function.h"

namespace tugline {
namespace {

using sharding::BatchCut;
using sharding::BatchDim;
using sharding::BatchQuery;
using sharding::Join;

void bind_query(py::module_& module) {
  py::class_<BatchDim>(module, "BatchDim")
      .def(py::init<int, int64_t>())
      .def_readonly("dim", &BatchDim::dim)
      .def_readonly("repeats", &BatchDim::repeats);
  py::class_<BatchQuery>(module, "BatchQuery")
      .def(py::init())
      .def_readwrite("rows", &BatchQuery::rows)
      .def_readwrite("micro_batch_rows", &BatchQuery::micro_batch_rows)
      .def_readwrite("feeds", &BatchQuery::feeds)
      .def_readwrite("micro_batch_sizes", &BatchQuery::micro_batch_sizes)
      .def_readwrite("differing", &BatchQuery::differing)
      .def_readwrite("resized", &BatchQuery::resized)
      .def_readwrite("differentiable", &BatchQuery::differentiable)
      .def_readwrite("weights", &BatchQuery::weights)
      .def_readwrite("probe", &BatchQuery::probe);
}

void bind_cut(py::module_& module) {
  py::enum_<Join::Kind>(module, "JoinKind")
      .value("CONCATENATE", Join::Kind::kConcatenate)
      .value("SUM", Join::Kind::kSum)
      .value("MEAN", Join::Kind::kMean)
      .value("MAX", Join::Kind::kMax)
      .value("MIN", Join::Kind::kMin)
      .value("ANY", Join::Kind::kAny);
  py::class_<Join>(module, "Join")
      .def_readonly("variable", &Join::variable)
      .def_readonly("kind", &Join::kind)
      .def_readonly("along", &Join::along)
      .def_readonly("is_early", &Join::is_early)
      .def_readonly("is_overwritten", &Join::is_overwritten);
  py::class_<BatchCut>(module, "BatchCut")
      .def_readonly("obstacle", &BatchCut::obstacle)
      .def_readonly("obstacle_op", &BatchCut::obstacle_op)
      .def_readonly("joins", &BatchCut::joins)
      .def_readonly("tail", &BatchCut::tail)
      .def_readonly("early", &BatchCut::early)
      .def_readonly("statistics", &BatchCut::statistics)
      .def_readonly("drawn_once", &BatchCut::drawn_once)
      .def_readonly("likelihoods", &BatchCut::likelihoods)
      .def_readonly("denominators", &BatchCut::denominators)
      .def_readonly("is_linear", &BatchCut::is_linear)
      .def_readonly("mixing_op", &BatchCut::mixing_op);
  module.def("cut_batch", [](const py::dict& program, const BatchQuery& query) {
    return sharding::cut_batch(to_message<pb::Program>(program), query);
  });
}

}  // namespace

void bind_batch_cut(py::module_& module) {
  bind_query(module);
  bind_cut(module);
  module.attr("ONCE_A_STEP") = kOnceAStep;
  py::class_<Function>(module, "Function")
      .def(py::init([](const py::dict& program, const std::string& device) {
        return std::make_unique<Function>(to_message<pb::Program>(program), c10::Device(device));
      }))
      .def("run", [](Function& self, const py::list& feeds, uint64_t seed, uint64_t step) {
        const std::vector<at::Tensor> tensors = to_tensors(feeds);
        return to_list(without_gil([&] { return self.run(tensors, {seed, step, 0}); }));
      });
}

}  // namespace tugline
