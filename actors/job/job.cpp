#include "actors/job/job.h"

#include "actors/coordinator.h"
#include "actors/job/bootstrap.h"
#include "actors/system/rank_context.h"
#include "runtime/base/descriptor_limit.h"
#include "runtime/base/error.h"
#include "runtime/device/gpu_library.h"
#include "runtime/exec/kernel_settings.h"
#include "runtime/rank/rank_assignment.h"
#include "runtime/rank/trace_file.h"
#include "runtime/transport/identity.h"

namespace tugline {

class Job::Impl {
 public:
  explicit Impl(JobOptions options)
      : options_(std::move(options)),
        bootstrap_(system_, options_),
        coordinator_(
            spawn_coordinator(system_.actors(), options_, [this](const pb::Failure& cause) {
              if (has_context_) context_->services.rpc().close(cause);
            })) {}
  Impl(const Impl&) = delete;
  Impl& operator=(const Impl&) = delete;

  // NOLINTNEXTLINE(bugprone-exception-escape): closing a port and waiting cannot fail.
  ~Impl() {
    bootstrap_.end();
    // The nodes watch the coordinator, and leave with it.
    system_.stop(coordinator_.address());
    context_.reset();
    if (nodes_.empty()) bootstrap_.kill_all();
    bootstrap_.await_exits();
  }

  void start() {
    if (options_.gpu) require_gpu(*options_.gpu);
    context_ = std::make_unique<RankContext>(system_, coordinator_, bootstrap_.handshake());
    has_context_ = true;
    join();
    bootstrap_.begin(coordinator_);
    RoundResult joined = run_round(RankCommands());
    if (joined.failure) fail_job(*joined.failure);
    nodes_ = std::move(joined.nodes);
    const bool has_shrunk = std::ssize(nodes_) < options_.ranks;
    options_.ranks = static_cast<int>(nodes_.size());
    // A cluster's port stays open, so that a surplus node is told why it is refused.
    if (options_.starts_nodes() || options_.ranks_are_callers) bootstrap_.end();
    if (!options_.links_late && !has_shrunk) connect();
    throw_if_interrupted();
  }

  bool arrange(int replicas, int group_size) {
    if (threads_ > 0) return options_.replicas == replicas && options_.group_size == group_size;
    options_.replicas = replicas;
    options_.group_size = group_size;
    return true;
  }

  int threads() const { return threads_; }

  void redirect_nodes() {
    if (options_.starts_nodes()) return;
    caf::anon_send(coordinator_, caf::redirect_atom::value);
    // The round fails at once, and so shows that the nodes have been told.
    run_round(RankCommands());
  }

  const std::vector<pb::Join>& nodes() const { return nodes_; }

  std::vector<BundlePtr> execute(RankCommands commands) {
    if (fatal_) throw Error(*fatal_);
    if (commands.empty()) return {};
    if (threads_ == 0) connect();
    const bool awaits_finish = commands[0].command.run().awaits_finish();
    const bool is_run = commands[0].command.has_run();
    RoundResult result = run_round(std::move(commands));
    const uint64_t attempt = result.round_id;
    if (awaits_finish && !result.failure) {
      pb::Command finish;
      finish.mutable_finish();
      result = run_round(to_all(finish));
    }
    if (!result.failure) return std::move(result.bundles);
    if (result.failure->fatal()) fail_job(*result.failure);

    pb::Command abort;
    abort.mutable_abort()->set_attempt(attempt);
    abort.mutable_abort()->set_of_run(is_run);
    if (const auto unrecovered = run_round(to_all(abort)).failure) {
      // A node's death can show first as another's error, but is the cause.
      if (unrecovered->kind() == pb::Failure::NODE) fail_job(*unrecovered);
      result.failure->mutable_message()->append("; ").append(unrecovered->message());
      fail_job(*result.failure);
    }
    if (trace_) trace_->forget_lost_messages();
    throw_if_interrupted();
    throw Error(*result.failure);
  }

  RankCommands to_all(const pb::Command& command) const {
    RankCommands commands;
    for (int rank = 0; rank < options_.ranks; ++rank) commands.push_back({rank, command, nullptr});
    return commands;
  }

  void admit(int scope) { caf::anon_send(context_->carrier, AdmitAtom::value, int32_t{scope}); }
  void end_persistent_run() { caf::anon_send(context_->carrier, caf::close_atom::value); }

  void throw_if_interrupted() {
    if (interruption_) std::rethrow_exception(std::exchange(interruption_, nullptr));
  }

  bool has_ended() const { return fatal_.has_value(); }

  void send_one_way(RankCommands commands) {
    run_round(std::make_shared<Round>(Round{.commands = std::move(commands), .is_one_way = true}));
  }

  std::vector<pb::Request> gather() {
    if (fatal_) throw Error(*fatal_);
    RoundResult result = run_round(std::make_shared<Round>(Round{.gathers = true}));
    if (result.failure) fail_job(*result.failure);
    return std::move(result.requests);
  }

  void with_state(const std::function<void(RankState&)>& work) { context_->with_state(work); }

  ServiceHost& services() { return context_->services; }

  void begin_trace(const std::string& path) {
    if (trace_) throw Error(pb::Failure::CONFIG, "a trace is already being written");
    trace_ = std::make_unique<TraceFile>(path, nodes_);
  }

  void end_trace() {
    if (const auto trace = std::move(trace_)) trace->close();
  }

 private:
  void join() {
    pb::Join node = this_node(options_.torch_version);
    node.set_rank(0);
    if (options_.ranks_are_callers && options_.gpu) node.set_gpu(*options_.gpu);
    context_->connector.advertise(node);
    caf::anon_send(coordinator_, std::move(node),
                   caf::actor_cast<caf::strong_actor_ptr>(context_->carrier));
    caf::anon_send(coordinator_, context_->bus);
  }

  void connect() {
    std::vector<pb::Connect> plans(options_.ranks);
    const int threads =
        options_.equal_threads ? least_share(nodes_, options_.threads).threads : options_.threads;
    for (int rank = 0; rank < options_.ranks; ++rank)
      plans[rank] = connect_plan(nodes_, rank, threads);
    match_replicas(plans, options_.replicas);
    try {
      assign_gpus(plans, options_.ranks_are_callers ? std::nullopt : options_.gpu);
    } catch (const Error& error) {
      fail_job(error.failure());
    }
    threads_ = plans[0].threads();
    RankCommands commands = to_all({});
    for (RankCommand& each : commands) {
      pb::Connect& plan = *each.command.mutable_connect();
      plan = std::move(plans[each.rank]);
      plan.set_group_size(options_.group_size);
      plan.set_workers(options_.workers);
      plan.set_timeout_seconds(options_.timeout.count());
    }
    // Rank 0's compute thread sets libtorch's default for the whole process as it sets its own.
    const int callers_threads = kernel_threads();
    execute(std::move(commands));
    set_kernel_threads(callers_threads);
  }

  RoundResult run_round(RankCommands commands) {
    return run_round(std::make_shared<Round>(
        Round{.commands = std::move(commands), .is_traced = trace_ != nullptr}));
  }

  RoundResult run_round(RoundPtr round) {
    const bool can_be_cancelled = !nodes_.empty() && !round->gathers;
    std::future<RoundResult> result = round->result.get_future();
    caf::anon_send(coordinator_, std::move(round));
    while (result.wait_for(kInterruptInterval) == std::future_status::timeout) {
      check_interrupt(can_be_cancelled);
      if (const auto failure = nodes_.empty() ? bootstrap_.startup_failure() : std::nullopt)
        fail_job(*failure);
    }
    RoundResult ended = result.get();
    if (trace_) trace_->add(ended.traced);
    return ended;
  }

  void check_interrupt(bool can_be_cancelled) {
    try {
      if (options_.check_interrupt) options_.check_interrupt();
    } catch (...) {
      if (std::exchange(interruption_, nullptr) || !can_be_cancelled) {
        kill_nodes(Error(pb::Failure::NODE,
                         can_be_cancelled ? "the nodes were killed by a second interrupt"
                                          : "rank 0 was interrupted while it waited for the others")
                       .failure());
        throw;
      }
      interruption_ = std::current_exception();
      caf::anon_send(coordinator_, pb::Cancel());
    }
  }

  void kill_nodes(pb::Failure cause) {
    cause.set_fatal(true);
    pb::CommandResult result;
    *result.mutable_failure() = cause;
    caf::anon_send(coordinator_, std::move(result));
    fatal_ = std::move(cause);
    context_->stopping = true;
    bootstrap_.kill_all();
  }

  [[noreturn]] void fail_job(const pb::Failure& failure) {
    pb::Failure cause = bootstrap_.explain(failure, nodes_);
    cause.set_fatal(true);
    kill_nodes(cause);
    throw_if_interrupted();
    throw Error(std::move(cause));
  }

  JobOptions options_;
  System system_;
  Bootstrap bootstrap_;
  std::atomic<bool> has_context_ = false;
  Coordinator coordinator_;
  std::unique_ptr<RankContext> context_;
  /// Empty until all have joined.
  std::vector<pb::Join> nodes_;
  /// It is 0 until the ranks link.
  int threads_ = 0;
  std::optional<pb::Failure> fatal_;
  std::exception_ptr interruption_;
  std::unique_ptr<TraceFile> trace_;
};

Job::Job(JobOptions options) {
  const int channels = options.links_late ? options.ranks - 1
                                          : options.replicas - 1 + options.group_size - 1 +
                                                std::max(options.workers - 1, 0);
  require_descriptors(RankContext::kDescriptors + Bootstrap::descriptors_for(options) +
                          descriptors_to_link(options.ranks - 1, channels, options.tls),
                      cat("rank 0 of ", options.ranks));
  impl_ = std::make_unique<Impl>(std::move(options));
  impl_->start();
  System::release_this_thread();
}

Job::~Job() { close(); }

void Job::close() {
  // A forked child has none of the job's threads, and must not end its parent's nodes.
  if (!home_.is_current()) static_cast<void>(impl_.release());
  impl_.reset();
}

void Job::close_for_restart() {
  own().redirect_nodes();
  close();
}

bool Job::arrange(int replicas, int group_size) { return own().arrange(replicas, group_size); }

int Job::threads() const { return own().threads(); }

Job::Impl& Job::own() const {
  if (!home_.is_current())
    throw Error(pb::Failure::CONFIG, "a forked process cannot use its parent's job");
  return *impl_;
}

const std::vector<pb::Join>& Job::nodes() const { return impl_->nodes(); }

std::vector<BundlePtr> Job::execute(RankCommands commands) {
  return own().execute(std::move(commands));
}

RankCommands Job::to_all(const pb::Command& command) const { return own().to_all(command); }

void Job::admit(int scope) { own().admit(scope); }

void Job::end_persistent_run() { own().end_persistent_run(); }

void Job::throw_first_cause() {
  RankCommands nothing(1);
  nothing[0].command.mutable_install();
  execute(std::move(nothing));
}

bool Job::has_ended() const { return own().has_ended(); }

void Job::send_one_way(RankCommands commands) { own().send_one_way(std::move(commands)); }

std::vector<pb::Request> Job::gather() { return own().gather(); }

void Job::with_state(const std::function<void(RankState&)>& work) { own().with_state(work); }

RpcRouter& Job::rpc() { return own().services().rpc(); }

void Job::set_scheduler(const std::shared_ptr<Scheduler>& scheduler) {
  with_state([&](RankState& state) { state.scheduler = scheduler; });
  own().services().set_scheduler(scheduler);
}

void Job::adopt_table_shards(Job& inherited) {
  TUGLINE_CHECK(inherited.impl_ && !inherited.home_.is_current(), "that job is not the parent's");
  own().services().adopt_table_shards(inherited.impl_->services());
}

void Job::begin_trace(const std::string& path) { own().begin_trace(path); }

void Job::end_trace() {
  if (impl_ && home_.is_current()) own().end_trace();
}

void Job::throw_if_interrupted() { own().throw_if_interrupted(); }

}  // namespace tugline
