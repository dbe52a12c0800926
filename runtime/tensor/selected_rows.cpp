#include "runtime/tensor/selected_rows.h"

#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/empty.h>

#include "runtime/base/error.h"

namespace tugline {

namespace {

void check_ids(const at::Tensor& ids, int64_t height, bool coalesced) {
  const auto each = ids.accessor<const int64_t, 2>()[0];
  for (int64_t i = 0; i < each.size(0); ++i) {
    if (each[i] >= 0 && each[i] < height && (!coalesced || i == 0 || each[i - 1] < each[i]))
      continue;
    throw Error(pb::Failure::INTERNAL, "row ", each[i], " of ", height,
                " is out of range or order");
  }
}

}  // namespace

bool holds_selected_rows(const at::Tensor& tensor) {
  return tensor.is_sparse() && tensor.sparse_dim() == 1;
}

at::Tensor selected_rows(const at::Tensor& ids, const at::Tensor& rows, int64_t height,
                         bool coalesced) {
  if (ids.scalar_type() != at::kLong || ids.is_neg() || ids.dim() != 2 || ids.size(0) != 1 ||
      rows.dim() == 0 || ids.size(1) != rows.size(0) || height < 0 ||
      (ids.size(1) > 1 && ids.stride(1) == 0)) {
    throw Error(pb::Failure::INTERNAL, "ids of sizes ", ids.sizes(),
                " cannot select rows of sizes ", rows.sizes());
  }
  // libtorch would resolve the flag in a copy, which zero strides can make of any size.
  if (rows.is_conj() || rows.is_neg()) {
    throw Error(pb::Failure::INTERNAL, "selected rows cannot be conjugate or negative");
  }
  // Ids on a GPU may still be in transit, so they cannot be checked here.
  if (ids.is_cpu()) check_ids(ids, height, coalesced);
  std::vector<int64_t> sizes = rows.sizes().vec();
  sizes[0] = height;
  return at::_sparse_coo_tensor_unsafe(ids, rows, sizes, rows.options().layout(at::kSparse),
                                       coalesced);
}

at::Tensor no_rows(c10::TensorOptions options) {
  const at::Tensor rows = at::empty({0}, options.layout(at::kStrided));
  return selected_rows(rows.new_empty({1, 0}, at::kLong), rows, 0, true);
}

}  // namespace tugline
