#include "runtime/tensor/layout.h"

#include <ATen/EmptyTensor.h>

#include <algorithm>

#include "runtime/base/error.h"
#include "runtime/tensor/dtype.h"

namespace tugline {
namespace {

c10::IntArrayRef strides_of(const pb::Variable& variable) {
  return {variable.strides().data(), static_cast<size_t>(variable.strides_size())};
}

size_t end_byte(const pb::Variable& variable) {
  return at::detail::computeStorageNbytes(sizes_of(variable), strides_of(variable),
                                          c10::elementSize(parse_dtype(variable.dtype())),
                                          variable.offset());
}

c10::Storage new_memory(size_t bytes, const at::Tensor& beside) {
  return beside.new_zeros({static_cast<int64_t>(bytes)}, at::kByte).storage();
}

at::Tensor view_on(const c10::Storage& memory, const pb::Variable& variable, const at::Tensor& like,
                   int64_t shift_bytes = 0) {
  const int64_t offset = variable.offset() + shift_bytes / like.element_size();
  at::Tensor view =
      view_of_memory(memory, like.dtype(), sizes_of(variable), strides_of(variable), offset);
  view._set_conj(like.is_conj());
  view._set_neg(like.is_neg());
  return view;
}

at::Tensor filled_from(at::Tensor values, const at::Tensor& view) {
  // `copy_` refuses a target that repeats its elements.
  at::Tensor target = view;
  for (int64_t dim = 0; dim < view.dim(); ++dim) {
    if (view.stride(dim) != 0 || view.size(dim) <= 1) continue;
    target = target.narrow(dim, 0, 1);
    values = values.narrow(dim, 0, 1);
  }
  target.copy_(values);
  return view;
}

}  // namespace

c10::IntArrayRef sizes_of(const pb::Variable& variable) {
  return {variable.sizes().data(), static_cast<size_t>(variable.sizes_size())};
}

at::Tensor view_of_memory(c10::Storage memory, caffe2::TypeMeta dtype, c10::IntArrayRef sizes,
                          c10::IntArrayRef strides, int64_t offset) {
  const c10::DispatchKeySet keys(c10::computeDispatchKey({}, c10::kStrided, memory.device()));
  auto view = at::detail::make_tensor<c10::TensorImpl>(std::move(memory), keys, dtype);
  view.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  return view;
}

void check_dense(const at::Tensor& tensor, const std::string& name) {
  if (tensor.is_meta() || tensor.layout() != c10::kStrided || tensor.is_nested() ||
      tensor.is_quantized()) {
    throw Error(pb::Failure::CONFIG, "'", name, "' must be a dense tensor on the CPU or a GPU");
  }
}

void check_fits(const at::Tensor& tensor, const pb::Variable& variable) {
  check_dense(tensor, variable.name());
  if (tensor.scalar_type() != parse_dtype(variable.dtype()) ||
      tensor.sizes() != sizes_of(variable)) {
    throw Error(pb::Failure::CONFIG, "'", variable.name(), "' is ",
                dtype_name(tensor.scalar_type()), tensor.sizes(), ", and the program was made for ",
                variable.dtype(), sizes_of(variable));
  }
}

bool has_captured_order(const at::Tensor& tensor, const pb::Variable& variable) {
  if (variable.strides_size() != tensor.dim() || tensor.sizes() != sizes_of(variable)) return true;
  for (int dim = 0; dim < tensor.dim() && tensor.numel() > 0; ++dim) {
    if (tensor.size(dim) > 1 && tensor.stride(dim) != variable.strides(dim)) return false;
  }
  return true;
}

at::Tensor with_captured_layout(const at::Tensor& tensor, const pb::Variable& variable,
                                bool must_copy) {
  if (variable.strides_size() != tensor.dim() || tensor.sizes() != sizes_of(variable)) {
    return must_copy ? tensor.clone() : tensor;
  }
  if (!must_copy && tensor.strides() == strides_of(variable)) return tensor;
  return filled_from(tensor, view_on(new_memory(end_byte(variable), tensor), variable, tensor));
}

void restore_aliasing(const std::vector<View>& views) {
  auto is_apart = [&](const View& view) { return !view.tensor->is_alias_of(*views[0].tensor); };
  if (std::ranges::none_of(views, is_apart)) return;

  const auto state = std::ranges::find_if(views, [](const View& view) {
    return view.variable->kind() == pb::Variable::STATE ||
           view.variable->kind() == pb::Variable::GRADIENT;
  });
  if (state != views.end()) {
    const at::Tensor& base = *state->tensor;
    for (const View& view : views) {
      if (view.tensor == &base) continue;
      TUGLINE_CHECK(end_byte(*view.variable) <= end_byte(*state->variable), "a view reaches past '",
                    state->variable->name(), "'");
      *view.tensor = view_on(base.storage(), *view.variable, *view.tensor,
                             base.storage_offset() * base.element_size());
    }
    return;
  }
  size_t bytes = 0;
  for (const View& view : views) bytes = std::max(bytes, end_byte(*view.variable));
  const c10::Storage memory = new_memory(bytes, *views[0].tensor);
  for (const View& view : views) {
    *view.tensor = filled_from(*view.tensor, view_on(memory, *view.variable, *view.tensor));
  }
}

}  // namespace tugline
