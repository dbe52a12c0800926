#include "actors/system/rank_context.h"
#include "runtime/base/error.h"
#include "runtime/base/flight_recorder.h"
#include "runtime/collective/group_ranks.h"
#include "runtime/exec/kernel_settings.h"
#include "runtime/rank/kept_feeds.h"
#include "runtime/rpc/relay.h"
#include "runtime/schedule/topology.h"

namespace tugline {
namespace {

/// Carries out the coordinator's commands on one rank, and owns that rank's interceptors.
class CarrierActor final : public ComputeActor<Carrier> {
 public:
  CarrierActor(caf::actor_config& config, RankContext* context)
      : ComputeActor(config, context->loop), context_(*context) {}

  behavior_type make_behavior() override {
    context_.state = std::make_unique<RankState>(context_.stopping);
    return {
        [this](const pb::Command& command) { handle(command, nullptr); },
        [this](const pb::Command& command, const BundlePtr& bundle) { handle(command, bundle); },
        [this](FinishedAtom, uint64_t attempt) {
          if (attempt == state().attempt() && --busy_sinks_ == 0) sinks_are_done();
        },
        [this](AdmitAtom, int32_t scope) { start_sources(scope); },
        [this](caf::close_atom) {
          if (state().attempt() != 0) sinks_are_done();
        },
        [this](const pb::StateNames& names) -> caf::result<BundlePtr> {
          try {
            return state().fetch(names);
          } catch (const std::exception& error) {
            return to_caf_error(error);
          }
        },
    };
  }

  void on_exit() override {
    stop_interceptors();
    context_.loop.watch(nullptr, nullptr, {}, false);
    context_.state.reset();
    context_.staged_feeds.reset();
    kept_ = {};
  }

 private:
  RankState& state() const { return *context_.state; }

  template <class... Parts>
  void log_info(const Parts&... message) const {
    log::line(log::Level::kInfo, context_.rank, "carrier", message...);
  }

  void handle(const pb::Command& command, const BundlePtr& bundle) {
    // An abort comes through CAF, and can overtake the command that it aborts.
    if (command.round_id() < context_.round_id) return;
    context_.round_id = command.round_id();
    try {
      execute(command, bundle);
    } catch (const std::exception& error) {
      context_.report("carrier", command.round_id(), to_failure(error));
    }
  }

  void execute(const pb::Command& command, const BundlePtr& bundle) {
    switch (command.action_case()) {
      case pb::Command::kConnect:
        connect(command.connect());
        return reply();
      case pb::Command::kInstall:
        state().install(command.install());
        if (command.install().has_graph()) install_graph(command.install().graph());
        return reply();
      case pb::Command::kStore:
        log_info("takes ", command.store().names_size(), " tensors from rank 0");
        state().store(command.store(), *bundle);
        return reply();
      case pb::Command::kLoad:
        if (const auto& tensors = command.load().tensors(); !tensors.empty())
          log_info("loads ", tensors.size(), " tensors, the first from ", tensors[0].path());
        state().load(command.load());
        return reply();
      case pb::Command::kStage:
        log_info("loads its stage of a served model");
        state().load_stage(command.stage(), *bundle, context_.rank, context_.group);
        return reply();
      case pb::Command::kFetch:
        return reply_over_bus(state().fetch(command.fetch()));
      case pb::Command::kRun:
        if (command.run().has_kept_feeds()) return start(command.run(), kept_.fill(*bundle));
        return start(command.run(),
                     bundle ? bundle : std::exchange(context_.staged_feeds, nullptr));
      case pb::Command::kLoadFeeds:
        return reply_over_bus(bundle ? kept_.load(command.load_feeds(), *bundle) : nullptr);
      case pb::Command::kFinish:
        return reply_over_bus(state().finish());
      case pb::Command::kCallResult:
        context_.call_result.hold({command.call_result(), bundle});
        return reply();
      case pb::Command::kRelease:
        return context_.call_result.release();
      case pb::Command::kAbort:
        abort(command.abort());
        return when_launched([this] { reply(); });
      case pb::Command::kCancel:
        if (state().attempt() != command.round_id() || state().has_committed(command.round_id()))
          return;
        throw Error(pb::Failure::CANCELLED, "cancelled");
      case pb::Command::ACTION_NOT_SET:
        throw Error(pb::Failure::INTERNAL, "received a command that this version does not know");
    }
  }

  void connect(const pb::Connect& plan) {
    context_.rank = plan.rank();
    context_.nodes.assign(plan.nodes().begin(), plan.nodes().end());
    set_kernel_threads(plan.threads());
    CollectiveTransport transport;
    try {
      std::tie(context_.links, transport) = context_.connector.connect(
          plan, collective_peers(plan), context_.loop.doorbell(), context_.stopping);
      state().connect(transport, context_.links, context_.rings, context_.group);
    } catch (const std::exception& error) {
      // The failure is fatal, because the peers that wait for this rank could not handle an abort.
      pb::Failure failure = to_failure(error);
      failure.set_fatal(true);
      throw Error(failure);
    }
    context_.services.open(plan.rank(), std::move(transport), this);
    if (!context_.stopping)
      context_.loop.watch(&context_.links, context_.sequencer(), context_.bus, plan.spin());
    log_info("linked to ", plan.nodes_size() - 1, " peers, with ", plan.threads(), " threads");
  }

  void install_graph(const pb::TaskGraph& graph) {
    stop_interceptors();
    is_persistent_ = graph.is_persistent();
    for (const pb::Task& task : graph.tasks()) {
      context_.tasks[task.id()] = {task.name().empty() ? label(task) : task.name(), task.rank()};
    }
    const pb::TaskGraph local = local_graph(graph, context_.rank);
    for (int i = 0; i < local.tasks_size(); ++i) {
      const pb::Task& task = local.tasks(i);
      context_.tasks[task.id()].interceptor = spawn_interceptor(context_, i, local);
      if (task.type() == pb::Task::SOURCE) sources_.push_back(task.id());
      if (task.type() == pb::Task::SINK) ++sinks_;
    }
    // The callers of a served model send requests from every rank.
    if (!is_persistent_) context_.loop.attend_to(peers_in_a_run(local));
    log::line(log::Level::kDebug, context_.rank, "carrier", "installed ", local.tasks_size(),
              " tasks");
  }

  std::set<int> peers_in_a_run(const pb::TaskGraph& local) const {
    const auto neighbours =
        neighbours_in_tree(context_.rank, static_cast<int>(context_.nodes.size()));
    std::set<int> peers(neighbours.begin(), neighbours.end());
    for (const pb::Edge& edge : local.edges()) {
      for (const int64_t end : {edge.source(), edge.target()}) {
        if (end >= 0) peers.insert(context_.tasks.at(end).rank);
      }
    }
    return peers;
  }

  void stop_interceptors() {
    for (const auto& [id, task] : std::exchange(context_.tasks, {})) {
      if (task.interceptor) send_exit(task.interceptor, caf::exit_reason::user_shutdown);
    }
    sources_.clear();
    sinks_ = 0;
  }

  void start(const pb::Run& run, const BundlePtr& feeds) {
    TUGLINE_CHECK(feeds != nullptr, "a run has no feeds");
    log::line(log::Level::kDebug, context_.rank, "carrier", "begins step ", run.step() + 1);
    flight_recorder::begin_step(run.step());
    state().begin(context_.round_id, run, *feeds);
    awaits_finish_ = run.awaits_finish();
    busy_sinks_ = sinks_;
    if (!is_persistent_) start_sources(0);
    send(context_.bus, PollAtom::value);
    if (sinks_ == 0) sinks_are_done();
  }

  void start_sources(int scope) {
    for (const int64_t source : sources_) {
      pb::TaskMessage message;
      message.set_target(source);
      message.set_signal(pb::START);
      message.set_scope(scope);
      message.set_attempt(context_.round_id);
      send(context_.tasks.at(source).interceptor, std::move(message), BundlePtr());
    }
  }

  void sinks_are_done() {
    when_launched([this] { reply_over_bus(awaits_finish_ ? nullptr : state().finish()); });
  }

  /// On a GPU, transfers that other ranks wait for may be left when this rank's tasks are over.
  void when_launched(std::function<void()> then) {
    context_.sequencer() != nullptr ? context_.sequencer()->when_drained(std::move(then)) : then();
  }

  void abort(const pb::Abort& failed) {
    state().abort(failed);
    send(context_.bus, PollAtom::value);
    if (state().has_committed(failed.attempt())) {
      throw Error(pb::Failure::INTERNAL, "some stages have already updated their weights");
    }
  }

  pb::CommandResult command_result() {
    pb::CommandResult result;
    result.set_round_id(context_.round_id);
    result.set_rank(context_.rank);
    context_.tracer.move_events_to(result);
    return result;
  }

  void reply() { caf::anon_send(context_.coordinator, command_result()); }

  void reply_over_bus(BundlePtr bundle) {
    pb::Envelope envelope;
    *envelope.mutable_command_result() = command_result();
    send(context_.bus, int32_t{0}, std::move(envelope), std::move(bundle));
  }

  RankContext& context_;
  KeptFeeds kept_;
  std::vector<int64_t> sources_;
  int sinks_ = 0;
  int busy_sinks_ = 0;
  bool awaits_finish_ = false;
  bool is_persistent_ = false;
};

}  // namespace

Carrier spawn_carrier(RankContext& context) {
  return context.system.actors().spawn<CarrierActor>(&context);
}

}  // namespace tugline
