#include "runtime/ctr/trainer.h"

#include <ATen/ops/cat.h>

#include <optional>
#include <set>

#include "runtime/ctr/dense_optimizer.h"
#include "runtime/ctr/gpu_budget.h"
#include "runtime/exec/kernel_settings.h"
#include "runtime/sparse/rows.h"
#include "runtime/transport/handshake.h"

namespace tugline {
namespace {

constexpr int kMaxWorkers = 256;
// The first pass is short, because nothing trains while it is built. Then they double.
constexpr int64_t kStepsInTheFirstPass = 32;
constexpr int64_t kMaxStepsInAPass = 1024;

/// When one worker fails, the others are interrupted or lose their connections. The failure with
/// the highest score is the likeliest root cause.
int root_cause_score(const pb::Failure& failure) {
  if (failure.fatal()) return 3;
  if (failure.kind() == pb::Failure::CANCELLED) return 0;
  return failure.kind() == pb::Failure::INTERNAL ? 1 : 2;
}

}  // namespace

Trainer::Trainer(RpcRouter& rpc, const pb::TableSpec& table, const pb::TrainerOptions& options,
                 const pb::DenseModel& model, std::function<void()> check_interrupt)
    : rpc_(rpc),
      check_interrupt_(std::move(check_interrupt)),
      parameters_(dense_parameters(model)) {
  const int workers = options.worker_ranks_size();
  if (workers < 1 || workers > kMaxWorkers)
    throw Error(pb::Failure::CONFIG, "workers must be from 1 to ", kMaxWorkers, ", not ", workers);
  TUGLINE_CHECK(options.batch_size() > 0 && options.auc_buckets() > 0 && model.outputs_size() > 0 &&
                    (options.dense_mode() != pb::TrainerOptions::K_STEP || options.k() > 0),
                "the trainer lacks an option");
  *setup_.mutable_options() = options;
  *setup_.mutable_table() = table;
  *setup_.mutable_model() = model;
  setup_.set_group(random_token(16));
  if (options.dense_mode() == pb::TrainerOptions::ASYNC && model.has_train()) {
    for (const pb::ActorAddress& shard : table.shards()) {
      *setup_.add_dense_shards() =
          actor_address(pb::ActorAddress::DENSE_SHARD, shard.rank(), setup_.dense_shards_size());
    }
  }
  for (int i = 0; i < workers; ++i)
    workers_.push_back(actor_address(pb::ActorAddress::WORKER, options.worker_ranks(i), i));

  // An actor's thread sets libtorch's default for the whole process as it sets its own.
  const int callers_threads = kernel_threads();
  std::vector<ReplyFuture<pb::OpenWorker>> opening_workers;
  for (const pb::ActorAddress& worker : workers_) {
    setup_.set_index(worker.id());
    opening_workers.push_back(rpc_.call(worker, setup_));
  }
  std::vector<ReplyFuture<pb::OpenDenseShard>> opening_shards;
  for (const pb::ActorAddress& shard : setup_.dense_shards()) {
    pb::OpenDenseShard request;
    *request.mutable_model() = model;
    request.set_index(shard.id());
    request.set_shards(setup_.dense_shards_size());
    opening_shards.push_back(rpc_.call(shard, std::move(request)));
  }
  for (const auto& opened : await(std::move(opening_workers), /*fails_fast=*/true)) {
    if (opened.message.has_gpu()) gpus_.push_back(opened.message.gpu());
  }
  await(std::move(opening_shards));
  set_kernel_threads(callers_threads);
  if (!gpus_.empty()) gpu_budget_ = gpu_budget_for_pass(setup_, gpus_);
}

template <class Result>
std::vector<Result> Trainer::await(std::vector<std::future<Result>> pending,
                                   bool fails_fast) const {
  constexpr std::chrono::milliseconds kInterval{50};
  const std::vector<std::shared_future<Result>> shared(std::make_move_iterator(pending.begin()),
                                                       std::make_move_iterator(pending.end()));
  auto throw_any_failure = [&] {
    for (const std::shared_future<Result>& reply : shared) {
      if (reply.wait_for(std::chrono::seconds(0)) == std::future_status::ready) reply.get();
    }
  };
  std::vector<Result> replies;
  std::optional<pb::Failure> cause;
  for (const std::shared_future<Result>& reply : shared) {
    while (reply.wait_for(kInterval) == std::future_status::timeout) {
      if (check_interrupt_) check_interrupt_();
      if (fails_fast) throw_any_failure();
    }
    try {
      replies.push_back(reply.get());
    } catch (const Error& error) {
      if (!cause || root_cause_score(error.failure()) > root_cause_score(*cause))
        cause = error.failure();
    }
  }
  if (cause) throw Error(*cause);
  return replies;
}

void Trainer::store(const std::vector<std::string>& names, const std::vector<at::Tensor>& tensors) {
  std::vector<pb::ActorAddress> owners = workers_;
  owners.insert(owners.end(), setup_.dense_shards().begin(), setup_.dense_shards().end());
  store_in(owners, names, tensors);
}

void Trainer::store_in_worker(int worker, const std::vector<std::string>& names,
                              const std::vector<at::Tensor>& tensors) {
  store_in({workers_.at(worker)}, names, tensors);
}

std::vector<at::Tensor> Trainer::fetch_from_worker(int worker,
                                                   const std::vector<std::string>& names) {
  return fetch_from(workers_.at(worker), names);
}

void Trainer::store_in(const std::vector<pb::ActorAddress>& owners,
                       const std::vector<std::string>& names,
                       const std::vector<at::Tensor>& tensors) {
  pb::StoreState request;
  request.mutable_state()->mutable_names()->Assign(names.begin(), names.end());
  std::vector<ReplyFuture<pb::StoreState>> pending;
  pending.reserve(owners.size());
  for (const pb::ActorAddress& to : owners)
    pending.push_back(rpc_.call(to, request, make_bundle(tensors)));
  await(std::move(pending));
}

const pb::ActorAddress& Trainer::owner_of(const std::string& name) const {
  // The optimiser's state goes with its parameter.
  const auto found = std::ranges::find_if(parameters_, [&](const std::string& parameter) {
    return name == parameter || name.starts_with(parameter + "@");
  });
  if (setup_.dense_shards().empty() || found == parameters_.end()) return workers_[0];
  return setup_.dense_shards(
      static_cast<int>(dense_shard_of(found - parameters_.begin(), setup_.dense_shards_size())));
}

std::vector<at::Tensor> Trainer::fetch_from(const pb::ActorAddress& owner,
                                            const std::vector<std::string>& names) {
  pb::FetchState request;
  request.mutable_state()->mutable_names()->Assign(names.begin(), names.end());
  std::vector<ReplyFuture<pb::FetchState>> pending;
  pending.push_back(rpc_.call(owner, std::move(request)));
  std::vector<at::Tensor> tensors = await(std::move(pending)).at(0).tensors->tensors;
  // Without a copy, they would pin a block of another rank's shared memory.
  for (at::Tensor& tensor : tensors) tensor = tensor.defined() ? tensor.clone() : tensor;
  return tensors;
}

std::vector<at::Tensor> Trainer::fetch(const std::vector<std::string>& names) {
  std::vector<at::Tensor> tensors;
  tensors.reserve(names.size());
  for (const std::string& name : names) tensors.push_back(fetch_from(owner_of(name), {name}).at(0));
  return tensors;
}

void Trainer::merge_dense() {
  std::vector<at::Tensor> weights = fetch(parameters_);
  if (setup_.options().dense_mode() == pb::TrainerOptions::K_STEP) {
    for (size_t worker = 1; worker < workers_.size(); ++worker) {
      const std::vector<at::Tensor> others = fetch_from(workers_[worker], parameters_);
      for (size_t i = 0; i < weights.size(); ++i) weights[i].add_(others[i]);
    }
    for (const at::Tensor& sum : weights) sum.div_(std::ssize(workers_));
  }
  store(parameters_, weights);

  std::set<std::string> written;
  const pb::Program& program = setup_.model().train();
  for (const pb::Op& op : program.ops()) {
    for (const int index : op.writes()) {
      const pb::Variable& memory = program.variables(program.variables(index).storage());
      if (memory.kind() == pb::Variable::STATE) written.insert(memory.name());
    }
  }
  const std::vector<std::string> buffers(written.begin(), written.end());
  store(buffers, fetch_from(workers_[0], buffers));
}

ExampleStream::Options Trainer::stream_options() const {
  const pb::TrainerOptions& options = setup_.options();
  return {workers_.size() * options.batch_size(), options.slots(), options.dense_width()};
}

Scores Trainer::train(ExampleSource& source, const EpochPlan& plan, const OnPass& on_pass,
                      const EpochProgress& progress) {
  TUGLINE_CHECK(setup_.model().has_train(), "this model only predicts");
  ExampleStream::Options options = stream_options();
  options.shuffle_window = plan.shuffle_window;
  options.negative_keep_rate = setup_.options().negative_keep_rate();
  options.seed = setup_.options().seed();
  options.epoch = plan.number;
  const Scores scores = run({source, options}, true, on_pass, progress, plan.stops);
  merge_dense();
  return scores;
}

Scores Trainer::predict(ExampleSource& source, const OnPass& on_pass) {
  return run({source, stream_options()}, false, on_pass, {}, {});
}

/// The result depends only on the position in the epoch, so a resumed run cuts the same passes.
int64_t Trainer::steps_in_a_pass(int64_t steps_before, uint64_t first_step, bool trains,
                                 std::span<const int64_t> stops) const {
  int64_t steps = std::min(kStepsInTheFirstPass + steps_before, kMaxStepsInAPass);
  if (const auto stop = std::ranges::upper_bound(stops, steps_before); stop != stops.end())
    steps = std::min(steps, *stop - steps_before);
  const int64_t every = trains ? setup_.options().checkpoint_steps() : 0;
  return every == 0 ? steps : std::min(steps, every - static_cast<int64_t>(first_step) % every);
}

Scores Trainer::run(ExampleStream stream, bool trains, const OnPass& on_pass,
                    const EpochProgress& progress, std::span<const int64_t> stops) {
  // Skipping the finished batches restores the positions of the reader and the random generator.
  for (int64_t step = 0; step < progress.steps; ++step) {
    if (check_interrupt_) check_interrupt_();
    if (stream.next_batch().empty()) {
      throw Error(pb::Failure::CHECKPOINT, "the data ends after ", step,
                  " batches, and the checkpoint is at batch ", progress.steps, " of its epoch");
    }
  }
  int64_t steps = progress.steps;
  const pb::TrainerOptions& options = setup_.options();
  // A row is held twice: in a shard's reply and in the cache.
  PassLimits limits{options.worker_ranks_size(), options.batch_size(),
                    2 * sizeof(float) * row_shape(setup_.table().options()).stored,
                    static_cast<size_t>(options.memory_bytes() / 2),
                    steps_in_a_pass(steps, steps_done, trains, stops)};
  limits.gpu = gpu_budget_;
  std::atomic<bool> stop = false;
  auto begin_building = [&] {
    return std::async(std::launch::async, [this, &stream, &stop, limits] {
      Pass pass = build_pass(stream, limits, stop);
      if (gpu_budget_ && pass.steps > 0) prefetch(pass);
      return pass;
    });
  };
  scores_ = ScoreAccumulator(options.auc_buckets());
  if (!progress.score_counters.empty()) scores_.add_counters(progress.score_counters);
  std::future<Pass> next = begin_building();
  try {
    for (Pass pass = next.get(); pass.steps > 0; pass = next.get()) {
      steps += pass.steps;
      limits.steps = steps_in_a_pass(steps, steps_done + pass.steps, trains, stops);
      limits.expected_keys = pass.keys;
      next = begin_building();
      std::vector<at::Tensor> outputs = run_pass(pass, trains);
      on_pass({scores_.scores(), steps_done, std::move(pass.labels), std::move(pass.ids),
               std::move(outputs)});
    }
  } catch (...) {
    stop = true;
    throw;
  }
  return scores_.scores();
}

/// It runs on the builder's thread, while the previous pass trains.
void Trainer::prefetch(Pass& pass) {
  pb::PrefetchPass request;
  request.set_number(pass.prefetched = ++passes_prefetched_);
  std::vector<ReplyFuture<pb::PrefetchPass>> pending;
  for (const pb::ActorAddress& worker : workers_) {
    *request.mutable_gpu() = gpus_.at(worker.id());
    pending.push_back(
        rpc_.call(actor_address(pb::ActorAddress::PREFETCHER, worker.rank(), worker.id()), request,
                  to_bundle(std::move(pass.workers[worker.id()]))));
  }
  for (auto& reply : pending) reply.get();
}

void Trainer::count_scores(const Pass& pass, const at::Tensor& logits, const PassReplies& replies) {
  auto has_nan = [](const Reply<pb::PassOutputs>& reply) {
    return reply.tensors->tensors.back().item<bool>();
  };
  // On a NaN, `add` throws an error with the example's position among those of all workers.
  if (!gpu_budget_ || std::ranges::any_of(replies, has_nan)) {
    const at::Tensor floats = logits.to(at::kFloat).contiguous();
    scores_.add({floats.const_data_ptr<float>(), pass.labels.size()}, pass.labels, pass.weights);
    return;
  }
  for (const auto& reply : replies) {
    const at::Tensor& counters = reply.tensors->tensors.at(setup_.model().outputs_size());
    scores_.add_counters(
        {counters.const_data_ptr<double>(), static_cast<size_t>(counters.numel())});
  }
}

std::vector<at::Tensor> Trainer::run_pass(Pass& pass, bool trains) {
  pb::RunPass request;
  request.set_trains(trains);
  request.set_first_step(steps_done);
  request.set_prefetched(pass.prefetched);
  std::vector<ReplyFuture<pb::RunPass>> pending;
  for (size_t i = 0; i < workers_.size(); ++i) {
    BundlePtr part = gpu_budget_ ? nullptr : to_bundle(std::move(pass.workers[i]));
    pending.push_back(rpc_.call(workers_[i], request, std::move(part)));
  }
  const PassReplies replies = await(std::move(pending));
  if (trains) steps_done += pass.steps;

  // The workers took the batches in turn, and only the last is short.
  const int64_t batch = setup_.options().batch_size();
  const auto workers = std::ssize(workers_);
  std::vector<at::Tensor> outputs;
  for (int output = 0; output < setup_.model().outputs_size(); ++output) {
    std::vector<at::Tensor> parts;
    for (int64_t i = 0; i * batch < std::ssize(pass.labels); ++i) {
      const int64_t first = i / workers * batch;
      parts.push_back(
          replies[i % workers].tensors->tensors.at(output).slice(0, first, first + batch));
    }
    outputs.push_back(at::cat(parts));
  }
  count_scores(pass, outputs[0], replies);
  return outputs;
}

}  // namespace tugline
