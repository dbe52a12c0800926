// The resident that trains on one device: it runs the model on its share of each global batch.

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/zeros.h>

#include <mutex>
#include <optional>

#include "runtime/collective/any_device.h"
#include "runtime/collective/channel_group.h"
#include "runtime/collective/notice_board.h"
#include "runtime/collective/thread_group.h"
#include "runtime/compiler/passes/pipeline.h"
#include "runtime/ctr/dense_sync.h"
#include "runtime/ctr/gpu_cache.h"
#include "runtime/ctr/state_letters.h"
#include "runtime/exec/kernel_settings.h"
#include "runtime/sparse/rows.h"
#include "runtime/tensor/buffer_pool.h"

namespace tugline {
namespace {

std::unique_ptr<Executor> compile_model(pb::Program program, State& state,
                                        const DensePlace& place) {
  const PassOptions options{.fast = true, .device = place.device};
  run_passes(PassPhase::kOptimize, program, options);
  return make_executor(as_one_body(program), state, options, place.graphs);
}

/// Repeats its first `rows` rows until it is full.
void fill_up(const at::Tensor& batch, int64_t rows) {
  for (; rows < batch.size(0); rows *= 2) {
    const int64_t count = std::min(rows, batch.size(0) - rows);
    batch.narrow(0, rows, count).copy_(batch.narrow(0, 0, count));
  }
}

Letter help(const pb::DenseRequest& request, const BundlePtr& bundle) {
  if (request.has_abort()) {
    WorkerGpu::find(request.abort())->abort();
  } else {
    WorkerGpu::find(request.stage())->stage(request.stage().number(), bundle);
  }
  return {};
}

class DeviceWorker final : public Resident {
 public:
  explicit DeviceWorker(Post& post) : post_(post) {}

  Letter serve(const Letter& letter) override {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const auto request = letter.as<pb::DenseRequest>();
    if (request.has_stage() || request.has_abort()) return help(request, letter.bundle);
    if (request.has_store())
      return store_state(state_, request.store(), *letter.bundle, place_.device);
    if (request.has_fetch()) return fetch_state(state_, request.fetch());
    if (request.has_open()) return open(request.open());
    try {
      return {.bundle =
                  make_bundle(gpu_ ? run_on_gpu(request.pass())
                                   : run_on_host(request.pass(), view_of_pass(*letter.bundle)))};
    } catch (...) {
      // The others would wait for this one's next step.
      if (options().worker_ranks_size() > 1) stop_group();
      throw;
    }
  }

  void interrupt() override {
    const std::scoped_lock lock(group_mutex_);
    if (group_) group_->interrupt();
  }

 private:
  const pb::TrainerOptions& options() const { return setup_.options(); }
  at::TensorOptions floats() const { return at::dtype(at::kFloat).device(place_.device); }

  void stop_group() {
    interrupt();
    if (!gpu_) return;
    pb::DenseRequest request;
    request.mutable_abort()->set_group(setup_.group());
    for (int worker = 0; worker < options().worker_ranks_size(); ++worker) {
      request.mutable_abort()->set_worker(worker);
      post_.ask(helper_of(options(), worker, WorkerHelper::kStopper), Letter::of(request));
    }
  }

  Letter open(const pb::DenseRequest::Open& setup) {
    TUGLINE_CHECK(group_ == nullptr, "a site has one trainer");
    setup_ = setup;
    set_kernel_threads(std::max(options().threads(), 1));
    if (options().has_first_gpu()) {
      gpu_ = WorkerGpu::open(setup_);
      place_ = {gpu_->gpu().device(), gpu_->gpu().graphs()};
    }
    join_group();
    make_inputs();
    predict_ = compile_model(setup_.model().predict(), state_, place_);
    if (setup_.model().has_train()) {
      train_ = compile_model(setup_.model().train(), state_, place_);
      dense_.emplace(setup_, state_, place_, *group_, post_);
    }
    return gpu_ ? Letter::of(gpu_->report()) : Letter{};
  }

  /// Once, since a graph runs on fixed addresses.
  void make_inputs() {
    const int64_t batch = options().batch_size();
    const int width = row_shape(setup_.table().options()).visible;
    for (const char* name : {"@pooled", "@pooled@GRAD"})
      state_[name] = at::zeros({batch, options().slots(), width}, floats());
    state_["@dense"] = at::zeros({batch, options().dense_width()}, floats());
    for (const char* name : {"@labels", "@weights"}) state_[name] = at::zeros({batch}, floats());
  }

  std::shared_ptr<Communicator> open_group() {
    const std::vector<int> ranks(options().worker_ranks().begin(), options().worker_ranks().end());
    std::unique_ptr<Communicator> on_host;
    if (std::ranges::count(ranks, ranks[0]) == std::ssize(ranks)) {
      on_host = join_thread_group(setup_.group(), setup_.index(), options().worker_ranks_size());
    } else {
      CollectiveTransport transport = post_.take_transport();
      BoardRendezvous rendezvous(post_, setup_.group());
      if (auto nccl = gpu_ ? gpu_->connect(rendezvous, transport) : nullptr) return nccl;
      // Table shards and the reading of data need the cores while a worker waits.
      on_host = make_channel_group(transport, ranks, /*spins=*/false);
    }
    return gpu_ ? for_any_device(std::move(on_host), c10::kCPU) : std::move(on_host);
  }

  void join_group() {
    std::shared_ptr<Communicator> group = open_group();
    {
      const std::scoped_lock lock(group_mutex_);
      group_ = std::move(group);
    }
    if (gpu_) gpu_->wait(post_.stopping());
  }

  std::vector<at::Tensor> run_on_host(const pb::DenseRequest::Pass& pass,
                                      const WorkerPassView& part) {
    const TableClient table(post_, setup_.table());
    HostCache cache(part, table, *group_, pass.trains());
    const BufferPool pool;
    std::vector<at::Tensor> outputs = run_steps(pass, part, cache);
    if (pass.trains()) cache.write_back();
    return outputs;
  }

  std::vector<at::Tensor> run_on_gpu(const pb::DenseRequest::Pass& pass) {
    const TableClient table(post_, setup_.table());
    const StagedPass part = gpu_->take(pass.staged());
    GpuCache cache(*gpu_, part, table, *group_, pass.trains(), post_.stopping());
    std::vector<at::Tensor> results = run_steps(pass, part.host, cache);
    const auto [tally, first_nan] = cache.tally(results[0], options().auc_buckets());
    results.insert(results.end(), {tally, first_nan});
    for (at::Tensor& result : results) result = gpu_->download(result);
    gpu_->wait(post_.stopping());
    if (pass.trains()) cache.write_back();
    return results;
  }

  /// Returns the model's outputs.
  std::vector<at::Tensor> run_steps(const pb::DenseRequest::Pass& pass, WorkerPassView rest,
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
    if (pass.trains()) dense_->settle();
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
        fill_up(state_.at(name), step.examples);
      state_.at("@weights").slice(0, step.examples).zero_();
    }
    // All of its feeds are 1.
    constexpr size_t kMaxFeeds = 4;
    const std::vector<at::Tensor> fetched =
        program.run_once(std::vector(kMaxFeeds, at::ones({}, floats())),
                         RandomStream(options().seed(), number, setup_.index()), post_.stopping());
    for (size_t i = 0; i < outputs.size(); ++i) {
      // A copy, because it may be part of the state.
      outputs[i].push_back(
          fetched.at(fetched.size() - outputs.size() + i).narrow(0, 0, step.examples).clone());
    }
  }

  Post& post_;
  pb::DenseRequest::Open setup_;
  std::shared_ptr<WorkerGpu> gpu_;
  DensePlace place_;
  State state_;
  std::mutex group_mutex_;
  std::shared_ptr<Communicator> group_;
  std::unique_ptr<Executor> train_;
  std::unique_ptr<Executor> predict_;
  std::optional<DenseSync> dense_;
};

}  // namespace

std::unique_ptr<Resident> make_device_worker(Post& post) {
  return std::make_unique<DeviceWorker>(post);
}

}  // namespace tugline
