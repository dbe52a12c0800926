// The resident that trains on one device: it runs the model on its share of each global batch.

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/zeros.h>

#include <mutex>
#include <optional>

#include "runtime/collective/gloo.h"
#include "runtime/collective/notice_board.h"
#include "runtime/collective/thread_group.h"
#include "runtime/ctr/dense_sync.h"
#include "runtime/ctr/pass_cache.h"
#include "runtime/ctr/state_letters.h"
#include "runtime/node/kernel_settings.h"
#include "runtime/program/frees.h"
#include "runtime/program/rewrites.h"
#include "runtime/sparse/rows.h"
#include "runtime/tensor/buffer_pool.h"

namespace tugline {
namespace {

std::unique_ptr<Executor> compile_model(pb::Program program, State& state) {
  prune(program);
  fuse_accumulation(program);
  pb::RankProgram whole = with_frees(as_one_body(program));
  choose_matmul(whole, onednn_products_for_this_cpu());
  return std::make_unique<Executor>(std::move(whole), state);
}

/// Repeats its first `rows` rows until it is full.
void fill_up(const at::Tensor& batch, int64_t rows) {
  for (; rows < batch.size(0); rows *= 2) {
    const int64_t count = std::min(rows, batch.size(0) - rows);
    batch.narrow(0, rows, count).copy_(batch.narrow(0, 0, count));
  }
}

class DeviceWorker final : public Resident {
 public:
  explicit DeviceWorker(Post& post) : post_(post) {}

  Letter serve(const Letter& letter) override {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const auto request = letter.as<pb::DenseRequest>();
    if (request.has_store()) return store_state(state_, request.store(), *letter.parcel);
    if (request.has_fetch()) return fetch_state(state_, request.fetch());
    if (request.has_open()) return open(request.open());
    try {
      return {.parcel = make_parcel(run_pass(request.pass(), view_of_pass(*letter.parcel)))};
    } catch (...) {
      // The others would wait for this one's next step.
      if (options().worker_ranks_size() > 1) interrupt();
      throw;
    }
  }

  void interrupt() override {
    const std::scoped_lock lock(group_mutex_);
    if (group_) group_->interrupt();
  }

 private:
  const pb::TrainerOptions& options() const { return setup_.options(); }

  Letter open(const pb::DenseRequest::Open& setup) {
    TUGLINE_CHECK(group_ == nullptr, "a site has one trainer");
    setup_ = setup;
    set_kernel_threads(std::max(options().threads(), 1));
    join_group();
    predict_ = compile_model(setup_.model().predict(), state_);
    if (!setup_.model().has_train()) return {};
    train_ = compile_model(setup_.model().train(), state_);
    dense_.emplace(setup_, state_, *group_, post_);
    return {};
  }

  void join_group() {
    const auto& ranks = options().worker_ranks();
    BoardRendezvous rendezvous(post_, setup_.group());
    std::unique_ptr<Communicator> group =
        std::ranges::count(ranks, ranks[0]) == ranks.size()
            ? join_thread_group(setup_.group(), setup_.index(), ranks.size())
            : connect_gloo(rendezvous, setup_.index(), ranks.size(), post_.interface_ip(),
                           kGlooDialPatience);
    const std::scoped_lock lock(group_mutex_);
    group_ = std::move(group);
  }

  /// Returns the model's outputs.
  std::vector<at::Tensor> run_pass(const pb::DenseRequest::Pass& pass, WorkerPassView rest) {
    const TableClient table(post_, setup_.table());
    PassCache cache(rest, table, *group_, pass.trains());
    const BufferPool pool;
    const int width = row_shape(setup_.table().options()).visible;
    const int64_t batch = options().batch_size();
    const at::Tensor pooled = state_["@pooled"] =
        at::zeros({batch, options().slots(), width}, at::kFloat);
    const at::Tensor gradients = state_["@pooled@GRAD"] = pooled.clone();
    state_["@dense"] = at::zeros({batch, options().dense_width()}, at::kFloat);
    for (const char* name : {"@labels", "@weights"}) state_[name] = at::zeros({batch}, at::kFloat);

    std::vector<std::vector<at::Tensor>> outputs(setup_.model().outputs_size());
    for (uint64_t number = pass.first_step(); !rest.steps.empty(); ++number) {
      const PassStep step = PassStep::take(rest, options(), width);
      cache.pull(step, pooled);
      if (pass.trains()) {
        dense_->zero_gradients();
        gradients.zero_();
      }
      if (step.examples > 0) run_model(pass.trains() ? *train_ : *predict_, step, number, outputs);
      if (!pass.trains()) continue;
      cache.push(step, gradients);
      dense_->apply(number, step.examples > 0);
    }
    if (pass.trains()) {
      dense_->settle();
      cache.write_back();
    }
    std::vector<at::Tensor> joined;
    joined.reserve(outputs.size());
    for (const auto& parts : outputs)
      joined.push_back(parts.empty() ? at::Tensor() : at::cat(parts));
    return joined;
  }

  void run_model(Executor& program, const PassStep& step, uint64_t number,
                 std::vector<std::vector<at::Tensor>>& outputs) {
    auto fill = [&](const char* name, std::span<const float> values) {
      std::ranges::copy(values, state_.at(name).mutable_data_ptr<float>());
    };
    fill("@dense", step.dense);
    fill("@labels", step.labels);
    fill("@weights", step.weights);
    if (step.examples < options().batch_size()) {
      for (const char* name : {"@pooled", "@dense", "@labels"})
        fill_up(state_.at(name), step.examples);
      state_.at("@weights").slice(0, step.examples).zero_();
    }
    const std::vector<at::Tensor> fetched =
        run_once(program, RandomStream(options().seed(), number, setup_.index()), post_.stopping());
    for (size_t i = 0; i < outputs.size(); ++i) {
      // A copy, because it may be part of the state.
      outputs[i].push_back(
          fetched.at(fetched.size() - outputs.size() + i).narrow(0, 0, step.examples).clone());
    }
  }

  Post& post_;
  pb::DenseRequest::Open setup_;
  State state_;
  std::mutex group_mutex_;
  std::unique_ptr<Communicator> group_;
  std::unique_ptr<Executor> train_;
  std::unique_ptr<Executor> predict_;
  std::optional<DenseSync> dense_;
};

}  // namespace

std::unique_ptr<Resident> make_device_worker(Post& post) {
  return std::make_unique<DeviceWorker>(post);
}

}  // namespace tugline
