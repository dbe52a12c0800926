#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "messages/program.pb.h"

/// Accessors for single ops, variables and values of program.proto.
namespace tugline {

using Ops = google::protobuf::RepeatedPtrField<pb::Op>;
using Variables = google::protobuf::RepeatedPtrField<pb::Variable>;
using Values = google::protobuf::RepeatedPtrField<pb::Value>;

/// A variable name with this prefix is meaningful only among the parts of one program.
inline constexpr char kAnonymous = '%';

/// Calls `visit(index)` for each variable among the values, including those in lists.
template <class Visit>
void for_each_variable(const Values& values, const Visit& visit) {
  for (const pb::Value& value : values) {
    if (value.has_variable()) visit(value.variable());
    if (value.has_list()) for_each_variable(value.list().items(), visit);
  }
}

/// The variables among an op's arguments, and among its results.
std::vector<int> inputs_of(const pb::Op& op);
std::vector<int> outputs_of(const pb::Op& op);
/// The variables that the op changes in place: those that it writes, and their aliases.
std::vector<int> changes_of(const pb::Op& op);
/// All of the above, perhaps with repeats. The local variables of its blocks are left out.
std::vector<int> variables_of(const pb::Op& op);

/// Gives each variable of the op, and of its blocks, the index that `index_of` returns for it.
void renumber(pb::Op& op, const std::function<int(int)>& index_of);

/// Whether the variable lives in the `State`, and not in a frame.
inline bool is_persistent(const pb::Variable& variable) {
  return variable.kind() == pb::Variable::STATE || variable.kind() == pb::Variable::GRADIENT;
}

int64_t element_count(const pb::Variable& variable);
int64_t byte_count(const pb::Variable& variable);

/// Whether the variable was captured in row-major order, without gaps.
bool is_contiguous(const pb::Variable& variable);

/// One more than the highest position of an op.
int position_count(const pb::Program& program);

/// Removes the ops whose index is set in `is_erased`.
void erase_ops(Ops& ops, const std::vector<bool>& is_erased);

pb::Value variable_value(int index);
pb::Value integer_value(int64_t number);
pb::Value integers_value(const std::vector<int64_t>& numbers);
pb::Value real_value(double number);
pb::Value boolean_value(bool flag);

/// Whether the value is a literal that equals `number`.
bool is_literal(const pb::Value& value, double number);

namespace ir {

/// The index of a variable, which converts to and from the `pb::Value` that names it. A value that
/// names no variable gives -1.
struct Var {
  Var(int index) : index(index) {}
  Var(const pb::Value& value) : index(value.has_variable() ? value.variable() : -1) {}
  operator int() const { return index; }
  operator pb::Value() const { return variable_value(index); }

  int index;
};

}  // namespace ir
}  // namespace tugline
