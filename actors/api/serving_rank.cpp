#include "actors/api/serving_rank.h"

#include <thread>

#include "actors/job/call_results.h"
#include "actors/job/member.h"
#include "runtime/exec/kernel_settings.h"
#include "runtime/rank/worker.h"
#include "runtime/serving/desk_letters.h"
#include "runtime/serving/export_file.h"
#include "runtime/serving/model_source.h"
#include "runtime/serving/plan.h"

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

/// Rank 0. A thread of its own waits for the standing run, and so learns why that has ended.
class LeadingRank final : public ServingRank {
 public:
  explicit LeadingRank(const DistModelConfig& config) : config_(config) {
    const bool has_peers = config.job.ranks_are_callers;
    // Without peers, who must hear of it, a bad model is refused before any process starts.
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
      if (has_peers) refuse_callers(*job_, error.failure());
      throw;
    }
    if (has_peers) tell_callers(*job_, CallResults(requests.size()));
    stand();
  }
  LeadingRank(const LeadingRank&) = delete;
  LeadingRank& operator=(const LeadingRank&) = delete;

  ~LeadingRank() override {
    is_abandoned_ = true;
    if (keeper_.joinable()) keeper_.join();
  }

  std::shared_ptr<RequestQueue> counter() override { return scheduler_; }
  std::vector<pb::Join> nodes() const override { return job_->nodes(); }

  void close() override {
    wait_until(config_.job, config_.job.patience,
               [&] { return scheduler_->await_departures(kInterruptInterval); });
    scheduler_->close(closed());
    wait_until(config_.job, kNoTimeLimit,
               [&] { return scheduler_->await_emptiness(kInterruptInterval); });
    job_->end_standing_run();
    keeper_.join();
  }

 private:
  static pb::Failure closed() {
    return Error(pb::Failure::CONFIG, "the model is closed").failure();
  }

  void check_interrupt() const {
    if (is_abandoned_) throw Error(closed());
    if (!is_standing_ && config_.job.check_interrupt) config_.job.check_interrupt();
  }

  void make_plan() {
    pb::ExportedModel model = model_of(config_);
    weight_files_.assign(model.weight_files().begin(), model.weight_files().end());
    plan_ = plan_serving(model, config_.layout());
    for (pb::Program* program : programs_of(model)) program->Clear();
    scheduler_ =
        std::make_shared<Scheduler>(std::move(model), config_.max_in_flight + config_.max_queue,
                                    config_.job.ranks_are_callers ? config_.job.ranks : 1);
  }

  void install(const std::vector<pb::Request>& requests) {
    std::vector<pb::RankTerms> terms{terms_of(config_)};
    for (size_t rank = 1; rank < requests.size(); ++rank) {
      refuse_if_failed(requests[rank]);
      terms.push_back(Letter{requests[rank].terms()}.as<pb::RankTerms>());
    }
    for (int attempt = 1;; ++attempt) {
      try {
        load_stages(terms);
        break;
      } catch (const Error& error) {
        const bool may_retry =
            error.failure().kind() == pb::Failure::CONFIG && attempt < kMaxLoadAttempts;
        if (!may_retry || !is_export_replaced()) throw;
      }
      make_plan();
    }
    job_->post_office().employ(pb::Addressee::DESK_CLERK,
                               [scheduler = scheduler_] { return make_desk_clerk(scheduler); });
    pb::Command command;
    *command.mutable_install()->mutable_graph() = serving_graph(config_.layout());
    job_->execute(job_->to_all(command));
    job_->throw_if_interrupted();
  }

  /// Since the plan was made. Each export gives its weight files new names.
  bool is_export_replaced() const {
    return !config_.program_desc &&
           !std::ranges::equal(read_exported(config_.model_dir).weight_files(), weight_files_);
  }

  /// `terms` has each rank's, or only rank 0's if that is the only caller.
  void load_stages(const std::vector<pb::RankTerms>& terms) {
    const std::vector<int> rings = agree_on_rings(terms);
    job_->visit([&](Worker& worker) { worker.scheduler = scheduler_; });
    RankCommands commands;
    for (pb::StagePlan& plan : std::exchange(plan_.ranks, {})) {
      const auto rank = static_cast<int>(commands.size());
      plan.set_ring_id(rings[rank / config_.mp_degree]);
      plan.set_folder(terms[terms.size() == 1 ? 0 : rank].folder());
      RankCommand& order = commands.emplace_back(RankCommand{rank, {}, make_bundle({})});
      order.command.set_stage(plan.SerializeAsString());
      for (int i = 0; i < plan.weights_size() && config_.program_desc; ++i)
        order.bundle->tensors.push_back(weight_from(*config_.scope, plan.weights(i)));
    }
    job_->execute(std::move(commands));
  }

  void stand() {
    pb::Command command;
    command.mutable_run()->set_lingers(true);
    *command.mutable_run()->mutable_settings() = current_kernel_settings();
    RankCommands commands = job_->to_all(command);
    for (RankCommand& order : commands) order.bundle = make_bundle({});
    is_standing_ = true;
    keeper_ = std::thread([this, commands = std::move(commands)]() mutable {
      try {
        job_->execute(std::move(commands));
        scheduler_->end(closed());
      } catch (const std::exception& error) {
        scheduler_->end(to_failure(error));
      }
    });
    for (bool has_begun = false; !has_begun && !scheduler_->has_ended(); std::this_thread::yield())
      job_->visit([&](const Worker& worker) { has_begun = worker.attempt() != 0; });
    scheduler_->begin([this](int scope) { job_->admit(scope); });
  }

  DistModelConfig config_;
  ServingPlan plan_;
  /// Of the export that the plan was made from.
  std::vector<std::string> weight_files_;
  std::shared_ptr<Scheduler> scheduler_;
  std::atomic<bool> is_standing_ = false;
  std::atomic<bool> is_abandoned_ = false;
  std::optional<Job> job_;
  std::thread keeper_;
};

/// Any other rank, where each has a caller.
class FollowingRank final : public ServingRank, public std::enable_shared_from_this<FollowingRank> {
 public:
  explicit FollowingRank(const DistModelConfig& config)
      : options_(config.job),
        member_({.rank = config.local_rank,
                 .advertise = config.trainer_endpoints.at(*config.local_rank)},
                config.job),
        queue_(member_.post_office(), *config.local_rank, config.job.ranks) {
    pb::Request request;
    request.set_terms(terms_of(config).SerializeAsString());
    const pb::CallResult call_result = member_.ask(std::move(request), nullptr).first;
    if (call_result.has_failure()) throw Error(call_result.failure());
  }

  std::shared_ptr<RequestQueue> counter() override { return {shared_from_this(), &queue_}; }
  std::vector<pb::Join> nodes() const override { return {}; }

  /// Its stage serves the other ranks' calls until rank 0 ends the job.
  void close() override {
    const std::atomic<bool>& is_over = member_.post_office().stopping();
    try {
      queue_.depart();
    } catch (const Error&) {
      return;
    }
    wait_until(options_, kNoTimeLimit, [&] {
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
      return is_over.load();
    });
  }

 private:
  JobOptions options_;
  Member member_;
  RemoteRequestQueue queue_;
};

}  // namespace

std::shared_ptr<ServingRank> open_serving_rank(const DistModelConfig& config) {
  if (config.local_rank == 0) return std::make_shared<LeadingRank>(config);
  return std::make_shared<FollowingRank>(config);
}

}  // namespace tugline
