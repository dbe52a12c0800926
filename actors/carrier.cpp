#include "actors/station.h"
#include "runtime/base/error.h"
#include "runtime/base/logbook.h"
#include "runtime/collective/group_ranks.h"
#include "runtime/node/kernel_settings.h"
#include "runtime/schedule/topology.h"

namespace tugline {
namespace {

/// Carries out the coordinator's commands on one rank, and owns that rank's interceptors.
class CarrierActor final : public ComputeActor<Carrier> {
 public:
  CarrierActor(caf::actor_config& config, Station* station)
      : ComputeActor(config, station->loop), station_(*station) {}

  behavior_type make_behavior() override {
    station_.worker = std::make_unique<Worker>(station_.stopping);
    return {
        [this](const pb::Command& command) { handle(command, nullptr); },
        [this](const pb::Command& command, const ParcelPtr& parcel) { handle(command, parcel); },
        [this](FinishedAtom, uint64_t attempt) {
          if (attempt == worker().attempt() && --busy_sinks_ == 0) sinks_are_done();
        },
        [this](AdmitAtom, int32_t scope) { start_sources(scope); },
        [this](caf::close_atom) {
          if (worker().attempt() != 0) sinks_are_done();
        },
    };
  }

  void on_exit() override {
    dismiss_interceptors();
    station_.loop.watch(nullptr, nullptr, {}, false);
    station_.worker.reset();
    station_.staged_feeds.reset();
  }

 private:
  Worker& worker() const { return *station_.worker; }

  template <class... Parts>
  void note(const Parts&... message) const {
    log::line(log::Level::kInfo, station_.rank, "carrier", message...);
  }

  void handle(const pb::Command& command, const ParcelPtr& parcel) {
    // An abort comes through CAF, and can overtake the command that it aborts.
    if (command.ticket() < station_.ticket) return;
    station_.ticket = command.ticket();
    try {
      obey(command, parcel);
    } catch (const std::exception& error) {
      station_.report("carrier", command.ticket(), to_failure(error));
    }
  }

  void obey(const pb::Command& command, const ParcelPtr& parcel) {
    switch (command.action_case()) {
      case pb::Command::kConnect:
        connect(command.connect());
        return answer();
      case pb::Command::kInstall:
        worker().install(command.install());
        if (command.install().has_graph()) install_graph(command.install().graph());
        return answer();
      case pb::Command::kStore:
        note("takes ", command.store().names_size(), " tensors from rank 0");
        worker().store(command.store(), *parcel);
        return answer();
      case pb::Command::kLoad:
        if (const auto& tensors = command.load().tensors(); !tensors.empty())
          note("loads ", tensors.size(), " tensors, the first from ", tensors[0].path());
        worker().load(command.load());
        return answer();
      case pb::Command::kStage:
        note("loads its stage of a served model");
        worker().serve(command.stage(), *parcel, station_.rank, station_.group);
        return answer();
      case pb::Command::kFetch:
        return answer_over_bus(worker().fetch(command.fetch()));
      case pb::Command::kRun:
        return start(command.run(),
                     parcel ? parcel : std::exchange(station_.staged_feeds, nullptr));
      case pb::Command::kFinish:
        return answer_over_bus(worker().finish());
      case pb::Command::kVerdict:
        hold_verdict(command.verdict(), parcel);
        return answer();
      case pb::Command::kRelease:
        return station_.inbox.release();
      case pb::Command::kAbort:
        abort(command.abort());
        return when_launched([this] { answer(); });
      case pb::Command::kCancel:
        if (worker().attempt() != command.ticket() || worker().has_committed(command.ticket()))
          return;
        throw Error(pb::Failure::CANCELLED, "cancelled");
      case pb::Command::ACTION_NOT_SET:
        throw Error(pb::Failure::INTERNAL, "received a command that this version does not know");
    }
  }

  void connect(const pb::Connect& plan) {
    station_.rank = plan.rank();
    station_.nodes.assign(plan.nodes().begin(), plan.nodes().end());
    set_kernel_threads(plan.threads());
    CollectiveTransport transport;
    try {
      std::tie(station_.links, transport) = station_.mesh.connect(
          plan, collective_peers(plan), station_.loop.doorbell(), station_.stopping);
      worker().connect(transport, station_.links, station_.rings, station_.group);
    } catch (const std::exception& error) {
      // The peers that wait for this rank could obey no abort.
      pb::Failure failure = to_failure(error);
      failure.set_fatal(true);
      throw Error(failure);
    }
    station_.post.open(station_.bus, std::move(transport));
    if (!station_.stopping)
      station_.loop.watch(&station_.links, station_.launcher(), station_.bus, plan.spin());
    note("linked to ", plan.nodes_size() - 1, " peers, with ", plan.threads(), " threads");
  }

  void install_graph(const pb::TaskGraph& graph) {
    dismiss_interceptors();
    stands_ = graph.stands();
    for (const pb::Task& task : graph.tasks()) {
      station_.tasks[task.id()] = {task.name().empty() ? label(task) : task.name(), task.rank()};
    }
    const pb::TaskGraph local = local_graph(graph, station_.rank);
    for (int i = 0; i < local.tasks_size(); ++i) {
      const pb::Task& task = local.tasks(i);
      station_.tasks[task.id()].interceptor = spawn_interceptor(station_, i, local);
      if (task.type() == pb::Task::SOURCE) sources_.push_back(task.id());
      if (task.type() == pb::Task::SINK) ++sinks_;
    }
    log::line(log::Level::kDebug, station_.rank, "carrier", "installed ", local.tasks_size(),
              " tasks");
  }

  void dismiss_interceptors() {
    for (const auto& [id, task] : std::exchange(station_.tasks, {})) {
      if (task.interceptor) send_exit(task.interceptor, caf::exit_reason::user_shutdown);
    }
    sources_.clear();
    sinks_ = 0;
  }

  void hold_verdict(const std::string& bytes, const ParcelPtr& values) {
    pb::Verdict verdict;
    TUGLINE_CHECK(verdict.ParseFromString(bytes), "a verdict does not parse");
    station_.inbox.hold({std::move(verdict), values});
  }

  void start(const pb::Run& run, const ParcelPtr& feeds) {
    TUGLINE_CHECK(feeds != nullptr, "a run has no feeds");
    log::line(log::Level::kDebug, station_.rank, "carrier", "begins step ", run.step() + 1);
    logbook::begin_step(run.step());
    worker().begin(station_.ticket, run, *feeds);
    lingers_ = run.lingers();
    busy_sinks_ = sinks_;
    if (!stands_) start_sources(0);
    send(station_.bus, PollAtom::value);
    if (sinks_ == 0) sinks_are_done();
  }

  void start_sources(int scope) {
    for (const int64_t source : sources_) {
      pb::TaskMessage message;
      message.set_target(source);
      message.set_signal(pb::START);
      message.set_scope(scope);
      message.set_attempt(station_.ticket);
      send(station_.tasks.at(source).interceptor, std::move(message), ParcelPtr());
    }
  }

  void sinks_are_done() {
    when_launched([this] { answer_over_bus(lingers_ ? nullptr : worker().finish()); });
  }

  /// On a GPU, transfers that other ranks wait for may be left when this rank's tasks are over.
  void when_launched(std::function<void()> then) {
    station_.launcher() != nullptr ? station_.launcher()->when_through(std::move(then)) : then();
  }

  void abort(const pb::Abort& failed) {
    worker().abort(failed);
    send(station_.bus, PollAtom::value);
    if (worker().has_committed(failed.attempt())) {
      throw Error(pb::Failure::INTERNAL, "some stages have already updated their weights");
    }
  }

  pb::Outcome outcome() {
    pb::Outcome outcome;
    outcome.set_ticket(station_.ticket);
    outcome.set_rank(station_.rank);
    station_.tracer.hand_over(outcome);
    return outcome;
  }

  void answer() { caf::anon_send(station_.coordinator, outcome()); }

  void answer_over_bus(ParcelPtr parcel) {
    pb::Envelope envelope;
    *envelope.mutable_outcome() = outcome();
    send(station_.bus, int32_t{0}, std::move(envelope), std::move(parcel));
  }

  Station& station_;
  std::vector<int64_t> sources_;
  int sinks_ = 0;
  int busy_sinks_ = 0;
  bool lingers_ = false;
  bool stands_ = false;
};

}  // namespace

Carrier spawn_carrier(Station& station) {
  return station.system.actors().spawn<CarrierActor>(&station);
}

}  // namespace tugline
