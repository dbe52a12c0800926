#include "actors/api/serving_rank.h"

#include <thread>

#include "actors/job/call_results.h"
#include "actors/job/job_client.h"
#include "runtime/exec/kernel_settings.h"
#include "runtime/rank/rank_assignment.h"
#include "runtime/serving/export_file.h"
#include "runtime/serving/model_source.h"
#include "runtime/serving/plan.h"
#include "runtime/serving/remote_requests.h"
#include "runtime/serving/scheduler.h"

namespace tugline {
namespace {

/// Calls `is_over`, which waits a little, until that holds or `limit` has passed.
template <class Condition>
void wait_until(const JobOptions& options, std::chrono::duration<double> limit,
                const Condition& is_over) {
  const auto began = std::chrono::steady_clock::now();
  while (!is_over() && std::chrono::steady_clock::now() - began < limit) {
    if (options.check_interrupt) options.check_interrupt();
  }
}

constexpr auto kNoTimeLimit = std::chrono::duration<double>::max();
constexpr int kMaxLoadAttempts = 3;

pb::ExportedModel model_of(const DistModelConfig& config) {
  if (config.program_desc) return as_exported(*config.program_desc);
  pb::ExportedModel model = read_exported(config.model_dir);
  for (pb::Program* program : programs_of(model))
    *program->mutable_extensions() = config.extensions;
  return model;
}

/// Rank 0. `Job::execute` blocks for the whole persistent run, so a thread of its own calls that.
class LeaderRank final : public ServingRank {
 public:
  explicit LeaderRank(const DistModelConfig& config) : config_(config) {
    const bool has_peers = config.job.ranks_are_callers;
    // Other callers must be told of a bad model. Without them, it is refused before nodes start.
    if (!has_peers) make_plan();
    JobOptions options = config.job;
    options.check_interrupt = [this] { check_interrupt(); };
    job_.emplace(std::move(options));
    const std::vector<pb::Request> requests =
        has_peers ? job_->gather() : std::vector<pb::Request>();
    try {
      if (has_peers) make_plan();
      install(requests);
    } catch (const Error& error) {
      if (has_peers) fail_callers(*job_, error.failure());
      throw;
    }
    if (has_peers) reply_to_callers(*job_, CallResults(requests.size()));
    start_run();
  }
  LeaderRank(const LeaderRank&) = delete;
  LeaderRank& operator=(const LeaderRank&) = delete;

  ~LeaderRank() override {
    is_abandoned_ = true;
    if (runner_.joinable()) runner_.join();
  }

  std::shared_ptr<RequestQueue> queue() override { return scheduler_; }
  std::vector<pb::Join> nodes() const override { return job_->nodes(); }

  void close() override {
    wait_until(config_.job, config_.job.join_timeout,
               [&] { return scheduler_->await_other_callers(kInterruptInterval); });
    scheduler_->close(closed());
    wait_until(config_.job, kNoTimeLimit,
               [&] { return scheduler_->await_idle(kInterruptInterval); });
    job_->end_persistent_run();
    runner_.join();
  }

 private:
  static pb::Failure closed() {
    return Error(pb::Failure::CONFIG, "the model is closed").failure();
  }

  void check_interrupt() const {
    if (is_abandoned_) throw Error(closed());
    if (!is_running_ && config_.job.check_interrupt) config_.job.check_interrupt();
  }

  void make_plan() {
    pb::ExportedModel model = model_of(config_);
    weight_files_.assign(model.weight_files().begin(), model.weight_files().end());
    plan_ = plan_serving(model, config_.layout());
    for (pb::Program* program : programs_of(model)) program->Clear();
    model_ = std::move(model);
  }

  void install(const std::vector<pb::Request>& requests) {
    std::vector<pb::ServingRankConfig> configs{rank_config_of(config_)};
    for (size_t rank = 1; rank < requests.size(); ++rank) {
      throw_if_failed(requests[rank]);
      configs.push_back(requests[rank].serving_config());
    }
    for (int attempt = 1;; ++attempt) {
      try {
        load_stages(configs);
        break;
      } catch (const Error& error) {
        const bool may_retry =
            error.failure().kind() == pb::Failure::CONFIG && attempt < kMaxLoadAttempts;
        if (!may_retry || !is_export_replaced()) throw;
      }
      make_plan();
    }
    pb::Command command;
    *command.mutable_install()->mutable_graph() = serving_graph(config_.layout());
    job_->execute(job_->to_all(command));
    job_->throw_if_interrupted();
  }

  /// Each export gives its weight files new names, so those tell if the plan is out of date.
  bool is_export_replaced() const {
    return !config_.program_desc &&
           !std::ranges::equal(read_exported(config_.model_dir).weight_files(), weight_files_);
  }

  /// `configs` has each rank's configuration, or only rank 0's if that is the only caller.
  void load_stages(const std::vector<pb::ServingRankConfig>& configs) {
    const std::vector<int> rings = agree_on_rings(configs);
    const auto host_bytes = static_cast<int64_t>(least_share(job_->nodes(), 0).memory_bytes);
    const BatchLimits limits = limits_of(config_, plan_.estimate, host_bytes);
    scheduler_ = std::make_shared<Scheduler>(model_, limits,
                                             config_.job.ranks_are_callers ? config_.job.ranks : 1,
                                             [this](int scope) { job_->admit(scope); });
    job_->set_scheduler(scheduler_);
    RankCommands commands;
    for (pb::StagePlan& plan : std::exchange(plan_.ranks, {})) {
      const auto rank = static_cast<int>(commands.size());
      plan.set_ring_id(rings[config_.layout().mesh().coordinate(rank).stage]);
      plan.set_kv_blocks(limits.kv_blocks);
      plan.set_folder(configs[configs.size() == 1 ? 0 : rank].folder());
      RankCommand& each = commands.emplace_back(RankCommand{rank, {}, make_bundle({})});
      for (int i = 0; i < plan.weights_size() && config_.program_desc; ++i)
        each.bundle->tensors.push_back(weight_from(*config_.scope, plan.weights(i)));
      *each.command.mutable_stage() = std::move(plan);
    }
    job_->execute(std::move(commands));
  }

  void start_run() {
    pb::Command command;
    command.mutable_run()->set_awaits_finish(true);
    *command.mutable_run()->mutable_settings() = current_kernel_settings();
    RankCommands commands = job_->to_all(command);
    for (RankCommand& each : commands) each.bundle = make_bundle({});
    is_running_ = true;
    runner_ = std::thread([this, commands = std::move(commands)]() mutable {
      try {
        job_->execute(std::move(commands));
        scheduler_->end(closed());
      } catch (const std::exception& error) {
        scheduler_->end(to_failure(error));
      }
    });
    scheduler_->await_start();
  }

  DistModelConfig config_;
  /// It has no programs.
  pb::ExportedModel model_;
  ServingPlan plan_;
  /// The weight files of the export that the plan was made from.
  std::vector<std::string> weight_files_;
  std::shared_ptr<Scheduler> scheduler_;
  std::atomic<bool> is_running_ = false;
  std::atomic<bool> is_abandoned_ = false;
  std::optional<Job> job_;
  std::thread runner_;
};

/// Any other rank, where each has a caller.
class FollowerRank final : public ServingRank, public std::enable_shared_from_this<FollowerRank> {
 public:
  explicit FollowerRank(const DistModelConfig& config)
      : client_({.rank = config.local_rank,
                 .advertise = config.trainer_endpoints.at(*config.local_rank)},
                config.job),
        queue_(client_.rpc(), *config.local_rank, config.job.ranks) {
    pb::Request request;
    *request.mutable_serving_config() = rank_config_of(config);
    const pb::CallResult call_result = client_.call(std::move(request), nullptr).first;
    if (call_result.has_failure()) throw Error(call_result.failure());
  }

  std::shared_ptr<RequestQueue> queue() override { return {shared_from_this(), &queue_}; }
  std::vector<pb::Join> nodes() const override { return {}; }

  /// Its stage serves the other ranks' calls until rank 0 ends the job.
  void close() override {
    try {
      queue_.leave();
    } catch (const Error&) {
      return;  // The job has already ended.
    }
    client_.await_end();
  }

 private:
  JobClient client_;
  RemoteRequestQueue queue_;
};

}  // namespace

std::shared_ptr<ServingRank> open_serving_rank(const DistModelConfig& config) {
  if (config.local_rank == 0) return std::make_shared<LeaderRank>(config);
  return std::make_shared<FollowerRank>(config);
}

}  // namespace tugline
