#include "runtime/program/complete.h"

#include <boost/crc.hpp>

#include <algorithm>
#include <map>
#include <set>

#include "runtime/base/error.h"
#include "runtime/compiler/passes/pipeline.h"
#include "runtime/exec/optimizer_ops.h"
#include "runtime/ir/traits.h"
#include "runtime/tensor/layout.h"

namespace tugline {
namespace {

/// It covers what the program computes, and not where its source files are.
uint64_t fingerprint(const pb::Program& program) {
  boost::crc_optimal<64, 0x42F0E1EBA9EA3693> crc;  // ECMA-182
  auto add = [&](const std::string& bytes) { crc.process_bytes(bytes.data(), bytes.size()); };
  for (const pb::Variable& variable : program.variables()) add(variable.SerializeAsString());
  for (const pb::Op& op : program.ops()) {
    add(op.type());
    for (const pb::Value& argument : op.arguments()) {
      // Text may be a pickle, whose bytes differ between processes.
      if (!argument.has_text()) add(argument.SerializeAsString());
    }
  }
  return crc.checksum();
}

pb::Program finished(pb::Program program) {
  run_passes(PassPhase::kPublish, program);
  program.clear_calls();
  program.set_origin(fingerprint(program));
  return program;
}

bool has_variable(const pb::Program& program, const std::string& name) {
  return std::ranges::count(program.variables(), name, &pb::Variable::name) > 0;
}

ir::Var add_contiguous_like(pb::Program& program, int like) {
  ir::Builder builder(program);
  return builder.make_contiguous(builder.temporary_like(builder[like]));
}

/// Other programs assume that named variables are contiguous and share no memory.
int with_own_memory(pb::Program& program, int index, std::set<int>& taken) {
  const pb::Variable& variable = program.variables(index);
  if (variable.kind() == pb::Variable::TEMPORARY && variable.storage() == index &&
      is_contiguous(variable) && taken.insert(index).second) {
    return index;
  }
  pb::Value format;
  format.set_memory_format("contiguous_format");
  return ir::Builder(program).compute("aten::clone", {variable_value(index), format},
                                      add_contiguous_like(program, index));
}

int output_variable(pb::Program& program, const std::string& name, int value) {
  if (name.empty() || name.front() == kAnonymous) {
    throw Error(pb::Failure::CONFIG, "an output cannot be named '", name, "'");
  }
  const auto known = std::ranges::find(program.variables(), name, &pb::Variable::name);
  if (known == program.variables().end()) {
    const int index = add_contiguous_like(program, value);
    program.mutable_variables(index)->set_name(name);
    return index;
  }
  const pb::Variable& result = program.variables(value);
  if (known->kind() != pb::Variable::FEED) {
    throw Error(pb::Failure::CONFIG, "the output '", name,
                "' has the name of a tensor that the function uses");
  }
  if (known->dtype() != result.dtype() || sizes_of(*known) != sizes_of(result)) {
    throw Error(pb::Failure::CONFIG, "the output '", name, "' is ", result.dtype(),
                sizes_of(result), ", and the input of that name is ", known->dtype(),
                sizes_of(*known));
  }
  return static_cast<int>(known - program.variables().begin());
}

}  // namespace

pb::Program complete_step(pb::Program capture, const std::optional<pb::Optimizer>& optimizer) {
  run_passes(PassPhase::kCleanUp, capture);
  std::map<std::string, pb::Variable> trained;
  Ops ops;
  ir::Builder builder(capture);
  builder.into(ops);
  for (const pb::Op& op : capture.ops()) {
    for (const int written : op.writes()) {
      if (capture.variables(written).kind() != pb::Variable::GRADIENT) continue;
      const pb::Variable& parameter = capture.variables(capture.variables(written).parameter());
      if (trained.emplace(parameter.name(), parameter).second)
        add_zero_gradient_op(builder, parameter);
    }
  }
  ops.MergeFrom(capture.ops());
  if (optimizer) {
    const int hyperparameters = add_hyperparameters(builder, *optimizer);
    for (int group = 0; group < optimizer->groups_size(); ++group) {
      for (const std::string& name : optimizer->groups(group).names()) {
        if (!trained.contains(name)) continue;
        add_update_op(builder, trained[name], optimizer->kind(), group, hyperparameters, false);
      }
    }
  }
  capture.mutable_ops()->Swap(&ops);
  for (int i = 0; i < capture.fetch_names_size(); ++i) {
    const std::string& name = capture.fetch_names(i);
    pb::Variable& fetched = *capture.mutable_variables(capture.fetches(i));
    const bool is_free = !name.starts_with(kAnonymous) && !has_variable(capture, name);
    if (fetched.name().empty() && is_free) fetched.set_name(name);
  }
  capture.clear_fetch_names();
  return finished(std::move(capture));
}

pb::Program complete_function(pb::Program capture, const std::vector<std::string>& outputs) {
  run_passes(PassPhase::kCleanUp, capture);
  pb::Value values;
  pb::Value targets;
  std::set<int> taken;
  for (int i = 0; i < std::ssize(outputs); ++i) {
    const int value = with_own_memory(capture, capture.fetches(i), taken);
    const int target = output_variable(capture, outputs[i], value);
    *values.mutable_list()->add_items() = variable_value(value);
    *targets.mutable_list()->add_items() = variable_value(target);
    capture.set_fetches(i, target);
  }
  // One op assigns all outputs, so that an output may take the name of an input that another one
  // reads.
  if (!outputs.empty())
    *ir::Builder(capture).call(ir::kAssignOp, {values}).add_results() = std::move(targets);
  return finished(std::move(capture));
}

}  // namespace tugline
