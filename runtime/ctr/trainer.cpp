#include "runtime/ctr/trainer.h"

#include <ATen/ops/cat.h>

#include <optional>
#include <set>

#include "runtime/ctr/dense_optimizer.h"
#include "runtime/ctr/gpu_room.h"
#include "runtime/ctr/worker_gpu.h"
#include "runtime/exec/kernel_settings.h"
#include "runtime/sparse/rows.h"
#include "runtime/transport/handshake.h"

namespace tugline {
namespace {

constexpr int kMaxWorkers = 256;
// The first pass is short, because nothing trains while it is built. Then they double.
constexpr int64_t kStepsInTheFirstPass = 32;
constexpr int64_t kMaxStepsInAPass = 1024;

pb::Addressee addressee(pb::Addressee::Kind kind, int rank, int id) {
  pb::Addressee to;
  to.set_kind(kind);
  to.set_rank(rank);
  to.set_id(id);
  return to;
}

/// When one worker fails, the others are interrupted, or lose their connections.
int blame_of(const pb::Failure& failure) {
  if (failure.fatal()) return 3;
  if (failure.kind() == pb::Failure::CANCELLED) return 0;
  return failure.kind() == pb::Failure::INTERNAL ? 1 : 2;
}

}  // namespace

Trainer::Trainer(Post& post, const pb::TablePlace& table, const pb::TrainerOptions& options,
                 const pb::DenseModel& model, std::function<void()> check_interrupt)
    : post_(post),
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
    for (const pb::Addressee& shard : table.shards()) {
      *setup_.add_dense_tables() =
          addressee(pb::Addressee::DENSE_TABLE, shard.rank(), setup_.dense_tables_size());
    }
  }
  for (int i = 0; i < workers; ++i)
    workers_.push_back(addressee(pb::Addressee::DEVICE_WORKER, options.worker_ranks(i), i));

  // A resident's thread sets libtorch's default for the whole process as it sets its own.
  const int callers_threads = kernel_threads();
  pb::DenseRequest request;
  *request.mutable_open() = setup_;
  Answers answers;
  auto open = [&](const pb::Addressee& to) {
    request.mutable_open()->set_index(to.id());
    answers.push_back(post_.ask(to, Letter::of(request)));
  };
  std::ranges::for_each(workers_, open);
  std::ranges::for_each(setup_.dense_tables(), open);
  const std::vector<Letter> letters = await(std::move(answers), /*ends_at_a_failure=*/true);
  set_kernel_threads(callers_threads);
  if (!options.has_first_gpu()) return;
  std::vector<pb::GpuReport> reports(workers);
  for (int i = 0; i < workers; ++i) reports[i] = letters[i].as<pb::GpuReport>();
  gpu_room_ = room_for_a_pass(setup_, reports);
}

std::vector<Letter> Trainer::await(Answers answers, bool ends_at_a_failure) const {
  constexpr std::chrono::milliseconds kInterval{50};
  std::vector<std::shared_future<Letter>> shared(std::make_move_iterator(answers.begin()),
                                                 std::make_move_iterator(answers.end()));
  auto throw_any_failure = [&] {
    for (const std::shared_future<Letter>& answer : shared) {
      if (answer.wait_for(std::chrono::seconds(0)) == std::future_status::ready) answer.get();
    }
  };
  std::vector<Letter> letters;
  std::optional<pb::Failure> cause;
  for (const std::shared_future<Letter>& answer : shared) {
    while (answer.wait_for(kInterval) == std::future_status::timeout) {
      if (check_interrupt_) check_interrupt_();
      if (ends_at_a_failure) throw_any_failure();
    }
    try {
      letters.push_back(answer.get());
    } catch (const Error& error) {
      if (!cause || blame_of(error.failure()) > blame_of(*cause)) cause = error.failure();
    }
  }
  if (cause) throw Error(*cause);
  return letters;
}

void Trainer::store(const std::vector<std::string>& names, const std::vector<at::Tensor>& tensors) {
  std::vector<pb::Addressee> holders = workers_;
  holders.insert(holders.end(), setup_.dense_tables().begin(), setup_.dense_tables().end());
  store_in(holders, names, tensors);
}

void Trainer::store_in_worker(int worker, const std::vector<std::string>& names,
                              const std::vector<at::Tensor>& tensors) {
  store_in({workers_.at(worker)}, names, tensors);
}

std::vector<at::Tensor> Trainer::fetch_from_worker(int worker,
                                                   const std::vector<std::string>& names) {
  return fetch_from(workers_.at(worker), names);
}

void Trainer::store_in(const std::vector<pb::Addressee>& holders,
                       const std::vector<std::string>& names,
                       const std::vector<at::Tensor>& tensors) {
  pb::DenseRequest request;
  request.mutable_store()->mutable_names()->Assign(names.begin(), names.end());
  Answers answers;
  for (const pb::Addressee& to : holders)
    answers.push_back(post_.ask(to, Letter::of(request, make_bundle(tensors))));
  await(std::move(answers));
}

const pb::Addressee& Trainer::holder_of(const std::string& name) const {
  // The optimiser's state goes with its parameter.
  const auto found = std::ranges::find_if(parameters_, [&](const std::string& parameter) {
    return name == parameter || name.starts_with(parameter + "@");
  });
  if (setup_.dense_tables().empty() || found == parameters_.end()) return workers_[0];
  return setup_.dense_tables(
      static_cast<int>(dense_table_of(found - parameters_.begin(), setup_.dense_tables_size())));
}

std::vector<at::Tensor> Trainer::fetch_from(const pb::Addressee& holder,
                                            const std::vector<std::string>& names) {
  pb::DenseRequest request;
  request.mutable_fetch()->mutable_names()->Assign(names.begin(), names.end());
  Answers answers;
  answers.push_back(post_.ask(holder, Letter::of(request)));
  std::vector<at::Tensor> tensors = await(std::move(answers)).at(0).bundle->tensors;
  // Or they would keep a block of another rank's memory.
  for (at::Tensor& tensor : tensors) tensor = tensor.defined() ? tensor.clone() : tensor;
  return tensors;
}

std::vector<at::Tensor> Trainer::fetch(const std::vector<std::string>& names) {
  std::vector<at::Tensor> tensors;
  tensors.reserve(names.size());
  for (const std::string& name : names)
    tensors.push_back(fetch_from(holder_of(name), {name}).at(0));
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
                      const EpochPlace& place) {
  TUGLINE_CHECK(setup_.model().has_train(), "this model only predicts");
  ExampleStream::Options options = stream_options();
  options.shuffle_window = plan.shuffle_window;
  options.negative_keep_rate = setup_.options().negative_keep_rate();
  options.seed = setup_.options().seed();
  options.epoch = plan.number;
  const Scores scores = run({source, options}, true, on_pass, place, plan.stops);
  merge_dense();
  return scores;
}

Scores Trainer::predict(ExampleSource& source, const OnPass& on_pass) {
  return run({source, stream_options()}, false, on_pass, {}, {});
}

/// It depends on the place alone, so that a run that resumes cuts the same passes.
int64_t Trainer::steps_in_a_pass(int64_t steps_before, uint64_t first_step, bool trains,
                                 std::span<const int64_t> stops) const {
  int64_t steps = std::min(kStepsInTheFirstPass + steps_before, kMaxStepsInAPass);
  if (const auto stop = std::ranges::upper_bound(stops, steps_before); stop != stops.end())
    steps = std::min(steps, *stop - steps_before);
  const int64_t every = trains ? setup_.options().checkpoint_steps() : 0;
  return every == 0 ? steps : std::min(steps, every - static_cast<int64_t>(first_step) % every);
}

Scores Trainer::run(ExampleStream stream, bool trains, const OnPass& on_pass,
                    const EpochPlace& place, std::span<const int64_t> stops) {
  // Drawing the batches again brings the reader and the random numbers to where they were.
  for (int64_t step = 0; step < place.steps; ++step) {
    if (check_interrupt_) check_interrupt_();
    if (stream.next_batch().empty()) {
      throw Error(pb::Failure::CHECKPOINT, "the data ends after ", step,
                  " batches, and the checkpoint is at batch ", place.steps, " of its epoch");
    }
  }
  int64_t steps = place.steps;
  const pb::TrainerOptions& options = setup_.options();
  // A row is in a shard's answer and in the cache.
  PassLimits limits{options.worker_ranks_size(), options.batch_size(),
                    2 * sizeof(float) * row_shape(setup_.table().options()).stored,
                    static_cast<size_t>(options.memory_bytes() / 2),
                    steps_in_a_pass(steps, steps_done, trains, stops)};
  limits.gpu = gpu_room_;
  std::atomic<bool> stop = false;
  auto begin_building = [&] {
    return std::async(std::launch::async, [this, &stream, &stop, limits] {
      Pass pass = build_pass(stream, limits, stop);
      if (gpu_room_ && pass.steps > 0) stage(pass);
      return pass;
    });
  };
  keeper_ = ScoreKeeper(options.auc_buckets());
  if (!place.tally.empty()) keeper_.add_tally(place.tally);
  std::future<Pass> next = begin_building();
  try {
    for (Pass pass = next.get(); pass.steps > 0; pass = next.get()) {
      steps += pass.steps;
      limits.steps = steps_in_a_pass(steps, steps_done + pass.steps, trains, stops);
      limits.expected_keys = pass.keys;
      next = begin_building();
      std::vector<at::Tensor> outputs = run_pass(pass, trains);
      on_pass({keeper_.scores(), steps_done, std::move(pass.labels), std::move(pass.ids),
               std::move(outputs)});
    }
  } catch (...) {
    stop = true;
    throw;
  }
  return keeper_.scores();
}

/// On the builder's thread, while the pass before trains.
void Trainer::stage(Pass& pass) {
  pb::DenseRequest request;
  request.mutable_stage()->set_group(setup_.group());
  request.mutable_stage()->set_number(pass.staged = ++passes_staged_);
  Answers answers;
  for (const pb::Addressee& worker : workers_) {
    request.mutable_stage()->set_worker(worker.id());
    answers.push_back(
        post_.ask(helper_of(setup_.options(), worker.id(), WorkerHelper::kStager),
                  Letter::of(request, to_bundle(std::move(pass.workers[worker.id()])))));
  }
  for (std::future<Letter>& answer : answers) answer.get();
}

void Trainer::count_scores(const Pass& pass, const at::Tensor& logits,
                           const std::vector<Letter>& answers) {
  auto met_nan = [](const Letter& answer) { return answer.bundle->tensors.back().item<bool>(); };
  // The keeper throws for a NaN, and knows its place among all workers' examples.
  if (!gpu_room_ || std::ranges::any_of(answers, met_nan)) {
    const at::Tensor floats = logits.to(at::kFloat).contiguous();
    keeper_.add({floats.const_data_ptr<float>(), pass.labels.size()}, pass.labels, pass.weights);
    return;
  }
  for (const Letter& answer : answers) {
    const at::Tensor& tally = answer.bundle->tensors.at(setup_.model().outputs_size());
    keeper_.add_tally({tally.const_data_ptr<double>(), static_cast<size_t>(tally.numel())});
  }
}

std::vector<at::Tensor> Trainer::run_pass(Pass& pass, bool trains) {
  pb::DenseRequest request;
  request.mutable_pass()->set_trains(trains);
  request.mutable_pass()->set_first_step(steps_done);
  request.mutable_pass()->set_staged(pass.staged);
  Answers answers;
  for (size_t i = 0; i < workers_.size(); ++i) {
    BundlePtr part = gpu_room_ ? nullptr : to_bundle(std::move(pass.workers[i]));
    answers.push_back(post_.ask(workers_[i], Letter::of(request, std::move(part))));
  }
  const std::vector<Letter> letters = await(std::move(answers));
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
          letters[i % workers].bundle->tensors.at(output).slice(0, first, first + batch));
    }
    outputs.push_back(at::cat(parts));
  }
  count_scores(pass, outputs[0], letters);
  return outputs;
}

}  // namespace tugline
