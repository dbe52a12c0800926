#include "runtime/fast/sources.h"

#include <set>

#include "runtime/kernels/matmul_kernel.h"

namespace tugline {

Sources::Sources(pb::Program& program)
    : program_(program),
      uses_(count_uses(program)),
      makers_(program.variables_size(), -1),
      last_writes_(program.variables_size(), -1),
      reshaped_(program.variables_size()) {
  for (int i = 0; i < program.ops_size(); ++i) {
    const pb::Op& op = program.ops(i);
    for (const int output : outputs_of(op)) makers_[output] = i;
    std::set<int> written;
    for (const int changed : changes_of(op)) written.insert(program.variables(changed).storage());
    for (const pb::Block& block : op.blocks())
      add_written_storages(block.ops(), program.variables(), written);
    for (const int storage : written) {
      last_writes_[storage] = i;
      if (!op.results().empty() || !op.blocks().empty()) reshaped_[storage] = true;
    }
  }
}

int Sources::maker(const pb::Value& value) const {
  return value.has_variable() ? makers_[value.variable()] : -1;
}

pb::Op* Sources::source(const pb::Value& value, std::string_view type) const {
  const int index = maker(value);
  return index >= 0 && program_.ops(index).type() == type ? program_.mutable_ops(index) : nullptr;
}

pb::Op* Sources::sole_source(const pb::Value& value, std::string_view type) const {
  pb::Op* op = source(value, type);
  return op != nullptr && uses(value) == 1 ? op : nullptr;
}

bool Sources::is_steady_from(int index, const pb::Value& value) const {
  return last_writes_[(*this)[value].storage()] < index;
}

bool Sources::is_float(const pb::Value& value) const {
  return value.has_variable() && (*this)[value].dtype() == "float32" && !(*this)[value].sparse();
}

bool Sources::is_plain(const pb::Value& value) const {
  return is_float(value) && element_count((*this)[value]) > 0 && is_contiguous((*this)[value]);
}

bool Sources::adds_to_gradient(const pb::Op& op) const {
  if (op.type() != "aten::add_.Tensor" || !op.arguments(1).has_variable()) return false;
  const pb::Variable& sum = (*this)[op.arguments(0)];
  return sum.kind() == pb::Variable::GRADIENT && !sum.sparse() && is_literal(op.arguments(2), 1);
}

bool make_product(pb::Op& op, const Variables& variables) {
  const bool is_ours = is_our_product(op.type());
  const bool has_bias = op.type() == "aten::addmm";
  if (!is_ours && !has_bias && op.type() != "aten::mm") return false;
  const int first = is_ours || has_bias ? 1 : 0;
  const pb::Value left = op.arguments(first);
  const pb::Value right = op.arguments(first + 1);
  for (const pb::Value& factor : {left, right}) {
    const pb::Variable& variable = variables[factor.variable()];
    if (variable.dtype() != "float32" || variable.sparse()) return false;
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
