#pragma once

#include <string>
#include <vector>

#include "messages/task.pb.h"
#include "runtime/compiler/passes/liveness.h"
#include "runtime/ir/ops.h"

namespace tugline {

/// Writes programs of contiguous float32 tensors by hand.
struct ProgramBuilder {
  using Sizes = std::vector<int64_t>;

  pb::Value variable(pb::Variable::Kind kind, const Sizes& sizes, const std::string& name = "") {
    const int index = program.variables_size();
    pb::Variable& made = *program.add_variables();
    made.set_name(name);
    made.set_kind(kind);
    made.set_dtype("float32");
    made.set_storage(index);
    made.mutable_sizes()->Assign(sizes.begin(), sizes.end());
    int64_t stride = element_count(made);
    for (const int64_t size : sizes) made.add_strides(stride /= size);
    if (kind == pb::Variable::FEED) program.add_feeds(index);
    return variable_value(index);
  }

  /// Each op has a position of its own.
  pb::Op& call(const std::string& type, std::initializer_list<pb::Value> arguments) {
    pb::Op& op = *program.add_ops();
    set_call(op, type, arguments, {});
    op.set_position(program.ops_size() - 1);
    return op;
  }

  pb::Value op(const std::string& type, std::initializer_list<pb::Value> arguments,
               const Sizes& sizes) {
    return *call(type, arguments).add_results() = variable(pb::Variable::TEMPORARY, sizes);
  }

  void add_to(const pb::Value& sum, const pb::Value& addend) {
    call("aten::add_.Tensor", {sum, addend, integer_value(1)}).add_writes(sum.variable());
  }

  /// All of it as the body of task 0.
  pb::RankProgram on_one_rank() const {
    pb::RankProgram part;
    *part.mutable_variables() = program.variables();
    *part.mutable_feeds() = program.feeds();
    pb::Body& body = *part.add_bodies();
    *body.mutable_ops() = program.ops();
    *part.mutable_fetches() = program.fetches();
    return with_frees(std::move(part));
  }

  pb::Program program;
};

inline std::vector<std::string> types_of(const Ops& ops) {
  std::vector<std::string> types;
  for (const pb::Op& op : ops) types.push_back(op.type());
  return types;
}

}  // namespace tugline
