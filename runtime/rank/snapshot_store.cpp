#include "runtime/rank/snapshot_store.h"

#include <cstring>

#include "runtime/base/error.h"
#include "runtime/tensor/bundle.h"
#include "runtime/tensor/copies.h"

namespace tugline {
namespace {

/// Reuses the last copy's memory if it fits, because page faults cost more than the copying.
at::Tensor copy_again(const at::Tensor& live, at::Tensor last) {
  if (!live.defined()) return live;
  const bool fits = last.defined() && !live.is_sparse() && !last.is_sparse() &&
                    live.is_non_overlapping_and_dense() && live.dtype() == last.dtype() &&
                    live.sizes() == last.sizes() && live.strides() == last.strides();
  if (!fits || live.numel() == 0) return copy_with_layout(live);
  std::memcpy(last.mutable_data_ptr(), live.const_data_ptr(), live.nbytes());
  return last;
}

}  // namespace

void SnapshotStore::take(const pb::StateNames& names, const TensorBundle& live) {
  const auto last_indices = std::exchange(indices_, {});
  const BundlePtr last = std::exchange(copies_, make_bundle({}));
  for (int i = 0; i < names.names_size(); ++i) {
    const auto index = last_indices.find(names.names(i));
    at::Tensor reused;
    if (index != last_indices.end()) reused = std::move(last->tensors[index->second]);
    copies_->tensors.push_back(copy_again(live.tensors.at(i), std::move(reused)));
    indices_[names.names(i)] = i;
  }
}

Reply<pb::StateTensors> SnapshotStore::read(const pb::ReadSnapshot& request) {
  std::vector<at::Tensor> tensors;
  for (const std::string& name : request.state().names()) {
    TUGLINE_CHECK(indices_.contains(name), "the snapshot lacks '", name, "'");
    tensors.push_back(copies_->tensors[indices_[name]]);
  }
  return {.tensors = make_bundle(std::move(tensors))};
}

}  // namespace tugline
