#pragma once

#include <ATen/core/Tensor.h>

#include <span>
#include <string>
#include <vector>

#include "runtime/base/error.h"
#include "runtime/tensor/bundle.h"

/// Selected rows as a table's shards and clients send them: the keys are a tensor of their own,
/// because a sparse tensor's ids cannot span 64 bits.
namespace tugline {

/// The reply to a `pb::DumpRows`.
struct DumpedRows {
  std::vector<at::Tensor> columns;
  uint64_t next;
};

inline BundlePtr table_bundle(const std::string& table, std::vector<at::Tensor> tensors) {
  BundlePtr bundle = make_bundle(std::move(tensors));
  bundle->metas.resize(bundle->tensors.size());
  for (pb::TensorMeta& label : bundle->metas) label.set_table_name(table);
  return bundle;
}

inline void check_table_tensor(const at::Tensor& tensor, c10::ScalarType dtype,
                               c10::IntArrayRef sizes) {
  TUGLINE_CHECK(tensor.defined() && tensor.is_cpu() && !tensor.is_sparse() &&
                    tensor.scalar_type() == dtype && tensor.sizes() == sizes &&
                    tensor.is_contiguous(),
                "a sparse table expected a contiguous ", dtype, " tensor of sizes ", sizes);
}

inline std::span<const uint64_t> keys_in(const at::Tensor& keys) {
  check_table_tensor(keys, at::kLong, keys.numel());
  return {static_cast<const uint64_t*>(keys.const_data_ptr()), static_cast<size_t>(keys.numel())};
}

inline const float* rows_in(const at::Tensor& rows, size_t count, int width) {
  check_table_tensor(rows, at::kFloat, {static_cast<int64_t>(count), width});
  return rows.const_data_ptr<float>();
}

}  // namespace tugline
