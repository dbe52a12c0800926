#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "actors/job/job.h"
#include "runtime/rank/rank_assignment.h"
#include "runtime/rpc/router.h"
#include "runtime/train/planner.h"

namespace tugline {

enum class StepKind : uint8_t {
  /// It is not counted. Programs without a backward pass change no weight.
  kEvaluate,
  /// The same, and its writes to buffers are rolled back.
  kDry,
  kTrain,
  /// If it is not finite, it runs once more to find the op that gives the first NaN.
  kTrainAndExplain,
};

/// The names under which a parameter's gradient can be fetched until the next training step.
struct GradientNames {
  std::string values;
  std::string norm;
  /// If the step may have had no such gradient: a scalar that is 0 in that case.
  std::optional<std::string> presence;
};

/// Trains captured programs on a job's ranks: the planner makes the commands, and the job runs
/// them. Every call blocks, and throws as `Job::execute` does. One thread uses it at a time.
class Pipeline {
 public:
  /// The job takes its mesh from `options`.
  Pipeline(const pb::PipelineOptions& options, JobOptions job_options);

  const std::vector<pb::Join>& nodes() const { return job().nodes(); }
  uint64_t steps_done() const { return steps_done_; }
  uint64_t seed() const { return planner_.seed(); }
  /// Together with the state, these two decide what the next step does.
  void resume(uint64_t steps_done, uint64_t seed);

  void close() { job_.reset(); }
  /// After a node is lost, in a job that `restarts`: opens a new job with the same programs and no
  /// state. `again` is its own `restarts`. If it `may_shrink` and has, `lay_out` must follow.
  void restart(bool again, bool may_shrink);

  /// Goes on under other options, with no state. The job starts anew, and so does a trace, unless
  /// its ranks are unused and can take the new mesh. Programs that are kept, which needs a job that
  /// `restarts`, are compiled again under their ids.
  void lay_out(const pb::PipelineOptions& options, bool keeps_programs);
  /// Returns what its ranks have of their hosts.
  RankShare share() const { return least_share(nodes(), job_options_.threads); }
  bool is_whole_on_rank_0(const std::string& name) const {
    return planner_.is_whole_on_rank_0(name);
  }

  void begin_trace(const std::string& path);
  void end_trace();
  pb::CostEstimate estimate(std::optional<int> micro_batches) const {
    return planner_.estimate(micro_batches);
  }

  /// Its state must be stored before a step uses it.
  Planner::Planned add_program(pb::Program program);
  void drop_program(int id);
  void set_optimizer(pb::Optimizer optimizer);

  /// The owners keep copies. An undefined tensor makes the state empty, as it was at first.
  void store(const std::vector<std::string>& names, const std::vector<at::Tensor>& tensors,
             bool shared = false);
  /// The owners read these from their files.
  void load(const pb::Load& load, bool skips_rank_0 = false);
  /// Has rank 0 work on those tensors, whose values the other ranks have already.
  void share_with_rank_0(const std::vector<std::string>& names,
                         const std::vector<at::Tensor>& tensors);
  /// The tensors are valid until the next call. State that was never set is undefined or empty.
  std::vector<at::Tensor> fetch(const std::vector<std::string>& names, int replica);

  std::vector<StatePart> parts_of(const std::string& name) const { return planner_.parts_of(name); }
  /// The ranks that would read for that `load`.
  std::vector<int> readers_of(const pb::Load& load) const;

  /// Has the ranks copy their parts of that state. It waits only for that.
  void take_snapshot(const std::vector<std::string>& names);
  /// Sends each request to its rank's snapshot store, and waits for all. Another thread may call
  /// this during all but `take_snapshot`, `restart` and `close`, unless a request is for the live
  /// state. Tensors are valid until one of those, or until the next call if they are live.
  template <class Request>
  std::vector<Reply<ReplyOf<Request>>> call_snapshot_stores(
      const std::vector<std::pair<int, Request>>& requests) {
    std::vector<ReplyFuture<Request>> pending;
    pending.reserve(requests.size());
    for (const auto& [rank, request] : requests)
      pending.push_back(rpc().call(actor_address(pb::ActorAddress::SNAPSHOT_STORE, rank), request));
    // Even after a failure, the state must not change while another rank still reads it.
    for (const auto& reply : pending) reply.wait();
    std::vector<Reply<ReplyOf<Request>>> replies;
    replies.reserve(pending.size());
    for (auto& reply : pending) replies.push_back(reply.get());
    return replies;
  }
  /// Call it when such a call has lost a node. It throws the job's fuller explanation, if any.
  void throw_first_cause() { job().throw_first_cause(); }

  Planner::Shares shares_of(const std::vector<MicroBatch>& micro_batches) const {
    return planner_.shares_of(micro_batches);
  }
  /// Has the first stage of each replica that has `arguments` call Python, as `pb::LoadFeeds` says.
  /// Returns the results of each such stage's ranks. One is undefined if its rank has no Python.
  std::vector<std::vector<at::Tensor>> load_feeds(
      const pb::LoadFeeds& load, const std::vector<std::vector<at::Tensor>>& arguments);

  /// `hyperparameters` has a tensor for each optimiser. A step that is not finite is rolled back,
  /// but still counted.
  StepResult step(const std::vector<MicroBatch>& micro_batches, const Batches& batches,
                  at::TensorList hyperparameters, StepKind kind);
  /// Returns an entry for each parameter that the latest training step's programs train.
  std::map<std::string, GradientNames> gradient_names() const;

 private:
  std::vector<BundlePtr> execute(RankCommands commands);

  void install_all();

  Job& job() const;
  StepResult run(const std::vector<MicroBatch>& micro_batches, RankCommands commands);
  /// Requests need links, so the ranks link now if they have not.
  RpcRouter& rpc() const;

  Planner planner_;
  JobOptions job_options_;
  std::unique_ptr<Job> job_;
  /// Whether a program was installed since the job began.
  bool is_used_ = false;
  /// Only if the job restarts: by id, each program as it was captured, and the commands that
  /// install it.
  std::map<int, pb::Program> captured_;
  std::map<int, RankCommands> installs_;
  std::shared_ptr<const StepRequirements> last_training_step_;
  uint64_t steps_done_ = 0;
  std::optional<std::string> trace_path_;
};

}  // namespace tugline
