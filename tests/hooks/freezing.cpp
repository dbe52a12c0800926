// Runs the passes for constant weights, and shows the programs and weights that they leave.

#include "python/bindings/messages.h"
#include "python/bindings/tensors.h"
#include "runtime/compiler/passes/pipeline.h"
#include "runtime/exec/executor.h"
#include "tests/hooks/module.h"

namespace tugline {
namespace {

struct FrozenPrograms {
  State state;
  std::vector<pb::RankProgram> programs;
};

FrozenPrograms freeze_programs(const std::vector<py::dict>& programs, const py::dict& weights) {
  const auto named = to_named_tensors(weights);
  FrozenPrograms frozen{{named.begin(), named.end()}, {}};
  for (const py::dict& fields : programs) {
    frozen.programs.push_back(as_one_body(to_message<pb::Program>(fields)));
  }
  without_gil([&] {
    for (const PassPhase phase : {PassPhase::kOptimize, PassPhase::kLower})
      run_passes(phase, frozen.programs, {.fast = true}, &frozen.state);
  });
  return frozen;
}

}  // namespace

void bind_freezing(py::module_& module) {
  py::class_<FrozenPrograms>(module, "FrozenPrograms")
      .def(py::init(&freeze_programs))
      .def("program", [](const FrozenPrograms& self,
                         size_t index) { return to_dict(self.programs.at(index)); })
      .def("weights",
           [](const FrozenPrograms& self) {
             std::vector<at::Tensor> weights;
             weights.reserve(self.state.size());
             for (const auto& [name, weight] : self.state) weights.push_back(weight);
             return to_list(weights);
           })
      .def("run", [](FrozenPrograms& self, size_t index, const py::list& feeds) {
        const std::vector<at::Tensor> tensors = to_tensors(feeds);
        return to_list(without_gil([&] {
          const std::atomic<bool> never = false;
          Executor executor(self.programs.at(index), self.state);
          return executor.run_once(tensors, {}, never);
        }));
      });
}

}  // namespace tugline
