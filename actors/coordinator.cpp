#include "actors/coordinator.h"

#include <algorithm>
#include <map>
#include <set>

#include "runtime/base/error.h"
#include "runtime/base/log.h"
#include "runtime/base/tracer.h"
#include "runtime/rank/membership.h"
#include "runtime/rpc/relay.h"
#include "runtime/transport/identity.h"

namespace tugline {
namespace {

// A node must load libtorch before it can join, perhaps from a cold or remote disk.
constexpr std::chrono::seconds kStartTimeout{120};
constexpr int64_t kTicksBetweenReminders = std::chrono::seconds(30) / kHeartbeatInterval;

class CoordinatorActor final : public Coordinator::base {
 public:
  CoordinatorActor(caf::actor_config& config, const JobOptions& options,
                   std::function<void(const pb::Failure&)> on_failure)
      : Coordinator::base(config),
        membership_(options.ranks, options.timeout),
        join_timeout_(options.starts_nodes() ? kStartTimeout : options.join_timeout),
        is_cluster_(!options.starts_nodes() && !options.ranks_are_callers),
        restarts_(options.restarts),
        may_shrink_(options.may_shrink && is_cluster_),
        saves_on_sigterm_(options.saves_on_sigterm),
        peers_(options.ranks),
        on_failure_(std::move(on_failure)) {}

  behavior_type make_behavior() override {
    set_down_handler([this](const caf::down_msg& down) {
      if (const auto rank = rank_of(down.source)) handle_loss(membership_.lost(*rank, "is gone"));
    });
    // By default, a message that bounces off a dead node would end this actor too.
    set_error_handler([](const caf::error& /*bounce*/) {});
    send(this, caf::tick_atom::value);
    return {
        [this](const pb::Join& node, const caf::strong_actor_ptr& carrier) {
          admit(node, {caf::actor_cast<RemoteCarrier>(carrier),
                       caf::actor_cast<caf::actor>(current_sender())});
        },
        [this](pb::Heartbeat& beat, const caf::strong_actor_ptr& carrier) {
          if (const auto rank = rank_of(carrier)) membership_.record_heartbeat(*rank);
          beat.set_answered_ns(Tracer::now_ns());
          beat.set_timeout_seconds(membership_.timeout().count());
          return std::move(beat);
        },
        [this](FlightRecordAtom, std::string& exit_cause, std::string& text, bool reports_signals,
               const caf::strong_actor_ptr& carrier) {
          if (const auto rank = rank_of(carrier))
            peers_[*rank].record = {std::move(exit_cause), std::move(text), reports_signals};
        },
        [this](const pb::CommandResult& result) { collect(result, nullptr); },
        [this](const pb::CommandResult& result, BundlePtr& bundle) {
          collect(result, std::move(bundle));
        },
        [this](pb::Request& request) {
          requests_[request.rank()] = std::move(request);
          if (round_ && round_->gathers) begin_round();
        },
        [this](RoundPtr& round) {
          round_ = std::move(round);
          begin_round();
        },
        [this](MessageBus& bus) { bus_ = std::move(bus); },
        [this](const pb::Cancel&) { cancel(); },
        [this](caf::redirect_atom) { redirect(); },
        [this](caf::tick_atom) { tick(); },
    };
  }

  void on_exit() override {
    peers_.clear();
    bus_ = nullptr;
  }

 private:
  struct FlightRecord {
    /// It is empty unless the node is exiting.
    std::string exit_cause;
    std::string text;
    bool reports_signals = false;
  };

  struct Peer {
    RemoteCarrier carrier;
    /// Rank 0 has none.
    caf::actor heartbeat;
    FlightRecord record = {};
  };

  template <class Handle>
  std::optional<int> rank_of(const Handle& actor) const {
    const auto address = caf::actor_cast<caf::actor_addr>(actor);
    const auto peer = std::ranges::find_if(peers_, [&](const Peer& each) {
      return each.carrier && each.carrier.address() == address;
    });
    if (peer == peers_.end()) return std::nullopt;
    return static_cast<int>(peer - peers_.begin());
  }

  void announce(const std::string& text) const {
    is_cluster_ ? log::announce(text) : log::line(log::Level::kInfo, 0, "coordinator", text);
  }

  void admit(const pb::Join& node, Peer peer) {
    try {
      if (fatal_) throw Error(*fatal_);
      const int rank = membership_.join(node);
      monitor(peer.carrier);
      if (peer.heartbeat)
        caf::anon_send(peer.heartbeat, PolicyAtom::value, restarts_, saves_on_sigterm_);
      peers_[rank] = std::move(peer);
      if (rank > 0)
        announce(cat(describe_node(node), " has joined, with ", resources_of(node), "; ",
                     membership_.describe_missing()));
    } catch (const Error& refusal) {
      log::line(log::Level::kWarning, 0, "coordinator", "refused ", describe_node(node), ": ",
                refusal.what());
      return caf::anon_send(
          peer.heartbeat,
          Error(pb::Failure::NODE, "rank 0 has refused this node: ", refusal.what()).failure());
    }
    if (membership_.missing() == 0) assign_ranks();
  }

  void assign_ranks() {
    std::vector<Peer> assigned;
    for (const int earlier : membership_.finalize_ranks()) assigned.push_back(peers_[earlier]);
    peers_ = std::move(assigned);
    begin_round();
  }

  void handle_loss(const pb::Failure& loss) {
    if (!is_cluster_ || membership_.missing() == 0) return fail(loss);
    const pb::Join node = membership_.nodes().at(loss.rank());
    membership_.leave(loss.rank());
    caf::anon_send(std::exchange(peers_[loss.rank()], {}).heartbeat, loss);
    announce(cat(describe_node(node), " has left; ", membership_.describe_missing()));
  }

  void tick() {
    if (const auto loss = membership_.tick()) handle_loss(*loss);
    membership_.missing() > 0 ? watch_joining() : watch_barrier();
    if (!fatal_) delayed_anon_send(Coordinator(this), kHeartbeatInterval, caf::tick_atom::value);
  }

  void watch_joining() {
    if (++joining_ticks_ * kHeartbeatInterval > join_timeout_) {
      if (may_shrink_) return assign_ranks();
      return fail(Error(pb::Failure::NODE, "not all nodes joined within ", join_timeout_.count(),
                        " s: ", membership_.describe_progress())
                      .failure());
    }
    if (joining_ticks_ % kTicksBetweenReminders == 0) announce(membership_.describe_progress());
  }

  void redirect() {
    for (const Peer& peer : peers_) {
      if (peer.heartbeat) caf::anon_send(peer.heartbeat, PolicyAtom::value, true, false);
    }
    pb::Failure cause = Error(pb::Failure::CANCELLED, "rank 0 has chosen another layout").failure();
    cause.set_fatal(true);
    fail(cause);
  }

  void begin_round() {
    if (!round_) return;
    if (fatal_) return end_round(fatal_);
    if (membership_.missing() > 0) return;
    if (round_->gathers) return gather();
    ++round_id_;
    bundles_.assign(peers_.size(), nullptr);
    if (is_relayed(round_->commands, membership_.size())) return relay();
    // Rank 0 comes last: once it computes, the others' commands would have to wait.
    for (auto addressed = round_->commands.rbegin(); addressed != round_->commands.rend();
         ++addressed) {
      if (!round_->is_one_way) awaited_.insert(addressed->rank);
      dispatch(std::move(*addressed));
    }
    if (awaited_.empty()) end_round(std::nullopt);
  }

  /// Rank 0's bus is the root of the tree, and replies once for all ranks.
  void relay() {
    pb::Envelope envelope;
    if (round_->commands[0].command.has_run())
      envelope.set_profiling(round_->is_traced ? pb::Envelope::ON : pb::Envelope::OFF);
    RelayMessage message = relay_of(std::move(round_->commands), membership_.size(), round_id_);
    *envelope.mutable_relay() = std::move(message.relay);
    awaited_ = {0};
    send(bus_, int32_t{0}, std::move(envelope), std::move(message.bundle));
  }

  void gather() {
    if (std::ssize(requests_) < membership_.size() - 1) return;
    std::vector<pb::Request> requests(membership_.size());
    for (auto& [rank, request] : std::exchange(requests_, {}))
      requests.at(rank) = std::move(request);
    end_round(std::nullopt, std::move(requests));
  }

  /// Enforces the timeout on callers that wait for each other.
  void watch_barrier() {
    const bool is_waiting = round_ ? round_->gathers : !requests_.empty();
    barrier_ticks_ = is_waiting ? barrier_ticks_ + 1 : 0;
    if (barrier_ticks_ * kHeartbeatInterval <= join_timeout_) return;
    int late = round_ ? 1 : 0;
    while (requests_.contains(late)) ++late;
    fail(membership_.lost(
        late, cat("has not made its call within ", join_timeout_.count(), " s of the others")));
  }

  void dispatch(RankCommand addressed) {
    addressed.command.set_round_id(round_id_);
    if (!addressed.bundle && !addressed.command.has_cancel()) {
      return send(peers_.at(addressed.rank).carrier, std::move(addressed.command));
    }
    pb::Envelope envelope;
    *envelope.mutable_command() = std::move(addressed.command);
    send(bus_, int32_t{addressed.rank}, std::move(envelope), std::move(addressed.bundle));
  }

  /// Rank 0 alone decides, since the commit is there. The command takes the bus, behind the run's.
  void cancel() {
    if (awaited_.empty()) return;
    RankCommand to_rank_0;
    to_rank_0.command.mutable_cancel();
    dispatch(std::move(to_rank_0));
  }

  void collect(const pb::CommandResult& result, BundlePtr bundle) {
    if (result.failure().fatal()) return fail(result.failure());
    if (result.round_id() != round_id_ || awaited_.empty()) return;
    if (result.has_failure()) return end_round(result.failure());
    for (RankResult& each : unmerge({result, std::move(bundle)})) {
      bundles_.at(each.result.rank()) = std::move(each.bundle);
      if (!each.result.events().empty()) traced_.push_back(std::move(each.result));
    }
    awaited_.erase(result.rank());
    if (awaited_.empty()) end_round(std::nullopt);
  }

  /// Adds a lost node's last flight record, whichever rank has noticed the loss.
  pb::Failure explained(pb::Failure failure) const {
    const int rank = failure.rank();
    if (failure.kind() != pb::Failure::NODE || rank <= 0 || rank >= std::ssize(peers_))
      return failure;
    const FlightRecord& record = peers_[rank].record;
    if (!record.exit_cause.empty()) {
      failure = membership_.lost(rank, record.exit_cause);
    } else if (record.reports_signals && failure.message().find(") is gone") != std::string::npos) {
      failure.mutable_message()->append(
          "; it named no signal, so most likely it was killed by SIGKILL, by someone or for lack "
          "of memory");
    }
    failure.mutable_message()->append(record.text);
    return failure;
  }

  /// The first cause is the one that is kept.
  void fail(const pb::Failure& cause) {
    if (fatal_) return;
    const pb::Failure failure = explained(cause);
    log::line(log::Level::kInfo, 0, "coordinator", failure.message());
    fatal_ = failure;
    on_failure_(failure);
    for (const Peer& peer : peers_) {
      if (peer.heartbeat) caf::anon_send(peer.heartbeat, failure);
    }
    if (round_) end_round(fatal_);
  }

  void end_round(std::optional<pb::Failure> failure, std::vector<pb::Request> requests = {}) {
    barrier_ticks_ = 0;
    awaited_.clear();
    std::vector<pb::Join> nodes;
    if (round_id_ <= 1) nodes = membership_.nodes();
    std::exchange(round_, nullptr)
        ->result.set_value({std::move(failure), round_id_, std::move(bundles_),
                            std::exchange(traced_, {}), std::move(nodes), std::move(requests)});
  }

  Membership membership_;
  std::chrono::duration<double> join_timeout_;
  bool is_cluster_;
  bool restarts_;
  bool may_shrink_;
  bool saves_on_sigterm_;
  /// By rank.
  std::vector<Peer> peers_;
  std::function<void(const pb::Failure&)> on_failure_;
  int64_t joining_ticks_ = 0;
  std::map<int, pb::Request> requests_;
  int64_t barrier_ticks_ = 0;
  MessageBus bus_;
  RoundPtr round_;
  uint64_t round_id_ = 0;
  std::set<int> awaited_;
  std::vector<BundlePtr> bundles_;
  std::vector<pb::CommandResult> traced_;
  std::optional<pb::Failure> fatal_;
};

}  // namespace

Coordinator spawn_coordinator(caf::actor_system& system, const JobOptions& options,
                              std::function<void(const pb::Failure&)> on_failure) {
  return system.spawn<CoordinatorActor>(options, std::move(on_failure));
}

}  // namespace tugline
