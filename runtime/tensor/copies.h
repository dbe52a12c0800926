#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

/// Copies that keep a tensor's layout, because that can decide which kernel runs.
namespace tugline {

size_t first_byte(const at::Tensor& tensor);

/// Returns the bytes from the first element to the end of the last.
size_t reach_bytes(const at::Tensor& tensor);

/// Returns a uint8 view of that range of the storage.
at::Tensor bytes_in(const c10::Storage& storage, size_t begin, size_t size);

/// Copies with the same strides, even if they overlap or leave gaps, by default on the same device.
at::Tensor copy_with_layout(const at::Tensor& tensor, std::optional<c10::Device> device = {});

/// Copies between tensors with equal strides, on any devices, including the gaps between elements.
void copy_memory(const at::Tensor& source, const at::Tensor& target);

/// Makes `held` a copy on that device. On a GPU it keeps its address if it can, for CUDA graphs.
void assign_copy(at::Tensor& held, const at::Tensor& value, c10::Device device);

/// Returns the tensor itself if it is on that device or undefined, and else `copy_with_layout`.
inline at::Tensor moved_to(c10::Device device, const at::Tensor& tensor) {
  return !tensor.defined() || tensor.device() == device ? tensor : copy_with_layout(tensor, device);
}

}  // namespace tugline
