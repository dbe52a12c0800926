#include <numeric>

#include "runtime/fast/passes.h"
#include "runtime/fast/sources.h"

namespace tugline {

void drop_unit_factors(pb::Program& program) {
  const Sources sources(program);
  std::vector<int> names(program.variables_size());
  std::iota(names.begin(), names.end(), 0);
  auto is_number = [&](const pb::Value& value) {
    return sources.is_float(value) && sources[value].sizes().empty() &&
           sources.is_steady_from(0, value);
  };
  for (pb::Op& op : *program.mutable_ops()) {
    renumber(op, [&](int index) { return names[index]; });
    if (op.type() != "aten::mul.Tensor" || op.role() != pb::BACKWARD) continue;
    const pb::Value& one = op.arguments(0);
    if (sources.source(one, "aten::ones_like") != nullptr && is_number(one) &&
        is_number(op.arguments(1)) && is_number(op.results(0))) {
      names[op.results(0).variable()] = op.arguments(1).variable();
    }
  }
}

}  // namespace tugline
