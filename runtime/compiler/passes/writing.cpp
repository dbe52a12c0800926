#include "runtime/compiler/passes/writing.h"

#include "runtime/kernels/matmul_kernel.h"

namespace tugline {

bool make_product(pb::Op& op, const Variables& variables, std::string_view dtype) {
  const bool is_ours = is_our_product(op.type());
  const bool has_bias = op.type() == "aten::addmm";
  if (!is_ours && !has_bias && op.type() != "aten::mm") return false;
  const int first = is_ours || has_bias ? 1 : 0;
  const pb::Value left = op.arguments(first);
  const pb::Value right = op.arguments(first + 1);
  for (const pb::Value& factor : {left, right}) {
    const pb::Variable& variable = variables[factor.variable()];
    if (variable.dtype() != dtype || variable.sparse()) return false;
  }
  if (is_ours) return true;
  if (has_bias) {
    const auto& sizes = variables[op.arguments(0).variable()].sizes();
    const bool is_a_row = sizes.size() == 1 && sizes[0] == variables[right.variable()].sizes(1);
    if (!is_a_row || !is_literal(op.arguments(3), 1) || !is_literal(op.arguments(4), 1))
      return false;
  }
  const pb::Value no = boolean_value(false);
  recast(op, kProductOp,
         {has_bias ? op.arguments(0) : pb::Value(), left, right, no, no, integer_value(0)});
  return true;
}

pb::Value window_value(std::initializer_list<pb::Value> lists) {
  std::vector<int64_t> window;
  for (const pb::Value& list : lists) {
    const auto& numbers = list.list().items();
    window.insert(window.end(), {numbers.begin()->integer(), numbers.rbegin()->integer()});
  }
  return integers_value(window);
}

pb::Value add_float_variable(pb::Program& program, const std::vector<int64_t>& sizes) {
  pb::Value value = variable_value(program.variables_size());
  pb::Variable& made = *program.add_variables();
  made.set_dtype("float32");
  made.mutable_sizes()->Assign(sizes.begin(), sizes.end());
  made.set_storage(value.variable());
  return value;
}

}  // namespace tugline
