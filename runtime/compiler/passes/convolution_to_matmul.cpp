#include <algorithm>
#include <vector>

#include "runtime/compiler/passes/fast_passes.h"
#include "runtime/compiler/passes/writing.h"

namespace tugline {
namespace {

using Sizes = std::vector<int64_t>;

// oneDNN copies the filters into its own layout in each of a convolution's three passes, which
// takes longer than the arithmetic until each weight is used about this often.
constexpr int64_t kMaxUsesOfAWeight = 256;

Sizes sizes_of(const pb::Variable& variable) {
  return {variable.sizes().begin(), variable.sizes().end()};
}

/// Writes the ops that replace one `aten::convolution` or `aten::convolution_backward`.
class Lowering {
 public:
  Lowering(const pb::Op& op, pb::Program& program, Ops& ops)
      : op_(op), program_(program), ops_(ops), shift_(op.type() == "aten::convolution" ? 0 : 1) {}

  bool is_worthwhile() const {
    const pb::Variable& weight = variable(argument(kWeight));
    if (weight.sizes_size() != 4 || weight.dtype() != "float32" || element_count(weight) == 0 ||
        argument(kTransposed).boolean() || argument(kGroups).integer() != 1) {
      return false;
    }
    // Otherwise the results would be channels-last, and later views rely on that.
    const bool is_plain = is_contiguous(weight) && is_contiguous(variable(argument(kInput))) &&
                          (shift_ == 1 || is_contiguous(variable(output())));
    // With more rows than filters, the patches would be larger than the weights.
    return is_plain && rows() > 0 && rows() <= std::min(weight.sizes(0), kMaxUsesOfAWeight);
  }

  void forward() {
    const pb::Value inputs = input_patches();
    const pb::Value weights = view("aten::t", {filter_rows()}, {columns(), filters()});
    const pb::Value one = integer_value(1);
    const pb::Value product =
        argument(kBias).has_variable()
            ? make("aten::addmm", {argument(kBias), inputs, weights, one, one}, {rows(), filters()})
            : make("aten::mm", {inputs, weights}, {rows(), filters()});
    call("tugline::fold_patches", {product, sizes_value(output()), single_pixel()}, output());
  }

  void backward() {
    const pb::Value gradient =
        make("tugline::patches", {output(), single_pixel()}, {rows(), filters()});
    if (const pb::Value& of_input = op_.results(0); of_input.has_variable()) {
      const pb::Value product = make("aten::mm", {gradient, filter_rows()}, {rows(), columns()});
      call("tugline::fold_patches", {product, sizes_value(of_input), window()}, of_input);
    }
    if (const pb::Value& of_weight = op_.results(1); of_weight.has_variable()) {
      const pb::Value by_filter = view("aten::t", {gradient}, {filters(), rows()});
      const pb::Value product =
          make("aten::mm", {by_filter, input_patches()}, {filters(), columns()});
      // Unlike `view`, it counts as new memory, which is what the old result was.
      call("aten::_unsafe_view", {product, sizes_value(of_weight)}, of_weight);
    }
    if (const pb::Value& of_bias = op_.results(2); of_bias.has_variable()) {
      call("aten::sum.dim_IntList", {gradient, integers_value({0}), boolean_value(false), {}},
           of_bias);
    }
  }

 private:
  /// As `aten::convolution` has them. The backward op has the output's gradient in front.
  enum Argument { kInput, kWeight, kBias, kStride, kPadding, kDilation, kTransposed, kGroups = 8 };

  const pb::Value& argument(Argument which) const { return op_.arguments(which + shift_); }
  const pb::Value& output() const { return shift_ == 0 ? op_.results(0) : op_.arguments(0); }
  const pb::Variable& variable(const pb::Value& value) const {
    return program_.variables(value.variable());
  }

  int64_t filters() const { return variable(argument(kWeight)).sizes(0); }
  int64_t rows() const { return element_count(variable(output())) / filters(); }
  int64_t columns() const { return element_count(variable(argument(kWeight))) / filters(); }

  pb::Value sizes_value(const pb::Value& value) const {
    return integers_value(sizes_of(variable(value)));
  }

  static pb::Value single_pixel() { return integers_value({1, 1, 1, 1, 0, 0, 1, 1}); }

  pb::Value window() const {
    const pb::Variable& weight = variable(argument(kWeight));
    return window_value({integers_value({weight.sizes(2), weight.sizes(3)}), argument(kStride),
                         argument(kPadding), argument(kDilation)});
  }

  pb::Value input_patches() {
    return make("tugline::patches", {argument(kInput), window()}, {rows(), columns()});
  }

  pb::Value filter_rows() {
    const Sizes sizes{filters(), columns()};
    return view("aten::view", {argument(kWeight), integers_value(sizes)}, sizes);
  }

  void call(const char* type, std::initializer_list<pb::Value> arguments, const pb::Value& result) {
    pb::Op& op = *ops_.Add() = op_;
    set_call(op, type, arguments, {});
    *op.add_results() = result;
  }

  pb::Value make(const char* type, std::initializer_list<pb::Value> arguments, const Sizes& sizes) {
    pb::Value result = add_float_variable(program_, sizes);
    call(type, arguments, result);
    return result;
  }

  pb::Value view(const char* type, std::initializer_list<pb::Value> arguments, const Sizes& sizes) {
    pb::Value result = make(type, arguments, sizes);
    program_.mutable_variables(result.variable())
        ->set_storage(variable(*arguments.begin()).storage());
    return result;
  }

  const pb::Op& op_;
  pb::Program& program_;
  Ops& ops_;
  int shift_;
};

}  // namespace

void convolve_by_product(pb::Program& program) {
  Ops ops;
  for (const pb::Op& op : program.ops()) {
    const bool is_forward = op.type() == "aten::convolution";
    Lowering lowering(op, program, ops);
    if ((is_forward || op.type() == "aten::convolution_backward") && lowering.is_worthwhile()) {
      is_forward ? lowering.forward() : lowering.backward();
    } else {
      *ops.Add() = op;
    }
  }
  program.mutable_ops()->Swap(&ops);
}

}  // namespace tugline
