#include "runtime/kernels/optimizers.h"

#include <ATen/ScalarOps.h>
#include <ATen/ops/_foreach_add.h>
#include <ATen/ops/_foreach_zero.h>
#include <ATen/ops/_fused_adam.h>
#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/_fused_sgd.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/maximum.h>
#include <ATen/ops/view_as_real.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros_like.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>

#include "runtime/base/error.h"
#include "runtime/kernels/halves.h"
#include "runtime/kernels/parallel.h"

namespace tugline {
namespace {

// The fields are in the order of the schemas below. Flags are 0 or 1.
struct Sgd {
  double lr, momentum, dampening, weight_decay, nesterov, maximize, fused;
};
struct Adam {
  double lr, beta1, beta2, eps, weight_decay, decoupled_weight_decay, amsgrad, maximize, fused;
};

template <class Row>
Row row_of(const at::Tensor& hyperparameters, int64_t group) {
  TUGLINE_CHECK(
      group < hyperparameters.size(0) && hyperparameters.size(1) * sizeof(double) == sizeof(Row),
      "hyperparameters of sizes ", hyperparameters.sizes(), " have no group ", group);
  Row row{};
  std::memcpy(&row, hyperparameters.const_data_ptr<double>() + group * hyperparameters.size(1),
              sizeof(Row));
  return row;
}

bool is_unset(const at::Tensor& state, const at::Tensor& parameter) {
  return state.sizes() != parameter.sizes();
}

/// The fused kernels walk all tensors as flat arrays.
bool has_fused_kernel(const at::Tensor& parameter, at::TensorList others) {
  const auto dtype = parameter.scalar_type();
  const bool is_narrow = dtype == at::kHalf || dtype == at::kBFloat16;
  return (dtype == at::kFloat || dtype == at::kDouble || (is_narrow && parameter.is_cuda())) &&
         parameter.is_non_overlapping_and_dense() &&
         std::ranges::all_of(others, [&](const at::Tensor& other) {
           return !other.is_sparse() &&
                  (is_unset(other, parameter) || other.strides() == parameter.strides());
         });
}

/// Wraps a number as Python does for `*`, `/` and `+`. Their Scalar overloads would round it first.
at::Tensor python_float(double number) { return at::native::wrapped_scalar_tensor(number); }

at::Tensor as_real(const at::Tensor& tensor) {
  return tensor.is_complex() ? at::view_as_real(tensor) : tensor;
}

/// Parameters that one call of a multi-tensor kernel can step.
struct TensorGroup {
  void add(const at::Tensor& parameter, const at::Tensor& gradient, at::TensorList own_state) {
    parameters.push_back(parameter);
    gradients.push_back(gradient);
    state.resize(own_state.size());
    for (size_t i = 0; i < own_state.size(); ++i) state[i].push_back(own_state[i]);
  }

  std::vector<at::Tensor> parameters;
  std::vector<at::Tensor> gradients;
  /// One list for each entry of the schema's state.
  std::vector<std::vector<at::Tensor>> state;
};

void init_adam_state(const at::Tensor& parameter, at::TensorList state, const Adam& adam) {
  if (state[0].numel() == 0) state[0].resize_({}).zero_();
  for (const at::Tensor& moment : state.slice(1, adam.amsgrad != 0 ? 3 : 2)) {
    if (is_unset(moment, parameter)) moment.set_(at::zeros_like(parameter));
  }
}

void fused_adam(const TensorGroup& tensors, const Adam& adam) {
  const auto& [parameters, gradients, state] = tensors;
  const bool amsgrad = adam.amsgrad != 0;
  const at::TensorList maxima = amsgrad ? at::TensorList(state[3]) : at::TensorList();
  if (adam.decoupled_weight_decay != 0) {
    at::_fused_adamw_(parameters, gradients, state[1], state[2], maxima, state[0], adam.lr,
                      adam.beta1, adam.beta2, adam.weight_decay, adam.eps, amsgrad,
                      adam.maximize != 0);
  } else {
    at::_fused_adam_(parameters, gradients, state[1], state[2], maxima, state[0], adam.lr,
                     adam.beta1, adam.beta2, adam.weight_decay, adam.eps, amsgrad,
                     adam.maximize != 0);
  }
}

void fused_sgd(at::TensorList parameters, at::TensorList gradients, at::TensorList velocities,
               const Sgd& sgd, bool is_first) {
  at::_fused_sgd_(parameters, gradients, sgd.momentum != 0 ? velocities : at::TensorList(),
                  sgd.weight_decay, sgd.momentum, sgd.lr, sgd.dampening, sgd.nesterov != 0,
                  sgd.maximize != 0, is_first);
}

/// One parameter's tensors, with the gradient and the state in the dtype in which it is stepped.
struct ParameterStep {
  ParameterStep(pb::Optimizer::Kind kind, const at::Tensor& given, const at::Tensor& sum,
                at::TensorList all_state)
      : parameter(given),
        gradient(sum),
        state(all_state.slice(0, schema_of(kind).state.size())),
        moments(state.slice(kind == pb::Optimizer::ADAM ? 1 : 0)),
        has_master(all_state.size() > state.size()),
        weights(has_master ? all_state.back() : parameter) {
    // State may come from a run in another precision, or `load_state_dict` may have rounded it.
    const c10::ScalarType dtype = has_master ? at::kFloat : parameter.scalar_type();
    for (const at::Tensor& entry : all_state.slice(state.size() - moments.size())) {
      if (entry.scalar_type() != dtype) entry.set_data(entry.to(dtype));
    }
    if (is_unset(weights, parameter)) weights.set_(parameter.to(dtype));
  }

  bool suits_own_kernel() const {
    auto is_alike = [&](const at::Tensor& other) {
      return !other.is_sparse() &&
             (is_unset(other, parameter) || other.strides() == parameter.strides());
    };
    return is_half(parameter) && parameter.is_cpu() && cpu::are_fast() &&
           gradient.scalar_type() == at::kFloat && parameter.is_non_overlapping_and_dense() &&
           is_alike(gradient) && is_alike(weights) && std::ranges::all_of(moments, is_alike);
  }

  /// The rule uses the first `count` moments, which must exist.
  template <class Rule>
  void run_own_kernel(const Rule& rule, size_t count, bool maximizes, double weight_decay) const {
    cpu::HalfUpdate update{half_format(parameter.scalar_type()),
                           halves_of(parameter),
                           gradient.const_data_ptr<float>(),
                           has_master ? weights.mutable_data_ptr<float>() : nullptr,
                           {},
                           maximizes ? -1.F : 1.F,
                           static_cast<float>(weight_decay),
                           rule};
    for (size_t i = 0; i < count; ++i) update.moments.at(i) = moments[i].mutable_data_ptr();
    parallel_for_ranges(parameter.numel(), 4, [&](int64_t begin, int64_t end) {
      cpu::kernels().update(update, begin, end);
    });
  }

  /// Libtorch's kernels step `weights` between these two calls. The first returns the gradient.
  at::Tensor begin() const {
    if (has_master) {
      at::Tensor master = weights;
      at::where_out(master, master.to(parameter.dtype()).eq(parameter), master, parameter);
    }
    return gradient.to(weights.scalar_type());
  }
  void end() const {
    if (has_master) parameter.copy_(weights);
  }

  const at::Tensor& parameter;
  const at::Tensor& gradient;
  /// The entries of the schema, and those of them that have the parameter's shape.
  at::TensorList state, moments;
  bool has_master;
  const at::Tensor& weights;
};

void torch_sgd(const at::Tensor& parameter, const at::Tensor& gradient, at::TensorList state,
               const Sgd& sgd, bool fast) {
  const at::Tensor& velocity = state[0];
  const bool is_first = sgd.momentum != 0 && is_unset(velocity, parameter);
  if (is_first && !velocity.is_sparse()) velocity.set_(at::empty_like(parameter));

  const bool is_dense = !gradient.is_sparse() && !velocity.is_sparse();
  if (is_dense && (sgd.fused != 0 || (fast && has_fused_kernel(parameter, state)))) {
    return fused_sgd(parameter, gradient, state, sgd, is_first);
  }

  at::Tensor direction = sgd.maximize != 0 ? gradient.neg() : gradient;
  if (sgd.weight_decay != 0) direction = direction.to_dense().add(parameter, sgd.weight_decay);
  if (sgd.momentum != 0) {
    // They differ if weight decay is turned on, or a velocity is carried in from another run.
    if (velocity.is_sparse() != direction.is_sparse()) {
      direction = velocity.is_sparse() ? direction.to_sparse(1) : direction.to_dense();
    }
    if (is_first) {
      velocity.copy_(direction);
    } else {
      velocity.mul_(python_float(sgd.momentum)).add_(direction, 1 - sgd.dampening);
    }
    direction = sgd.nesterov != 0 ? direction.add(velocity, sgd.momentum) : velocity;
  }
  parameter.add_(direction, -sgd.lr);
}

void torch_adam(const at::Tensor& parameter, const at::Tensor& gradient, at::TensorList state,
                const Adam& adam, bool fast) {
  const at::Tensor& step_count = state[0];
  init_adam_state(parameter, state, adam);
  step_count.add_(1);

  if (adam.fused != 0 || (fast && has_fused_kernel(parameter, state.slice(1)))) {
    TensorGroup alone;
    alone.add(parameter, gradient, state);
    return fused_adam(alone, adam);
  }

  at::Tensor direction = adam.maximize != 0 ? gradient.neg() : gradient;
  if (adam.weight_decay != 0 && adam.decoupled_weight_decay != 0) {
    parameter.mul_(python_float(1 - adam.lr * adam.weight_decay));
  } else if (adam.weight_decay != 0) {
    direction = direction.add(parameter, adam.weight_decay);
  }
  direction = as_real(direction);
  const at::Tensor mean = as_real(state[1]);
  at::Tensor mean_square = as_real(state[2]);
  mean.lerp_(direction, 1 - adam.beta1);
  mean_square.mul_(python_float(adam.beta2)).addcmul_(direction, direction, 1 - adam.beta2);
  if (adam.amsgrad != 0) {
    at::Tensor maximum = as_real(state[3]);
    mean_square = at::maximum_out(maximum, maximum, mean_square);
  }

  const auto step = step_count.item<double>();
  const double step_size = adam.lr / (1 - std::pow(adam.beta1, step));
  // Python computes `** 0.5` by pow, which may differ from sqrt in the last bit.
  const double correction = std::pow(1 - std::pow(adam.beta2, step), 0.5);
  as_real(parameter).addcdiv_(
      mean, mean_square.sqrt().div_(python_float(correction)).add_(python_float(adam.eps)),
      -step_size);
}

void own_sgd(const ParameterStep& step, const Sgd& sgd) {
  const at::Tensor& velocity = step.moments[0];
  const bool is_first = sgd.momentum != 0 && is_unset(velocity, step.weights);
  if (is_first) velocity.set_(at::zeros_like(step.weights));
  const cpu::SgdRule rule{static_cast<float>(sgd.lr), static_cast<float>(sgd.momentum),
                          static_cast<float>(sgd.dampening), sgd.nesterov != 0, is_first};
  step.run_own_kernel(rule, sgd.momentum != 0 ? 1 : 0, sgd.maximize != 0, sgd.weight_decay);
}

void own_adam(const ParameterStep& step, const Adam& adam) {
  init_adam_state(step.weights, step.state, adam);
  const auto count = step.state[0].add_(1).item<double>();
  const bool is_decoupled = adam.decoupled_weight_decay != 0;
  const cpu::AdamRule rule{
      .mean_rate = static_cast<float>(1 - adam.beta1),
      .beta2 = static_cast<float>(adam.beta2),
      .square_rate = static_cast<float>(1 - adam.beta2),
      .shrinkage = static_cast<float>(is_decoupled ? 1 - adam.lr * adam.weight_decay : 1),
      .step_size = static_cast<float>(adam.lr / (1 - std::pow(adam.beta1, count))),
      .inverse_correction = static_cast<float>(1 / std::sqrt(1 - std::pow(adam.beta2, count))),
      .eps = static_cast<float>(adam.eps)};
  step.run_own_kernel(rule, adam.amsgrad != 0 ? 3 : 2, adam.maximize != 0,
                      is_decoupled ? 0 : adam.weight_decay);
}

std::vector<ParameterStep> steps_of(pb::Optimizer::Kind kind, at::TensorList parameters,
                                    at::TensorList gradients, at::TensorList state) {
  const size_t entries = state.size() / parameters.size();
  std::vector<ParameterStep> steps;
  steps.reserve(parameters.size());
  for (size_t i = 0; i < parameters.size(); ++i)
    steps.emplace_back(kind, parameters[i], gradients[i], state.slice(i * entries, entries));
  return steps;
}

/// The executor retries an op that runs out of memory, which would step some parameters twice.
template <class Step>
void without_retry(const Step& step) {
  try {
    step();
  } catch (const c10::OutOfMemoryError& error) {
    throw Error(pb::Failure::OP, brief_message(error));
  }
}

}  // namespace

const OptimizerSchema& schema_of(pb::Optimizer::Kind kind) {
  static const OptimizerSchema sgd{
      "tugline::sgd_",
      {"lr", "momentum", "dampening", "weight_decay", "nesterov", "maximize", "fused"},
      {"momentum_buffer"}};
  static const OptimizerSchema adam{"tugline::adam_",
                                    {"lr", "beta1", "beta2", "eps", "weight_decay",
                                     "decoupled_weight_decay", "amsgrad", "maximize", "fused"},
                                    {"step", "exp_avg", "exp_avg_sq", "max_exp_avg_sq"}};
  return kind == pb::Optimizer::SGD ? sgd : adam;
}

void zero_gradient(const at::Tensor& gradient, const at::Tensor& parameter) {
  if (gradient.is_sparse()) {
    gradient.sparse_resize_and_clear_(parameter.sizes(), 1, parameter.dim() - 1);
    return;
  }
  if (is_unset(gradient, parameter)) gradient.set_(at::empty_like(parameter, gradient.options()));
  as_real(gradient).fill_(-0.0);
}

void sgd_step(const at::Tensor& parameter, const at::Tensor& gradient, at::TensorList state,
              const at::Tensor& hyperparameters, int64_t group, bool fast) {
  const auto sgd = row_of<Sgd>(hyperparameters, group);
  const ParameterStep step(pb::Optimizer::SGD, parameter, gradient, state);
  if (fast && step.suits_own_kernel()) return own_sgd(step, sgd);
  torch_sgd(step.weights, step.begin(), step.state, sgd, fast);
  step.end();
}

void adam_step(const at::Tensor& parameter, const at::Tensor& gradient, at::TensorList state,
               const at::Tensor& hyperparameters, int64_t group, bool fast) {
  const auto adam = row_of<Adam>(hyperparameters, group);
  const ParameterStep step(pb::Optimizer::ADAM, parameter, gradient, state);
  if (fast && step.suits_own_kernel()) return own_adam(step, adam);
  torch_adam(step.weights, step.begin(), step.state, adam, fast);
  step.end();
}

void zero_gradients(at::TensorList gradients, at::TensorList parameters) {
  std::map<c10::ScalarType, std::vector<at::Tensor>> by_dtype;
  for (size_t i = 0; i < gradients.size(); ++i) {
    if (gradients[i].is_sparse() || is_unset(gradients[i], parameters[i])) {
      zero_gradient(gradients[i], parameters[i]);
    } else {
      by_dtype[gradients[i].scalar_type()].push_back(gradients[i]);
    }
  }
  for (const auto& [dtype, alike] : by_dtype) at::_foreach_zero_(alike);
}

void sgd_step_foreach(at::TensorList parameters, at::TensorList gradients, at::TensorList state,
                      const at::Tensor& hyperparameters, int64_t group) {
  const auto sgd = row_of<Sgd>(hyperparameters, group);
  const auto steps = steps_of(pb::Optimizer::SGD, parameters, gradients, state);
  std::map<std::pair<c10::ScalarType, bool>, TensorGroup> groups;
  std::vector<std::pair<const ParameterStep*, at::Tensor>> unfused;
  std::vector<std::pair<at::Tensor, at::Tensor>> new_velocities;
  for (const ParameterStep& step : steps) {
    const at::Tensor gradient = step.begin();
    const at::Tensor& velocity = step.state[0];
    if (!has_fused_kernel(step.weights, {gradient, velocity})) {
      unfused.emplace_back(&step, gradient);
      continue;
    }
    const bool is_first = sgd.momentum != 0 && is_unset(velocity, step.weights);
    if (is_first) new_velocities.emplace_back(velocity, at::empty_like(step.weights));
    groups[{step.weights.scalar_type(), is_first}].add(step.weights, gradient, velocity);
  }
  without_retry([&] {
    for (const auto& [entry, velocity] : new_velocities) entry.set_(velocity);
    for (const auto& [step, gradient] : unfused)
      torch_sgd(step->weights, gradient, step->state, sgd, false);
    for (const auto& [kind, tensors] : groups)
      fused_sgd(tensors.parameters, tensors.gradients, tensors.state[0], sgd, kind.second);
    for (const ParameterStep& step : steps) step.end();
  });
}

void adam_step_foreach(at::TensorList parameters, at::TensorList gradients, at::TensorList state,
                       const at::Tensor& hyperparameters, int64_t group) {
  const auto adam = row_of<Adam>(hyperparameters, group);
  const auto steps = steps_of(pb::Optimizer::ADAM, parameters, gradients, state);
  std::map<c10::ScalarType, TensorGroup> groups;
  std::vector<std::pair<const ParameterStep*, at::Tensor>> unfused;
  for (const ParameterStep& step : steps) {
    const at::Tensor gradient = step.begin();
    const at::TensorList own = step.state;
    init_adam_state(step.weights, own, adam);
    if (has_fused_kernel(step.weights, {gradient, own[1], own[2], own[3]})) {
      groups[step.weights.scalar_type()].add(step.weights, gradient, own);
    } else {
      unfused.emplace_back(&step, gradient);
    }
  }
  without_retry([&] {
    for (const auto& [step, gradient] : unfused)
      torch_adam(step->weights, gradient, step->state, adam, false);
    for (const auto& [dtype, tensors] : groups) {
      at::_foreach_add_(tensors.state[0], 1);
      fused_adam(tensors, adam);
    }
    for (const ParameterStep& step : steps) step.end();
  });
}

}  // namespace tugline
