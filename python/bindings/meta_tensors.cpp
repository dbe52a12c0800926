#include "python/bindings/meta_tensors.h"

#include <c10/core/DefaultDtype.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include "python/bindings/module.h"

namespace tugline {
namespace {

const at::Tensor& unpack(const py::handle& object) {
  if (!THPVariable_Check(object.ptr())) throw py::type_error("expected a tensor");
  return THPVariable_Unpack(object.ptr());
}

/// Encodes all that a meta kernel can know of a dense tensor, except its device. Each symbolic
/// number is appended to `symbolic`, and leaves a mark in the result.
py::object metadata_key(const py::handle& object, py::list symbolic) {
  constexpr int64_t kSymbolic = std::numeric_limits<int64_t>::min();
  const at::Tensor& tensor = unpack(object);
  if (!tensor.has_storage() || tensor.is_nested() || tensor.is_quantized()) return py::none();
  c10::SmallVector<int64_t, 24> key{static_cast<int64_t>(tensor.key_set().raw_repr()),
                                    static_cast<int64_t>(tensor.scalar_type()),
                                    static_cast<int64_t>(tensor.requires_grad())};
  auto add = [&](const c10::SymInt& number) {
    if (number.is_heap_allocated()) symbolic.append(number);
    key.push_back(number.is_heap_allocated() ? kSymbolic : number.as_int_unchecked());
  };
  std::ranges::for_each(tensor.sym_sizes(), add);
  std::ranges::for_each(tensor.sym_strides(), add);
  add(tensor.sym_storage_offset());
  add(tensor.storage().sym_nbytes());
  return py::bytes(reinterpret_cast<const char*>(key.data()), key.size_in_bytes());
}

/// Encodes the settings of this thread that choose a meta kernel or its dtype. The dispatch keys
/// stand for inference mode, autocast and the Python dispatcher.
std::tuple<uint64_t, uint64_t, int> dispatch_settings() {
  const c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
  return {keys.included_.raw_repr(), keys.excluded_.raw_repr(),
          static_cast<int>(c10::get_default_dtype_as_scalartype())};
}

/// Returns a plain meta tensor with the metadata of `like`. It shares the storage of `base`, or
/// has a new one if that is None.
py::object meta_like(const py::handle& like, const py::handle& base) {
  const at::Tensor& source = unpack(like);
  c10::Storage storage =
      base.is_none() ? c10::Storage(c10::Storage::use_byte_size_t(), source.storage().sym_nbytes(),
                                    c10::GetAllocator(c10::kMeta), /*resizable=*/true)
                     : unpack(base).storage();
  // Otherwise the copy would be a `detach` op for the dispatch modes.
  const c10::impl::ExcludeDispatchKeyGuard without_python(c10::python_ks);
  at::Tensor copy(source.unsafeGetTensorImpl()->shallow_copy_and_detach(
      c10::VariableVersion(0), /*allow_tensor_metadata_change=*/true));
  copy.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
  return py::reinterpret_steal<py::object>(THPVariable_Wrap(std::move(copy)));
}

}  // namespace

void bind_meta_tensors(py::module_& module) {
  module.def("metadata_key", &metadata_key);
  module.def("dispatch_settings", &dispatch_settings);
  module.def("meta_like", &meta_like);
}

}  // namespace tugline
