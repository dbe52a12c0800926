#include "runtime/kernels/matmul.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/threshold_backward.h>

#include <array>

#include "runtime/kernels/floats.h"
#include "runtime/kernels/halves.h"
#include "runtime/kernels/parallel.h"
#include "runtime/kernels/parallel_matmul.h"

namespace tugline {
namespace {

// libtorch copies both factors for a CPU's 16-bit instructions, which pays only if no side is
// shorter than this. The depth must also pay for a pass over the product, to add it to a sum.
constexpr int64_t kShortestHalfSide = 24;
constexpr int64_t kShortestHalfDepth = 40;
// A weight of this many elements comes from memory, and we would copy it to twice its size.
constexpr int64_t kLargeHalfWeight = int64_t{1} << 20;

const std::optional<c10::OperatorHandle>& onednn_linear() {
  static const auto handle =
      c10::Dispatcher::singleton().findSchema({"mkldnn::_linear_pointwise", ""});
  return handle;
}

at::Tensor onednn_matmul(const at::Tensor& left, const at::Tensor& right,
                         const std::optional<at::Tensor>& bias) {
  // A size that depends on the data may be 0, which oneDNN refuses.
  if (left.numel() == 0 || right.numel() == 0)
    return bias ? left.mm(right).add_(*bias) : left.mm(right);
  // oneDNN has fast kernels only for row-major and column-major weights.
  const at::Tensor weight = right.is_contiguous() ? right.t() : right.t().contiguous();
  const c10::IValue dense_bias = bias ? c10::IValue(bias->contiguous()) : c10::IValue();
  const c10::List<std::optional<c10::Scalar>> no_scalars;
  torch::jit::Stack stack{left, weight, dense_bias, "none", no_scalars, ""};
  onednn_linear().value().callBoxed(stack);
  return std::move(stack.front()).toTensor();
}

/// Pads both sizes with zeros to `kMatmulAlignment`. It keeps the order in memory, since a copy
/// that transposes is slow.
at::Tensor pad_operand(const at::Tensor& operand) {
  const auto aligned = [](int64_t size) {
    return cpu::ceil_div(size, kMatmulAlignment) * kMatmulAlignment;
  };
  const int64_t rows = operand.size(0);
  const int64_t columns = operand.size(1);
  if (rows == aligned(rows) && columns == aligned(columns)) return operand;
  if (operand.stride(0) < operand.stride(1)) return pad_operand(operand.t()).t();
  at::Tensor padded = operand.new_empty({aligned(rows), aligned(columns)});
  padded.slice(0, 0, rows).slice(1, 0, columns).copy_(operand);
  padded.slice(0, rows).zero_();
  padded.slice(1, columns).zero_();
  return padded;
}

/// The result may not be contiguous.
at::Tensor padded_matmul(const at::Tensor& left, const at::Tensor& right) {
  const at::Tensor result = pad_operand(left).mm(pad_operand(right));
  return result.slice(0, 0, left.size(0)).slice(1, 0, right.size(1));
}

struct MatmulOperand {
  const at::Tensor& given;
  bool is_transposed;

  int64_t rows() const { return given.size(is_transposed ? 1 : 0); }
  int64_t columns() const { return given.size(is_transposed ? 0 : 1); }
  at::Tensor tensor() const { return is_transposed ? given.t() : given; }

  cpu::Matrix matrix() const {
    const cpu::Matrix as_given{floats_of(given), given.stride(0), given.stride(1)};
    return is_transposed ? as_given.transposed() : as_given;
  }

  cpu::HalfMatrix half_matrix() const {
    const cpu::HalfMatrix as_given{halves_of(given), given.stride(0), given.stride(1)};
    return is_transposed ? as_given.transposed() : as_given;
  }

  bool is_plain() const {
    return given.layout() == at::kStrided && given.dim() == 2 && given.numel() > 0 &&
           !given.is_neg();
  }
};

/// The arguments that all three ops have.
struct StridedMatmul {
  MatmulOperand left;
  MatmulOperand right;
  MatmulKernel kernel;

  /// libtorch takes the other calls: it reports sizes that do not match, and handles empty ones.
  bool suits_own_kernel(const std::optional<at::Tensor>& bias) const {
    return kernel == MatmulKernel::kOwn && left.is_plain() && right.is_plain() &&
           left.columns() == right.rows() && left.given.dtype() == right.given.dtype() &&
           !gains_from_half_instructions() &&
           (!bias ||
            (bias->numel() == right.columns() && bias->is_contiguous() && !bias->is_neg()));
  }

  bool has_halves() const { return is_half(left.given); }

  bool gains_from_half_instructions() const {
    if (!has_halves() || !has_half_instructions(left.given.scalar_type())) return false;
    const int64_t side = std::min(left.rows(), right.columns());
    // Up to 12 rows, our kernel reads a weight in place. libtorch does so for one.
    const bool gains_anyway = right.given.numel() >= kLargeHalfWeight && (side == 1 || side > 12);
    return left.columns() >= kShortestHalfDepth && (side >= kShortestHalfSide || gains_anyway);
  }

  cpu::HalfMatmul half_matmul() const {
    return {left.rows(),        left.columns(),
            right.columns(),    half_format(left.given.scalar_type()),
            left.half_matrix(), right.half_matrix()};
  }

  at::Tensor run_on_halves(const std::optional<at::Tensor>& bias, bool has_relu,
                           const std::optional<at::Tensor>& mask) const {
    at::Tensor result =
        at::detail::empty_cpu({left.rows(), right.columns()}, left.given.scalar_type());
    const at::Tensor wide_bias = bias ? widened(*bias) : at::Tensor();
    const at::Tensor dense_mask = mask ? mask->to(result.dtype()).contiguous() : at::Tensor();
    cpu::HalfMatmul m = half_matmul();
    m.result = {halves_of(result), m.columns, 1};
    m.bias = bias ? floats_of(wide_bias) : nullptr;
    m.has_relu = has_relu;
    m.relu_mask = mask ? halves_of(dense_mask) : nullptr;
    parallel_matmul(m);
    return result;
  }

  void run_own_kernel(const at::Tensor& result, const cpu::Epilogue& epilogue) const {
    const int64_t columns = right.columns();
    parallel_matmul({left.rows(),
                     left.columns(),
                     columns,
                     left.matrix(),
                     right.matrix(),
                     {result.mutable_data_ptr<float>(), columns, 1},
                     epilogue});
  }

  at::Tensor run_libtorch(const std::optional<at::Tensor>& bias) const {
    const at::Tensor a = left.tensor();
    const at::Tensor b = right.tensor();
    if (kernel == MatmulKernel::kOnednn) return onednn_matmul(a, b, bias);
    if (kernel != MatmulKernel::kPadded) return bias ? bias->addmm(a, b) : a.mm(b);
    return (bias ? padded_matmul(a, b).add(*bias) : padded_matmul(a, b)).contiguous();
  }
};

}  // namespace

bool has_onednn_matmul() { return onednn_linear().has_value(); }

at::Tensor strided_matmul(const std::optional<at::Tensor>& bias, const at::Tensor& left,
                          const at::Tensor& right, bool transposes_left, bool transposes_right,
                          int64_t kernel) {
  const StridedMatmul m{{left, transposes_left}, {right, transposes_right}, MatmulKernel(kernel)};
  if (!m.suits_own_kernel(bias)) return m.run_libtorch(bias);
  if (m.has_halves()) return m.run_on_halves(bias, false, std::nullopt);
  at::Tensor result = new_floats({m.left.rows(), m.right.columns()});
  m.run_own_kernel(result, {.bias = bias ? floats_of(*bias) : nullptr});
  return result;
}

at::Tensor strided_matmul_relu(const std::optional<at::Tensor>& bias, const at::Tensor& left,
                               const at::Tensor& right, bool transposes_left, bool transposes_right,
                               int64_t kernel, const std::optional<at::Tensor>& mask) {
  const StridedMatmul m{{left, transposes_left}, {right, transposes_right}, MatmulKernel(kernel)};
  const bool is_ours = m.suits_own_kernel(bias);
  if (m.has_halves()) {
    if (is_ours) return m.run_on_halves(bias, !mask, mask);
    at::Tensor result = m.run_libtorch(bias);
    return mask ? at::threshold_backward_out(result, result, *mask, 0) : result.relu_();
  }
  at::Tensor result =
      is_ours ? new_floats({m.left.rows(), m.right.columns()}) : m.run_libtorch(bias);
  const at::Tensor dense_mask = mask ? mask->contiguous() : result;
  const float* relu_mask = floats_of(dense_mask);
  if (is_ours) {
    m.run_own_kernel(result, {.bias = bias ? floats_of(*bias) : nullptr, .relu_mask = relu_mask});
    return result;
  }
  float* values = result.mutable_data_ptr<float>();
  parallel_for_ranges(result.numel(), 1, [&](int64_t begin, int64_t end) {
    cpu::kernels().apply_epilogue({.relu_mask = relu_mask + begin}, {values + begin, 0, 1}, 1,
                                  end - begin);
  });
  return result;
}

void accumulate_matmul(const at::Tensor& sum, const at::Tensor& left, const at::Tensor& right,
                       bool transposes_left, bool transposes_right, int64_t kernel) {
  const StridedMatmul m{{left, transposes_left}, {right, transposes_right}, MatmulKernel(kernel)};
  const bool is_flat = sum.scalar_type() == at::kFloat && sum.is_contiguous() &&
                       sum.numel() == m.left.rows() * m.right.columns();
  if (is_flat && m.suits_own_kernel(std::nullopt)) {
    if (!m.has_halves()) return m.run_own_kernel(sum, {.accumulates = true});
    cpu::HalfMatmul halves = m.half_matmul();
    halves.sum = {sum.mutable_data_ptr<float>(), halves.columns, 1};
    return parallel_matmul(halves);
  }
  if (is_flat && m.has_halves() && m.kernel == MatmulKernel::kOwn)
    return add_halves(sum, m.run_libtorch(std::nullopt));
  const std::array sizes{m.left.rows(), m.right.columns()};
  const at::Tensor matrix = sum.sizes() == sizes ? sum : sum.view(sizes);
  if (m.kernel == MatmulKernel::kPadded) {
    matrix.add_(padded_matmul(m.left.tensor(), m.right.tensor()));
  } else if (m.kernel == MatmulKernel::kOnednn || sum.dtype() != left.dtype()) {
    matrix.add_(m.run_libtorch(std::nullopt));
  } else {
    matrix.addmm_(m.left.tensor(), m.right.tensor());
  }
}

}  // namespace tugline
