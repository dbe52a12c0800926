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

DenseSync::DenseSync(const pb::DenseRequest::Open& setup, State& state, const DensePlace& place,
                     Communicator& group, Post& post)
    : setup_(setup),
      state_(state),
      group_(group),
      post_(post),
      optimizer_(setup.model(), dense_parameters(setup.model()), summed_elements(setup.model()),
                 state, place) {}

void DenseSync::apply(uint64_t step, bool has_examples) {
  const pb::TrainerOptions& options = setup_.options();
  if (options.dense_mode() == pb::TrainerOptions::SYNC) return step_together(has_examples);
  if (has_examples) {
    // They are this worker's share of a mean, and now stand for all of it.
    optimizer_.flat_gradients().mul_(group_.size());
    options.dense_mode() == pb::TrainerOptions::ASYNC ? push() : optimizer_.step();
  }
  if (options.dense_mode() == pb::TrainerOptions::K_STEP && (step + 1) % options.k() == 0)
    average_weights();
}

void DenseSync::step_together(bool has_examples) {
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
  // One push may be under way, so the weights are at most a step of its own behind.
  settle();
  std::vector<std::vector<at::Tensor>> shares(setup_.dense_tables_size());
  for (size_t i = 0; i < optimizer_.gradients().size(); ++i) {
    shares[dense_table_of(i, shares.size())].push_back(
        optimizer_.gradients()[i].to(at::kCPU, /*non_blocking=*/false, /*copy=*/true));
  }
  pb::DenseRequest request;
  request.set_push(true);
  for (int table = 0; table < setup_.dense_tables_size(); ++table) {
    pushes_.push_back(post_.ask(setup_.dense_tables(table),
                                Letter::of(request, make_bundle(std::move(shares[table])), true)));
  }
}

void DenseSync::settle() {
  if (pushes_.empty()) return;
  std::vector<BundlePtr> answers;
  for (std::future<Letter>& push : std::exchange(pushes_, {})) answers.push_back(push.get().bundle);
  std::vector<size_t> taken(answers.size());
  const std::vector<at::Tensor> weights = optimizer_.weights();
  for (size_t i = 0; i < weights.size(); ++i) {
    const size_t table = dense_table_of(i, answers.size());
    weights[i].copy_(answers[table]->tensors.at(taken[table]++));
  }
}

void DenseSync::average_weights() {
  // The gradients are spent, and lie side by side.
  const std::vector<at::Tensor> weights = optimizer_.weights();
  for (size_t i = 0; i < weights.size(); ++i) optimizer_.gradients()[i].copy_(weights[i]);
  sum_over_workers();
  optimizer_.flat_gradients().div_(group_.size());
  for (size_t i = 0; i < weights.size(); ++i) weights[i].copy_(optimizer_.gradients()[i]);
}

}  // namespace tugline
