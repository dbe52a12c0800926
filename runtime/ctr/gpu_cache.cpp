#include "runtime/ctr/gpu_cache.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/zeros.h>

#include <span>

#include "runtime/ctr/scores.h"
#include "runtime/ctr/sparse_operators.h"
#include "runtime/sparse/rows.h"

namespace tugline {
namespace {

/// Returns the range of `copy`, a copy of `whole`, that corresponds to `part`.
template <class T>
at::Tensor same_part(std::span<const T> part, std::span<const T> whole, const at::Tensor& copy) {
  return copy.narrow(0, part.data() - whole.data(), std::ssize(part));
}

}  // namespace

GpuCache::GpuCache(const Gpu& gpu, const PrefetchedPass& pass, const TableClient& source,
                   Communicator& workers, bool trains, const std::atomic<bool>& stop)
    : PassCache(pass.host, source, workers, trains),
      gpu_(gpu),
      host_(pass.host),
      device_(pass.device),
      stop_(stop) {
  rows = gpu.upload({&rows, 1}).front();
}

at::Tensor GpuCache::new_rows(int64_t count) const {
  return at::empty({count, width}, rows.options());
}

at::Tensor GpuCache::exchange(const at::Tensor& sent, const std::vector<int64_t>& to,
                              const std::vector<int64_t>& from) {
  return group.size() == 1 ? sent : group.all_to_all(sent, to, from);
}

void GpuCache::call_on_bags(const char* name, const Bags& bags,
                            std::vector<c10::IValue> rest) const {
  c10::IValue counts;
  if (!bags.counts.empty()) counts = same_part(bags.counts, host_.counts, device_.counts);
  rest.insert(rest.begin(), {same_part(bags.positions, host_.positions, device_.positions), counts,
                             bags.takes_mean});
  call_sparse(name, std::move(rest));
}

void GpuCache::pull(const PassStep& step, const at::Tensor& pooled) {
  const at::Tensor served = new_rows(std::ssize(step.served));
  call_sparse("read_rows", {rows, sparse_optimizer(options), options.dim(),
                            same_part(step.served, host_.served, device_.served), served});
  call_on_bags("pool", step.bags, {exchange(served, step.served_to, step.requested_from), pooled});
}

void GpuCache::fill(const PassStep& step, const ModelInputs& inputs) const {
  auto copy = [](const at::Tensor& input, const at::Tensor& values) {
    input.view(-1).narrow(0, 0, values.numel()).copy_(values);
  };
  copy(inputs.dense, same_part(step.dense, host_.dense, device_.dense));
  copy(inputs.labels, same_part(step.labels, host_.labels, device_.labels));
  copy(inputs.weights, same_part(step.weights, host_.weights, device_.weights));
}

void GpuCache::push(const PassStep& step, const at::Tensor& gradients) {
  if (options.optimizer() == pb::TableOptions::SHOW_CLICK && !step.bags.positions.empty()) {
    call_on_bags(
        "count_shows", step.bags,
        {same_part(step.labels, host_.labels, device_.labels), step.global_examples, gradients});
  }
  const at::Tensor own = new_rows(step.requested());
  call_on_bags("unpool", step.bags, {gradients, own});
  at::Tensor sums = exchange(own, step.requested_from, step.served_to);
  at::Tensor indices = same_part(step.served, host_.served, device_.served);
  // One worker requests each row only once, so only several workers' gradients need merging.
  if (group.size() > 1) {
    const at::Tensor merged_indices = at::empty_like(indices);
    const at::Tensor merged = at::empty_like(sums);
    call_sparse("merge_gradients", {indices, rows.size(0), sums, merged_indices, merged});
    indices = merged_indices;
    sums = merged;
  }
  call_sparse("update_rows", {rows, sparse_optimizer(options), options.dim(), options.lr(),
                              options.initial_range(), static_cast<int64_t>(options.seed()),
                              device_.keys, device_.slots, indices, sums});
}

std::vector<at::Tensor> GpuCache::download(std::vector<at::Tensor> tensors) const {
  for (at::Tensor& tensor : tensors) {
    if (!tensor.defined()) continue;
    if (tensor.numel() == 0) {
      tensor = at::empty(tensor.sizes(), tensor.scalar_type());
      continue;
    }
    const at::Tensor bytes = gpu_.download(tensor.contiguous().view(-1).view(at::kByte)).bytes;
    tensor = bytes.view(tensor.scalar_type()).view(tensor.sizes());
  }
  group.wait();
  gpu_.wait(stop_);
  return tensors;
}

void GpuCache::write_back() const { table.put_rows(keys, download({rows})[0]); }

std::pair<at::Tensor, at::Tensor> GpuCache::count_scores(const at::Tensor& logits,
                                                         int buckets) const {
  const at::Tensor counts =
      at::zeros({ScoreAccumulator::counters_size(buckets)}, rows.options().dtype(at::kDouble));
  const at::Tensor first_nan = at::zeros({1}, rows.options().dtype(at::kLong));
  if (logits.defined()) {
    call_sparse("add_scores", {logits.to(at::kFloat).contiguous(), device_.labels,
                               device_.score_weights, buckets, counts, first_nan});
  }
  return {counts, first_nan};
}

}  // namespace tugline
