#include "runtime/serving/stage.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/scalar_tensor.h>

#include "runtime/compiler/passes/pipeline.h"
#include "runtime/device/gpu.h"
#include "runtime/exec/executor.h"
#include "runtime/serving/export_weights.h"
#include "runtime/serving/graph.h"
#include "runtime/serving/sampling.h"
#include "runtime/serving/scheduler.h"
#include "runtime/tensor/buffer_pool.h"
#include "runtime/tensor/copies.h"
#include "runtime/tensor/dtype.h"

namespace tugline {
namespace {

// Long enough to keep the buffers of a size that comes finished now and then.
constexpr uint64_t kIterationsBetweenTrims = 64;

BundlePtr to_bundle(const Iteration& iteration) {
  const std::string bytes = iteration.header.SerializeAsString();
  BundlePtr bundle = make_bundle({at::empty({std::ssize(bytes)}, at::kByte)});
  std::ranges::copy(bytes, bundle->tensors[0].mutable_data_ptr<uint8_t>());
  bundle->tensors.insert(bundle->tensors.end(), iteration.tensors.begin(), iteration.tensors.end());
  return bundle;
}

Iteration to_iteration(const TensorBundle& bundle) {
  const at::Tensor& bytes = bundle.tensors.at(0);
  Iteration iteration{{}, {bundle.tensors.begin() + 1, bundle.tensors.end()}};
  TUGLINE_CHECK(
      iteration.header.ParseFromArray(bytes.const_data_ptr(), static_cast<int>(bytes.nbytes())),
      "a batch header does not parse");
  return iteration;
}

std::vector<at::Tensor> empty_kv_cache_of(const pb::StagePlan::Part& part) {
  const pb::RankProgram& program = part.program();
  std::vector<at::Tensor> kv_cache;
  int feed = program.feeds_size() - part.growing_dims_size();
  for (const int dim : part.growing_dims()) {
    const pb::Variable& variable = program.variables(program.feeds(feed++));
    std::vector<int64_t> sizes(variable.sizes().begin(), variable.sizes().end());
    sizes.at(dim) = 0;
    kv_cache.push_back(at::empty(sizes, parse_dtype(variable.dtype())));
  }
  return kv_cache;
}

class Stage final : public Scopes {
 public:
  Stage(pb::StagePlan plan, const TensorBundle& given, StageContext context)
      : context_(std::move(context)),
        ring_id_(plan.ring_id()),
        answers_(plan.answers()),
        is_last_(plan.is_last()) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    if (!plan.folder().empty()) read_weights(plan, state_);
    for (int i = 0; i < std::ssize(given.tensors); ++i)
      state_[plan.weights(i).name()] = copy_with_layout(given.tensors[i]);
    std::vector<pb::RankProgram> programs;
    for (pb::StagePlan::Part& part : *plan.mutable_parts()) {
      parts_.push_back({nullptr, empty_kv_cache_of(part), part.sends_whole_storages()});
      programs.push_back(std::move(*part.mutable_program()));
    }
    const Gpu* gpu = context_.gpu;
    const c10::Device device = gpu != nullptr ? gpu->device() : c10::kCPU;
    const PassOptions options{.fast = true, .device = device};
    run_passes(PassPhase::kOptimize, programs, options, &state_);
    for (auto& [name, weight] : state_) weight = moved_to(device, weight);
    for (size_t i = 0; i < parts_.size(); ++i) {
      parts_[i].executor = make_executor(std::move(programs[i]), state_, options,
                                         gpu != nullptr ? gpu->graphs() : nullptr);
    }
    // The buffers that loading has freed have sizes that no request will need.
    context_.pool.trim();
    context_.pool.trim();
  }

  void receive(int64_t task, int64_t /*peer*/, int scope, const TensorBundle& bundle) override {
    Iteration iteration = to_iteration(bundle);
    task == kServingTail ? finish_iteration(scopes_[scope], std::move(iteration))
                         : static_cast<void>(scopes_[scope].iteration = std::move(iteration));
  }

  bool has_ops(int64_t task, int /*scope*/) const override {
    return is_stage(task) || task == kServingCond;
  }

  void run(int64_t /*task*/, int scope) override {
    ScopeState& slot = scopes_.at(scope);
    pb::BatchHeader& header = slot.iteration.header;
    if (header.ends_sequence()) slot.kv_cache.clear();
    if (!header.ends_sequence() && !header.has_failure()) {
      if (const auto failure = context_.group.run(ring_id_, [&] { compute(slot); }))
        fail(slot.iteration, *failure);
    }
    if (is_last_) finalize_outputs(slot.iteration);
    if (is_last_ && context_.scheduler) finish_iteration(slot, slot.iteration);
    if (++iterations_ % kIterationsBetweenTrims == 0) context_.pool.trim();
  }

  bool condition(int64_t /*task*/, int scope) override {
    ScopeState& slot = scopes_[scope];
    std::optional<Iteration> next =
        context_.scheduler->next_iteration(scope, std::exchange(slot.finished, {}));
    if (!next) return false;
    slot.iteration = std::move(*next);
    slot.iteration.header.set_number(++numbers_);
    return true;
  }

  BundlePtr pack(int64_t task, int64_t /*peer*/, int scope) const override {
    const Iteration& iteration = scopes_.at(scope).iteration;
    BundlePtr bundle = to_bundle(iteration);
    bundle->whole_storages =
        is_stage(task) && parts_.at(iteration.header.part()).sends_whole_storages;
    // Rank 0's own stage gets the same tensors, and may write to them.
    bundle->may_change = task == kServingCond;
    return bundle;
  }

  void release(int64_t task, int scope) override {
    if (is_stage(task)) scopes_.at(scope).iteration.tensors.clear();
    if (task == kServingCond) context_.scheduler->release_scope(scope);
  }

 private:
  struct Part {
    std::unique_ptr<Executor> executor;
    std::vector<at::Tensor> empty_kv_cache;
    bool sends_whole_storages;
  };

  struct ScopeState {
    /// The stage's input, and after the stage has run, its output.
    Iteration iteration;
    std::vector<at::Tensor> kv_cache;
    /// On rank 0, the iteration as it has come finished from the last stage.
    std::optional<Iteration> finished;
  };

  void compute(ScopeState& slot) {
    const pb::BatchHeader& header = slot.iteration.header;
    const Part& part = parts_.at(header.part());
    std::vector<at::Tensor>& tensors = slot.iteration.tensors;
    // Later stages receive their activations on the GPU already.
    if (context_.gpu != nullptr && context_.group.is_of_first_stage(context_.rank))
      tensors = context_.gpu->upload(tensors);
    std::vector<at::Tensor> kv_cache = std::exchange(slot.kv_cache, {});
    // The prefill starts from an empty KV cache, and each decode step extends the last one.
    std::ranges::copy(header.index() == 0 ? part.empty_kv_cache : kv_cache,
                      std::back_inserter(tensors));
    tensors = part.executor->run_once(tensors, RandomStream(0, header.number(), 0), context_.stop);
    slot.kv_cache.assign(tensors.end() - std::ssize(part.empty_kv_cache), tensors.end());
    tensors.resize(tensors.size() - slot.kv_cache.size());
  }

  void fail(Iteration& iteration, pb::Failure failure) const {
    if (failure.kind() == pb::Failure::OP)
      failure.set_message(cat("rank ", context_.rank, ": ", failure.message()));
    // A guard has found that the inputs are not of the kind that was exported.
    if (failure.kind() == pb::Failure::CAPTURE) failure.set_kind(pb::Failure::CONFIG);
    failure.set_rank(context_.rank);
    *iteration.header.mutable_failure() = std::move(failure);
    iteration.tensors.clear();
  }

  /// Reduces the last stage's outputs to what rank 0 needs, and samples the token of a sequence.
  void finalize_outputs(Iteration& iteration) const {
    if (!answers_) iteration.tensors.clear();
    if (iteration.tensors.empty()) return;
    try {
      const bool samples = iteration.header.has_sampling();
      if (samples) iteration.tensors = {iteration.tensors.at(iteration.header.logits())};
      if (context_.gpu != nullptr)
        iteration.tensors = context_.gpu->to_host(iteration.tensors, context_.stop);
      if (!samples) return;
      iteration.tensors = {at::scalar_tensor(
          choose_token(iteration.tensors[0], iteration.header.sampling(), iteration.header.index()),
          at::kLong)};
    } catch (const std::exception& error) {
      fail(iteration, to_failure(error));
    }
  }

  /// One rank of the last stage has the tensors, and any of them may have failed.
  static void finish_iteration(ScopeState& slot, Iteration iteration) {
    const bool has_result = iteration.header.has_failure() || !iteration.tensors.empty();
    if (!slot.finished || (has_result && !slot.finished->header.has_failure()))
      slot.finished = std::move(iteration);
  }

  StageContext context_;
  int ring_id_;
  bool answers_;
  bool is_last_;
  State state_;
  std::vector<Part> parts_;
  std::unordered_map<int, ScopeState> scopes_;
  uint64_t iterations_ = 0;
  uint64_t numbers_ = 0;
};

}  // namespace

std::unique_ptr<Scopes> make_stage(const pb::StagePlan& plan, const TensorBundle& given,
                                   StageContext context) {
  return std::make_unique<Stage>(plan, given, std::move(context));
}

}  // namespace tugline
