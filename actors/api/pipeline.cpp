#include "actors/api/pipeline.h"

#include <limits>

#include "runtime/exec/optimizer_ops.h"
#include "runtime/tensor/bundle.h"

namespace tugline {

namespace {

JobOptions with_mesh(JobOptions job, const pb::PipelineOptions& options) {
  job.replicas = std::max(options.replicas(), 1);
  job.group_size = std::max(options.tensor_parallel(), 1);
  job.ranks = options.ranks() * job.replicas * job.group_size;
  return job;
}

}  // namespace

Pipeline::Pipeline(const pb::PipelineOptions& options, JobOptions job_options)
    : planner_(options),
      job_options_(with_mesh(std::move(job_options), options)),
      job_(std::make_unique<Job>(job_options_)) {}

Job& Pipeline::job() const {
  if (!job_) throw Error(pb::Failure::NODE, "the pipeline has no nodes any more");
  return *job_;
}

RpcRouter& Pipeline::rpc() const {
  // That runs a command that does nothing, and the first command links the ranks.
  if (job().threads() == 0) job().throw_first_cause();
  return job().rpc();
}

void Pipeline::resume(uint64_t steps_done, uint64_t seed) {
  steps_done_ = steps_done;
  planner_.set_seed(seed);
}

void Pipeline::restart(bool again, bool may_shrink) {
  if (job_ && job_options_.equal_threads && job_->threads() > 0)
    job_options_.threads = job_->threads();
  job_.reset();
  planner_.forget_step();
  job_options_.restarts = again;
  JobOptions options = job_options_;
  options.may_shrink = may_shrink;
  job_ = std::make_unique<Job>(std::move(options));
  is_used_ = false;
  if (std::ssize(nodes()) == job_options_.ranks) install_all();
}

void Pipeline::lay_out(const pb::PipelineOptions& options, bool keeps_programs) {
  if (!keeps_programs) captured_.clear();
  installs_.clear();
  planner_.lay_out(options);
  for (const auto& [id, program] : captured_) planner_.add_program(program, installs_[id], id);

  job_options_ = with_mesh(std::move(job_options_), options);
  if (is_used_ || std::ssize(nodes()) != job_options_.ranks ||
      !job().arrange(job_options_.replicas, job_options_.group_size)) {
    job().close_for_restart();
    job_.reset();
    job_ = std::make_unique<Job>(job_options_);
    is_used_ = false;
    if (trace_path_) job_->begin_trace(*trace_path_);
  }
  install_all();
}

void Pipeline::install_all() {
  is_used_ = !installs_.empty();
  for (const auto& [id, commands] : installs_) execute(commands);
}

void Pipeline::begin_trace(const std::string& path) {
  job().begin_trace(path);
  trace_path_ = path;
}

void Pipeline::end_trace() {
  trace_path_.reset();
  if (job_) job_->end_trace();
}

std::vector<BundlePtr> Pipeline::execute(RankCommands commands) {
  std::vector<BundlePtr> bundles = job().execute(std::move(commands));
  job().throw_if_interrupted();
  return bundles;
}

Planner::Planned Pipeline::add_program(pb::Program program) {
  RankCommands commands;
  pb::Program captured = job_options_.restarts ? program : pb::Program();
  Planner::Planned planned = planner_.add_program(std::move(program), commands);
  is_used_ = true;
  execute(commands);
  if (job_options_.restarts) {
    captured_[planned.id] = std::move(captured);
    installs_[planned.id] = std::move(commands);
  }
  return planned;
}

void Pipeline::drop_program(int id) {
  captured_.erase(id);
  installs_.erase(id);
  execute(planner_.drop_program(id));
}

void Pipeline::set_optimizer(pb::Optimizer optimizer) {
  planner_.set_optimizer(std::move(optimizer));
}

void Pipeline::store(const std::vector<std::string>& names, const std::vector<at::Tensor>& tensors,
                     bool shared) {
  execute(planner_.store(names, tensors, shared));
}

void Pipeline::load(const pb::Load& load, bool skips_rank_0) {
  RankCommands commands = planner_.load(load);
  std::erase_if(commands, [&](const RankCommand& each) { return skips_rank_0 && each.rank == 0; });
  execute(std::move(commands));
}

void Pipeline::share_with_rank_0(const std::vector<std::string>& names,
                                 const std::vector<at::Tensor>& tensors) {
  RankCommands commands = planner_.store(names, tensors, /*shared=*/true);
  std::erase_if(commands, [](const RankCommand& each) { return each.rank != 0; });
  execute(std::move(commands));
}

std::vector<at::Tensor> Pipeline::fetch(const std::vector<std::string>& names, int replica) {
  const std::vector<TiledState> tiles = planner_.tiles_of(names, replica);
  return join_parts(tiles, execute(fetch_parts(tiles)));
}

std::vector<int> Pipeline::readers_of(const pb::Load& load) const {
  std::vector<int> ranks;
  for (const RankCommand& each : planner_.load(load)) ranks.push_back(each.rank);
  return ranks;
}

void Pipeline::take_snapshot(const std::vector<std::string>& names) {
  std::map<int, pb::TakeSnapshot> requests;
  for (const RankCommand& each : fetch_parts(planner_.tiles_of(names)))
    *requests[each.rank].mutable_state() = each.command.fetch();
  try {
    call_snapshot_stores<pb::TakeSnapshot>({requests.begin(), requests.end()});
  } catch (const Error& error) {
    if (error.failure().fatal()) throw_first_cause();
    throw;
  }
}

std::vector<std::vector<at::Tensor>> Pipeline::load_feeds(
    const pb::LoadFeeds& load, const std::vector<std::vector<at::Tensor>>& arguments) {
  pb::Command command;
  *command.mutable_load_feeds() = load;
  RankCommands commands;
  for (int replica = 0; replica < std::ssize(arguments); ++replica) {
    const BundlePtr given = arguments[replica].empty() ? nullptr : make_bundle(arguments[replica]);
    planner_.address_replica(replica, command, given, nullptr, commands);
  }
  const std::vector<BundlePtr> results = execute(commands);
  std::vector<std::vector<at::Tensor>> replies;
  for (const RankCommand& each : commands) {
    for (int rank = each.rank; each.bundle && rank < each.rank + each.count; ++rank) {
      if (rank == each.rank) replies.emplace_back();
      replies.back().push_back(results[rank] ? results[rank]->tensors.at(0) : at::Tensor());
    }
  }
  return replies;
}

StepResult Pipeline::run(const std::vector<MicroBatch>& micro_batches, RankCommands commands) {
  try {
    return planner_.result(micro_batches, job().execute(std::move(commands)));
  } catch (const Error& error) {
    if (error.failure().kind() != pb::Failure::NOT_FINITE || error.failure().fatal()) throw;
    return {.loss = std::numeric_limits<double>::quiet_NaN(), .not_finite = error.what()};
  }
}

StepResult Pipeline::step(const std::vector<MicroBatch>& micro_batches, const Batches& batches,
                          at::TensorList hyperparameters, StepKind kind) {
  try {
    execute(planner_.prepare_step(micro_batches));
  } catch (...) {
    planner_.forget_step();
    throw;
  }
  if (kind >= StepKind::kTrain) last_training_step_ = planner_.requirements();
  const auto attempt = [&](bool stops_at_nan) {
    RankCommands commands = planner_.step(micro_batches, batches, hyperparameters, steps_done_);
    for (RankCommand& each : commands) {
      each.command.mutable_run()->set_is_dry(kind == StepKind::kDry);
      each.command.mutable_run()->set_stops_at_nan(stops_at_nan);
    }
    return run(micro_batches, std::move(commands));
  };
  StepResult result = attempt(false);
  if (kind == StepKind::kTrainAndExplain && !result.not_finite.empty()) result = attempt(true);
  if (kind >= StepKind::kTrain) ++steps_done_;
  job().throw_if_interrupted();
  return result;
}

std::map<std::string, GradientNames> Pipeline::gradient_names() const {
  std::map<std::string, GradientNames> found;
  if (!last_training_step_) return found;
  for (const auto& [name, parameter] : last_training_step_->trained) {
    const std::string values = gradient_name(parameter);
    found[name] = {values, cat(values, kNormSuffix), std::nullopt};
    if (last_training_step_->optional.contains(name)) found[name].presence = presence_name(name);
  }
  return found;
}

}  // namespace tugline
