#include "runtime/rank/snapshot_store.h"

#include <ATen/ops/zeros.h>

#include <cstring>

#include "runtime/base/error.h"
#include "runtime/rank/checkpoint_files.h"
#include "runtime/tensor/bundle.h"
#include "runtime/tensor/copies.h"
#include "runtime/tensor/dtype.h"
#include "runtime/tensor/stored.h"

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

at::Tensor view_of_bytes(const at::Tensor& bytes, const pb::TensorView& view) {
  const at::Tensor elements = bytes.view(parse_dtype(view.dtype()));
  return elements.as_strided({view.sizes().data(), static_cast<size_t>(view.sizes_size())},
                             {view.strides().data(), static_cast<size_t>(view.strides_size())},
                             elements.storage_offset() + view.offset());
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

BundlePtr SnapshotStore::copies_of(const pb::StateNames& names) const {
  std::vector<at::Tensor> tensors;
  for (const std::string& name : names.names()) {
    TUGLINE_CHECK(indices_.contains(name), "the snapshot lacks '", name, "'");
    tensors.push_back(copies_->tensors[indices_.at(name)]);
  }
  return make_bundle(std::move(tensors));
}

Reply<pb::StateTensors> SnapshotStore::read(const pb::ReadSnapshot& request,
                                            const TensorBundle& state) {
  std::vector<at::Tensor> tensors = state.tensors;
  for (int i = 0; i < std::ssize(tensors); ++i) {
    at::Tensor& tensor = tensors[i];
    if (!tensor.defined()) continue;
    if (!request.lengths().empty()) tensor = tensor.slice(0, 0, request.lengths().at(i));
    tensor = request.only_shapes() && !tensor.is_sparse()
                 ? at::zeros({}, tensor.scalar_type()).expand(tensor.sizes())
                 : moved_to(c10::kCPU, tensor);
  }
  return {.tensors = make_bundle(std::move(tensors))};
}

pb::StateNames SnapshotStore::names_in(const pb::WriteSnapshot& request) {
  pb::StateNames names;
  for (const pb::WriteSnapshot::Entry& entry : request.entries()) {
    if (!entry.has_stored()) names.add_names(entry.name());
  }
  return names;
}

Reply<pb::WrittenFile> SnapshotStore::write(const pb::WriteSnapshot& request,
                                            const TensorBundle& state) {
  size_t next = 0;
  return {write_checkpoint_file(request, [&](int index) {
    const pb::WriteSnapshot::Entry& entry = request.entries(index);
    if (entry.has_stored()) return read_stored(entry.stored());
    const at::Tensor& tensor = state.tensors.at(next++);
    return moved_to(c10::kCPU, entry.has_view() ? view_of_bytes(tensor, entry.view()) : tensor);
  })};
}

// NOLINTNEXTLINE(readability-convert-member-functions-to-static): `serve` takes a method.
pb::InspectedFiles SnapshotStore::inspect(const pb::InspectFiles& request) {
  return inspect_files(request);
}

}  // namespace tugline
