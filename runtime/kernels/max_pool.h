#pragma once

#include <ATen/core/Tensor.h>

#include <tuple>

namespace tugline {

/// `aten::max_pool2d_with_indices` of float32 or 16-bit images in row-major order, bit for bit. The
/// window is as in window.h, and not dilated.
std::tuple<at::Tensor, at::Tensor> max_pool(const at::Tensor& images, c10::IntArrayRef window);

}  // namespace tugline
