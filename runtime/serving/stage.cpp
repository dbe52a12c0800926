#include "runtime/serving/stage.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/scalar_tensor.h>

#include "runtime/compiler/passes/pipeline.h"
#include "runtime/device/gpu.h"
#include "runtime/exec/executor.h"
#include "runtime/rpc/post.h"
#include "runtime/serving/export_weights.h"
#include "runtime/serving/graph.h"
#include "runtime/serving/sampling.h"
#include "runtime/serving/scheduler.h"
#include "runtime/tensor/buffer_pool.h"
#include "runtime/tensor/copies.h"
#include "runtime/tensor/dtype.h"

namespace tugline {
namespace {

// Long enough to keep the buffers of a size that comes back now and then.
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
      "a waybill does not parse");
  return iteration;
}

std::vector<at::Tensor> empty_cache_of(const pb::StagePlan::Part& part) {
  const pb::RankProgram& program = part.program();
  std::vector<at::Tensor> cache;
  int feed = program.feeds_size() - part.growing_dims_size();
  for (const int dim : part.growing_dims()) {
    const pb::Variable& variable = program.variables(program.feeds(feed++));
    std::vector<int64_t> sizes(variable.sizes().begin(), variable.sizes().end());
    sizes.at(dim) = 0;
    cache.push_back(at::empty(sizes, parse_dtype(variable.dtype())));
  }
  return cache;
}

class Stage final : public Scopes {
 public:
  Stage(pb::StagePlan plan, const TensorBundle& given, StageSetting setting)
      : setting_(std::move(setting)),
        ring_id_(plan.ring_id()),
        answers_(plan.answers()),
        is_last_(plan.is_last()) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    if (!plan.folder().empty()) read_weights(plan, state_);
    for (int i = 0; i < std::ssize(given.tensors); ++i)
      state_[plan.weights(i).name()] = copy_with_layout(given.tensors[i]);
    std::vector<pb::RankProgram> programs;
    for (pb::StagePlan::Part& part : *plan.mutable_parts()) {
      parts_.push_back({nullptr, empty_cache_of(part), part.sends_whole_storages()});
      programs.push_back(std::move(*part.mutable_program()));
    }
    const Gpu* gpu = setting_.gpu;
    const c10::Device device = gpu != nullptr ? gpu->device() : c10::kCPU;
    const PassOptions options{.fast = true, .device = device};
    run_passes(PassPhase::kOptimize, programs, options, &state_);
    for (auto& [name, weight] : state_) weight = moved_to(device, weight);
    for (size_t i = 0; i < parts_.size(); ++i) {
      parts_[i].executor = make_executor(std::move(programs[i]), state_, options,
                                         gpu != nullptr ? gpu->graphs() : nullptr);
    }
    // What was freed on the way has sizes that no call will ask for.
    setting_.pool.trim();
    setting_.pool.trim();
  }

  void receive(int64_t task, int64_t /*peer*/, int scope, const TensorBundle& bundle) override {
    Iteration iteration = to_iteration(bundle);
    task == kServingTail ? finish_iteration(visits_[scope], std::move(iteration))
                         : static_cast<void>(visits_[scope].iteration = std::move(iteration));
  }

  bool has_ops(int64_t task, int /*scope*/) const override {
    return is_stage(task) || task == kServingCond;
  }

  void run(int64_t /*task*/, int scope) override {
    Visit& visit = visits_.at(scope);
    pb::BatchHeader& header = visit.iteration.header;
    if (header.is_farewell()) visit.cache.clear();
    if (!header.is_farewell() && !header.has_failure()) {
      if (const auto failure = setting_.group.run(ring_id_, [&] { compute(visit); }))
        fail(visit.iteration, *failure);
    }
    if (is_last_) conclude(visit.iteration);
    if (is_last_ && setting_.scheduler) finish_iteration(visit, visit.iteration);
    if (++iterations_ % kIterationsBetweenTrims == 0) setting_.pool.trim();
  }

  bool condition(int64_t /*task*/, int scope) override {
    Visit& visit = visits_[scope];
    std::optional<Iteration> next =
        setting_.scheduler->next_iteration(scope, std::exchange(visit.back, {}));
    if (!next) return false;
    visit.iteration = std::move(*next);
    visit.iteration.header.set_number(++numbers_);
    return true;
  }

  BundlePtr pack(int64_t task, int64_t /*peer*/, int scope) const override {
    const Iteration& iteration = visits_.at(scope).iteration;
    BundlePtr bundle = to_bundle(iteration);
    bundle->whole_storages =
        is_stage(task) && parts_.at(iteration.header.part()).sends_whole_storages;
    // Rank 0's own stage gets the same tensors, and may write to them.
    bundle->may_change = task == kServingCond;
    return bundle;
  }

  void release(int64_t task, int scope) override {
    if (is_stage(task)) visits_.at(scope).iteration.tensors.clear();
    if (task == kServingCond) setting_.scheduler->vacate(scope);
  }

 private:
  struct Part {
    std::unique_ptr<Executor> executor;
    std::vector<at::Tensor> empty_cache;
    bool sends_whole_storages;
  };

  struct Visit {
    /// As it comes to this stage, and then as it leaves.
    Iteration iteration;
    std::vector<at::Tensor> cache;
    /// On rank 0: what the ranks of the last stage have made of it.
    std::optional<Iteration> back;
  };

  void compute(Visit& visit) {
    const pb::BatchHeader& header = visit.iteration.header;
    const Part& part = parts_.at(header.part());
    std::vector<at::Tensor>& tensors = visit.iteration.tensors;
    // Later stages get on the host only what belongs there.
    if (setting_.gpu != nullptr && setting_.group.is_of_first_stage(setting_.rank))
      tensors = setting_.gpu->upload(tensors);
    std::vector<at::Tensor> cache = std::exchange(visit.cache, {});
    std::ranges::copy(header.index() == 0 ? part.empty_cache : cache, std::back_inserter(tensors));
    tensors = part.executor->run_once(tensors, RandomStream(0, header.number(), 0), setting_.stop);
    visit.cache.assign(tensors.end() - std::ssize(part.empty_cache), tensors.end());
    tensors.resize(tensors.size() - visit.cache.size());
  }

  void fail(Iteration& iteration, pb::Failure failure) const {
    if (failure.kind() == pb::Failure::OP)
      failure.set_message(cat("rank ", setting_.rank, ": ", failure.message()));
    // A guard has found that the inputs are not of the kind that was exported.
    if (failure.kind() == pb::Failure::CAPTURE) failure.set_kind(pb::Failure::CONFIG);
    failure.set_rank(setting_.rank);
    *iteration.header.mutable_failure() = std::move(failure);
    iteration.tensors.clear();
  }

  /// Leaves only what rank 0 needs.
  void conclude(Iteration& iteration) const {
    if (!answers_) iteration.tensors.clear();
    if (iteration.tensors.empty()) return;
    try {
      const bool samples = iteration.header.has_sampling();
      if (samples) iteration.tensors = {iteration.tensors.at(iteration.header.logits())};
      if (setting_.gpu != nullptr)
        iteration.tensors = setting_.gpu->to_host(iteration.tensors, setting_.stop);
      if (!samples) return;
      iteration.tensors = {at::scalar_tensor(
          choose_token(iteration.tensors[0], iteration.header.sampling(), iteration.header.index()),
          at::kLong)};
    } catch (const std::exception& error) {
      fail(iteration, to_failure(error));
    }
  }

  /// One of the ranks has the tensors, and any may have failed.
  static void finish_iteration(Visit& visit, Iteration iteration) {
    const bool is_news = iteration.header.has_failure() || !iteration.tensors.empty();
    if (!visit.back || (is_news && !visit.back->header.has_failure()))
      visit.back = std::move(iteration);
  }

  StageSetting setting_;
  int ring_id_;
  bool answers_;
  bool is_last_;
  State state_;
  std::vector<Part> parts_;
  std::unordered_map<int, Visit> visits_;
  uint64_t iterations_ = 0;
  uint64_t numbers_ = 0;
};

}  // namespace

std::unique_ptr<Scopes> make_stage(const std::string& plan, const TensorBundle& given,
                                   StageSetting setting) {
  return std::make_unique<Stage>(Letter{plan}.as<pb::StagePlan>(), given, std::move(setting));
}

}  // namespace tugline
