#include "tests/simulated_gpu/host_views.h"

#include <ATen/SparseTensorImpl.h>
#include <c10/core/CPUAllocator.h>

#include "runtime/tensor/layout.h"
#include "tests/simulated_gpu/generator.h"
#include "tests/simulated_gpu/memory.h"

namespace tugline::simulated {
namespace {

using Conversion = std::function<at::Tensor(const at::Tensor&)>;

c10::IValue map_tensors(const c10::IValue& value, const Conversion& convert) {
  if (value.isTensor()) return value.toTensor().defined() ? convert(value.toTensor()) : value;
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const c10::IValue& element : value.toListRef())
    list.push_back(map_tensors(element, convert));
  return list;
}

at::Tensor laid_out_like(const at::Tensor& tensor, c10::Storage memory) {
  at::Tensor view = view_of_memory(std::move(memory), tensor.dtype(), tensor.sizes(),
                                   tensor.strides(), tensor.storage_offset());
  view._set_conj(tensor.is_conj());
  view._set_neg(tensor.is_neg());
  return view;
}

at::SparseTensorImpl& sparse_impl(const at::Tensor& tensor) {
  return *static_cast<at::SparseTensorImpl*>(tensor.unsafeGetTensorImpl());
}

void assign_sparse(const at::Tensor& target, const at::Tensor& source, const Conversion& convert) {
  const at::SparseTensorImpl& from = sparse_impl(source);
  at::SparseTensorImpl& to = sparse_impl(target);
  to.raw_resize_(from.sparse_dim(), from.dense_dim(), from.sizes());
  to.set_indices_and_values_unsafe(convert(from.indices()), convert(from.values()));
  to.set_coalesced(from.coalesced());
}

at::Tensor sparse_like(const at::Tensor& source, c10::DispatchKey key, const Conversion& convert) {
  at::Tensor target =
      at::detail::make_tensor<at::SparseTensorImpl>(c10::DispatchKeySet(key), source.dtype());
  assign_sparse(target, source, convert);
  return target;
}

bool have_one_layout(const at::Tensor& one, const at::Tensor& other) {
  return one.sizes() == other.sizes() && one.strides() == other.strides() &&
         one.storage_offset() == other.storage_offset();
}

}  // namespace

void for_each_tensor(const c10::IValue& value,
                     const std::function<void(const at::Tensor&)>& visit) {
  if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor());
  if (!value.isList()) return;
  for (const c10::IValue& element : value.toListRef()) for_each_tensor(element, visit);
}

c10::Storage HostViews::storage_on_host(const c10::Storage& storage, at::ScalarType dtype) {
  for (const auto& [device, host] : storages_) {
    if (device.is_alias_of(storage)) return host;
  }
  c10::Allocator* allocator = c10::GetCPUAllocator();
  c10::Storage host(c10::Storage::use_byte_size_t(), storage.nbytes(),
                    filler_ ? allocator->allocate(storage.nbytes())
                            : c10::DataPtr(host_address(storage.data()), c10::kCPU),
                    allocator, storage.resizable());
  if (filler_) {
    const auto size = static_cast<int64_t>(storage.nbytes() / c10::elementSize(dtype));
    view_of_memory(host, c10::scalarTypeToTypeMeta(dtype), {size}, {1}, 0).fill_(*filler_);
  }
  storages_.push_back({storage, host});
  return host;
}

at::Tensor HostViews::to_host(const at::Tensor& tensor) {
  if (!is_on_gpu(tensor)) return tensor;
  for (const auto& [device, host] : tensors_) {
    if (device.is_same(tensor)) return host;
  }
  at::Tensor host =
      tensor.is_sparse()
          ? sparse_like(tensor, c10::DispatchKey::SparseCPU,
                        [&](const at::Tensor& part) { return to_host(part); })
          : laid_out_like(tensor, storage_on_host(tensor.storage(), tensor.scalar_type()));
  tensors_.push_back({tensor, host});
  return host;
}

torch::jit::Stack HostViews::to_host(c10::ArrayRef<c10::IValue> values) {
  torch::jit::Stack stack;
  for (const c10::IValue& value : values) {
    if (value.isDevice()) {
      stack.emplace_back(c10::Device(c10::kCPU));
    } else if (value.isGenerator()) {
      stack.emplace_back(host_generator_of(value.toGenerator()));
    } else if (value.isStorage()) {
      stack.emplace_back(storage_on_host(value.toStorage(), at::kByte));
    } else {
      stack.push_back(map_tensors(value, [&](const at::Tensor& tensor) {
        // A kernel takes a scalar of the host by value, and a graph keeps that value.
        const bool is_scalar = tensor.is_cpu() && tensor.dim() == 0;
        if (!is_scalar) return to_host(tensor);
        at::Tensor copy = tensor.clone();
        copy.unsafeGetTensorImpl()->set_wrapped_number(
            tensor.unsafeGetTensorImpl()->is_wrapped_number());
        return copy;
      }));
    }
  }
  return stack;
}

c10::DataPtr HostViews::upload(const c10::Storage& storage) const {
  c10::DataPtr data = device_allocator()->allocate(storage.nbytes());
  if (!filler_ && data) device_allocator()->copy_data(data.get(), storage.data(), storage.nbytes());
  return data;
}

c10::Storage HostViews::storage_on_device(const c10::Storage& storage) {
  for (const auto& [device, host] : storages_) {
    if (host.is_alias_of(storage)) return device;
  }
  c10::Storage device(c10::Storage::use_byte_size_t(), storage.nbytes(), upload(storage),
                      device_allocator(), /*resizable=*/true);
  storages_.push_back({device, storage});
  return device;
}

at::Tensor HostViews::tensor_on_device(const at::Tensor& tensor) {
  for (const auto& [device, host] : tensors_) {
    if (host.is_same(tensor)) return device;
  }
  if (tensor.is_sparse()) {
    return sparse_like(tensor, c10::DispatchKey::SparsePrivateUse1,
                       [&](const at::Tensor& part) { return tensor_on_device(part); });
  }
  return laid_out_like(tensor, storage_on_device(tensor.storage()));
}

torch::jit::Stack HostViews::to_device(c10::ArrayRef<c10::IValue> results) {
  const Conversion convert = [&](const at::Tensor& tensor) { return tensor_on_device(tensor); };
  for (const auto& [device, host] : storages_) {
    if (host.nbytes() == device.nbytes()) continue;
    device.set_data_ptr_noswap(upload(host));
    device.set_nbytes(host.nbytes());
  }
  for (const auto& [device, host] : tensors_) {
    if (device.is_sparse()) {
      const bool is_changed =
          !convert(sparse_impl(host).values()).is_same(sparse_impl(device).values()) ||
          device.sizes() != host.sizes();
      if (is_changed) assign_sparse(device, host, convert);
      continue;
    }
    c10::TensorImpl& impl = *device.unsafeGetTensorImpl();
    const c10::Storage memory = storage_on_device(host.storage());
    if (!memory.is_alias_of(device.storage())) impl.set_storage_keep_dtype(memory);
    if (!have_one_layout(device, host))
      impl.set_sizes_and_strides(host.sizes(), host.strides(), host.storage_offset());
  }
  torch::jit::Stack stack;
  for (const c10::IValue& result : results) stack.push_back(map_tensors(result, convert));
  return stack;
}

}  // namespace tugline::simulated
