#include "runtime/collective/bucket.h"

#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_permuted.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <numeric>

#include "runtime/base/error.h"
#include "runtime/ir/ops.h"
#include "runtime/tensor/bundle.h"
#include "runtime/tensor/copies.h"
#include "runtime/tensor/dtype.h"
#include "runtime/tensor/selected_rows.h"

namespace tugline {
namespace {

/// Gives flat views for a collective to write to. A tensor that has no such view gets a copy.
class FlatViews {
 public:
  at::Tensor of(const at::Tensor& tensor) {
    if (tensor.is_contiguous()) return tensor.view(-1);
    return copies_.emplace_back(tensor, tensor.contiguous()).second.view(-1);
  }

  void write_back() const {
    for (const auto& [tensor, copy] : copies_) tensor.copy_(copy);
  }

 private:
  std::vector<std::pair<at::Tensor, at::Tensor>> copies_;
};

/// Returns every rank's rows, padded to `most`.
at::Tensor gather_padded(Communicator& group, const at::Tensor& rows, int64_t most) {
  std::vector<int64_t> sizes = rows.sizes().vec();
  sizes[0] = most;
  const at::Tensor padded = at::zeros(sizes, rows.options());
  padded.slice(0, 0, rows.size(0)).copy_(rows);
  return group.all_gather(padded);
}

}  // namespace

at::Tensor Bucket::Member::allocate(c10::Device device) const {
  return at::empty_permuted(sizes, order, at::dtype(dtype).device(device));
}

at::Tensor Bucket::Member::part(const at::Tensor& flat, int replica) const {
  const int64_t row = flat.numel() / bounds.back();
  return flat.slice(0, bounds[replica] * row, bounds[replica + 1] * row);
}

Bucket::Bucket(const pb::Bucket& plan, const pb::RankProgram& program, State& state)
    : kind_(plan.kind()), root_(plan.root()) {
  for (int i = 0; i < plan.variables_size(); ++i) {
    const pb::Variable& variable = program.variables(plan.variables(i));
    Member& member = members_.emplace_back();
    member.name = variable.name();
    member.dtype = parse_dtype(variable.dtype());
    member.sizes.assign(variable.sizes().begin(), variable.sizes().end());
    member.order.resize(member.sizes.size());
    std::iota(member.order.begin(), member.order.end(), 0);
    if (!variable.strides().empty()) {
      std::ranges::stable_sort(member.order, std::greater(), [&](int64_t dim) {
        return variable.strides(static_cast<int>(dim));
      });
    }
    if (i < plan.rows_size())
      member.bounds.assign(plan.rows(i).bounds().begin(), plan.rows(i).bounds().end());
    member.state = &state[variable.name()];
    bytes_ += byte_count(variable);
  }
}

at::Tensor Bucket::conform(size_t index, const at::Tensor& gradient) const {
  if (kind_ == pb::Bucket::SUM_ROWS) return gradient;
  const Member& member = members_[index];
  // A convolution that runs as a matmul has a matrix for its gradient.
  const bool is_reshaped = gradient.numel() == c10::multiply_integers(member.sizes);
  const at::Tensor shaped = is_reshaped ? gradient.reshape(member.sizes) : gradient;
  const bool fits = is_reshaped && shaped.scalar_type() == member.dtype && !shaped.is_conj() &&
                    !shaped.is_neg() && shaped.device() == member.state->device() &&
                    member.in_order(shaped).is_contiguous();
  return fits ? shaped : member.allocate(member.state->device()).copy_(shaped);
}

void Bucket::prepare(Values& values, c10::Device device) const {
  for (size_t i = 0; i < members_.size(); ++i) {
    const Member& member = members_[i];
    if (values[i].defined()) continue;
    if (kind_ == pb::Bucket::GATHER) {
      values[i] = member.allocate(device);
    } else if (kind_ == pb::Bucket::GATHER_IN_PLACE) {
      values[i] = *member.state;
    } else if (kind_ == pb::Bucket::REDUCE_SCATTER) {
      // Adding -0 changes no bit.
      const bool is_complex = c10::isComplexType(member.dtype);
      values[i] = member.allocate(device).fill_(
          is_complex ? c10::Scalar(c10::complex<double>(-0.0, -0.0)) : c10::Scalar(-0.0));
    } else if (kind_ == pb::Bucket::SUM_ROWS) {
      std::vector<int64_t> sizes = member.sizes;
      const int64_t height = std::exchange(sizes.at(0), 0);
      values[i] =
          selected_rows(at::empty({1, 0}, at::dtype(at::kLong).device(device)),
                        at::empty(sizes, at::dtype(member.dtype).device(device)), height, true);
    }
  }
}

void Bucket::exchange(Communicator& group, Values& values, bool is_dummy) const {
  if (kind_ == pb::Bucket::SUM) return sum(group, is_dummy);
  if (kind_ == pb::Bucket::SUM_ROWS) return sum_rows(group, values[0], is_dummy);
  if (kind_ == pb::Bucket::REDUCE_SCATTER) return reduce_scatter(group, values, is_dummy);
  if (kind_ == pb::Bucket::COPY) return copy_from_root(group, values);
  gather(group, values);
}

void Bucket::apply(const Values& values) const {
  for (size_t i = 0; kind_ == pb::Bucket::COPY && i < members_.size(); ++i) {
    if (values[i].defined())
      assign_copy(*members_[i].state, values[i], members_[i].state->device());
  }
}

void Bucket::sum(Communicator& group, bool is_dummy) const {
  if (is_dummy) return group.all_reduce(at::zeros({std::ssize(members_)}, members_[0].dtype));
  std::vector<at::Tensor> scalars;
  scalars.reserve(members_.size());
  for (const Member& member : members_) scalars.push_back(member.state->view({1}));
  const at::Tensor joined = at::cat(scalars);
  group.all_reduce(joined);
  at::_foreach_copy_(scalars, joined.split(1));
}

/// Each replica's rows are added by themselves, as one replica would add each micro-batch's.
void Bucket::sum_rows(Communicator& group, const at::Tensor& gradient, bool is_dummy) const {
  const at::Tensor headers = group.all_gather(
      at::tensor({gradient._nnz(), static_cast<int64_t>(gradient.is_coalesced())}));
  const auto most = headers.select(1, 0).max().item<int64_t>();
  if (most == 0) return;
  const at::Tensor ids = gather_padded(group, gradient._indices()[0], most);
  const at::Tensor rows = gather_padded(group, gradient._values(), most);
  for (int rank = 0; rank < group.size() && !is_dummy; ++rank) {
    const auto count = headers[rank][0].item<int64_t>();
    if (count == 0) continue;
    members_[0].state->add_(selected_rows(ids[rank].slice(0, 0, count).unsqueeze(0),
                                          rows[rank].slice(0, 0, count), members_[0].sizes[0],
                                          headers[rank][1].item<bool>()));
  }
}

void Bucket::reduce_scatter(Communicator& group, const Values& gradients, bool is_dummy) const {
  Communicator::Shards terms(group.size());
  std::vector<at::Tensor> sums;
  FlatViews views;
  for (size_t i = 0; i < members_.size(); ++i) {
    const Member& member = members_[i];
    const at::Tensor flat = member.in_order(gradients[i]).view(-1);
    for (int replica = 0; replica < group.size(); ++replica) {
      if (member.bounds[replica] == member.bounds[replica + 1]) continue;
      const at::Tensor& term = terms[replica].emplace_back(member.part(flat, replica));
      if (replica != group.rank()) continue;
      sums.push_back(is_dummy ? term.clone() : views.of(member.in_order(*member.state)));
      TUGLINE_CHECK(sums.back().numel() == term.numel() && sums.back().dtype() == term.dtype(),
                    "the shard of '", member.name, "' differs from its plan");
    }
  }
  group.reduce_scatter(terms, sums);
  views.write_back();
}

void Bucket::gather(Communicator& group, const Values& wholes) const {
  Communicator::Shards shards(group.size());
  FlatViews views;
  for (size_t i = 0; i < members_.size(); ++i) {
    const Member& member = members_[i];
    const at::Tensor flat = views.of(member.in_order(wholes[i]));
    for (int replica = 0; replica < group.size(); ++replica) {
      if (member.bounds[replica] == member.bounds[replica + 1]) continue;
      const at::Tensor& part =
          shards[replica].emplace_back(member.part(flat, replica).view(at::kByte));
      if (replica != group.rank() || kind_ == pb::Bucket::GATHER_IN_PLACE) continue;
      const at::Tensor own = member.in_order(*member.state).reshape(-1).view(at::kByte);
      TUGLINE_CHECK(own.numel() == part.numel(), "the shard of '", member.name,
                    "' differs from its plan");
      copy_memory(own, part);
    }
  }
  group.all_gather_in_place(shards);
  views.write_back();
}

/// The tensors go as a bundle, because a kernel may have resized a buffer.
void Bucket::copy_from_root(Communicator& group, Values& values) const {
  const bool is_root = group.rank() == root_;
  TensorBundle own;
  for (size_t i = 0; is_root && i < members_.size(); ++i)
    own.tensors.push_back(moved_to(c10::kCPU, *members_[i].state));
  const BundleWriter writer(own);
  const at::Tensor sizes = at::tensor({static_cast<int64_t>(writer.payload_size()),
                                       static_cast<int64_t>(writer.header().ByteSizeLong())});
  group.broadcast(sizes, root_);
  const auto payload_size = sizes[0].item<int64_t>();
  const auto header_size = sizes[1].item<int>();

  const at::Tensor bytes = at::empty({payload_size + header_size}, at::kByte);
  auto* const payload = static_cast<std::byte*>(bytes.data_ptr());
  if (is_root) {
    writer.write_payload(payload);
    writer.header().SerializeToArray(payload + payload_size, header_size);
  }
  group.broadcast(bytes, root_);
  if (is_root) return;

  pb::BundleHeader header;
  TUGLINE_CHECK(header.ParseFromArray(payload + payload_size, header_size),
                "another replica's buffers do not parse");
  values = read_bundle(header, bytes.narrow(0, 0, payload_size))->tensors;
}

}  // namespace tugline
