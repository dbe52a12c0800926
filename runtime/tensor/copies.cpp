#include "runtime/tensor/copies.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty_strided.h>

#include <cstring>

#include "runtime/tensor/layout.h"

namespace tugline {

size_t first_byte(const at::Tensor& tensor) { return tensor.storage_offset() * tensor.itemsize(); }

size_t reach_bytes(const at::Tensor& tensor) {
  return at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
}

at::Tensor bytes_in(const c10::Storage& storage, size_t begin, size_t size) {
  return view_of_memory(storage, caffe2::TypeMeta::Make<uint8_t>(), {static_cast<int64_t>(size)},
                        {1}, static_cast<int64_t>(begin));
}

void copy_memory(const at::Tensor& source, const at::Tensor& target) {
  const size_t bytes = reach_bytes(source);
  if (source.is_cpu() && target.is_cpu()) {
    // This avoids a torch kernel, which may start an OpenMP team.
    std::copy_n(static_cast<const std::byte*>(source.const_data_ptr()), bytes,
                static_cast<std::byte*>(target.mutable_data_ptr()));
  } else if (bytes > 0) {
    bytes_in(target.storage(), first_byte(target), bytes)
        .copy_(bytes_in(source.storage(), first_byte(source), bytes));
  }
}

void assign_copy(at::Tensor& held, const at::Tensor& value, c10::Device device) {
  const bool fits = !device.is_cpu() && held.defined() && held.device() == device &&
                    !held.is_sparse() && !value.is_sparse() && held.dtype() == value.dtype() &&
                    held.sizes() == value.sizes() && held.strides() == value.strides() &&
                    held.is_conj() == value.is_conj() && held.is_neg() == value.is_neg();
  fits ? copy_memory(value, held) : static_cast<void>(held = copy_with_layout(value, device));
}

at::Tensor copy_with_layout(const at::Tensor& tensor, std::optional<c10::Device> device) {
  const c10::TensorOptions options = tensor.options().device(device.value_or(tensor.device()));
  if (tensor.is_sparse()) return tensor.to(options, /*non_blocking=*/false, /*copy=*/true);
  at::Tensor copy = at::empty_strided(tensor.sizes(), tensor.strides(), options);
  copy_memory(tensor, copy);
  copy._set_conj(tensor.is_conj());
  copy._set_neg(tensor.is_neg());
  return copy;
}

}  // namespace tugline
