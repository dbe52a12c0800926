#pragma once

#include <ATen/core/Tensor.h>

#include <tuple>

namespace tugline {

/// `aten::nll_loss_forward` of the log-softmax of float32 or 16-bit rows. It returns the loss, the
/// number of rows that are not ignored, and each row's largest logit and softmax denominator.
std::tuple<at::Tensor, at::Tensor, at::Tensor> cross_entropy(const at::Tensor& logits,
                                                             const at::Tensor& target,
                                                             int64_t reduction, int64_t ignored);

at::Tensor cross_entropy_backward(const at::Tensor& gradient, const at::Tensor& logits,
                                  const at::Tensor& target, int64_t reduction, int64_t ignored,
                                  const at::Tensor& count, const at::Tensor& scales);

/// Takes float32 tensors of equal sizes.
at::Tensor mean_squared_error(const at::Tensor& x, const at::Tensor& target);

at::Tensor mean_squared_error_backward(const at::Tensor& gradient, const at::Tensor& x,
                                       const at::Tensor& target);

}  // namespace tugline
