#include "runtime/compiler/sharding/shape_inference.h"

#include <algorithm>
#include <map>
#include <string>

#include "runtime/base/text.h"
#include "runtime/compiler/passes/layouts.h"

namespace tugline::sharding {
namespace {

bool has_static_sizes(const pb::Variable& variable) {
  return variable.strides_size() == variable.sizes_size();
}

class ShapeInference {
 public:
  explicit ShapeInference(const Variables& variables) : variables_(variables) {
    for (const pb::Variable& variable : variables) {
      ir::SymShape& shape = shapes.emplace_back();
      for (int dim = 0; dim < variable.sizes_size(); ++dim) {
        const int64_t size = variable.sizes(dim);
        // A capture specialises a size of 1. A stored export has no symbolic sizes.
        const bool is_named = dim < variable.symbolic_sizes_size();
        if (has_static_sizes(variable) || size == 1 ||
            (is_named && !has_dynamic_size(variable, dim))) {
          shape.push_back({size});
        } else {
          shape.push_back(is_named ? symbol_for(variable.symbolic_sizes(dim)) : new_symbol());
        }
      }
    }
  }

  void follow(const pb::Op& op, const std::optional<Axes>& axes) {
    follow_arithmetic(op);
    if (!axes) return;
    for (const Operand& output : axes->outputs) {
      if (has_static_sizes(variables_[output.variable]) || !op.writes().empty()) continue;
      if (axes->kind != Axes::Kind::kView) follow_labels(op, *axes, output);
      if (axes->kind == Axes::Kind::kView || axes->kind == Axes::Kind::kExpand) {
        follow_arguments(op, axes->kind == Axes::Kind::kView, shapes[output.variable]);
      }
    }
  }

  std::vector<ir::SymShape> shapes;

 private:
  void follow_arithmetic(const pb::Op& op) {
    if (op.results_size() != 1 || !op.results(0).has_variable()) return;
    const int result = op.results(0).variable();
    if (variables_[result].sizes_size() != 0 || variables_[result].dtype() != "int64") return;
    const auto& arguments = op.arguments();
    if (op.type() == ir::kSizeOp) {
      ir::SymSize& size = shapes[arguments[0].variable()].at(arguments[1].integer());
      if (size == ir::SymSize{1}) size = new_symbol();
      numbers_[result] = size;
    } else if (op.type() == "aten::scalar_tensor" && arguments[0].has_integer()) {
      numbers_[result] = number(arguments[0]);
    } else if (op.type() == "aten::mul.Tensor") {
      numbers_[result] = number(arguments[0]) * number(arguments[1]);
    } else if (op.type() == "aten::add.Tensor" || op.type() == "aten::floor_divide") {
      // A capture computes `past + new` anew for each use.
      std::string formula = op.type();
      for (const pb::Value& argument : arguments) {
        const ir::SymSize size = number(argument);
        formula += cat(",", size.factor);
        for (const int index : size.symbols) formula += cat("*", index);
      }
      numbers_[result] = symbol_for(formula);
    }
  }

  void follow_labels(const pb::Op& op, const Axes& axes, const Operand& output) {
    // If the op works along static dimensions with static arguments, its result is static there.
    bool is_static = std::ranges::all_of(
        inputs_of(op), [&](int input) { return variables_[input].sizes_size() > 0; });
    ir::SymShape& shape = shapes[output.variable];
    const auto& sizes = variables_[output.variable].sizes();
    std::vector<bool> is_found(shape.size());
    for (const Operand& input : axes.inputs) {
      for (int dim = 0; dim < std::ssize(input.labels); ++dim) {
        const ir::SymSize& size = shapes[input.variable][dim];
        if (input.labels[dim] == kWhole) {
          is_static = is_static && size.is_static();
          continue;
        }
        const int made = output.dim_of(input.labels[dim]);
        if (made < 0 || variables_[input.variable].sizes(dim) != sizes[made]) continue;
        if (!is_found[made] || size.is_static()) shape[made] = size;
        is_found[made] = true;
      }
    }
    for (int dim = 0; is_static && dim < std::ssize(output.labels); ++dim) {
      if (output.labels[dim] == kWhole) shape[dim] = {sizes[dim]};
    }
  }

  void follow_arguments(const pb::Op& op, bool keeps_count, ir::SymShape& shape) {
    const auto& items = op.arguments(1).list().items();
    ir::SymSize others;
    ir::SymSize* rest = nullptr;
    for (int dim = 0; dim < items.size(); ++dim) {
      if (items[dim].integer() == -1) {
        rest = &shape[dim];
      } else {
        shape[dim] = number(items[dim]);
        others = others * shape[dim];
      }
    }
    if (rest == nullptr || !keeps_count) return;
    const ir::SymShape& before = shapes[op.arguments(0).variable()];
    *rest = (product_of(before, 0, std::ssize(before)) / others).value_or(*rest);
  }

  ir::SymSize number(const pb::Value& value) {
    if (value.has_integer()) return {value.integer()};
    if (!value.has_variable()) return new_symbol();
    return numbers_.try_emplace(value.variable(), new_symbol()).first->second;
  }

  ir::SymSize symbol_for(const std::string& formula) {
    return formulas_.try_emplace(formula, new_symbol()).first->second;
  }

  ir::SymSize new_symbol() { return {1, {symbol_count_++}}; }

  const Variables& variables_;
  /// The values of the 0-d variables that hold sizes.
  std::map<int, ir::SymSize> numbers_;
  std::map<std::string, ir::SymSize> formulas_;
  int symbol_count_ = 0;
};

}  // namespace

void infer_shapes(ir::Graph& graph, const std::vector<std::optional<Axes>>& axes) {
  ShapeInference inference(graph.variables());
  for (int i = 0; i < graph.size(); ++i) inference.follow(graph.op(i), axes[i]);
  graph.set_shapes(std::move(inference.shapes));
}

}  // namespace tugline::sharding
