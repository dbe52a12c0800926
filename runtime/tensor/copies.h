#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

/// Copies that keep a tensor's layout, because that can decide which kernel runs.
namespace tugline {

size_t first_byte(const at::Tensor& tensor);

/// From the first element to the end of the last.
size_t reach_bytes(const at::Tensor& tensor);

/// A tensor of those bytes of the memory.
at::Tensor bytes_in(const c10::Storage& storage, size_t begin, size_t size);

/// A copy with the same strides, also where they overlap or leave gaps. By default it is on the
/// tensor's device.
at::Tensor copy_with_layout(const at::Tensor& tensor, std::optional<c10::Device> device = {});

/// Between tensors with the same strides, on any devices: all that they reach, gaps included.
void copy_memory(const at::Tensor& source, const at::Tensor& target);

/// Makes `held` a copy on that device. On a GPU it keeps its address if it can, as graphs want.
void assign_copy(at::Tensor& held, const at::Tensor& value, c10::Device device);

/// The tensor itself if it is on that device or undefined, and otherwise such a copy.
inline at::Tensor moved_to(c10::Device device, const at::Tensor& tensor) {
  return !tensor.defined() || tensor.device() == device ? tensor : copy_with_layout(tensor, device);
}

}  // namespace tugline
