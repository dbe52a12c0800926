#include "runtime/kernels/norms.h"

#include <ATen/ops/native_group_norm.h>
#include <ATen/ops/native_group_norm_backward.h>
#include <ATen/ops/native_layer_norm.h>
#include <ATen/ops/native_layer_norm_backward.h>

namespace tugline {
namespace {

/// Returns the parameters' dtype, or the input's if there are none.
at::ScalarType norm_type(const at::Tensor& input, const std::optional<at::Tensor>& weight,
                         const std::optional<at::Tensor>& bias) {
  if (weight && weight->defined()) return weight->scalar_type();
  return bias && bias->defined() ? bias->scalar_type() : input.scalar_type();
}

at::Tensor dense_as(const at::Tensor& tensor, at::ScalarType type) {
  return tensor.to(type).contiguous();
}

NormResults with_first_like(const at::Tensor& input, at::MemoryFormat format, NormResults results) {
  at::Tensor& first = std::get<0>(results);
  if (first.defined()) first = first.to(input.scalar_type()).contiguous(format);
  return results;
}

}  // namespace

NormResults normalize_layer(const at::Tensor& input, at::IntArrayRef shape,
                            const std::optional<at::Tensor>& weight,
                            const std::optional<at::Tensor>& bias, double epsilon) {
  const at::ScalarType type = norm_type(input, weight, bias);
  return with_first_like(input, at::MemoryFormat::Contiguous,
                         at::native_layer_norm(input.to(type), shape, weight, bias, epsilon));
}

NormResults normalize_layer_backward(const at::Tensor& gradient, const at::Tensor& input,
                                     at::IntArrayRef shape, const at::Tensor& mean,
                                     const at::Tensor& inverse_deviation,
                                     const std::optional<at::Tensor>& weight,
                                     const std::optional<at::Tensor>& bias,
                                     std::array<bool, 3> wanted) {
  const at::ScalarType type = norm_type(input, weight, bias);
  return with_first_like(
      input, at::MemoryFormat::Contiguous,
      at::native_layer_norm_backward(dense_as(gradient, type), input.to(type), shape, mean,
                                     inverse_deviation, weight, bias, wanted));
}

NormResults normalize_groups(const at::Tensor& input, const std::optional<at::Tensor>& weight,
                             const std::optional<at::Tensor>& bias, int64_t batch, int64_t channels,
                             int64_t pixels, int64_t groups, double epsilon) {
  return with_first_like(
      input, input.suggest_memory_format(),
      at::native_group_norm(dense_as(input, norm_type(input, weight, bias)), weight, bias, batch,
                            channels, pixels, groups, epsilon));
}

NormResults normalize_groups_backward(const at::Tensor& gradient, const at::Tensor& input,
                                      const at::Tensor& mean, const at::Tensor& inverse_deviation,
                                      const std::optional<at::Tensor>& weight, int64_t batch,
                                      int64_t channels, int64_t pixels, int64_t groups,
                                      std::array<bool, 3> wanted) {
  // The mean has the type that the forward chose, also where only a bias decided it.
  const at::ScalarType type = norm_type(input, weight, mean);
  return with_first_like(input, input.suggest_memory_format(),
                         at::native_group_norm_backward(
                             dense_as(gradient, type), dense_as(input, type), mean,
                             inverse_deviation, weight, batch, channels, pixels, groups, wanted));
}

}  // namespace tugline
