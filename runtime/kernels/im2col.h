#pragma once

#include <ATen/core/Tensor.h>

/// Turn a 2-d convolution of float32 images into a matrix product. `window` holds the kernel size,
/// stride, padding and dilation, each as (height, width).
namespace tugline {

/// A row for each image and place of the window, and a column for each channel and tap.
at::Tensor patches(const at::Tensor& images, c10::IntArrayRef window);

/// The adjoint: contiguous images of `sizes`, in which each pixel is the sum of its entries.
at::Tensor fold_patches(const at::Tensor& rows, c10::IntArrayRef sizes, c10::IntArrayRef window);

}  // namespace tugline
