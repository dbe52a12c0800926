#include "runtime/compiler/cost/cost.h"

#include <algorithm>
#include <map>
#include <string_view>

#include "runtime/ir/traits.h"

namespace tugline {
namespace {

constexpr double kMultiplyAddsPerSecond = 42e9;
constexpr double kBytesPerSecond = 20e9;
constexpr double kDispatchSeconds = 1e-6;
constexpr double kCrossingBytesPerSecond = 10e9;
// oneDNN copies a convolution's operands into a layout of its own, and its results back.
constexpr double kConvolutionPasses = 4;
// Attention works in small blocks, and takes exponentials between its matmuls.
constexpr double kAttentionSlowdown = 1.5;
constexpr double kConvolutionBackwardSlowdown = 1.05;
// A matmul packs its factors into panels, and goes over its result more than once. That costs
// more for a matrix that does not stay in the cache.
constexpr double kMatmulPasses = 2;
constexpr double kUncachedMatmulPasses = 4;
constexpr double kExposedFraction = 0.5;
constexpr int64_t kCachedBytes = int64_t{4} << 20;
// Adam's update and the zeroing of the gradient. SGD with momentum takes a little less.
constexpr double kUpdatePasses = 7;
// The generator makes one number at a time.
constexpr double kRandomNanoseconds = 7;

// A GPU's tensor cores take 16-bit matmuls, and by default also float32 convolutions, as TF32.
constexpr double kGpuHalfMultiplyAddsPerSecond = 300e12;
constexpr double kGpuTf32MultiplyAddsPerSecond = 100e12;
constexpr double kGpuMultiplyAddsPerSecond = 24e12;
constexpr double kGpuBytesPerSecond = 2.5e12;
// The time of the shortest kernel, even in a CUDA graph.
constexpr double kGpuKernelSeconds = 2e-6;
// A transfer has a stream of its own, so a stage pays only for its launch and for packing it.
constexpr double kGpuTransferSeconds = 20e-6;
constexpr double kGpuCrossingBytesPerSecond = 500e9;

/// The sizes of an op's tensors, for counting its arithmetic.
class Shapes {
 public:
  Shapes(const pb::Op& op, const Variables& variables) : op_(op), variables_(variables) {}

  /// Counts `argument[left] @ argument[left + 1]`, with any batch dimensions.
  double matmul(int left, bool transposes_right = false) const {
    return elements(argument(left)) * size(argument(left + 1), transposes_right ? -2 : -1);
  }

  /// Each element on the side with the weight's first dimension meets one filter.
  double convolution(const pb::Value& filtered, int weight) const {
    return elements(variables_[filtered.variable()]) * elements(argument(weight)) /
           std::max(size(argument(weight), 0), 1.0);
  }

  /// Counts one matmul of queries with keys.
  double attention(int query) const {
    return kAttentionSlowdown * elements(argument(query)) * size(argument(query + 1), -2);
  }

  /// Each time step of each sequence meets both weight matrices.
  double recurrence() const {
    return elements(argument(0)) / std::max(size(argument(0), -1), 1.0) *
           (elements(argument(1)) + elements(argument(2)));
  }

  /// The same for cuDNN, whose weights are in a list.
  double cudnn_recurrence() const {
    double weights = 0;
    for (const pb::Value& weight : op_.arguments(1).list().items())
      weights += elements(variables_[weight.variable()]);
    return elements(argument(0)) / std::max(size(argument(0), -1), 1.0) * weights;
  }

  /// Each time step reads the weights again, however few sequences share it.
  double recurrence_bytes() const {
    return size(argument(0), 0) *
           static_cast<double>(byte_count(argument(1)) + byte_count(argument(2)));
  }

 private:
  const pb::Variable& argument(int i) const { return variables_[op_.arguments(i).variable()]; }

  static double elements(const pb::Variable& variable) {
    return static_cast<double>(element_count(variable));
  }
  static double size(const pb::Variable& variable, int dim) {
    return static_cast<double>(variable.sizes(dim < 0 ? variable.sizes_size() + dim : dim));
  }

  const pb::Op& op_;
  const Variables& variables_;
};

double multiply_adds(const pb::Op& op, const Variables& variables) {
  if (op.flops() > 0) return static_cast<double>(op.flops()) / 2;
  const Shapes shapes(op, variables);
  const std::string_view type = op.type();
  if (has_trait(op, ir::kOwnMatmul))
    return shapes.matmul(1, op.arguments(ir::MatmulArgument::kTransposesRight).boolean());
  if (has_trait(op, ir::kMatmul)) return shapes.matmul(ir::first_factor(op));
  if (type.starts_with(ir::kShortAttentionOp)) {
    return type.ends_with("backward") ? 4 * shapes.attention(1) : 1.5 * shapes.attention(0);
  }
  if (type == "aten::convolution") {
    const bool transposed = op.arguments(6).boolean();
    return shapes.convolution(transposed ? op.arguments(0) : op.results(0), 1);
  }
  if (type == "aten::convolution_backward") {
    const bool transposed = op.arguments(7).boolean();
    const auto& wanted = op.arguments(10).list().items();
    const int gradients = (wanted[0].boolean() ? 1 : 0) + (wanted[1].boolean() ? 1 : 0);
    return kConvolutionBackwardSlowdown * gradients *
           shapes.convolution(op.arguments(transposed ? 1 : 0), 2);
  }
  if (type.starts_with("aten::_scaled_dot_product")) {
    return type.ends_with("backward") ? 5 * shapes.attention(1) : 2 * shapes.attention(0);
  }
  if (type == "aten::mkldnn_rnn_layer") return shapes.recurrence();
  if (type == "aten::mkldnn_rnn_layer_backward") return 2 * shapes.recurrence();
  if (type == "aten::_cudnn_rnn") return shapes.cudnn_recurrence();
  if (type == "aten::_cudnn_rnn_backward") return 2 * shapes.cudnn_recurrence();
  return 0;
}

/// Returns the time that a kernel spends on each element of its first tensor, beyond moving it.
double element_nanoseconds(const pb::Op& op) {
  static const std::map<std::string_view, double> kSlowKernels = {
      {"aten::_log_softmax", 1.1},
      {"aten::_log_softmax_backward_data", 0.7},
      {"aten::_safe_softmax", 3.3},
      {"aten::_softmax", 1.1},
      {"aten::erf", 1},
      {"aten::exp", 0.7},
      {"aten::gelu", 1},
      {"aten::gelu_backward", 1.5},
      {"aten::log", 0.7},
      {"aten::max_pool2d_with_indices", 7},
      {"aten::native_batch_norm", 2},
      {"aten::sigmoid", 0.7},
      {"aten::silu", 0.7},
      {"aten::silu_backward", 0.7},
      {"aten::tanh", 3},
      {ir::kBatchNormOp, 0.5},
      {ir::kCrossEntropyOp, 0.4},
      {ir::kElementwiseOp, 0.4},
      {ir::kCol2imOp, 1},
      {ir::kMaxPoolOp, 1},
      {ir::kIm2colOp, 4},
  };
  if (ir::is_random(op)) return kRandomNanoseconds;
  std::string_view name = std::string_view(op.type()).substr(0, op.type().find('.'));
  if (name.ends_with('_')) name.remove_suffix(1);
  const auto found = kSlowKernels.find(name);
  return found == kSlowKernels.end() ? 0 : found->second;
}

double element_seconds(const pb::Op& op, const Variables& variables) {
  const double each = 1e-9 * element_nanoseconds(op);
  if (each == 0) return 0;
  const std::vector<int> inputs = inputs_of(op);
  const std::vector<int> tensors = inputs.empty() ? outputs_of(op) : inputs;
  return tensors.empty() ? 0 : each * static_cast<double>(element_count(variables[tensors[0]]));
}

double matmul_bytes(const pb::Op& op, const Variables& variables) {
  double total = 0;
  for (const int matrix : variables_of(op)) {
    const int64_t bytes = byte_count(variables[matrix]);
    total +=
        static_cast<double>(bytes) * (bytes > kCachedBytes ? kUncachedMatmulPasses : kMatmulPasses);
  }
  return total;
}

double bytes_touched(const pb::Op& op, const Variables& variables, Processor processor) {
  int64_t bytes = 0;
  for (const int output : outputs_of(op)) {
    if (variables[output].storage() == output) bytes += byte_count(variables[output]);
  }
  const bool is_view = (bytes == 0 && op.writes().empty()) || op.type() == "aten::_unsafe_view";
  if (is_view) return 0;
  // A look-up reads only what it returns.
  if (has_trait(op, ir::kLookup)) return 2 * static_cast<double>(bytes);
  const bool on_cpu = processor == Processor::kCpu;
  for (const int input : inputs_of(op)) bytes += byte_count(variables[input]);
  // Our own matmul fetches its factors while it multiplies.
  if (on_cpu && has_trait(op, ir::kOwnMatmul)) return kExposedFraction * static_cast<double>(bytes);
  for (const int written : op.writes()) bytes += byte_count(variables[written]);
  if (!on_cpu) return static_cast<double>(bytes);
  if (op.type() == ir::kAddToRowsOp)
    return 3 * static_cast<double>(byte_count(variables[op.arguments(1).variable()]));
  if (has_trait(op, ir::kMatmul) && variables[op.arguments(1).variable()].sizes_size() == 2)
    return matmul_bytes(op, variables);
  if (op.type().starts_with("aten::mkldnn_rnn_layer"))
    return Shapes(op, variables).recurrence_bytes();
  return static_cast<double>(bytes) * (has_trait(op, ir::kConvolution) ? kConvolutionPasses : 1);
}

OpTime gpu_time(const pb::Op& op, const Variables& variables) {
  const double bytes = bytes_touched(op, variables, Processor::kGpu);
  if (bytes == 0) return {};
  const std::vector<int> inputs = inputs_of(op);
  // The first input of a matmul may be a float32 sum.
  const bool is_half =
      !inputs.empty() &&
      variables[inputs[has_trait(op, ir::kMatmul) ? 1 : 0]].dtype().ends_with("float16");
  const double float_rate =
      has_trait(op, ir::kCudnn) ? kGpuTf32MultiplyAddsPerSecond : kGpuMultiplyAddsPerSecond;
  const double rate = is_half ? kGpuHalfMultiplyAddsPerSecond : float_rate;
  return {kGpuKernelSeconds, multiply_adds(op, variables) / rate, bytes / kGpuBytesPerSecond};
}

}  // namespace

double OpTime::total(Processor processor) const {
  // A GPU moves bytes while it computes.
  return serial +
         (processor == Processor::kGpu ? std::max(arithmetic, memory) : arithmetic + memory);
}

OpTime op_time(const pb::Op& op, const Variables& variables, Processor processor) {
  if (!op.blocks().empty()) {
    double slowest = 0;
    for (const pb::Block& block : op.blocks()) {
      slowest = std::max(slowest, ops_seconds(block.ops(), variables, processor));
    }
    return {.arithmetic = slowest};
  }
  if (processor == Processor::kGpu) return gpu_time(op, variables);
  return {kDispatchSeconds,
          multiply_adds(op, variables) / kMultiplyAddsPerSecond + element_seconds(op, variables),
          bytes_touched(op, variables, processor) / kBytesPerSecond};
}

double op_seconds(const pb::Op& op, const Variables& variables, Processor processor) {
  return op_time(op, variables, processor).total(processor);
}

int collective_passes(const pb::Op& op) {
  if (op.type().starts_with(ir::kAllReduceOp)) return 2;
  return op.type() == ir::kAllGatherOp || op.type() == ir::kJoinShardsOp ? 1 : 0;
}

double ops_seconds(const Ops& ops, const Variables& variables, Processor processor) {
  double seconds = 0;
  for (const pb::Op& op : ops) seconds += op_seconds(op, variables, processor);
  return seconds;
}

double update_seconds(int64_t bytes, Processor processor) {
  return kUpdatePasses * static_cast<double>(bytes) /
         (processor == Processor::kGpu ? kGpuBytesPerSecond : kBytesPerSecond);
}

double crossing_seconds(int64_t bytes, Processor processor) {
  if (processor == Processor::kGpu)
    return kGpuTransferSeconds + static_cast<double>(bytes) / kGpuCrossingBytesPerSecond;
  return kDispatchSeconds + static_cast<double>(bytes) / kCrossingBytesPerSecond;
}

}  // namespace tugline
