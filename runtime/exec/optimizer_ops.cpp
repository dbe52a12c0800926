#include "runtime/exec/optimizer_ops.h"

#include "runtime/base/text.h"
#include "runtime/ir/traits.h"
#include "runtime/kernels/optimizers.h"

namespace tugline {
namespace {

constexpr std::string_view kPartial = "@PART";
constexpr std::string_view kPresence = "@PRESENCE";
/// As in _graphs/master_weights.py.
constexpr const char* kMasterEntry = "tugline_master";

pb::Variable like_its_gradient(pb::Variable parameter) {
  if (parameter.has_float32_gradient()) parameter.set_dtype("float32");
  return parameter;
}

}  // namespace

std::string optimizer_state_name(const std::string& parameter, const std::string& entry) {
  return cat(parameter, "@", entry);
}

bool has_shape_of_parameter(const std::string& name) {
  // A Python optimiser's state is packed into bytes.
  return !name.ends_with("@step") && !name.ends_with("@state") && !name.ends_with(kPresence);
}

std::string gradient_name(const pb::Variable& parameter) {
  return parameter.name() + (parameter.has_sparse_gradient() ? "@SPARSE_GRAD" : "@GRAD");
}

std::string presence_name(const std::string& parameter) { return cat(parameter, kPresence); }

ir::Var add_hyperparameters(ir::Builder& builder, const pb::Optimizer& optimizer) {
  pb::Variable matrix;
  matrix.set_dtype("float64");
  matrix.add_sizes(optimizer.groups_size());
  matrix.add_sizes(std::ssize(schema_of(optimizer.kind()).hyperparameters));
  return builder.named(kHyperparameters, pb::Variable::STATE, matrix);
}

ir::Var add_gradient(ir::Builder& builder, const pb::Variable& parameter) {
  pb::Variable like = like_its_gradient(parameter);
  like.set_sparse(parameter.has_sparse_gradient());
  return builder.named(gradient_name(parameter), pb::Variable::GRADIENT, like);
}

ir::Var add_presence(ir::Builder& builder, const std::string& parameter) {
  pb::Variable scalar;
  scalar.set_dtype("float32");
  return builder.named(presence_name(parameter), pb::Variable::GRADIENT, scalar);
}

bool is_presence(const pb::Variable& variable) {
  return variable.kind() == pb::Variable::GRADIENT && variable.name().ends_with(kPresence);
}

ir::Var add_partial_sum(ir::Builder& builder, ir::Var gradient) {
  pb::Variable partial = builder[gradient];
  partial.mutable_name()->append(kPartial);
  return builder.add(std::move(partial));
}

bool is_partial_sum(const pb::Variable& variable) {
  return variable.kind() == pb::Variable::GRADIENT && variable.name().ends_with(kPartial);
}

ir::Var add_sum_of_stage(ir::Builder& builder, const pb::Variable& parameter, int stage) {
  return builder.named(cat(parameter.name(), "@GRAD", stage), pb::Variable::GRADIENT,
                       like_its_gradient(parameter));
}

void add_zero_gradient_op(ir::Builder& builder, const pb::Variable& parameter) {
  const ir::Var weights = builder.named(parameter.name(), pb::Variable::STATE, parameter);
  pb::Op& op =
      builder.call_in_place(ir::kZeroGradientOp, {add_gradient(builder, parameter), weights});
  op.set_role(pb::LR);
  op.set_module(parameter.name());
}

void add_update_op(ir::Builder& builder, const pb::Variable& parameter, pb::Optimizer::Kind kind,
                   int group, ir::Var hyperparameters, bool fast) {
  const OptimizerSchema& schema = schema_of(kind);
  const ir::Var weights = builder.named(parameter.name(), pb::Variable::STATE, parameter);
  pb::Value state;
  std::vector<std::string> entries = schema.state;
  if (parameter.has_master_weight()) entries.emplace_back(kMasterEntry);
  for (const std::string& entry : entries) {
    pb::Variable like = parameter;
    like.set_lazy(true);
    like.set_sparse(parameter.has_sparse_gradient() && entry != kMasterEntry);
    if (parameter.has_master_weight()) like.set_dtype("float32");
    if (entry == "step") {
      like.set_dtype("float32");
      like.clear_sizes();
    }
    *state.mutable_list()->add_items() = variable_value(
        builder.named(optimizer_state_name(parameter.name(), entry), pb::Variable::STATE, like));
  }
  pb::Op& op = builder.call_in_place(
      schema.op_type, {weights, add_gradient(builder, parameter), state, hyperparameters,
                       integer_value(group), boolean_value(fast)});
  op.set_role(pb::OPTIMIZE);
  op.set_module(parameter.name());
  for (const pb::Value& entry : state.list().items()) op.add_writes(entry.variable());
}

}  // namespace tugline
