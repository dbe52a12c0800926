#include "runtime/rank/rank_state.h"

#include <ATen/ops/linalg_vector_norm.h>
#include <malloc.h>

#include <map>
#include <span>

#include "runtime/base/error.h"
#include "runtime/collective/collective_thread.h"
#include "runtime/collective/job_groups.h"
#include "runtime/collective/voting_group.h"
#include "runtime/compiler/passes/pipeline.h"
#include "runtime/exec/executor.h"
#include "runtime/exec/kernel_settings.h"
#include "runtime/exec/optimizer_ops.h"
#include "runtime/kernels/collectives.h"
#include "runtime/kernels/replica_ops.h"
#include "runtime/rank/gpu_rank.h"
#include "runtime/schedule/launch_order.h"
#include "runtime/serving/scheduler.h"
#include "runtime/serving/stage.h"
#include "runtime/serving/stage_group.h"
#include "runtime/tensor/buffer_pool.h"
#include "runtime/tensor/copies.h"
#include "runtime/tensor/finite.h"
#include "runtime/tensor/selected_rows.h"
#include "runtime/tensor/stored.h"

namespace tugline {
namespace {

// Long enough to keep the buffers of a batch shape that comes back now and then.
constexpr uint64_t kRunsBetweenTrims = 8;

/// Returns the 2-norm in at least single precision, or an undefined tensor for an unset gradient.
at::Tensor norm_of(const at::Tensor& gradient) {
  if (!gradient.defined() || gradient.numel() == 0) return {};
  return at::linalg_vector_norm(gradient.is_sparse() ? gradient.coalesce()._values() : gradient, 2,
                                std::nullopt, false,
                                c10::promoteTypes(gradient.scalar_type(), at::kFloat));
}

/// Returns the order of a rank's firings in a mesh's graph, and nothing for any other graph.
std::vector<BucketQueue::Firing> order_for_collectives(const pb::TaskGraph& graph, int rank) {
  const auto reducing = std::ranges::find_if(
      graph.tasks(), [&](const pb::Task& task) { return task.reduces() && task.rank() == rank; });
  if (reducing == graph.tasks().end()) return {};
  std::vector<BucketQueue::Firing> order;
  for (const Launch& firing : firing_order(graph, rank))
    order.push_back({firing.task, firing.runs_ops, firing.task == reducing->id()});
  return order;
}

struct OpenScope {
  Executor* executor = nullptr;
  Frame values;
  RandomStream random;
};

class RunScopes final : public Scopes {
 public:
  RunScopes(std::vector<OpenScope>& scopes, BucketQueue* const& buckets,
            VotingGroup* const& tensor_group, const std::atomic<bool>& stop)
      : scopes_(scopes), buckets_(buckets), tensor_group_(tensor_group), stop_(stop) {}

  void receive(int64_t task, int64_t peer, int scope, const TensorBundle& bundle) override {
    OpenScope& open = scopes_.at(scope);
    open.executor->receive(task, peer, bundle, open.values);
  }

  bool has_ops(int64_t task, int scope) const override {
    return scopes_.at(scope).executor->has_ops(task);
  }

  void run(int64_t task, int scope) override {
    OpenScope& open = scopes_.at(scope);
    const ReplicaScope on_replica_axis(buckets_);
    const CollectiveScope on_tensor_axis(tensor_group_);
    open.executor->run(task, open.values, open.random, stop_, stops_at_nan);
  }

  bool condition(int64_t task, int scope) override {
    OpenScope& open = scopes_.at(scope);
    return open.executor->condition(task, open.values);
  }

  BundlePtr pack(int64_t task, int64_t peer, int scope) const override {
    OpenScope& open = scopes_.at(scope);
    return open.executor->pack(task, peer, open.values);
  }

  void release(int64_t task, int scope) override {
    OpenScope& open = scopes_.at(scope);
    open.executor->release(task, open.values);
  }

  bool stops_at_nan = false;

 private:
  std::vector<OpenScope>& scopes_;
  BucketQueue* const& buckets_;
  VotingGroup* const& tensor_group_;
  const std::atomic<bool>& stop_;
};

}  // namespace

struct RankState::Contents {
  explicit Contents(const std::atomic<bool>& stop)
      : run_scopes(scopes, buckets, tensor_group, stop) {}

  c10::Device device() const { return on_gpu ? on_gpu->gpu().device() : c10::kCPU; }

  /// Waits for the GPU, if there is one.
  BundlePtr on_host(std::vector<at::Tensor> tensors) const {
    if (on_gpu) on_gpu->synchronize();
    if (on_gpu && tensor_group != nullptr) tensor_group->wait();
    for (at::Tensor& tensor : tensors) tensor = moved_to(c10::kCPU, tensor);
    return make_bundle(std::move(tensors));
  }

  /// Uploads all feeds in one copy, except those that are already on a GPU.
  void upload(std::vector<at::Tensor>& feeds) const {
    std::vector<at::Tensor> wanted;
    for (const OpenScope& scope : scopes) {
      for (const bool is_wanted : scope.executor->feeds_for_gpu()) {
        const at::Tensor& feed = feeds.at(wanted.size());
        const bool is_there = feed.defined() && !feed.is_cpu();
        // After a failure, the caller may free it before our kernels are done.
        if (is_there && feed.device() == device() && feed.numel() > 0)
          feed.record_stream(on_gpu->gpu().compute_stream());
        wanted.push_back(is_wanted && !is_there ? feed : at::Tensor());
      }
    }
    wanted = on_gpu->gpu().upload(wanted);
    for (size_t i = 0; i < wanted.size(); ++i) {
      if (wanted[i].defined()) feeds[i] = std::move(wanted[i]);
    }
  }

  /// The first update allocates optimiser state. CUDA graphs get only what is left after it.
  void pause_graphs_for_the_first_update() {
    is_updating = !scopes.empty() && scopes.back().executor->updates();
    if (GraphCache* graphs = on_gpu->gpu().graphs()) graphs->pause(is_updating);
  }

  /// State that is dropped may be about to take memory elsewhere in this process.
  void return_memory() {
    // A trim frees only what has been idle since the one before.
    pool.trim();
    pool.trim();
    malloc_trim(0);
  }

  void roll_back() {
    for (auto& [written, before] : saved) *written = std::move(before);
  }

  /// A buffer that was rolled back, or that came back from another rank, is in other memory.
  void rejoin_shared_state() {
    for (auto& [entry, callers] : shared) {
      if (entry->is_same(callers)) continue;
      *entry = callers.copy_(*entry);
    }
  }

  // Declared first so that it dies last, after the tensors that return to it.
  BufferPool pool;
  std::optional<GpuRank> on_gpu;
  State state;
  /// By entry of the state, the caller's own tensor.
  std::map<at::Tensor*, at::Tensor> shared;
  std::map<int, std::unique_ptr<Executor>> programs;
  std::vector<OpenScope> scopes;
  std::map<at::Tensor*, at::Tensor> saved;
  uint64_t runs = 0;
  bool is_dry = false;
  bool is_updating = false;
  bool has_updated = false;
  int rank = 0;
  /// It is empty if the rank has no collectives.
  std::vector<BucketQueue::Firing> order;
  size_t fired = 0;
  // Only replicas on the CPU have these two. Their thread ends before the state is destroyed.
  std::unique_ptr<Communicator> replicas;
  std::optional<BucketQueue> cpu_buckets;
  BucketQueue* buckets = nullptr;
  /// It is null without tensor parallelism, and in a served model, which has its `StageGroup`.
  VotingGroup* tensor_group = nullptr;
  RunScopes run_scopes;
  std::unique_ptr<Scopes> stage;
};

RankState::RankState(const std::atomic<bool>& stop)
    : contents_(std::make_unique<Contents>(stop)), stop_(stop) {}

RankState::~RankState() = default;

void RankState::connect(CollectiveTransport& transport, const Links& links,
                        CommunicatorRegistry& rings, StageGroup& group) {
  const pb::Connect& plan = transport.plan;
  const std::optional<int> gpu = gpu_in(plan);
  JobGroups groups(transport, links, gpu, stop_);
  if (gpu) {
    sequencer_ = &contents_->on_gpu.emplace(*gpu, plan, links, groups, rings, stop_).sequencer();
    contents_->buckets = contents_->on_gpu->buckets();
  } else if (plan.replicas() > 1) {
    Communicator& replicas = *(contents_->replicas = groups.replicas());
    auto thread = std::make_unique<CollectiveThread>(replicas, stop_, loss_detection_timeout(plan),
                                                     replica_failure(plan));
    contents_->buckets = &contents_->cpu_buckets.emplace(replicas, std::move(thread), c10::kCPU);
  }
  if (plan.group_size() > 1) {
    std::unique_ptr<Communicator> on_host;
    group.join(plan, groups.stage(on_host));
    VotingGroup::Launcher launch;
    if (on_host) launch = std::bind_front(&GpuRank::between_transfers, &*contents_->on_gpu);
    auto voting = std::make_unique<VotingGroup>(*group.communicator(), std::move(on_host),
                                                std::move(launch), plan, stop_);
    contents_->tensor_group = voting.get();
    rings.add(JobGroups::kStage, std::move(voting));
  }
  contents_->rank = plan.rank();
}

void RankState::install(const pb::Install& install) {
  std::optional<GpuRank>& on_gpu = contents_->on_gpu;
  for (const int id : install.dropped_programs()) contents_->programs.erase(id);
  for (const auto& [id, sent] : install.programs()) {
    const PassOptions options{
        .fast = sent.fast(), .device = contents_->device(), .spans_tasks = true};
    contents_->programs[id] =
        make_executor(sent, contents_->state, options, on_gpu ? on_gpu->gpu().graphs() : nullptr);
    if (sent.has_reduction()) contents_->buckets->plan(sent, contents_->state);
  }
  if (!install.has_graph()) return;
  if (on_gpu) sequencer_->install(install.graph());
  contents_->order = order_for_collectives(install.graph(), contents_->rank);
  if (contents_->buckets != nullptr) contents_->buckets->set_order(contents_->order);
}

void RankState::store(const pb::StateNames& names, const TensorBundle& bundle) {
  for (int i = 0; i < names.names_size(); ++i) {
    at::Tensor& entry = contents_->state[names.names(i)];
    const at::Tensor& given = bundle.tensors.at(i);
    const c10::Device home = home_of(names.names(i), contents_->device());
    // What was shared is the caller's again, and must not be overwritten.
    if (contents_->shared.erase(&entry) > 0) entry = entry.new_empty({0});
    if (given.defined() && names.shared() && given.device() == home) {
      contents_->shared[&entry] = entry = given.variable_data();
    } else if (given.defined()) {
      assign_copy(entry, given, home);
    } else if (entry.defined()) {
      entry = entry.is_sparse() ? no_rows(entry.options()) : entry.new_empty({0});
    }
  }
  if (std::ranges::none_of(bundle.tensors, &at::Tensor::defined)) contents_->return_memory();
  // The caller may change what it has on a GPU as soon as this returns.
  if (contents_->on_gpu) contents_->on_gpu->synchronize();
}

void RankState::load(const pb::Load& load) {
  for (const pb::StoredTensor& stored : load.tensors()) {
    if (stop_) throw Error(pb::Failure::CANCELLED, "cancelled");
    at::Tensor& entry = contents_->state[stored.name()];
    if (contents_->shared.erase(&entry) > 0) entry = entry.new_empty({0});
    const at::Tensor value = read_stored(stored);
    contents_->on_gpu ? assign_copy(entry, value, contents_->device()) : void(entry = value);
  }
  if (contents_->on_gpu) contents_->on_gpu->synchronize();
}

void RankState::adopt(const pb::StateNames& names, const TensorBundle& bundle) {
  if (contents_->on_gpu) return store(names, bundle);
  for (int i = 0; i < names.names_size(); ++i)
    contents_->state[names.names(i)] = bundle.tensors.at(i);
}

BundlePtr RankState::fetch(const pb::StateNames& names) const {
  auto find = [&](const std::string& name) {
    const auto entry = contents_->state.find(name);
    return entry != contents_->state.end() ? entry->second : at::Tensor();
  };
  std::vector<at::Tensor> tensors;
  for (const std::string& name : names.names()) {
    tensors.push_back(name.ends_with(kNormSuffix)
                          ? norm_of(find(name.substr(0, name.size() - kNormSuffix.size())))
                          : find(name));
  }
  if (!names.shared()) return contents_->on_host(std::move(tensors));
  if (contents_->on_gpu) contents_->on_gpu->synchronize();
  return make_bundle(std::move(tensors));
}

void RankState::begin(uint64_t attempt, const pb::Run& run, const TensorBundle& feeds) {
  Contents& contents = *contents_;
  if (sequencer_ != nullptr) sequencer_->begin(attempt);
  apply_kernel_settings(run.settings());
  contents.is_dry = run.is_dry();
  contents.run_scopes.stops_at_nan = run.stops_at_nan();
  contents.scopes.resize(run.programs_size());
  for (int i = 0; i < run.programs_size(); ++i)
    contents.scopes[i].executor = contents.programs.at(run.programs(i)).get();
  std::vector<at::Tensor> given = feeds.tensors;
  if (contents.on_gpu) contents.upload(given);
  std::span<const at::Tensor> remaining_feeds = given;
  const Executor* previous = nullptr;
  for (int i = 0; i < run.programs_size(); ++i) {
    OpenScope& scope = contents.scopes[i];
    scope.random = RandomStream(run.seed(), run.step(),
                                run.micro_batches().empty() ? i : run.micro_batches(i));
    scope.executor->open(scope.values, remaining_feeds);
    if (std::exchange(previous, scope.executor) == scope.executor) continue;
    for (at::Tensor* written : scope.executor->written_state()) {
      if (!contents.saved.contains(written)) contents.saved[written] = copy_with_layout(*written);
    }
  }
  if (contents.on_gpu && !contents.has_updated) contents.pause_graphs_for_the_first_update();
  contents.fired = 0;
  if (contents.tensor_group != nullptr) contents.tensor_group->begin(attempt);
  if (contents.buckets != nullptr) contents.buckets->begin(attempt);
  attempt_ = attempt;
  if (scheduler) scheduler->start();
}

bool RankState::may_fire(int64_t task) const {
  if (sequencer_ != nullptr) return sequencer_->may_fire(task);
  const auto& [order, fired] = std::tie(contents_->order, contents_->fired);
  return order.empty() || (fired < order.size() && order[fired].task == task);
}

bool RankState::has_collectives(int64_t task) const {
  return contents_->buckets != nullptr && contents_->buckets->has_buckets(task);
}

void RankState::begin_firing(int64_t task, int scope) {
  if (sequencer_ != nullptr) sequencer_->fire(task, scope);
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  if (contents_->buckets != nullptr) contents_->buckets->begin_firing();
}

std::optional<int64_t> RankState::end_firing(Tracer& tracer) {
  if (contents_->buckets != nullptr) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    for (pb::TraceEvent& span : contents_->buckets->end_firing()) {
      if (tracer.is_on() && sequencer_ == nullptr) tracer.add(std::move(span));
    }
  }
  if (++contents_->fired >= contents_->order.size() || sequencer_ != nullptr) return std::nullopt;
  return contents_->order[contents_->fired].task;
}

bool RankState::is_past_reduction() const {
  const auto& order = contents_->order;
  const auto reducing = std::ranges::find_if(order, &BucketQueue::Firing::reduces);
  return reducing != order.end() && std::cmp_greater(contents_->fired, reducing - order.begin());
}

void RankState::check_finite(int64_t task, bool has_run) {
  if (!has_run) contents_->run_scopes.run(task, minibatch_scope());
  std::vector<at::Tensor> tensors;
  std::vector<const pb::Variable*> variables;
  for (OpenScope& scope : contents_->scopes)
    scope.executor->list_checked(task, scope.values, tensors, variables);
  const std::optional<size_t> first = first_not_finite(tensors);
  if (!first) return;
  const std::string& name = variables[*first]->name();
  const bool is_gradient = variables[*first]->kind() == pb::Variable::GRADIENT;
  throw Error(pb::Failure::NOT_FINITE,
              is_gradient ? cat("the gradient of ", name.substr(0, name.rfind('@'))) : "the loss",
              " is not finite");
}

void RankState::halt() {
  const uint64_t failed = std::exchange(attempt_, 0);
  if (failed != 0 && contents_->tensor_group != nullptr) contents_->tensor_group->leave(failed);
}

bool RankState::was_left_by_a_peer() const {
  return contents_->tensor_group != nullptr && contents_->tensor_group->was_left_in(attempt_);
}

BundlePtr RankState::finish() {
  attempt_ = 0;
  if (contents_->is_dry) contents_->roll_back();
  contents_->saved.clear();
  contents_->rejoin_shared_state();
  if (std::exchange(contents_->is_updating, false)) {
    contents_->has_updated = true;
    if (GraphCache* graphs = contents_->on_gpu->gpu().graphs()) graphs->pause(false);
  }
  std::vector<at::Tensor> fetched;
  for (OpenScope& scope : contents_->scopes) {
    scope.executor->fetch(scope.values, fetched);
    scope.values.clear();
  }
  if (++contents_->runs % kRunsBetweenTrims == 0) contents_->pool.trim();
  const BundlePtr answer = contents_->on_host(std::move(fetched));
  return answer->tensors.empty() ? nullptr : answer;
}

void RankState::abort(const pb::Abort& failed) {
  halt();
  if (contents_->tensor_group != nullptr && failed.of_run())
    contents_->tensor_group->leave(failed.attempt());
  if (contents_->buckets != nullptr && failed.of_run()) {
    contents_->buckets->abandon(failed.attempt());
    // A GPU's sequencer skips them one by one, between its transfers.
    if (sequencer_ == nullptr) contents_->buckets->skip_all();
  }
  if (sequencer_ != nullptr && failed.of_run()) sequencer_->abandon(failed.attempt());
  contents_->scopes.clear();
  contents_->roll_back();
  contents_->saved.clear();
  contents_->rejoin_shared_state();
}

int RankState::minibatch_scope() const { return static_cast<int>(contents_->scopes.size()) - 1; }

Scopes& RankState::scopes() { return contents_->stage ? *contents_->stage : contents_->run_scopes; }

void RankState::load_stage(const pb::StagePlan& plan, const TensorBundle& given, int rank,
                           StageGroup& group) {
  const Gpu* gpu = contents_->on_gpu ? &contents_->on_gpu->gpu() : nullptr;
  // An earlier stage is freed first, so that two sets of weights are never held.
  contents_->stage.reset();
  contents_->tensor_group = nullptr;
  contents_->stage = make_stage(plan, given, {rank, group, contents_->pool, stop_, scheduler, gpu});
}

}  // namespace tugline
