#include "runtime/kernels/attention.h"

#include <ATen/OpMathType.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_scaled_dot_product_efficient_attention.h>
#include <ATen/ops/_scaled_dot_product_efficient_attention_backward.h>
#include <ATen/ops/_scaled_dot_product_flash_attention.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_backward.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/ones.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <vector>

#include "runtime/base/error.h"

namespace tugline {
namespace {

using AttentionResults = std::tuple<at::Tensor, at::Tensor>;
using AttentionGradients = std::tuple<at::Tensor, at::Tensor, at::Tensor>;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
/// The fused kernels load this many bytes at once.
constexpr int64_t kLoadBytes = 16;
/// The efficient kernel reads the logsumexp in blocks of this many rows.
constexpr int64_t kLogsumexpBlock = 32;
/// Batches and heads are axes of a CUDA grid.
constexpr int64_t kGridAxisMax = 65535;
/// Above this, flash attention's backward needs more shared memory than some GPUs have.
constexpr int64_t kFlashWidthMax = 192;

int64_t padding_to(int64_t size, int64_t multiple) {
  return (multiple - size % multiple) % multiple;
}

bool rows_are_aligned(const at::Tensor& tensor) {
  const auto aligned = [&](int64_t step) { return step * tensor.element_size() % kLoadBytes == 0; };
  return tensor.stride(3) == 1 && std::ranges::all_of(tensor.strides().slice(0, 3), aligned) &&
         reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % kLoadBytes == 0;
}

/// Returns the tensor with a contiguous [batch, length, heads, width] layout in memory.
at::Tensor length_major(const at::Tensor& tensor) {
  const at::Tensor swapped = tensor.transpose(1, 2);
  if (swapped.is_contiguous() && (tensor.dim() < 4 || rows_are_aligned(tensor))) return tensor;
  return swapped.clone(at::MemoryFormat::Contiguous).transpose(1, 2);
}

at::Tensor loadable(const at::Tensor& tensor) {
  const bool is_expanded = std::ranges::count(tensor.strides(), 0) > 0;
  return rows_are_aligned(tensor) && !is_expanded ? tensor : length_major(tensor);
}

/// Repeats each key or value head for the query heads that share it (grouped-query attention).
at::Tensor repeat_heads(const at::Tensor& tensor, int64_t heads) {
  if (tensor.size(1) == heads) return tensor;
  return tensor.unsqueeze(2).expand({-1, -1, heads / tensor.size(1), -1, -1}).flatten(1, 2);
}

at::Tensor gradient_for(const at::Tensor& input, at::Tensor gradient) {
  if (gradient.size(1) != input.size(1)) {
    gradient = gradient.unflatten(1, {input.size(1), gradient.size(1) / input.size(1)}).sum(2);
  }
  return length_major(gradient.to(input.scalar_type()));
}

class Attention {
 public:
  Attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value, double dropout,
            bool causal, const std::optional<at::Tensor>& mask, std::optional<double> scale)
      : query_(query),
        key_(key),
        value_(value),
        mask_(mask.value_or(at::Tensor())),
        causal_(causal),
        scale_(scale.value_or(1 / std::sqrt(static_cast<double>(query.size(3))))),
        kernel_(choose_kernel()) {
    TUGLINE_CHECK(dropout == 0, "the CPU's fused attention has no dropout");
    if (kernel_ != Kernel::kFlash) {
      for (at::Tensor* shared : {&key_, &value_}) *shared = repeat_heads(*shared, query.size(1));
    }
    for (at::Tensor* input : {&query_, &key_, &value_}) {
      *input = kernel_ == Kernel::kMath ? widened(*input) : loadable(*input);
    }
  }

  AttentionResults forward() const {
    if (kernel_ == Kernel::kFlash) {
      const auto results = at::_scaled_dot_product_flash_attention(
          query_, key_, value_, 0, causal_, /*return_debug_mask=*/false, scale_);
      return {std::get<0>(results), std::get<1>(results)};
    }
    if (kernel_ == Kernel::kEfficient) {
      const auto results = at::_scaled_dot_product_efficient_attention(
          query_, key_, value_, mask_.defined() ? std::optional(bias()) : std::nullopt,
          /*compute_log_sumexp=*/true, 0, causal_, scale_);
      return {std::get<0>(results), std::get<1>(results).narrow(2, 0, query_.size(2))};
    }
    const at::Tensor scores = this->scores();
    const at::Tensor logsumexp = scores.logsumexp(3);
    const at::Tensor is_masked_row = logsumexp.isneginf();
    return {scores.softmax(3).masked_fill_(is_masked_row.unsqueeze(3), 0).matmul(value_),
            logsumexp.masked_fill(is_masked_row, 0)};
  }

  AttentionGradients backward(const at::Tensor& gradient, const at::Tensor& output,
                              const at::Tensor& logsumexp) const {
    if (kernel_ == Kernel::kMath) return math_backward(widened(gradient), output, logsumexp);
    // The kernels assume the layouts that their own forward gives, and check few of them.
    // Without dropout, they ignore what the generator's state holds.
    if (kernel_ == Kernel::kFlash) {
      const at::TensorOptions state = query_.options().dtype(at::kUInt64);
      return at::_scaled_dot_product_flash_attention_backward(
          length_major(gradient), query_, key_, value_, length_major(output),
          logsumexp.contiguous(), {}, {}, query_.size(2), key_.size(2), 0, causal_,
          at::empty({2}, state), at::empty({}, state), scale_);
    }
    const int64_t rows = query_.size(2);
    const at::Tensor padded =
        at::empty({query_.size(0), query_.size(1), rows + padding_to(rows, kLogsumexpBlock)},
                  logsumexp.options());
    if (padded.size(2) > rows) padded.fill_(kInfinity);
    padded.narrow(2, 0, rows).copy_(logsumexp);
    const at::Tensor state = at::empty({}, query_.options().dtype(at::kLong));
    const auto results = at::_scaled_dot_product_efficient_attention_backward(
        length_major(gradient), query_, key_, value_, mask_.defined() ? bias() : at::Tensor(),
        length_major(output), padded, state, state, 0, {true, true, true, false}, causal_, scale_);
    return {std::get<0>(results), std::get<1>(results), std::get<2>(results)};
  }

 private:
  enum class Kernel { kMath, kEfficient, kFlash };

  static at::Tensor widened(const at::Tensor& tensor) {
    return tensor.to(at::toOpMathType(tensor.scalar_type()));
  }

  bool device_has(const char* op) const {
    return c10::Dispatcher::singleton().findSchemaOrThrow(op, "").hasKernelForDispatchKey(
        query_.options().computeDispatchKey());
  }

  /// The choice depends only on sizes and dtypes, so that forward and backward agree.
  Kernel choose_kernel() const {
    const at::ScalarType type = query_.scalar_type();
    const bool is_half = type == at::kHalf || type == at::kBFloat16;
    const int64_t width = query_.size(3);
    const bool fuses = (is_half || type == at::kFloat) && query_.numel() > 0 && key_.numel() > 0 &&
                       width * query_.element_size() % kLoadBytes == 0 && scale_ > 0 &&
                       std::max(query_.size(0), query_.size(1)) <= kGridAxisMax &&
                       (!mask_.defined() || mask_.scalar_type() == type);
    if (!fuses) return Kernel::kMath;
    // Flash attention starts a causal mask from the last row, and the others from the first.
    if (is_half && !mask_.defined() && width <= kFlashWidthMax && key_.sizes() == value_.sizes() &&
        (!causal_ || query_.size(2) == key_.size(2)) &&
        device_has("aten::_scaled_dot_product_flash_attention")) {
      return Kernel::kFlash;
    }
    return device_has("aten::_scaled_dot_product_efficient_attention") ? Kernel::kEfficient
                                                                       : Kernel::kMath;
  }

  /// Returns the mask at its full size, with aligned rows. Broadcast dimensions take no memory.
  at::Tensor bias() const {
    const int64_t columns = key_.size(2);
    at::Tensor bias = mask_.expand({query_.size(0), query_.size(1), query_.size(2), columns});
    if (rows_are_aligned(bias)) return bias;
    const std::vector<int64_t> sizes = bias.sizes().vec();
    for (int64_t dim = 0; dim < 3; ++dim) {
      if (bias.stride(dim) == 0) bias = bias.narrow(dim, 0, 1);
    }
    const int64_t row_stride = columns + padding_to(columns, kLoadBytes / bias.element_size());
    const at::Tensor rows = bias.new_zeros({bias.size(0), bias.size(1), bias.size(2), row_stride})
                                .narrow(3, 0, columns);
    return rows.copy_(bias).expand(sizes);
  }

  at::Tensor scores() const {
    at::Tensor scores = query_.matmul(key_.mT()).mul_(scale_);
    if (mask_.defined()) scores.add_(mask_);
    if (causal_) {
      const at::Tensor later =
          at::ones({query_.size(2), key_.size(2)}, query_.options().dtype(at::kBool)).triu_(1);
      scores.masked_fill_(later, -kInfinity);
    }
    return scores;
  }

  AttentionGradients math_backward(const at::Tensor& gradient, const at::Tensor& output,
                                   const at::Tensor& logsumexp) const {
    const at::Tensor weights = scores().sub_(logsumexp.unsqueeze(3)).exp_();
    const at::Tensor mean = gradient.mul(output).sum(3, /*keepdim=*/true);
    const at::Tensor score_grads =
        gradient.matmul(value_.mT()).sub_(mean).mul_(weights).mul_(scale_);
    return {score_grads.matmul(key_), score_grads.mT().matmul(query_),
            weights.mT().matmul(gradient)};
  }

  at::Tensor query_, key_, value_, mask_;
  bool causal_;
  double scale_;
  Kernel kernel_;
};

}  // namespace

AttentionResults attend(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                        double dropout, bool causal, const std::optional<at::Tensor>& mask,
                        std::optional<double> scale) {
  auto [output, logsumexp] = Attention(query, key, value, dropout, causal, mask, scale).forward();
  // The views that follow in a program rely on the layout that the CPU gives.
  const at::Tensor like_query = at::empty_like(query);
  if (output.strides() != like_query.strides() || output.dtype() != query.dtype()) {
    output = like_query.copy_(output);
  }
  return {output, length_major(logsumexp)};
}

AttentionGradients attend_backward(const at::Tensor& gradient, const at::Tensor& query,
                                   const at::Tensor& key, const at::Tensor& value,
                                   const at::Tensor& output, const at::Tensor& logsumexp,
                                   double dropout, bool causal,
                                   const std::optional<at::Tensor>& mask,
                                   std::optional<double> scale) {
  if (!gradient.defined()) return {};
  const auto [query_grad, key_grad, value_grad] =
      Attention(query, key, value, dropout, causal, mask, scale)
          .backward(gradient, output, logsumexp);
  return {gradient_for(query, query_grad), gradient_for(key, key_grad),
          gradient_for(value, value_grad)};
}

}  // namespace tugline
