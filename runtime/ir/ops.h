#pragma once

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <set>
#include <string>
#include <vector>

#include "messages/program.pb.h"

/// Reads and builds the messages of program.proto.
namespace tugline {

using Ops = google::protobuf::RepeatedPtrField<pb::Op>;
using Variables = google::protobuf::RepeatedPtrField<pb::Variable>;

/// The op that runs one of its two blocks.
inline constexpr const char* kCondOp = "tugline::cond";
/// The op that gives variables new values, and may give them a second.
inline constexpr const char* kAssignOp = "tugline::assign";

/// The op that sets a gradient to zero, whatever it held.
inline constexpr const char* kZeroGradientOp = "tugline::zero_gradient_";

/// The variables among an op's arguments, and among its results.
std::vector<int> inputs_of(const pb::Op& op);
std::vector<int> outputs_of(const pb::Op& op);
/// The variables whose values it changes in place: those that it writes, and their aliases.
std::vector<int> changes_of(const pb::Op& op);
/// All of the above, perhaps with repeats. What stays inside its blocks is not among them.
std::vector<int> variables_of(const pb::Op& op);

/// Adds the storages that the ops, and those in their blocks, change in place.
void add_written_storages(const Ops& ops, const Variables& variables, std::set<int>& storages);

/// Gives each variable of the op, and of its blocks, the index that `index_of` returns for it.
void renumber(pb::Op& op, const std::function<int(int)>& index_of);

/// Whether it lives in the `State`, and not in a frame.
inline bool is_persistent(const pb::Variable& variable) {
  return variable.kind() == pb::Variable::STATE || variable.kind() == pb::Variable::GRADIENT;
}

inline bool is_python_op(const std::string& type) { return type.starts_with("tugline_python::"); }

/// A callback that takes the GPU's tensors, and not copies on the host.
inline constexpr const char* kCallOnGpuOp = "tugline_python::call_on_gpu";

/// Whether it reaches memory by an absolute offset, and so may reach past its argument.
inline bool addresses_by_offset(const pb::Op& op) {
  return op.type().starts_with("aten::as_strided");
}

int64_t element_count(const pb::Variable& variable);
int64_t byte_count(const pb::Variable& variable);

/// Whether it was captured in row-major order, without gaps.
bool is_contiguous(const pb::Variable& variable);

/// One more than the highest position of an op.
int position_count(const pb::Program& program);

/// For each variable, how many ops and fetches read it.
std::vector<int> count_uses(const pb::Program& program);

/// Removes the ops whose index is set in `doomed`.
void erase_ops(Ops& ops, const std::vector<bool>& doomed);

pb::Value variable_value(int index);
pb::Value integer_value(int64_t number);
pb::Value integers_value(const std::vector<int64_t>& numbers);
pb::Value boolean_value(bool flag);

/// Makes `op` a call of `type` that changes `writes` in place and returns nothing.
void set_call(pb::Op& op, const std::string& type, std::initializer_list<pb::Value> arguments,
              std::initializer_list<int> writes);

/// Whether it is a literal that equals `number`.
bool is_literal(const pb::Value& value, double number);

/// Gives an op another operator and arguments. It keeps its results.
void recast(pb::Op& op, const std::string& type, std::initializer_list<pb::Value> arguments);

}  // namespace tugline
