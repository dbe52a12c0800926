#include "runtime/collective/bucket.h"

#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>

#include <cstring>

#include "runtime/base/error.h"
#include "runtime/ir/ops.h"
#include "runtime/tensor/bundle.h"
#include "runtime/tensor/copies.h"
#include "runtime/tensor/dtype.h"
#include "runtime/tensor/selected_rows.h"

namespace tugline {
namespace {

/// Flattens a tensor in memory order, which is the same on all replicas.
at::Tensor flat(const at::Tensor& tensor) {
  TUGLINE_CHECK(tensor.is_non_overlapping_and_dense(), "a gradient has gaps");
  return tensor.as_strided({tensor.numel()}, {1});
}

void sum_on_gpu(Communicator& group, const std::vector<at::Tensor*>& tensors) {
  std::vector<at::Tensor> parts;
  std::vector<int64_t> lengths;
  lengths.reserve(tensors.size());
  for (const at::Tensor* tensor : tensors)
    lengths.push_back(parts.emplace_back(flat(*tensor)).numel());
  const at::Tensor joined = at::cat(parts);
  group.all_reduce(joined);
  at::_foreach_copy_(parts, joined.split_with_sizes(lengths));
}

/// Returns every rank's rows, in rank order. `counts` says how many each rank has.
at::Tensor gather_rows(Communicator& group, const at::Tensor& rows, const at::Tensor& counts) {
  std::vector<int64_t> sizes = rows.sizes().vec();
  sizes[0] = counts.max().item<int64_t>();
  const at::Tensor padded = at::zeros(sizes, rows.options());
  padded.slice(0, 0, rows.size(0)).copy_(rows);
  const at::Tensor all = group.all_gather(padded);
  std::vector<at::Tensor> parts;
  parts.reserve(group.size());
  for (int rank = 0; rank < group.size(); ++rank)
    parts.push_back(all[rank].slice(0, 0, counts[rank].item<int64_t>()));
  return at::cat(parts);
}

/// Broadcasts rank 0's `tensors`. They go as a bundle, because a kernel may have resized a buffer.
int64_t copy_from_first(Communicator& group, const std::vector<at::Tensor*>& tensors) {
  const bool is_first = group.rank() == 0;
  TensorBundle own;
  for (size_t i = 0; is_first && i < tensors.size(); ++i)
    own.tensors.push_back(moved_to(c10::kCPU, *tensors[i]));
  const BundleWriter writer(own);
  const at::Tensor sizes = at::tensor({static_cast<int64_t>(writer.payload_size()),
                                       static_cast<int64_t>(writer.header().ByteSizeLong())});
  group.broadcast(sizes, 0);
  const auto payload_size = sizes[0].item<int64_t>();
  const auto header_size = sizes[1].item<int>();
  if (header_size == 0) return 0;

  const at::Tensor bytes = at::empty({payload_size + header_size}, at::kByte);
  auto* const payload = static_cast<std::byte*>(bytes.data_ptr());
  if (is_first) {
    writer.write_payload(payload);
    writer.header().SerializeToArray(payload + payload_size, header_size);
  }
  group.broadcast(bytes, 0);
  if (is_first) return payload_size;

  pb::BundleHeader header;
  TUGLINE_CHECK(header.ParseFromArray(payload + payload_size, header_size),
                "the first replica's buffers do not parse");
  const BundlePtr first =
      read_bundle(header, {payload, static_cast<size_t>(payload_size)}, nullptr);
  for (size_t i = 0; i < tensors.size(); ++i)
    assign_copy(*tensors[i], first->tensors.at(i), tensors[i]->device());
  return payload_size;
}

}  // namespace

Bucket::Bucket(const pb::Bucket& plan, const pb::RankProgram& program, State& state)
    : kind_(plan.kind()),
      first_(program.variables(plan.variables(0))),
      dtype_(parse_dtype(first_.dtype())) {
  for (const int index : plan.variables()) {
    tensors_.push_back(&state[program.variables(index).name()]);
    elements_ += element_count(program.variables(index));
  }
}

int64_t Bucket::reduce(Communicator& group, at::Tensor& staging) const {
  if (kind_ == pb::Bucket::SUM) return sum(group, staging);
  if (kind_ == pb::Bucket::SUM_ROWS) return sum_rows(group, *tensors_[0]);
  return copy_from_first(group, tensors_);
}

void Bucket::reduce_dummy_data(Communicator& group) const {
  if (kind_ == pb::Bucket::SUM) {
    group.all_reduce(at::zeros({elements_}, dtype_));
  } else if (kind_ == pb::Bucket::SUM_ROWS) {
    std::vector<int64_t> sizes(first_.sizes().begin(), first_.sizes().end());
    const int64_t height = std::exchange(sizes.at(0), 0);
    at::Tensor none =
        selected_rows(at::empty({1, 0}, at::kLong), at::empty(sizes, dtype_), height, true);
    sum_rows(group, none);
  } else {
    copy_from_first(group, {});
  }
}

int64_t Bucket::sum(Communicator& group, at::Tensor& staging) const {
  int64_t elements = 0;
  for (const at::Tensor* tensor : tensors_) elements += tensor->numel();
  TUGLINE_CHECK(elements == elements_, "the bucket of '", first_.name(), "' has ", elements,
                " elements, and its plan ", elements_);
  const int64_t size = elements_ * static_cast<int64_t>(c10::elementSize(dtype_));
  if (tensors_.size() == 1) {
    group.all_reduce(flat(*tensors_[0]));
    return size;
  }
  if (!tensors_[0]->is_cpu()) {
    sum_on_gpu(group, tensors_);
    return size;
  }
  if (!staging.defined() || staging.numel() < size) staging = at::empty({size}, at::kByte);
  // torch's kernels would start a second OpenMP team beside the compute thread's, so use memcpy.
  auto* next = static_cast<std::byte*>(staging.data_ptr());
  for (const at::Tensor* tensor : tensors_) {
    std::memcpy(next, flat(*tensor).const_data_ptr(), tensor->nbytes());
    next += tensor->nbytes();
  }
  group.all_reduce(staging.slice(0, 0, size).view(dtype_));
  next = static_cast<std::byte*>(staging.data_ptr());
  for (const at::Tensor* tensor : tensors_) {
    std::memcpy(tensor->data_ptr(), next, tensor->nbytes());
    next += tensor->nbytes();
  }
  return size;
}

int64_t Bucket::sum_rows(Communicator& group, at::Tensor& gradient) const {
  const at::Tensor own = gradient.coalesce();
  const at::Tensor counts = group.all_gather(at::scalar_tensor(own._nnz(), at::kLong));
  const at::Tensor ids = gather_rows(group, own._indices()[0], counts);
  const at::Tensor rows = gather_rows(group, own._values(), counts);
  gradient = selected_rows(ids.unsqueeze(0), rows, first_.sizes(0), false).coalesce();
  return static_cast<int64_t>(rows.nbytes());
}

}  // namespace tugline
