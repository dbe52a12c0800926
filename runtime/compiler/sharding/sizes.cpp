#include "runtime/compiler/sharding/sizes.h"

#include <algorithm>
#include <iterator>
#include <map>
#include <string>

#include "runtime/base/text.h"

namespace tugline::sharding {
namespace {

bool has_fixed_sizes(const pb::Variable& variable) {
  return variable.strides_size() == variable.sizes_size();
}

class ShapeFinder {
 public:
  explicit ShapeFinder(const Variables& variables) : variables_(variables) {
    for (const pb::Variable& variable : variables) {
      Shape& shape = shapes.emplace_back();
      // A capture takes a size of 1 for fixed.
      for (const int64_t size : variable.sizes()) {
        shape.push_back(has_fixed_sizes(variable) || size == 1 ? Size{size} : unknown());
      }
    }
  }

  void follow(const pb::Op& op, const std::optional<Axes>& axes) {
    follow_arithmetic(op);
    if (!axes) return;
    for (const Operand& output : axes->outputs) {
      if (has_fixed_sizes(variables_[output.variable]) || !op.writes().empty()) continue;
      if (axes->kind != Axes::Kind::kView) follow_labels(op, *axes, output);
      if (axes->kind == Axes::Kind::kView || axes->kind == Axes::Kind::kExpand) {
        follow_arguments(op, axes->kind == Axes::Kind::kView, shapes[output.variable]);
      }
    }
  }

  std::vector<Shape> shapes;

 private:
  void follow_arithmetic(const pb::Op& op) {
    if (op.results_size() != 1 || !op.results(0).has_variable()) return;
    const int result = op.results(0).variable();
    if (variables_[result].sizes_size() != 0 || variables_[result].dtype() != "int64") return;
    const auto& arguments = op.arguments();
    if (op.type() == "tugline::size") {
      Size& size = shapes[arguments[0].variable()].at(arguments[1].integer());
      if (size == Size{1}) size = unknown();
      numbers_[result] = size;
    } else if (op.type() == "aten::scalar_tensor" && arguments[0].has_integer()) {
      numbers_[result] = number(arguments[0]);
    } else if (op.type() == "aten::mul.Tensor") {
      numbers_[result] = number(arguments[0]) * number(arguments[1]);
    } else if (op.type() == "aten::add.Tensor" || op.type() == "aten::floor_divide") {
      // A capture computes `past + new` anew for each use.
      std::string formula = op.type();
      for (const pb::Value& argument : arguments) {
        const Size size = number(argument);
        formula += cat(",", size.factor);
        for (const int index : size.unknowns) formula += cat("*", index);
      }
      numbers_[result] = formulas_.try_emplace(formula, unknown()).first->second;
    }
  }

  void follow_labels(const pb::Op& op, const Axes& axes, const Operand& output) {
    // What it makes of fixed dimensions, by arguments that are fixed too, is fixed.
    bool works_on_fixed = std::ranges::all_of(
        inputs_of(op), [&](int input) { return variables_[input].sizes_size() > 0; });
    Shape& shape = shapes[output.variable];
    const auto& sizes = variables_[output.variable].sizes();
    std::vector<bool> is_found(shape.size());
    for (const Operand& input : axes.inputs) {
      for (int dim = 0; dim < std::ssize(input.labels); ++dim) {
        const Size& size = shapes[input.variable][dim];
        if (input.labels[dim] == kWhole) {
          works_on_fixed = works_on_fixed && size.is_fixed();
          continue;
        }
        const int made = output.dim_of(input.labels[dim]);
        if (made < 0 || variables_[input.variable].sizes(dim) != sizes[made]) continue;
        if (!is_found[made] || size.is_fixed()) shape[made] = size;
        is_found[made] = true;
      }
    }
    for (int dim = 0; works_on_fixed && dim < std::ssize(output.labels); ++dim) {
      if (output.labels[dim] == kWhole) shape[dim] = {sizes[dim]};
    }
  }

  void follow_arguments(const pb::Op& op, bool keeps_count, Shape& shape) {
    const auto& items = op.arguments(1).list().items();
    Size others;
    Size* rest = nullptr;
    for (int dim = 0; dim < items.size(); ++dim) {
      if (items[dim].integer() == -1) {
        rest = &shape[dim];
      } else {
        shape[dim] = number(items[dim]);
        others = others * shape[dim];
      }
    }
    if (rest == nullptr || !keeps_count) return;
    const Shape& before = shapes[op.arguments(0).variable()];
    *rest = (product_of(before, 0, std::ssize(before)) / others).value_or(*rest);
  }

  Size number(const pb::Value& value) {
    if (value.has_integer()) return {value.integer()};
    if (!value.has_variable()) return unknown();
    return numbers_.try_emplace(value.variable(), unknown()).first->second;
  }

  Size unknown() { return {1, {unknown_count_++}}; }

  const Variables& variables_;
  /// What the 0-d variables hold.
  std::map<int, Size> numbers_;
  std::map<std::string, Size> formulas_;
  int unknown_count_ = 0;
};

}  // namespace

Size operator*(const Size& left, const Size& right) {
  Size product{left.factor * right.factor};
  std::ranges::merge(left.unknowns, right.unknowns, std::back_inserter(product.unknowns));
  return product;
}

std::optional<Size> operator/(const Size& whole, const Size& part) {
  if (part.factor <= 0 || whole.factor % part.factor != 0) return {};
  if (!std::ranges::includes(whole.unknowns, part.unknowns)) return {};
  Size quotient{whole.factor / part.factor};
  std::ranges::set_difference(whole.unknowns, part.unknowns, std::back_inserter(quotient.unknowns));
  return quotient;
}

Size product_of(const Shape& shape, int64_t begin, int64_t end) {
  Size product;
  for (int64_t dim = begin; dim < end; ++dim) product = product * shape[dim];
  return product;
}

std::vector<Shape> shapes_of(const pb::Program& program,
                             const std::vector<std::optional<Axes>>& axes) {
  ShapeFinder finder(program.variables());
  for (int i = 0; i < program.ops_size(); ++i) finder.follow(program.ops(i), axes[i]);
  return std::move(finder.shapes);
}

}  // namespace tugline::sharding
