#include "runtime/compiler/passes/formula.h"

#include <algorithm>

#include "runtime/ir/builder.h"
#include "runtime/ir/traits.h"
#include "runtime/tensor/dtype.h"

namespace tugline {

void ElementwiseFormula::add(const pb::Op& op) {
  const int node = values_[op.results(0).variable()] = write(op);
  nodes_[node].is_cast = op.type() == "aten::_to_copy";
}

int ElementwiseFormula::constant(double number) {
  nodes_.push_back({.kind = Node::kConstant, .constant = number});
  return size() - 1;
}

int ElementwiseFormula::operand(const pb::Value& value) {
  if (value.has_real()) return constant(value.real());
  if (value.has_integer()) return constant(static_cast<double>(value.integer()));
  if (!value.has_variable()) return -1;
  const auto [entry, is_new] = values_.try_emplace(value.variable(), size());
  if (is_new) nodes_.push_back({.kind = Node::kInput, .variable = value.variable()});
  return entry->second;
}

int ElementwiseFormula::step(cpu::Operation operation, int a, int b) {
  if (a < 0 || b < 0) return -1;
  nodes_.push_back({.kind = Node::kStep, .operation = operation, .a = a, .b = b});
  return size() - 1;
}

int ElementwiseFormula::write(const pb::Op& op) {
  using enum cpu::Operation;
  if (!op.type().starts_with("aten::") || !op.writes().empty() || op.results_size() != 1 ||
      op.arguments().empty() || !op.arguments(0).has_variable()) {
    return -1;
  }
  const std::string name = op.type().substr(std::string_view("aten::").size());
  if (name.ends_with("_backward")) return write_gradient(op, name);
  auto is = [&](const std::string& stem) {
    return name == stem + ".Tensor" || name == stem + ".Scalar";
  };
  const int x = operand(op.arguments(0));
  auto with_second = [&](cpu::Operation operation) {
    return step(operation, x, operand(op.arguments(1)));
  };
  if (is("add") && is_literal(op.arguments(2), 1)) return with_second(kAdd);
  if (is("sub") && is_literal(op.arguments(2), 1)) return with_second(kSubtract);
  if (is("mul")) return with_second(kMultiply);
  if (is("div")) return with_second(kDivide);
  if (name == "_to_copy") return step(kMultiply, x, constant(1));
  if (name == "neg") return step(kMultiply, x, constant(-1));
  if (name == "relu") return step(kRelu, x, x);
  if (name == "tanh") return step(kTanh, x, x);
  if (name == "sigmoid") return step(kSigmoid, x, x);
  if (name == "silu") return step(kMultiply, x, step(kSigmoid, x, x));
  if (name == "gelu") return step(op.arguments(1).text() == "tanh" ? kTanhGelu : kGelu, x, x);
  if (name != "pow.Tensor_Scalar") return -1;
  if (is_literal(op.arguments(1), 2)) return step(kMultiply, x, x);
  return is_literal(op.arguments(1), 3) ? step(kMultiply, step(kMultiply, x, x), x) : -1;
}

int ElementwiseFormula::write_gradient(const pb::Op& op, const std::string& name) {
  using enum cpu::Operation;
  if (op.arguments_size() < 2) return -1;
  const int gradient = operand(op.arguments(0));
  const int x = operand(op.arguments(1));
  auto times = [&](int a, int b) { return step(kMultiply, a, b); };
  auto one_minus = [&](int a) { return step(kSubtract, constant(1), a); };
  if (name == "threshold_backward" && is_literal(op.arguments(2), 0))
    return step(kReluGradient, gradient, x);
  if (name == "gelu_backward")
    return step(op.arguments(2).text() == "tanh" ? kTanhGeluGradient : kGeluGradient, gradient, x);
  // These two take the forward op's result, and not its input.
  if (name == "tanh_backward") return times(gradient, one_minus(times(x, x)));
  if (name == "sigmoid_backward") return times(times(gradient, one_minus(x)), x);
  if (name != "silu_backward") return -1;
  const int gate = step(kSigmoid, x, x);
  const int slope = times(x, one_minus(gate));
  return times(times(gradient, gate), step(kAdd, slope, constant(1)));
}

std::vector<int64_t> ElementwiseFormula::numbering() const {
  std::vector<int64_t> numbers(nodes_.size());
  int64_t next = 0;
  for (const Node::Kind kind : {Node::kInput, Node::kConstant, Node::kStep}) {
    for (size_t i = 0; i < nodes_.size(); ++i) {
      if (nodes_[i].kind == kind) numbers[i] = next++;
    }
  }
  return numbers;
}

void ElementwiseFormula::finish(const std::vector<int>& outputs, const Variables& variables,
                                bool for_cuda, pb::Op& op) const {
  const std::vector<int64_t> numbers = numbering();
  pb::Value inputs;
  pb::Value constants;
  constants.mutable_list();
  std::vector<int64_t> steps;
  for (const Node& node : nodes_) {
    if (node.kind == Node::kInput) {
      *inputs.mutable_list()->add_items() = variable_value(node.variable);
    } else if (node.kind == Node::kConstant) {
      constants.mutable_list()->add_items()->set_real(node.constant);
    } else {
      steps.insert(steps.end(),
                   {static_cast<int64_t>(node.operation), numbers[node.a], numbers[node.b]});
    }
  }
  pb::Value results;
  std::vector<int64_t> returned;
  for (const int output : outputs) {
    *results.mutable_list()->add_items() = variable_value(output);
    returned.push_back(numbers[values_.at(output)]);
  }
  std::vector<int64_t> dtypes(nodes_.size(), static_cast<int64_t>(c10::kFloat));
  for (const auto& [variable, node] : values_) {
    if (for_cuda || nodes_[node].kind == Node::kInput || nodes_[node].is_cast ||
        std::ranges::count(outputs, variable) > 0) {
      dtypes[numbers[node]] = static_cast<int64_t>(parse_dtype(variables[variable].dtype()));
    }
  }
  ir::Builder::replace(
      op, for_cuda ? ir::kCudaElementwiseOp : ir::kElementwiseOp,
      {inputs, constants, integers_value(steps), integers_value(returned), integers_value(dtypes)});
  *op.mutable_results(0) = std::move(results);
}

}  // namespace tugline
