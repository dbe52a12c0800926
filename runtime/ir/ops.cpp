#include "runtime/ir/ops.h"

#include <algorithm>
#include <functional>
#include <numeric>

#include "runtime/tensor/dtype.h"

namespace tugline {
namespace {

std::vector<int> variables_in(const Values& values) {
  std::vector<int> variables;
  for_each_variable(values, [&](int index) { variables.push_back(index); });
  return variables;
}

void renumber_value(pb::Value& value, const std::function<int(int)>& index_of) {
  if (value.has_variable()) value.set_variable(index_of(value.variable()));
  if (!value.has_list()) return;
  for (pb::Value& item : *value.mutable_list()->mutable_items()) renumber_value(item, index_of);
}

}  // namespace

std::vector<int> inputs_of(const pb::Op& op) { return variables_in(op.arguments()); }
std::vector<int> outputs_of(const pb::Op& op) { return variables_in(op.results()); }

std::vector<int> changes_of(const pb::Op& op) {
  std::vector<int> changes(op.writes().begin(), op.writes().end());
  changes.insert(changes.end(), op.aliases().begin(), op.aliases().end());
  return changes;
}

std::vector<int> variables_of(const pb::Op& op) {
  std::vector<int> variables = inputs_of(op);
  std::ranges::copy(changes_of(op), std::back_inserter(variables));
  std::ranges::copy(outputs_of(op), std::back_inserter(variables));
  return variables;
}

void renumber(pb::Op& op, const std::function<int(int)>& index_of) {
  for (pb::Value& argument : *op.mutable_arguments()) renumber_value(argument, index_of);
  for (pb::Value& result : *op.mutable_results()) renumber_value(result, index_of);
  for (int& written : *op.mutable_writes()) written = index_of(written);
  for (int& alias : *op.mutable_aliases()) alias = index_of(alias);
  for (pb::Block& block : *op.mutable_blocks()) {
    for (pb::Op& inner : *block.mutable_ops()) renumber(inner, index_of);
  }
}

int64_t element_count(const pb::Variable& variable) {
  return std::reduce(variable.sizes().begin(), variable.sizes().end(), int64_t{1},
                     std::multiplies<>());
}

int64_t byte_count(const pb::Variable& variable) {
  // A sparse gradient has the sizes of the whole table, but holds only a few rows.
  if (variable.sparse()) return 0;
  const auto element_bytes = static_cast<int64_t>(c10::elementSize(parse_dtype(variable.dtype())));
  return element_count(variable) * element_bytes;
}

bool is_contiguous(const pb::Variable& variable) {
  if (variable.strides_size() != variable.sizes_size()) return false;
  int64_t expected = 1;
  for (int dim = variable.sizes_size() - 1; dim >= 0; --dim) {
    if (variable.strides(dim) != expected) return false;
    expected *= variable.sizes(dim);
  }
  return true;
}

int position_count(const pb::Program& program) {
  int count = 0;
  for (const pb::Op& op : program.ops()) count = std::max(count, op.position() + 1);
  return count;
}

void erase_ops(Ops& ops, const std::vector<bool>& is_erased) {
  int kept = 0;
  for (int i = 0; i < ops.size(); ++i) {
    if (!is_erased[i]) ops.SwapElements(kept++, i);
  }
  ops.DeleteSubrange(kept, ops.size() - kept);
}

pb::Value variable_value(int index) {
  pb::Value value;
  value.set_variable(index);
  return value;
}

pb::Value integer_value(int64_t number) {
  pb::Value value;
  value.set_integer(number);
  return value;
}

pb::Value integers_value(const std::vector<int64_t>& numbers) {
  pb::Value value;
  pb::Value::List& list = *value.mutable_list();
  for (const int64_t number : numbers) list.add_items()->set_integer(number);
  return value;
}

pb::Value real_value(double number) {
  pb::Value value;
  value.set_real(number);
  return value;
}

pb::Value boolean_value(bool flag) {
  pb::Value value;
  value.set_boolean(flag);
  return value;
}

bool is_literal(const pb::Value& value, double number) {
  return (value.has_real() && value.real() == number) ||
         (value.has_integer() && static_cast<double>(value.integer()) == number);
}

}  // namespace tugline
