#include "runtime/ctr/dense_optimizer.h"

#include <ATen/ops/zeros.h>

#include <algorithm>
#include <map>

#include "runtime/base/error.h"
#include "runtime/compiler/passes/pipeline.h"
#include "runtime/exec/optimizer_ops.h"
#include "runtime/tensor/layout.h"

namespace tugline {
namespace {

/// By the names of their parameters.
std::map<std::string, const pb::Variable*> gradients_of(const pb::Program& program) {
  std::map<std::string, const pb::Variable*> gradients;
  for (const pb::Op& op : program.ops()) {
    for (const int written : op.writes()) {
      const pb::Variable& variable = program.variables(written);
      if (variable.kind() == pb::Variable::GRADIENT)
        gradients[program.variables(variable.parameter()).name()] = &variable;
    }
  }
  return gradients;
}

int group_of(const pb::Optimizer& optimizer, const std::string& name) {
  const auto& groups = optimizer.groups();
  auto has_it = [&](const pb::StateNames& group) {
    return std::ranges::count(group.names(), name) > 0;
  };
  return static_cast<int>(std::ranges::find_if(groups, has_it) - groups.begin());
}

}  // namespace

std::vector<std::string> dense_parameters(const pb::DenseModel& model) {
  const auto gradients = gradients_of(model.train());
  std::vector<std::string> names;
  for (const pb::StateNames& group : model.optimizer().groups()) {
    std::ranges::copy_if(group.names(), std::back_inserter(names),
                         [&](const std::string& name) { return gradients.contains(name); });
  }
  return names;
}

DenseOptimizer::DenseOptimizer(const pb::DenseModel& model, const std::vector<std::string>& names,
                               int64_t spare, State& state, const ExecutionTarget& target) {
  const auto gradients = gradients_of(model.train());
  int64_t elements = 0;
  for (const std::string& name : names) elements += element_count(*gradients.at(name));
  flat_ = at::zeros({elements + spare}, at::dtype(at::kFloat).device(target.device));

  pb::RankProgram update;
  ir::Builder builder(*update.mutable_variables());
  builder.into(*update.add_bodies()->mutable_ops());
  const int hyperparameters = add_hyperparameters(builder, model.optimizer());
  int64_t first = 0;
  for (const std::string& name : names) {
    const pb::Variable& gradient = *gradients.at(name);
    if (gradient.dtype() != "float32" || gradient.sparse()) {
      throw Error(pb::Failure::CONFIG, "the model's parameter '", name,
                  "' must be dense and float32");
    }
    const std::vector<int64_t> strides(gradient.strides().begin(), gradient.strides().end());
    state[gradient.name()] =
        gradients_.emplace_back(flat_.as_strided(sizes_of(gradient), strides, first));
    first += element_count(gradient);
    weights_.push_back(&state[name]);
    add_update_op(builder, model.train().variables(gradient.parameter()), model.optimizer().kind(),
                  group_of(model.optimizer(), name), hyperparameters, true);
  }
  update_ = make_executor(std::move(update), state, {.device = target.device}, target.graphs);
}

std::vector<at::Tensor> DenseOptimizer::weights() const {
  std::vector<at::Tensor> weights(weights_.size());
  std::ranges::transform(weights_, weights.begin(), [](const at::Tensor* each) { return *each; });
  return weights;
}

void DenseOptimizer::step() {
  const std::atomic<bool> never = false;
  update_->run_once({}, {}, never);
}

}  // namespace tugline
