#include <algorithm>
#include <array>
#include <vector>

#include "runtime/compiler/passes/casts.h"
#include "runtime/compiler/passes/layouts.h"
#include "runtime/compiler/passes/own_ops.h"
#include "runtime/compiler/passes/passes.h"

namespace tugline {
namespace {

using Sizes = std::vector<int64_t>;

// oneDNN copies the filters into its own layout in each of a convolution's three passes, which
// takes longer than the arithmetic until each weight is used about this often.
constexpr int64_t kMaxUsesOfAWeight = 256;
// Images of dynamic size may grow far beyond that. With this many filters, the matmul still hides
// most of the time of im2col.
constexpr int64_t kFewestFiltersForAnySize = 128;

/// Writes the ops that replace one `aten::convolution` or `aten::convolution_backward`.
class ConvolutionLowering {
 public:
  ConvolutionLowering(const pb::Op& op, ir::Builder builder)
      : op_(op), builder_(std::move(builder)), shift_(op.type() == "aten::convolution" ? 0 : 1) {}

  bool is_worthwhile() const {
    const pb::Variable& weight = variable(argument(kWeight));
    const bool has_kernel = weight.dtype() == "float32" || is_half(weight);
    if (weight.sizes_size() != 4 || !has_kernel || element_count(weight) == 0 ||
        argument(kTransposed).boolean() || argument(kGroups).integer() != 1) {
      return false;
    }
    const pb::Variable& input = variable(argument(kInput));
    const bool may_grow = has_dynamic_size(input, 2) || has_dynamic_size(input, 3);
    if (!has_static_window() || (may_grow && filters() < kFewestFiltersForAnySize)) return false;
    // Otherwise the results would be channels-last, and later views rely on that.
    const bool is_in_order = is_contiguous(weight) && is_row_major(input) &&
                             (shift_ == 1 || is_row_major(variable(output())));
    // With more rows than filters, the im2col matrix would be larger than the weights.
    return is_in_order && rows() > 0 && rows() <= std::min(weight.sizes(0), kMaxUsesOfAWeight);
  }

  void forward() {
    const pb::Value inputs = input_columns();
    const pb::Value weights = view("aten::t", {filter_rows()}, {columns(), filters()});
    const pb::Value one = integer_value(1);
    const pb::Value matmul =
        argument(kBias).has_variable()
            ? compute("aten::addmm", {argument(kBias), inputs, weights, one, one},
                      {rows(), filters()})
            : compute("aten::mm", {inputs, weights}, {rows(), filters()});
    builder_.compute(ir::kCol2imOp, {matmul, output_sizes(), single_pixel()}, output());
  }

  void backward() {
    const pb::Value gradient =
        compute(ir::kIm2colOp, {output(), single_pixel()}, {rows(), filters()});
    if (const pb::Value& of_input = op_.results(0); of_input.has_variable()) {
      const pb::Value matmul = compute("aten::mm", {gradient, filter_rows()}, {rows(), columns()});
      builder_.compute(ir::kCol2imOp, {matmul, input_sizes(), window()}, of_input);
    }
    if (const pb::Value& of_weight = op_.results(1); of_weight.has_variable()) {
      const pb::Value by_filter = view("aten::t", {gradient}, {filters(), rows()});
      const pb::Value matmul =
          compute("aten::mm", {by_filter, input_columns()}, {filters(), columns()});
      // Unlike `view`, this op counts as new memory, as the original result did.
      builder_.compute("aten::_unsafe_view", {matmul, sizes_value(of_weight)}, of_weight);
    }
    if (const pb::Value& of_bias = op_.results(2); of_bias.has_variable()) {
      builder_.compute("aten::sum.dim_IntList",
                       {gradient, integers_value({0}), boolean_value(false), {}}, of_bias);
    }
  }

 private:
  /// The arguments of `aten::convolution`. The backward op has the output's gradient before them.
  enum Argument { kInput, kWeight, kBias, kStride, kPadding, kDilation, kTransposed, kGroups = 8 };

  const pb::Value& argument(Argument which) const { return op_.arguments(which + shift_); }
  const pb::Value& output() const { return shift_ == 0 ? op_.results(0) : op_.arguments(0); }
  const pb::Variable& variable(const pb::Value& value) const { return builder_[value.variable()]; }

  int64_t filters() const { return variable(argument(kWeight)).sizes(0); }
  int64_t rows() const { return element_count(variable(output())) / filters(); }
  int64_t columns() const { return element_count(variable(argument(kWeight))) / filters(); }

  pb::Value sizes_value(const pb::Value& value) const {
    return integers_value({variable(value).sizes().begin(), variable(value).sizes().end()});
  }

  bool has_static_window() const {
    return std::ranges::none_of(std::array{kStride, kPadding, kDilation}, [&](Argument which) {
      return std::ranges::any_of(argument(which).list().items(), &pb::Value::has_variable);
    });
  }

  /// A literal, or a variable that holds a dynamic size.
  pb::Value input_size(int dim) {
    const pb::Variable& input = variable(argument(kInput));
    if (!has_dynamic_size(input, dim)) return integer_value(input.sizes(dim));
    return number(ir::kSizeOp, {argument(kInput), integer_value(dim)});
  }

  pb::Value output_side(int axis) {
    const int dim = 2 + axis;
    if (!has_dynamic_size(variable(argument(kInput)), dim))
      return integer_value(variable(output()).sizes(dim));
    const pb::Value numbers = window();
    auto part = [&](int index) { return numbers.list().items(2 * index + axis).integer(); };
    const int64_t taps = part(0), stride = part(1), padding = part(2), dilation = part(3);
    const pb::Value offset = integer_value(2 * padding - dilation * (taps - 1) - 1 + stride);
    const pb::Value span = number("aten::add.Scalar", {input_size(dim), offset, integer_value(1)});
    return number("aten::floor_divide.Scalar", {span, integer_value(stride)});
  }

  pb::Value input_sizes() {
    return list_of({input_size(0), input_size(1), input_size(2), input_size(3)});
  }

  pb::Value output_sizes() {
    return list_of({input_size(0), integer_value(filters()), output_side(0), output_side(1)});
  }

  static pb::Value list_of(ir::Arguments items) {
    pb::Value value;
    value.mutable_list()->mutable_items()->Assign(items.begin(), items.end());
    return value;
  }

  static pb::Value single_pixel() { return integers_value({1, 1, 1, 1, 0, 0, 1, 1}); }

  pb::Value window() const {
    const pb::Variable& weight = variable(argument(kWeight));
    return window_value({integers_value({weight.sizes(2), weight.sizes(3)}), argument(kStride),
                         argument(kPadding), argument(kDilation)});
  }

  pb::Value input_columns() {
    return compute(ir::kIm2colOp, {argument(kInput), window()}, {rows(), columns()});
  }

  pb::Value filter_rows() {
    const Sizes sizes{filters(), columns()};
    return view("aten::view", {argument(kWeight), integers_value(sizes)}, sizes);
  }

  ir::Var compute(const char* type, ir::Arguments arguments, const Sizes& sizes) {
    return builder_.compute(type, arguments,
                            builder_.temporary(variable(argument(kWeight)).dtype(), sizes));
  }

  ir::Var number(const char* type, ir::Arguments arguments) {
    return builder_.compute(type, arguments, builder_.temporary("int64", {}));
  }

  ir::Var view(const char* type, ir::Arguments arguments, const Sizes& sizes) {
    return builder_.compute(type, arguments, builder_.view_of(*arguments.begin(), sizes));
  }

  const pb::Op& op_;
  ir::Builder builder_;
  int shift_;
};

}  // namespace

void convolution_to_matmul(ir::MutableGraph& graph) {
  for (int i = 0; i < graph.size(); ++i) {
    const pb::Op& op = graph.op(i);
    const bool is_forward = op.type() == "aten::convolution";
    if (!is_forward && op.type() != "aten::convolution_backward") continue;
    ConvolutionLowering lowering(op, graph.insert_before(i));
    if (!lowering.is_worthwhile()) continue;
    is_forward ? lowering.forward() : lowering.backward();
    graph.erase(i);
  }
}

}  // namespace tugline
