#pragma once

#include <ATen/core/Tensor.h>

#include <tuple>

namespace tugline {

/// `aten::nll_loss_forward` of the log-softmax of float32 rows. It returns the loss, how many rows
/// count, and for each row its largest logit and the sum of its powers.
std::tuple<at::Tensor, at::Tensor, at::Tensor> cross_entropy(const at::Tensor& logits,
                                                             const at::Tensor& target,
                                                             int64_t reduction, int64_t ignored);

at::Tensor cross_entropy_backward(const at::Tensor& gradient, const at::Tensor& logits,
                                  const at::Tensor& target, int64_t reduction, int64_t ignored,
                                  const at::Tensor& count, const at::Tensor& scales);

/// Of float32 tensors of one size.
at::Tensor mean_squared_error(const at::Tensor& x, const at::Tensor& target);

at::Tensor mean_squared_error_backward(const at::Tensor& gradient, const at::Tensor& x,
                                       const at::Tensor& target);

}  // namespace tugline
