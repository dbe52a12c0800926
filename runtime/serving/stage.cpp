#include "runtime/serving/stage.h"

#include <ATen/ops/empty.h>

#include "runtime/device/gpu.h"
#include "runtime/kernels/floats.h"
#include "runtime/kernels/parallel.h"
#include "runtime/serving/graph.h"
#include "runtime/serving/sampling.h"
#include "runtime/serving/scheduler.h"
#include "runtime/serving/stage_programs.h"
#include "runtime/tensor/buffer_pool.h"

namespace tugline {
namespace {

// Long enough to keep the buffers of a size that comes back now and then.
constexpr uint64_t kBatchesBetweenTrims = 64;

BundlePtr to_bundle(const Batch& batch) {
  const std::string bytes = batch.header.SerializeAsString();
  BundlePtr bundle = make_bundle({at::empty({std::ssize(bytes)}, at::kByte)});
  std::ranges::copy(bytes, bundle->tensors[0].mutable_data_ptr<uint8_t>());
  bundle->tensors.insert(bundle->tensors.end(), batch.tensors.begin(), batch.tensors.end());
  return bundle;
}

Batch to_batch(const TensorBundle& bundle) {
  const at::Tensor& bytes = bundle.tensors.at(0);
  Batch batch{{}, {bundle.tensors.begin() + 1, bundle.tensors.end()}};
  TUGLINE_CHECK(
      batch.header.ParseFromArray(bytes.const_data_ptr(), static_cast<int>(bytes.nbytes())),
      "a batch header does not parse");
  return batch;
}

class Stage final : public Scopes {
 public:
  Stage(const pb::StagePlan& plan, const TensorBundle& given, StageContext context)
      : context_(std::move(context)),
        ring_id_(plan.ring_id()),
        answers_(plan.answers()),
        is_last_(plan.is_last()),
        programs_(plan, given, context_.gpu) {
    // The buffers that loading has freed have sizes that no request will need.
    context_.pool.trim();
    context_.pool.trim();
  }

  void receive(int64_t task, int64_t /*peer*/, int scope, const TensorBundle& bundle) override {
    Batch batch = to_batch(bundle);
    task == kServingTail ? finish_batch(scopes_[scope], std::move(batch))
                         : static_cast<void>(scopes_[scope].batch = std::move(batch));
  }

  bool has_ops(int64_t task, int /*scope*/) const override {
    return is_stage(task) || task == kServingCond;
  }

  void run(int64_t /*task*/, int scope) override {
    ScopeState& slot = scopes_.at(scope);
    Batch& batch = slot.batch;
    for (const uint64_t call : batch.header.ended()) programs_.free_cache(call);
    if (!batch.header.members().empty() && !batch.header.has_failure()) {
      if (const auto failure = context_.group.run(ring_id_, [&] { compute(batch); }))
        fail(batch, *failure);
    }
    if (is_last_) finalize_outputs(batch);
    if (is_last_ && context_.scheduler) finish_batch(slot, batch);
    if (++batches_ % kBatchesBetweenTrims == 0) context_.pool.trim();
  }

  bool condition(int64_t /*task*/, int scope) override {
    ScopeState& slot = scopes_[scope];
    std::optional<Batch> next =
        context_.scheduler->next_batch(scope, std::exchange(slot.finished, {}));
    if (next) slot.batch = std::move(*next);
    return next.has_value();
  }

  BundlePtr pack(int64_t task, int64_t /*peer*/, int scope) const override {
    const Batch& batch = scopes_.at(scope).batch;
    BundlePtr bundle = to_bundle(batch);
    bundle->whole_storages = is_stage(task) && programs_.sends_whole_storages(batch.header.part());
    // Rank 0's own stage gets the same tensors, and may write to them.
    bundle->may_change = task == kServingCond;
    return bundle;
  }

  void release(int64_t task, int scope) override {
    if (is_stage(task)) scopes_.at(scope).batch.tensors.clear();
    if (task == kServingCond) context_.scheduler->release_scope(scope);
  }

 private:
  struct ScopeState {
    /// The stage's input, and after the stage has run, its output.
    Batch batch;
    /// On rank 0, the batch as it has come back from the last stage.
    std::optional<Batch> finished;
  };

  void compute(Batch& batch) {
    // Later stages receive their activations on the GPU already.
    if (context_.gpu != nullptr && context_.group.is_of_first_stage(context_.rank))
      batch.tensors = context_.gpu->upload(batch.tensors);
    programs_.run(batch, context_.stop);
  }

  pb::Failure on_this_rank(pb::Failure failure) const {
    if (failure.kind() == pb::Failure::OP)
      failure.set_message(cat("rank ", context_.rank, ": ", failure.message()));
    // A guard has found that the inputs are not of the kind that was exported.
    if (failure.kind() == pb::Failure::CAPTURE) failure.set_kind(pb::Failure::CONFIG);
    failure.set_rank(context_.rank);
    return failure;
  }

  void fail(Batch& batch, pb::Failure failure) const {
    *batch.header.mutable_failure() = on_this_rank(std::move(failure));
    batch.tensors.clear();
  }

  /// Reduces the last stage's outputs to what rank 0 needs, and samples the sequences' tokens.
  void finalize_outputs(Batch& batch) const {
    batch.header.set_is_answer(answers_);
    if (!answers_) batch.tensors.clear();
    if (batch.tensors.empty()) return;
    try {
      auto& members = *batch.header.mutable_members();
      const bool is_paged = programs_.is_paged(batch.header.part());
      const auto share = std::ssize(batch.tensors) / members.size();
      std::vector<at::Tensor> returned, logits;
      std::vector<pb::BatchMember*> sampled;
      for (int i = 0; i < members.size(); ++i) {
        const auto own = batch.tensors.begin() + (is_paged ? 0 : i * share);
        if (returns_tensors(members[i])) returned.insert(returned.end(), own, own + share);
        if (!members[i].has_sampling()) continue;
        const at::Tensor& all = own[members[i].logits()];
        logits.push_back(
            all.reshape({-1, all.size(-1)}).select(0, is_paged ? std::ssize(logits) : -1));
        sampled.push_back(&members[i]);
      }
      batch.tensors = on_host(std::move(returned));
      sample(on_host(std::move(logits)), sampled);
    } catch (const std::exception& error) {
      fail(batch, to_failure(error));
    }
  }

  std::vector<at::Tensor> on_host(std::vector<at::Tensor> tensors) const {
    if (context_.gpu == nullptr || tensors.empty()) return tensors;
    return context_.gpu->to_host(std::move(tensors), context_.stop);
  }

  void sample(std::vector<at::Tensor> logits, std::span<pb::BatchMember* const> members) const {
    for (at::Tensor& row : logits) row = row.to(at::kFloat).contiguous();
    parallel_for(std::ssize(members), [&](int64_t i) {
      try {
        choose_token(std::span(floats_of(logits[i]), logits[i].numel()), *members[i]);
      } catch (const Error& error) {
        *members[i]->mutable_failure() = on_this_rank(error.failure());
      }
      members[i]->clear_history();
    });
  }

  /// One rank of the last stage has the results, and any of them may have failed.
  static void finish_batch(ScopeState& slot, Batch batch) {
    const bool has_result = batch.header.has_failure() || batch.header.is_answer();
    if (!slot.finished || (has_result && !slot.finished->header.has_failure()))
      slot.finished = std::move(batch);
  }

  StageContext context_;
  int ring_id_;
  bool answers_;
  bool is_last_;
  StagePrograms programs_;
  std::unordered_map<int, ScopeState> scopes_;
  uint64_t batches_ = 0;
};

}  // namespace

std::unique_ptr<Scopes> make_stage(const pb::StagePlan& plan, const TensorBundle& given,
                                   StageContext context) {
  return std::make_unique<Stage>(plan, given, std::move(context));
}

}  // namespace tugline
