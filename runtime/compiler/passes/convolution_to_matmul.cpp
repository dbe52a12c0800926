#include <algorithm>
#include <vector>

#include "runtime/compiler/passes/own_ops.h"
#include "runtime/compiler/passes/passes.h"

namespace tugline {
namespace {

using Sizes = std::vector<int64_t>;

// oneDNN copies the filters into its own layout in each of a convolution's three passes, which
// takes longer than the arithmetic until each weight is used about this often.
constexpr int64_t kMaxUsesOfAWeight = 256;

/// Writes the ops that replace one `aten::convolution` or `aten::convolution_backward`.
class ConvolutionLowering {
 public:
  ConvolutionLowering(const pb::Op& op, ir::Builder builder)
      : op_(op), builder_(std::move(builder)), shift_(op.type() == "aten::convolution" ? 0 : 1) {}

  bool is_worthwhile() const {
    const pb::Variable& weight = variable(argument(kWeight));
    if (weight.sizes_size() != 4 || weight.dtype() != "float32" || element_count(weight) == 0 ||
        argument(kTransposed).boolean() || argument(kGroups).integer() != 1) {
      return false;
    }
    // Otherwise the results would be channels-last, and later views rely on that.
    const bool is_row_major = is_contiguous(weight) && is_contiguous(variable(argument(kInput))) &&
                              (shift_ == 1 || is_contiguous(variable(output())));
    // With more rows than filters, the im2col matrix would be larger than the weights.
    return is_row_major && rows() > 0 && rows() <= std::min(weight.sizes(0), kMaxUsesOfAWeight);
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
    builder_.compute(ir::kCol2imOp, {matmul, sizes_value(output()), single_pixel()}, output());
  }

  void backward() {
    const pb::Value gradient =
        compute(ir::kIm2colOp, {output(), single_pixel()}, {rows(), filters()});
    if (const pb::Value& of_input = op_.results(0); of_input.has_variable()) {
      const pb::Value matmul = compute("aten::mm", {gradient, filter_rows()}, {rows(), columns()});
      builder_.compute(ir::kCol2imOp, {matmul, sizes_value(of_input), window()}, of_input);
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
    return builder_.compute(type, arguments, builder_.temporary("float32", sizes));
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
