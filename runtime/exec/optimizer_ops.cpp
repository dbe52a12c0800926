#include "runtime/exec/optimizer_ops.h"

#include "runtime/base/text.h"
#include "runtime/kernels/optimizers.h"

namespace tugline {
namespace {

constexpr std::string_view kPartial = "@PART";

pb::Op op_for(const pb::Variable& parameter, pb::Role role) {
  pb::Op op;
  op.set_role(role);
  op.set_module(parameter.name());
  return op;
}

/// The same op for a list of parameters, which has only this one so far.
std::optional<pb::Op> for_a_list(const pb::Op& single) {
  static const std::map<std::string, std::string> kTypes{
      {kZeroGradientOp, "tugline::zero_gradients_"},
      {schema_of(pb::Optimizer::SGD).op_type, "tugline::sgd_together_"},
      {schema_of(pb::Optimizer::ADAM).op_type, "tugline::adam_together_"}};
  const auto type = kTypes.find(single.type());
  if (type == kTypes.end()) return std::nullopt;
  pb::Op op = single;
  op.set_type(type->second);
  op.clear_module();
  for (const int i : {0, 1})
    *op.mutable_arguments(i)->mutable_list()->add_items() = single.arguments(i);
  if (single.type() != kZeroGradientOp) op.mutable_arguments()->RemoveLast();
  return op;
}

bool can_join(const pb::Op& first, const pb::Op& second) {
  constexpr int kGroup = 4;
  return first.type() == second.type() &&
         (first.arguments_size() <= kGroup ||
          first.arguments(kGroup).integer() == second.arguments(kGroup).integer());
}

}  // namespace

void step_together(Ops& ops) {
  std::vector<bool> doomed(ops.size());
  pb::Op* open = nullptr;
  for (int i = 0; i < ops.size(); ++i) {
    std::optional<pb::Op> op = for_a_list(ops[i]);
    if (!op || open == nullptr || !can_join(*open, *op)) {
      open = op ? &(ops[i] = std::move(*op)) : nullptr;
      continue;
    }
    for (int a = 0; a < op->arguments_size() && op->arguments(a).has_list(); ++a)
      open->mutable_arguments(a)->mutable_list()->MergeFrom(op->arguments(a).list());
    open->mutable_writes()->MergeFrom(op->writes());
    doomed[i] = true;
  }
  erase_ops(ops, doomed);
}

std::string optimizer_state_name(const std::string& parameter, const std::string& entry) {
  return cat(parameter, "@", entry);
}

VariableTable::VariableTable(Variables& variables) : variables_(variables) {
  for (int i = 0; i < variables.size(); ++i) indices_[variables[i].name()] = i;
}

int VariableTable::add(const std::string& name, pb::Variable::Kind kind, const pb::Variable& like) {
  const auto [entry, is_new] = indices_.try_emplace(name, variables_.size());
  if (is_new) {
    pb::Variable& variable = *variables_.Add();
    variable.set_name(name);
    variable.set_kind(kind);
    variable.set_dtype(like.dtype());
    *variable.mutable_sizes() = like.sizes();
    variable.set_lazy(like.lazy());
    variable.set_sparse(like.sparse());
    variable.set_storage(entry->second);
  }
  return entry->second;
}

int add_hyperparameters(VariableTable& table, const pb::Optimizer& optimizer) {
  pb::Variable matrix;
  matrix.set_dtype("float64");
  matrix.add_sizes(optimizer.groups_size());
  matrix.add_sizes(std::ssize(schema_of(optimizer.kind()).hyperparameters));
  return table.add(kHyperparameters, pb::Variable::STATE, matrix);
}

int add_gradient(VariableTable& table, const pb::Variable& parameter) {
  pb::Variable like = parameter;
  like.set_sparse(parameter.has_sparse_gradient());
  return table.add(parameter.name() + (like.sparse() ? "@SPARSE_GRAD" : "@GRAD"),
                   pb::Variable::GRADIENT, like);
}

int add_partial_sum(pb::Program& program, int gradient) {
  const int index = program.variables_size();
  pb::Variable& partial = *program.add_variables() = program.variables(gradient);
  partial.mutable_name()->append(kPartial);
  partial.set_storage(index);
  return index;
}

bool is_partial_sum(const pb::Variable& variable) {
  return variable.kind() == pb::Variable::GRADIENT && variable.name().ends_with(kPartial);
}

int add_sum_of_stage(VariableTable& table, const pb::Variable& parameter, int stage) {
  return table.add(cat(parameter.name(), "@GRAD", stage), pb::Variable::GRADIENT, parameter);
}

pb::Op zero_gradient_op(VariableTable& table, const pb::Variable& parameter) {
  const int weights = table.add(parameter.name(), pb::Variable::STATE, parameter);
  const int gradient = add_gradient(table, parameter);
  pb::Op op = op_for(parameter, pb::LR);
  set_call(op, kZeroGradientOp, {variable_value(gradient), variable_value(weights)}, {gradient});
  return op;
}

pb::Op update_op(VariableTable& table, const pb::Variable& parameter, pb::Optimizer::Kind kind,
                 int group, int hyperparameters, bool fast) {
  const OptimizerSchema& schema = schema_of(kind);
  const int weights = table.add(parameter.name(), pb::Variable::STATE, parameter);
  pb::Value state;
  for (const std::string& entry : schema.state) {
    pb::Variable like = parameter;
    like.set_lazy(true);
    like.set_sparse(parameter.has_sparse_gradient());
    if (entry == "step") {
      like.set_dtype("float32");
      like.clear_sizes();
    }
    *state.mutable_list()->add_items() = variable_value(
        table.add(optimizer_state_name(parameter.name(), entry), pb::Variable::STATE, like));
  }
  pb::Op op = op_for(parameter, pb::OPTIMIZE);
  set_call(op, schema.op_type,
           {variable_value(weights), variable_value(add_gradient(table, parameter)), state,
            variable_value(hyperparameters), integer_value(group), boolean_value(fast)},
           {weights});
  for (const pb::Value& entry : state.list().items()) op.add_writes(entry.variable());
  return op;
}

}  // namespace tugline
