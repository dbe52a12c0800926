#include "runtime/compiler/sharding/batch_cut.h"

#include <pybind11/functional.h>

#include "python/bindings/messages.h"
#include "python/bindings/module.h"
#include "python/bindings/tensors.h"
#include "runtime/ir/compaction.h"
#include "runtime/program/function.h"

namespace tugline {
namespace {

using sharding::BatchCut;
using sharding::BatchQuery;
using sharding::Join;

void bind_query(py::module_& module) {
  py::enum_<ir::ReduceOp>(module, "ReduceOp")
      .value("NONE", ir::ReduceOp::kNone)
      .value("SUM", ir::ReduceOp::kSum)
      .value("MEAN", ir::ReduceOp::kMean)
      .value("MAX", ir::ReduceOp::kMax)
      .value("MIN", ir::ReduceOp::kMin);
  py::class_<ir::Placement>(module, "Placement")
      .def_static("sharded", [](int dim) { return ir::Placement::sharded(dim); })
      .def_property_readonly("is_sharded", &ir::Placement::is_sharded)
      .def_readonly("dim", &ir::Placement::dim)
      .def_property_readonly("repeats",
                             [](const ir::Placement& self) { return self.repeats.factor; })
      .def_readonly("reduce", &ir::Placement::reduce);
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
  py::class_<Join>(module, "Join")
      .def_readonly("variable", &Join::variable)
      .def_readonly("placement", &Join::placement)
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
      .def_readonly("nll_losses", &BatchCut::nll_losses)
      .def_readonly("denominators", &BatchCut::denominators)
      .def_readonly("is_linear", &BatchCut::is_linear)
      .def_readonly("mixing_op", &BatchCut::mixing_op);
  module.def("cut_batch", [](const py::dict& program, const BatchQuery& query) {
    return sharding::cut_batch(to_message<pb::Program>(program), query);
  });
}

/// Converts only the fields that def-use needs, because a capture slices its ops many times.
std::vector<int> slice_recording(const py::list& ops, const py::list& variables,
                                 const std::set<int>& outputs, const std::set<int>& given,
                                 const std::set<int>& roots) {
  pb::Program program;
  for (const py::handle variable : variables)
    program.add_variables()->set_storage(variable["storage"].cast<int>());
  for (const py::handle op : ops) {
    py::dict fields;
    for (const char* key : {"arguments", "results", "writes"}) fields[key] = op[key];
    pb::Op& converted = *program.add_ops();
    fill_message(converted, fields);
    converted.set_position(program.ops_size() - 1);
  }
  const std::vector<bool> is_kept = ir::Graph(program).backward_slice(
      {.outputs = {outputs.begin(), outputs.end()},
       .is_root = [&](const pb::Op& op) { return roots.contains(op.position()); },
       .given = given});
  std::vector<int> indices;
  for (int i = 0; i < program.ops_size(); ++i) {
    if (is_kept[i]) indices.push_back(i);
  }
  return indices;
}

/// The function takes only the variables that it uses, because each run makes room for all.
std::unique_ptr<Function> make_function(const py::dict& fields, const py::list& variables,
                                        const std::string& device) {
  auto program = to_message<pb::Program>(fields);
  ir::adopt_variables(program, ir::referenced_variables(program), [&](int index) {
    return to_message<pb::Variable>(variables[index].cast<py::dict>());
  });
  return std::make_unique<Function>(program, c10::Device(device));
}

void bind_traits(py::module_& module) {
  py::enum_<ir::Trait>(module, "Trait")
      .value("KEEPS_ORDER", ir::kKeepsOrder)
      .value("TRANSPOSE", ir::kTranspose)
      .value("TAKES_SIZES", ir::kTakesSizes)
      .value("MATMUL", ir::kMatmul)
      .value("LINEAR", ir::kLinear)
      .value("BILINEAR", ir::kBilinear)
      .value("DISCARDS_VALUES", ir::kDiscardsValues)
      .value("ROUTES_ROWS", ir::kRoutesRows);
  module.def("has_trait", py::overload_cast<const std::string&, ir::Trait>(&ir::has_trait));
  module.def("base_name", [](const std::string& type) { return std::string(ir::base_name(type)); });
}

}  // namespace

void bind_batch_cut(py::module_& module) {
  bind_query(module);
  bind_cut(module);
  bind_traits(module);
  module.def("backward_slice", &slice_recording);
  module.attr("ONCE_A_STEP") = kOnceAStep;
  py::class_<Function>(module, "Function")
      .def(py::init(&make_function))
      .def("run", [](Function& self, const py::list& feeds, uint64_t seed, uint64_t step) {
        const std::vector<at::Tensor> tensors = to_tensors(feeds);
        return to_list(without_gil([&] { return self.run(tensors, {seed, step, 0}); }));
      });
}

}  // namespace tugline
