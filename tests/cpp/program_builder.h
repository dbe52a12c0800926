#pragma once

#include <string>
#include <vector>

#include "runtime/compiler/passes/pipeline.h"
#include "runtime/ir/builder.h"

namespace tugline {

/// Writes programs of contiguous float32 tensors by hand.
struct ProgramBuilder {
  using Sizes = std::vector<int64_t>;

  pb::Value variable(pb::Variable::Kind kind, const Sizes& sizes, const std::string& name = "") {
    ir::Builder builder(program);
    const ir::Var made = builder.make_contiguous(builder.temporary("float32", sizes));
    builder.variable(made).set_name(name);
    builder.variable(made).set_kind(kind);
    if (kind == pb::Variable::FEED) program.add_feeds(made);
    return made;
  }

  /// Each op has a position of its own.
  pb::Op& call(const std::string& type, ir::Arguments arguments) {
    pb::Op& op = ir::Builder(program).call(type, arguments);
    op.set_position(program.ops_size() - 1);
    return op;
  }

  pb::Value op(const std::string& type, ir::Arguments arguments, const Sizes& sizes) {
    return *call(type, arguments).add_results() = variable(pb::Variable::TEMPORARY, sizes);
  }

  void add_to(const pb::Value& sum, const pb::Value& addend) {
    call("aten::add_.Tensor", {sum, addend, integer_value(1)}).add_writes(sum.variable());
  }

  /// All of it as the body of task 0, lowered for the CPU.
  pb::RankProgram on_one_rank() const {
    pb::RankProgram part = as_one_body(program);
    run_passes(PassPhase::kLower, std::span(&part, 1), {});
    return part;
  }

  pb::Program program;
};

inline std::vector<std::string> types_of(const Ops& ops) {
  std::vector<std::string> types;
  for (const pb::Op& op : ops) types.push_back(op.type());
  return types;
}

}  // namespace tugline
