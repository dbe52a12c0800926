#pragma once

#include <ATen/core/Tensor.h>

/// These turn a 2-d convolution of float32 images into a matmul. `window` holds the kernel size,
/// stride, padding and dilation, each as (height, width).
namespace tugline {

/// Returns a row for each image and output pixel, with a column for each channel and kernel tap.
at::Tensor im2col(const at::Tensor& images, c10::IntArrayRef window);

/// The adjoint of `im2col`. Returns contiguous images of `sizes`, in which each pixel is the sum of
/// its entries.
at::Tensor col2im(const at::Tensor& rows, c10::IntArrayRef sizes, c10::IntArrayRef window);

}  // namespace tugline
