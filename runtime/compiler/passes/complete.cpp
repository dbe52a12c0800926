#include "runtime/compiler/passes/complete.h"

#include <boost/crc.hpp>

#include <algorithm>
#include <map>
#include <set>

#include "runtime/base/error.h"
#include "runtime/compiler/passes/rewrites.h"
#include "runtime/exec/optimizer_ops.h"
#include "runtime/tensor/layout.h"

namespace tugline {
namespace {

void mark_aliases(pb::Program& program) {
  const Variables& variables = program.variables();
  std::vector<int> first_made(variables.size(), -1);
  std::vector<int> last_used(variables.size(), -1);
  for (int i = program.ops_size() - 1; i >= 0; --i) {
    for (const int output : outputs_of(program.ops(i))) {
      if (variables[output].kind() == pb::Variable::TEMPORARY) first_made[output] = i;
    }
    for (const int input : inputs_of(program.ops(i)))
      last_used[input] = std::max(last_used[input], i);
  }
  for (const int fetch : program.fetches()) last_used[fetch] = program.ops_size();

  std::map<int, std::vector<int>> views;
  for (int i = 0; i < variables.size(); ++i) {
    if (is_persistent(variables[i])) last_used[i] = program.ops_size();
    if (last_used[i] >= 0) views[variables[i].storage()].push_back(i);
  }
  for (int i = 0; i < program.ops_size(); ++i) {
    pb::Op& op = *program.mutable_ops(i);
    std::set<int> aliases;
    for (const int written : op.writes()) {
      for (const int view : views[variables[written].storage()]) {
        if (first_made[view] < i && last_used[view] > i) aliases.insert(view);
      }
    }
    for (const int written : op.writes()) aliases.erase(written);
    op.mutable_aliases()->Assign(aliases.begin(), aliases.end());
  }
}

/// Of what it computes, and not of where its source lies.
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
  for (int i = 0; i < program.variables_size(); ++i) {
    if (program.variables(i).name().empty())
      program.mutable_variables(i)->set_name(cat(kAnonymous, i));
  }
  mark_aliases(program);
  program.clear_calls();
  program.set_origin(fingerprint(program));
  return program;
}

bool has_variable(const pb::Program& program, const std::string& name) {
  return std::ranges::count(program.variables(), name, &pb::Variable::name) > 0;
}

int add_contiguous_like(pb::Program& program, int like) {
  pb::Variable variable;
  variable.set_dtype(program.variables(like).dtype());
  *variable.mutable_sizes() = program.variables(like).sizes();
  variable.mutable_strides()->Resize(variable.sizes_size(), 1);
  for (int dim = variable.sizes_size() - 1; dim > 0; --dim) {
    variable.set_strides(dim - 1,
                         variable.strides(dim) * std::max<int64_t>(variable.sizes(dim), 1));
  }
  variable.set_storage(program.variables_size());
  *program.add_variables() = std::move(variable);
  return program.variables_size() - 1;
}

/// Named variables are contiguous and share no memory, since other programs will take them so.
int with_own_memory(pb::Program& program, int index, std::set<int>& taken) {
  const pb::Variable& variable = program.variables(index);
  if (variable.kind() == pb::Variable::TEMPORARY && variable.storage() == index &&
      is_contiguous(variable) && taken.insert(index).second) {
    return index;
  }
  pb::Value format;
  format.set_memory_format("contiguous_format");
  pb::Op& clone = *program.add_ops();
  set_call(clone, "aten::clone", {variable_value(index), format}, {});
  const int copy = add_contiguous_like(program, index);
  *clone.add_results() = variable_value(copy);
  return copy;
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
  prune(capture);
  std::map<std::string, pb::Variable> trained;
  Ops ops;
  VariableTable table(*capture.mutable_variables());
  for (const pb::Op& op : capture.ops()) {
    for (const int written : op.writes()) {
      if (capture.variables(written).kind() != pb::Variable::GRADIENT) continue;
      const pb::Variable& parameter = capture.variables(capture.variables(written).parameter());
      if (trained.emplace(parameter.name(), parameter).second)
        *ops.Add() = zero_gradient_op(table, parameter);
    }
  }
  ops.MergeFrom(capture.ops());
  if (optimizer) {
    const int hyperparameters = add_hyperparameters(table, *optimizer);
    for (int group = 0; group < optimizer->groups_size(); ++group) {
      for (const std::string& name : optimizer->groups(group).names()) {
        if (!trained.contains(name)) continue;
        *ops.Add() =
            update_op(table, trained[name], optimizer->kind(), group, hyperparameters, false);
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
  prune(capture);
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
  // One op for all, so that an output may take the name of an input that another one reads.
  if (!outputs.empty()) {
    pb::Op& assign = *capture.add_ops();
    set_call(assign, kAssignOp, {values}, {});
    *assign.add_results() = std::move(targets);
  }
  return finished(std::move(capture));
}

}  // namespace tugline
