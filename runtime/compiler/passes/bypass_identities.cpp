#include <numeric>

#include "runtime/compiler/passes/rewrites.h"
#include "runtime/ir/sources.h"

namespace tugline {

void bypass_identities(pb::Program& program) {
  const Sources sources(program);
  std::vector<int> names(program.variables_size());
  std::iota(names.begin(), names.end(), 0);
  auto is_number = [&](const pb::Value& value) {
    return sources.is_float(value) && sources[value].sizes().empty() &&
           sources.is_steady_from(0, value);
  };
  for (pb::Op& op : *program.mutable_ops()) {
    renumber(op, [&](int index) { return names[index]; });
    if (op.role() != pb::BACKWARD || op.results_size() != 1 || !op.results(0).has_variable())
      continue;
    int& name = names[op.results(0).variable()];
    if (op.type() == "aten::t") {
      const pb::Op* first = sources.source(op.arguments(0), "aten::t");
      if (first != nullptr && sources.is_float(op.results(0)) &&
          sources.is_steady_from(0, op.results(0)))
        name = first->arguments(0).variable();
    } else if (op.type() == "aten::mul.Tensor" &&
               sources.source(op.arguments(0), "aten::ones_like") != nullptr &&
               is_number(op.arguments(0)) && is_number(op.arguments(1)) &&
               is_number(op.results(0))) {
      name = op.arguments(1).variable();
    }
  }
}

}  // namespace tugline
