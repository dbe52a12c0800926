#include "tests/fuzz/bundles.h"

#include <ATen/ops/arange.h>

#include "runtime/base/error.h"
#include "runtime/tensor/dtype.h"
#include "runtime/tensor/selected_rows.h"
#include "runtime/tensor/tensor_meta.h"

namespace tugline::fuzz {
namespace {

// The arithmetic is unchecked and signed on purpose: UBSan reports what overflows.
void append_dense(const at::Tensor& tensor, std::string& contents) {
  const int64_t width = tensor.element_size();
  contents += cat(dtype_name(tensor.scalar_type()), tensor.sizes(), tensor.strides(),
                  tensor.is_conj(), tensor.is_neg(), tensor.numel() * width);
  TUGLINE_CHECK(!c10::isQIntType(tensor.scalar_type()), "a quantized tensor has no scale");
  TUGLINE_CHECK(!tensor.is_conj() || tensor.is_complex(), "a real tensor is conjugate");
  if (tensor.numel() == 0) return;
  int64_t last = 0;
  for (int64_t i = 0; i < tensor.dim(); ++i) last += (tensor.size(i) - 1) * tensor.stride(i);
  // ASan sees the end of the payload, but not that of a span within it.
  TUGLINE_CHECK((tensor.storage_offset() + last + 1) * width <=
                    static_cast<int64_t>(tensor.storage().nbytes()),
                "a tensor reaches outside its span");
  const auto* first = static_cast<const char*>(tensor.const_data_ptr());
  TUGLINE_CHECK(reinterpret_cast<uintptr_t>(first) % width == 0, "a tensor is misaligned");
  contents.append(first, (last + 1) * width);
}

}  // namespace

std::vector<TensorBundle> sample_bundles() {
  const at::Tensor grid = at::arange(12, at::kLong).view({3, 4});
  std::vector<TensorBundle> bundles(1);
  for (const auto dtype : {at::kBool, at::kByte, at::kBFloat16, at::kFloat, at::kComplexDouble}) {
    const at::Tensor dense = grid.to(dtype);
    bundles.push_back({{dense.t()}});
    bundles.push_back({{dense.slice(1, 1, 4, 2), dense[1].expand({2, 4}), dense[2][1]}});
  }
  const at::Tensor conjugate = grid.to(at::kComplexFloat).conj();
  bundles.push_back({{conjugate, grid._neg_view()}});
  bundles.push_back({{at::Tensor(), grid.slice(0, 0, 0)}});

  const at::Tensor ids = grid[1].slice(0, 0, 3).view({1, 3});
  bundles.push_back({{selected_rows(ids, grid.to(at::kFloat), 9, true)}});
  bundles.push_back({{selected_rows(ids.flip(1), grid, 7, false), no_rows(at::kHalf)}});

  pb::TensorMeta words;
  words.set_name("words");
  for (const auto& offsets : {std::vector<int64_t>{0, 1, 3}, std::vector<int64_t>{0, 2, 2, 3}}) {
    words.add_lod()->mutable_offsets()->Add(offsets.begin(), offsets.end());
  }
  bundles.push_back({.tensors = {grid}, .metas = {words}});

  pb::TensorMeta nccl_id;
  nccl_id.set_is_nccl_id(true);
  bundles.push_back({.tensors = {at::arange(kNcclIdBytes, at::kByte)}, .metas = {nccl_id}});
  return bundles;
}

std::string contents_of(const TensorBundle& bundle) {
  std::string contents;
  for (const at::Tensor& tensor : bundle.tensors) {
    contents += ';';
    if (!tensor.defined()) continue;
    if (!tensor.is_sparse()) {
      append_dense(tensor, contents);
      continue;
    }
    contents += cat(tensor.sizes(), tensor.is_coalesced(), tensor.numel() * tensor.element_size());
    append_dense(tensor._indices(), contents);
    append_dense(tensor._values(), contents);
  }
  for (size_t i = 0; i < bundle.metas.size(); ++i) {
    contents += bundle.metas[i].SerializeAsString();
    if (!bundle.metas[i].is_nccl_id()) continue;
    // As NCCL would read it.
    contents.append(static_cast<const char*>(bundle.tensors.at(i).const_data_ptr()), kNcclIdBytes);
  }
  return contents;
}

}  // namespace tugline::fuzz
