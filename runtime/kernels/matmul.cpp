#include "runtime/kernels/matmul.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <array>

#include "runtime/kernels/cpu/kernels.h"
#include "runtime/kernels/floats.h"
#include "runtime/kernels/padded_matmul.h"

namespace tugline {
namespace {

const std::optional<c10::OperatorHandle>& onednn_linear() {
  static const auto handle =
      c10::Dispatcher::singleton().findSchema({"mkldnn::_linear_pointwise", ""});
  return handle;
}

at::Tensor onednn_product(const at::Tensor& left, const at::Tensor& right,
                          const std::optional<at::Tensor>& bias) {
  // A size that depends on the data may be 0, which oneDNN refuses.
  if (left.numel() == 0 || right.numel() == 0)
    return bias ? left.mm(right).add_(*bias) : left.mm(right);
  // oneDNN has fast kernels only for weights that are dense by rows or by columns.
  const at::Tensor weight = right.is_contiguous() ? right.t() : right.t().contiguous();
  const c10::IValue dense_bias = bias ? c10::IValue(bias->contiguous()) : c10::IValue();
  const c10::List<std::optional<c10::Scalar>> no_scalars;
  torch::jit::Stack stack{left, weight, dense_bias, "none", no_scalars, ""};
  onednn_linear().value().callBoxed(stack);
  return std::move(stack.front()).toTensor();
}

at::Tensor by_libtorch(const std::optional<at::Tensor>& bias, const at::Tensor& left,
                       const at::Tensor& right, MatmulKernel kernel) {
  if (kernel == MatmulKernel::kOnednn) return onednn_product(left, right, bias);
  if (kernel == MatmulKernel::kPadded) {
    const at::Tensor result = padded_matmul(left, right);
    return (bias ? result.add(*bias) : result).contiguous();
  }
  return bias ? bias->addmm(left, right) : left.mm(right);
}

struct Factor {
  const at::Tensor& given;
  bool is_transposed;

  int64_t rows() const { return given.size(is_transposed ? 1 : 0); }
  int64_t columns() const { return given.size(is_transposed ? 0 : 1); }
  at::Tensor tensor() const { return is_transposed ? given.t() : given; }

  vector::Matrix matrix() const {
    const vector::Matrix as_given{floats_of(given), given.stride(0), given.stride(1)};
    return is_transposed ? as_given.transposed() : as_given;
  }
};

/// libtorch has the words for factors that do not fit, and the result for empty ones.
bool suits_own_kernel(const Factor& left, const Factor& right, MatmulKernel kernel) {
  auto is_plain = [](const at::Tensor& factor) {
    return factor.layout() == at::kStrided && factor.dim() == 2 && factor.numel() > 0 &&
           !factor.is_neg();
  };
  return kernel == MatmulKernel::kOwn && is_plain(left.given) && is_plain(right.given) &&
         left.columns() == right.rows();
}

/// Threads share the longer side, in whole panels.
void multiply(const Factor& left, const Factor& right, const at::Tensor& result, bool adds,
              const float* bias) {
  constexpr int64_t kUnit = 32;
  const vector::Multiplication whole{left.rows(),
                                     left.columns(),
                                     right.columns(),
                                     left.matrix(),
                                     right.matrix(),
                                     {result.mutable_data_ptr<float>(), right.columns(), 1},
                                     adds,
                                     bias};
  const bool by_rows = whole.rows > whole.columns;
  const int64_t side = std::max(whole.rows, whole.columns);
  const int64_t cost = std::min(whole.rows, whole.columns) * whole.depth * kUnit / 16;
  share_ranges((side + kUnit - 1) / kUnit, cost, [&](int64_t begin, int64_t end) {
    const int64_t first = begin * kUnit;
    const int64_t count = (end - begin) * kUnit;
    vector::kernels().multiply(by_rows ? whole.part(first, count, 0, whole.columns)
                                       : whole.part(0, whole.rows, first, count));
  });
}

}  // namespace

bool has_onednn_product() { return onednn_linear().has_value(); }

at::Tensor product(const std::optional<at::Tensor>& bias, const at::Tensor& left,
                   const at::Tensor& right, bool transposes_left, bool transposes_right,
                   int64_t kernel) {
  const Factor a{left, transposes_left};
  const Factor b{right, transposes_right};
  const auto chosen = static_cast<MatmulKernel>(kernel);
  if (!suits_own_kernel(a, b, chosen) ||
      (bias && (bias->numel() != b.columns() || !bias->is_contiguous() || bias->is_neg()))) {
    return by_libtorch(bias, a.tensor(), b.tensor(), chosen);
  }
  at::Tensor result = new_floats({a.rows(), b.columns()});
  multiply(a, b, result, false, bias ? floats_of(*bias) : nullptr);
  return result;
}

at::Tensor rectified_product(const std::optional<at::Tensor>& bias, const at::Tensor& left,
                             const at::Tensor& right, bool transposes_left, bool transposes_right,
                             int64_t kernel, const std::optional<at::Tensor>& gate) {
  at::Tensor result = product(bias, left, right, transposes_left, transposes_right, kernel);
  const at::Tensor dense_gate = gate ? gate->contiguous() : result;
  float* values = result.mutable_data_ptr<float>();
  share_ranges(result.numel(), 1, [&](int64_t begin, int64_t end) {
    vector::kernels().apply(vector::Operation::kReluGradient, values + begin,
                            floats_of(dense_gate) + begin, values + begin, end - begin);
  });
  return result;
}

void add_product(const at::Tensor& sum, const at::Tensor& left, const at::Tensor& right,
                 bool transposes_left, bool transposes_right, int64_t kernel) {
  const Factor a{left, transposes_left};
  const Factor b{right, transposes_right};
  const auto chosen = static_cast<MatmulKernel>(kernel);
  if (suits_own_kernel(a, b, chosen) && sum.is_contiguous() &&
      sum.numel() == a.rows() * b.columns()) {
    return multiply(a, b, sum, true, nullptr);
  }
  const std::array sizes{a.rows(), b.columns()};
  const at::Tensor matrix = sum.sizes() == sizes ? sum : sum.view(sizes);
  if (chosen == MatmulKernel::kOnednn) {
    matrix.add_(onednn_product(a.tensor(), b.tensor(), std::nullopt));
  } else if (chosen == MatmulKernel::kPadded) {
    matrix.add_(padded_matmul(a.tensor(), b.tensor()));
  } else {
    matrix.addmm_(a.tensor(), b.tensor());
  }
}

}  // namespace tugline
