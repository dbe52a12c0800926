#include "runtime/program/program.h"

#include "python/bindings/messages.h"
#include "python/bindings/meta_tensors.h"
#include "python/bindings/module.h"
#include "python/bindings/tensors.h"
#include "runtime/device/gpu.h"
#include "runtime/exec/optimizer_ops.h"
#include "runtime/ir/listing.h"
#include "runtime/ir/traits.h"
#include "runtime/program/complete.h"
#include "runtime/program/program_file.h"
#include "runtime/tensor/bundle.h"
#include "runtime/tensor/copies.h"

namespace tugline {
namespace {

NamedTensors copies_of(const py::dict& objects) {
  NamedTensors tensors = to_named_tensors(objects);
  for (auto& [name, tensor] : tensors) tensor = copy_with_layout(tensor);
  return tensors;
}

/// Each name once, and no constant.
Names distinct_names(const Program& program, const std::vector<int>& variables) {
  Names names;
  for (const int index : variables) {
    const pb::Variable& variable = program.description().variables(index);
    if (variable.kind() != pb::Variable::CONSTANT &&
        std::ranges::count(names, variable.name()) == 0) {
      names.push_back(variable.name());
    }
  }
  return names;
}

py::list describe_ops(const Program& program) {
  py::list ops;
  for (const pb::Op& op : program.description().ops()) {
    std::vector<int> inputs = inputs_of(op);
    std::vector<int> outputs = outputs_of(op);
    for (const int changed : changes_of(op)) {
      inputs.push_back(changed);
      outputs.push_back(changed);
      if (op.type() == ir::kZeroGradientOp) std::erase(inputs, changed);
    }
    ops.append(py::make_tuple(op.type(), role_name(op.role()), distinct_names(program, inputs),
                              distinct_names(program, outputs), op.module()));
  }
  return ops;
}

void bind_scope(py::module_& module) {
  py::class_<Scope, std::shared_ptr<Scope>>(module, "Scope")
      .def(py::init<std::shared_ptr<Scope>>())
      .def("names", &Scope::names)
      .def("find",
           [](const Scope& self, const std::string& name) { return to_python(self.find(name)); })
      .def("set", [](Scope& self, const std::string& name, const py::handle& value) {
        self.set(name, from_python(value));
      });
}

}  // namespace

void bind_program(py::module_& module) {
  bind_scope(module);
  bind_meta_tensors(module);
  module.attr("HYPERPARAMETERS") = kHyperparameters;
  module.def("step_program", [](const py::dict& capture, const std::optional<py::dict>& fields,
                                const py::dict& state) {
    std::optional<pb::Optimizer> optimizer;
    if (fields) optimizer = to_message<pb::Optimizer>(*fields);
    return Program(complete_step(to_message<pb::Program>(capture), optimizer), copies_of(state));
  });
  module.def("function_program", [](const py::dict& capture, const Names& outputs,
                                    const py::dict& state) {
    return Program(complete_function(to_message<pb::Program>(capture), outputs), copies_of(state));
  });
  module.def("load_program", [](const std::string& path, const py::dict& extensions) {
    return load_program(path, to_message<pb::Extensions>(extensions));
  });
  module.def("split_program", [](const Program& program, const std::vector<int64_t>& indices) {
    SplitProgram split = split_program(program, indices);
    return std::tuple(std::move(split.parts), std::move(split.inputs), std::move(split.outputs));
  });

  py::class_<Program>(module, "Program")
      .def("ops", &describe_ops)
      .def("feeds",
           [](const Program& self) {
             const auto& feeds = self.description().feeds();
             return self.names_of({feeds.begin(), feeds.end()});
           })
      .def("listing",
           [](const Program& self) { return to_text(listing(ir::Graph(self.description()))); })
      .def("op_listing",
           [](const Program& self, int index) {
             return to_text(
                 listing(self.description().ops().at(index), self.description().variables()));
           })
      .def("initialise", &Program::initialise, ReleasesGil())
      .def(
          "save", [](const Program& self, const std::string& path) { save_program(self, path); },
          ReleasesGil())
      .def("run", [](const Program& self, Scope& scope, const py::dict& objects, const Names& fetch,
                     std::optional<int> gpu) {
        const NamedTensors feed = to_named_tensors(objects);
        return to_list(without_gil([&] { return self.run(scope, feed, fetch, device_of(gpu)); }));
      });
}

}  // namespace tugline
