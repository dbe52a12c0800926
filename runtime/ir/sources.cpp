#include "runtime/ir/sources.h"

#include <set>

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

}  // namespace tugline
