#include "runtime/ctr/dense_sync.h"

#include <algorithm>

namespace tugline {
namespace {

int64_t summed_elements(const pb::DenseModel& model) {
  int64_t elements = 0;
  for (const pb::Variable& variable : model.train().variables()) {
    if (std::ranges::count(model.summed_state(), variable.name()) > 0)
      elements += element_count(variable);
  }
  return elements;
}

}  // namespace

DenseSync::DenseSync(const pb::OpenWorker& setup, State& state, const ExecutionTarget& target,
                     Communicator& group, RpcRouter& rpc)
    : setup_(setup),
      state_(state),
      group_(group),
      rpc_(rpc),
      optimizer_(setup.model(), dense_parameters(setup.model()), summed_elements(setup.model()),
                 state, target) {}

void DenseSync::apply(uint64_t step, bool has_examples) {
  const pb::TrainerOptions& options = setup_.options();
  if (options.dense_mode() == pb::TrainerOptions::SYNC) return all_reduce_and_step(has_examples);
  if (has_examples) {
    // The gradients are this worker's part of a global mean. Scaled up, they estimate all of it.
    optimizer_.flat_gradients().mul_(group_.size());
    options.dense_mode() == pb::TrainerOptions::ASYNC ? push() : optimizer_.step();
  }
  if (options.dense_mode() == pb::TrainerOptions::K_STEP && (step + 1) % options.k() == 0)
    average_weights();
}

void DenseSync::all_reduce_and_step(bool has_examples) {
  const at::Tensor& flat = optimizer_.flat_gradients();
  std::vector<std::pair<at::Tensor, at::Tensor>> summed;
  int64_t end = flat.numel();
  for (const std::string& name : setup_.model().summed_state()) {
    const at::Tensor& own = state_.at(name);
    end -= own.numel();
    summed.emplace_back(own, flat.narrow(0, end, own.numel()).view(own.sizes()));
    if (has_examples) summed.back().second.copy_(own);
  }
  sum_over_workers();
  for (const auto& [own, sum] : summed) own.copy_(sum);
  optimizer_.step();
}

void DenseSync::sum_over_workers() {
  if (group_.size() > 1) group_.all_reduce(optimizer_.flat_gradients());
}

void DenseSync::push() {
  // At most one push is in flight, so the weights lack at most one of this worker's steps.
  flush();
  std::vector<std::vector<at::Tensor>> by_shard(setup_.dense_shards_size());
  for (size_t i = 0; i < optimizer_.gradients().size(); ++i) {
    by_shard[dense_shard_of(i, by_shard.size())].push_back(
        optimizer_.gradients()[i].to(at::kCPU, /*non_blocking=*/false, /*copy=*/true));
  }
  for (int shard = 0; shard < setup_.dense_shards_size(); ++shard) {
    pushes_.push_back(rpc_.call(setup_.dense_shards(shard), pb::PushDenseGradients(),
                                make_bundle(std::move(by_shard[shard]))));
  }
}

void DenseSync::flush() {
  if (pushes_.empty()) return;
  std::vector<BundlePtr> replies;
  for (auto& push : std::exchange(pushes_, {})) replies.push_back(push.get().tensors);
  std::vector<size_t> taken(replies.size());
  const std::vector<at::Tensor> weights = optimizer_.weights();
  for (size_t i = 0; i < weights.size(); ++i) {
    const size_t shard = dense_shard_of(i, replies.size());
    weights[i].copy_(replies[shard]->tensors.at(taken[shard]++));
  }
}

void DenseSync::average_weights() {
  // The gradients are no longer needed, so their flat buffer carries the weights.
  const std::vector<at::Tensor> weights = optimizer_.weights();
  for (size_t i = 0; i < weights.size(); ++i) optimizer_.gradients()[i].copy_(weights[i]);
  sum_over_workers();
  optimizer_.flat_gradients().div_(group_.size());
  for (size_t i = 0; i < weights.size(); ++i) weights[i].copy_(optimizer_.gradients()[i]);
}

}  // namespace tugline
