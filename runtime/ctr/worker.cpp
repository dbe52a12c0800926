#include "runtime/ctr/worker.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/zeros.h>

#include <map>
#include <optional>

#include "runtime/collective/any_device.h"
#include "runtime/collective/channel_group.h"
#include "runtime/collective/group_ranks.h"
#include "runtime/collective/nccl.h"
#include "runtime/collective/nccl_sockets.h"
#include "runtime/collective/store_rendezvous.h"
#include "runtime/collective/thread_group.h"
#include "runtime/compiler/passes/pipeline.h"
#include "runtime/ctr/dense_state.h"
#include "runtime/ctr/dense_sync.h"
#include "runtime/ctr/gpu_cache.h"
#include "runtime/ctr/sparse_operators.h"
#include "runtime/exec/kernel_settings.h"
#include "runtime/sparse/rows.h"
#include "runtime/tensor/buffer_pool.h"

namespace tugline {
namespace {

std::unique_ptr<Executor> compile_model(pb::Program program, State& state,
                                        const ExecutionTarget& target) {
  const PassOptions options{.fast = true, .device = target.device};
  run_passes(PassPhase::kOptimize, program, options);
  return make_executor(as_one_body(program), state, options, target.graphs);
}

/// Pads a short batch by repeating its first `rows` rows.
void pad_batch(const at::Tensor& batch, int64_t rows) {
  for (; rows < batch.size(0); rows *= 2) {
    const int64_t count = std::min(rows, batch.size(0) - rows);
    batch.narrow(0, rows, count).copy_(batch.narrow(0, 0, count));
  }
}

class DeviceWorker final : public CtrWorker {
 public:
  DeviceWorker(RpcRouter& rpc, CollectiveTransport transport, std::stop_token interrupt)
      : rpc_(rpc), transport_(std::move(transport)), interrupt_(std::move(interrupt)) {}

  pb::WorkerInfo open(const pb::OpenWorker& request) override {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    TUGLINE_CHECK(group_ == nullptr, "a job has only one trainer");
    setup_ = request;
    set_kernel_threads(std::max(options().threads(), 1));
    if (options().has_first_gpu()) {
      const int first = options().first_gpu();
      gpu_.emplace((first + options().worker_places(setup_.index())) % require_gpu(first).count());
      target_ = {gpu_->device(), gpu_->graphs()};
    }
    group_ = open_group();
    on_interrupt_.emplace(interrupt_, [this] { group_->interrupt(); });
    // An NCCL group connects in the background.
    group_->wait();
    if (gpu_) gpu_->wait(rpc_.is_closed());
    make_inputs();
    predict_ = compile_model(setup_.model().predict(), state_, target_);
    if (setup_.model().has_train()) {
      train_ = compile_model(setup_.model().train(), state_, target_);
      dense_.emplace(setup_, state_, target_, *group_, rpc_);
    }
    pb::WorkerInfo info;
    if (gpu_) describe_gpu(*info.mutable_gpu());
    return info;
  }

  pb::Done store(const pb::StoreState& request, const BundlePtr& tensors) override {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return store_state(state_, request, tensors, target_.device);
  }

  Reply<pb::StateTensors> fetch(const pb::FetchState& request) override {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return fetch_state(state_, request);
  }

  Reply<pb::PassOutputs> run_pass(const pb::RunPass& request, const BundlePtr& pass) override {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    TUGLINE_CHECK(request.trains() ? dense_.has_value() : predict_ != nullptr,
                  "a worker has no program for its pass");
    try {
      return {.tensors = make_bundle(gpu_ ? run_on_gpu(request)
                                          : run_on_host(request, view_of_pass(required(pass))))};
    } catch (...) {
      // The other workers would wait forever in their next collective.
      if (group_->size() > 1) interrupt_group();
      throw;
    }
  }

  void add_prefetched(std::shared_ptr<PrefetchedPass> pass) override {
    prefetched_.emplace(pass->number, pass);
  }

 private:
  const pb::TrainerOptions& options() const { return setup_.options(); }
  at::TensorOptions floats() const { return at::dtype(at::kFloat).device(target_.device); }

  void interrupt_group() {
    group_->interrupt();
    // NCCL does not tell the peers that a rank has aborted.
    for (int worker = 0; gpu_ && worker < group_->size(); ++worker) {
      if (worker == setup_.index()) continue;
      rpc_.call(actor_address(pb::ActorAddress::WORKER, options().worker_ranks(worker), worker),
                pb::Interrupt());
    }
  }

  void describe_gpu(pb::GpuInfo& info) const {
    info.set_index(gpu_->device().index());
    info.set_identity(gpu_->library().identity(info.index()));
    info.set_free_bytes(call_sparse("free_bytes", {gpu_->device()}).toInt());
    info.set_compute_stream(gpu_->compute_stream().id());
  }

  /// The inputs are allocated once, because a CUDA graph runs on fixed addresses.
  void make_inputs() {
    const int64_t batch = options().batch_size();
    const int width = row_shape(setup_.table().options()).visible;
    for (const char* name : {"@pooled", "@pooled@GRAD"})
      state_[name] = at::zeros({batch, options().slots(), width}, floats());
    state_["@dense"] = at::zeros({batch, options().dense_width()}, floats());
    for (const char* name : {"@labels", "@weights"}) state_[name] = at::zeros({batch}, floats());
  }

  /// Returns null unless the workers have a GPU each and `tls` allows NCCL.
  std::unique_ptr<Communicator> open_nccl_group() {
    const pb::Connect& plan = transport_.plan;
    const int index = static_cast<uint8_t>(gpu_->device().index());
    StoreRendezvous rendezvous(rpc_, setup_.group());
    if (nccl_would_bypass_tls(plan, worker_ranks(plan)) ||
        !prepare_nccl(rendezvous, transport_, plan.workers(), index)) {
      return nullptr;
    }
    return connect_nccl(rendezvous, 0, plan.rank(), plan.workers(), index);
  }

  std::unique_ptr<Communicator> open_group() {
    const std::vector<int> ranks(options().worker_ranks().begin(), options().worker_ranks().end());
    std::unique_ptr<Communicator> on_host;
    if (std::ranges::count(ranks, ranks[0]) == std::ssize(ranks)) {
      on_host = join_thread_group(setup_.group(), setup_.index(), options().worker_ranks_size());
    } else {
      if (auto nccl = gpu_ ? open_nccl_group() : nullptr) return nccl;
      // Table shards and the reading of data need the cores while a worker waits.
      on_host = make_channel_group(transport_, ranks, /*spins=*/false);
    }
    return gpu_ ? for_any_device(std::move(on_host), c10::kCPU) : std::move(on_host);
  }

  std::vector<at::Tensor> run_on_host(const pb::RunPass& pass, const WorkerPassView& part) {
    const TableClient table(rpc_, setup_.table());
    HostCache cache(part, table, *group_, pass.trains());
    const BufferPool pool(/*uses_arena=*/false);
    std::vector<at::Tensor> outputs = run_steps(pass, part, cache);
    if (pass.trains()) cache.write_back();
    return outputs;
  }

  std::vector<at::Tensor> run_on_gpu(const pb::RunPass& pass) {
    const TableClient table(rpc_, setup_.table());
    const std::shared_ptr<PrefetchedPass> part = prefetched_.at(pass.prefetched());
    // Earlier passes are left over from a run that was cut short.
    prefetched_.erase(prefetched_.begin(), prefetched_.upper_bound(pass.prefetched()));
    part->uploaded.block(gpu_->compute_stream());
    GpuCache cache(*gpu_, *part, table, *group_, pass.trains(), rpc_.is_closed());
    std::vector<at::Tensor> results = run_steps(pass, part->host, cache);
    const auto [counters, first_nan] = cache.count_scores(results[0], options().auc_buckets());
    results.insert(results.end(), {counters, first_nan});
    results = cache.download(std::move(results));
    if (pass.trains()) cache.write_back();
    return results;
  }

  /// Returns the model's outputs.
  std::vector<at::Tensor> run_steps(const pb::RunPass& pass, WorkerPassView rest,
                                    PassCache& cache) {
    const at::Tensor pooled = state_.at("@pooled");
    const at::Tensor gradients = state_.at("@pooled@GRAD");
    const ModelInputs inputs{state_.at("@dense"), state_.at("@labels"), state_.at("@weights")};
    const auto width = static_cast<int>(pooled.size(2));
    std::vector<std::vector<at::Tensor>> outputs(setup_.model().outputs_size());
    for (uint64_t number = pass.first_step(); !rest.steps.empty(); ++number) {
      const PassStep step = PassStep::take(rest, options(), width);
      cache.pull(step, pooled);
      if (pass.trains()) {
        dense_->zero_gradients();
        gradients.zero_();
      }
      if (step.examples > 0) {
        cache.fill(step, inputs);
        run_model(pass.trains() ? *train_ : *predict_, step, number, outputs);
      }
      if (!pass.trains()) continue;
      cache.push(step, gradients);
      dense_->apply(number, step.examples > 0);
    }
    if (pass.trains()) dense_->flush();
    std::vector<at::Tensor> joined;
    joined.reserve(outputs.size());
    for (const auto& parts : outputs)
      joined.push_back(parts.empty() ? at::Tensor() : at::cat(parts));
    return joined;
  }

  void run_model(Executor& program, const PassStep& step, uint64_t number,
                 std::vector<std::vector<at::Tensor>>& outputs) {
    if (step.examples < options().batch_size()) {
      for (const char* name : {"@pooled", "@dense", "@labels"})
        pad_batch(state_.at(name), step.examples);
      state_.at("@weights").slice(0, step.examples).zero_();
    }
    // The program's only feeds are loss weights, which are all 1.
    constexpr size_t kMaxFeeds = 4;
    const std::vector<at::Tensor> fetched =
        program.run_once(std::vector(kMaxFeeds, at::ones({}, floats())),
                         RandomStream(options().seed(), number, setup_.index()), rpc_.is_closed());
    for (size_t i = 0; i < outputs.size(); ++i) {
      // The output is copied, because it may be part of the state.
      outputs[i].push_back(
          fetched.at(fetched.size() - outputs.size() + i).narrow(0, 0, step.examples).clone());
    }
  }

  RpcRouter& rpc_;
  CollectiveTransport transport_;
  std::stop_token interrupt_;
  pb::OpenWorker setup_;
  std::optional<Gpu> gpu_;
  /// By number.
  std::map<uint64_t, std::shared_ptr<PrefetchedPass>> prefetched_;
  ExecutionTarget target_;
  State state_;
  std::unique_ptr<Communicator> group_;
  std::optional<std::stop_callback<std::function<void()>>> on_interrupt_;
  std::unique_ptr<Executor> train_;
  std::unique_ptr<Executor> predict_;
  std::optional<DenseSync> dense_;
};

}  // namespace

std::unique_ptr<CtrWorker> make_ctr_worker(RpcRouter& rpc, CollectiveTransport transport,
                                           std::stop_token interrupt) {
  return std::make_unique<DeviceWorker>(rpc, std::move(transport), std::move(interrupt));
}

}  // namespace tugline
