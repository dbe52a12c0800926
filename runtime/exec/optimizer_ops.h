#pragma once

#include <c10/core/Device.h>

#include <map>
#include <string>

#include "messages/pipeline.pb.h"
#include "runtime/ir/ops.h"

namespace tugline {

/// The float64 matrix that optimiser ops read, with a row for each parameter group.
inline constexpr const char* kHyperparameters = "@hyperparameters";

/// Where a rank that computes on `device` keeps the state of that name.
inline c10::Device home_of(const std::string& name, c10::Device device) {
  return name == kHyperparameters ? c10::kCPU : device;
}

/// The name under which `entry` of a parameter's optimiser state is kept.
std::string optimizer_state_name(const std::string& parameter, const std::string& entry);

/// Finds variables by name, and adds those that are missing. `variables` must outlive it.
class VariableTable {
 public:
  explicit VariableTable(Variables& variables);

  /// A new variable has the dtype and sizes of `like`.
  int add(const std::string& name, pb::Variable::Kind kind, const pb::Variable& like);

 private:
  Variables& variables_;
  std::map<std::string, int> indices_;
};

/// As state.
int add_hyperparameters(VariableTable& table, const pb::Optimizer& optimizer);

/// The sum of a parameter's gradients.
int add_gradient(VariableTable& table, const pb::Variable& parameter);

/// Adds the variable that stands for a part of that gradient. Each stage that writes it has its
/// own, and the parts are added up once a step.
int add_partial_sum(pb::Program& program, int gradient);
bool is_partial_sum(const pb::Variable& variable);

/// That part of a parameter's gradient, for a stage that does not own it.
int add_sum_of_stage(VariableTable& table, const pb::Variable& parameter, int stage);

/// The op that starts the sum of a parameter's gradients.
pb::Op zero_gradient_op(VariableTable& table, const pb::Variable& parameter);

/// The op that steps a parameter of `group`. `fast` allows kernels that round differently.
pb::Op update_op(VariableTable& table, const pb::Variable& parameter, pb::Optimizer::Kind kind,
                 int group, int hyperparameters, bool fast);

/// Makes one op of each run of the two kinds above, which calls the multi-tensor kernels.
void step_together(Ops& ops);

}  // namespace tugline
