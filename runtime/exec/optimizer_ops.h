#pragma once

#include <c10/core/Device.h>

#include <string>
#include <string_view>

#include "messages/pipeline.pb.h"
#include "runtime/ir/builder.h"

namespace tugline {

/// The float64 matrix that optimiser ops read, with a row for each parameter group.
inline constexpr const char* kHyperparameters = "@hyperparameters";

/// The state in which stage 0 sums the counts of a step's micro-batches.
inline constexpr const char* kTotalCount = "@count";

/// A rank that is asked for a gradient's name with this suffix answers with the gradient's 2-norm.
inline constexpr std::string_view kNormSuffix = "#NORM";

/// The device on which a rank that computes on `device` keeps the state of that name.
inline c10::Device home_of(const std::string& name, c10::Device device) {
  return name == kHyperparameters ? c10::kCPU : device;
}

/// The name under which `entry` of a parameter's optimiser state is kept.
std::string optimizer_state_name(const std::string& parameter, const std::string& entry);
/// Whether a gradient or an entry of optimiser state is divided as its parameter's elements are.
bool has_shape_of_parameter(const std::string& name);
/// The names of the variables that `add_gradient` and `add_presence` add.
std::string gradient_name(const pb::Variable& parameter);
std::string presence_name(const std::string& parameter);

// These return the variable if the program already has it.

/// Adds the hyperparameters, as state.
ir::Var add_hyperparameters(ir::Builder& builder, const pb::Optimizer& optimizer);
/// Adds the sum of a parameter's gradients.
ir::Var add_gradient(ir::Builder& builder, const pb::Variable& parameter);
/// Adds the partial sum of a parameter's gradients on a stage that does not own the parameter.
ir::Var add_sum_of_stage(ir::Builder& builder, const pb::Variable& parameter, int stage);
/// Adds the scalar that is above 0 once a step has had the parameter's optional gradient. It is of
/// the kind GRADIENT, so that it stays with the parameter's owner and is summed over replicas.
ir::Var add_presence(ir::Builder& builder, const std::string& parameter);
bool is_presence(const pb::Variable& variable);

/// Adds a placeholder for the partial sums of a gradient. The partitioner gives each stage that
/// writes it a sum of its own, and those are added up once a step.
ir::Var add_partial_sum(ir::Builder& builder, ir::Var gradient);
bool is_partial_sum(const pb::Variable& variable);

/// Appends the op that zeroes a parameter's gradient.
void add_zero_gradient_op(ir::Builder& builder, const pb::Variable& parameter);

/// Appends the op that updates a parameter of `group`. `fast` allows kernels that round
/// differently.
void add_update_op(ir::Builder& builder, const pb::Variable& parameter, pb::Optimizer::Kind kind,
                   int group, ir::Var hyperparameters, bool fast);

}  // namespace tugline
