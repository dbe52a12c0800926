#include "actors/coordinator.h"

#include <algorithm>
#include <map>
#include <set>

#include "runtime/base/error.h"
#include "runtime/base/log.h"
#include "runtime/base/tracer.h"
#include "runtime/rank/membership.h"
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
        patience_(options.starts_nodes() ? kStartTimeout : options.patience),
        is_cluster_(!options.starts_nodes() && !options.ranks_are_callers),
        restarts_(options.restarts),
        saves_on_sigterm_(options.saves_on_sigterm),
        seats_(options.ranks),
        on_failure_(std::move(on_failure)) {}

  behavior_type make_behavior() override {
    set_down_handler([this](const caf::down_msg& down) {
      if (const auto rank = rank_of(down.source)) lose(membership_.lost(*rank, "is gone"));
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
          if (const auto rank = rank_of(carrier)) membership_.heard_from(*rank);
          beat.set_answered_ns(Tracer::now_ns());
          beat.set_timeout_seconds(membership_.timeout().count());
          return std::move(beat);
        },
        [this](FlightRecordAtom, std::string& ending, std::string& account, bool names_signals,
               const caf::strong_actor_ptr& carrier) {
          if (const auto rank = rank_of(carrier))
            seats_[*rank].news = {std::move(ending), std::move(account), names_signals};
        },
        [this](const pb::CommandResult& command_result) { collect(command_result, nullptr); },
        [this](const pb::CommandResult& command_result, BundlePtr& bundle) {
          collect(command_result, std::move(bundle));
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
        [this](caf::tick_atom) { tick(); },
    };
  }

  void on_exit() override {
    seats_.clear();
    bus_ = nullptr;
  }

 private:
  struct News {
    std::string ending;
    std::string account;
    bool names_signals = false;
  };

  struct Seat {
    RemoteCarrier carrier;
    /// Rank 0 has none.
    caf::actor heartbeat;
    News news = {};
  };

  template <class Handle>
  std::optional<int> rank_of(const Handle& actor) const {
    const auto address = caf::actor_cast<caf::actor_addr>(actor);
    const auto seat = std::ranges::find_if(seats_, [&](const Seat& each) {
      return each.carrier && each.carrier.address() == address;
    });
    if (seat == seats_.end()) return std::nullopt;
    return static_cast<int>(seat - seats_.begin());
  }

  void tell(const std::string& news) const {
    is_cluster_ ? log::announce(news) : log::line(log::Level::kInfo, 0, "coordinator", news);
  }

  void admit(const pb::Join& node, Seat seat) {
    try {
      if (fatal_) throw Error(*fatal_);
      const int rank = membership_.join(node);
      monitor(seat.carrier);
      if (seat.heartbeat)
        caf::anon_send(seat.heartbeat, PolicyAtom::value, restarts_, saves_on_sigterm_);
      seats_[rank] = std::move(seat);
      if (rank > 0)
        tell(cat(whereabouts(node), " has joined, with ", resources_of(node), "; ",
                 membership_.absence()));
    } catch (const Error& refusal) {
      log::line(log::Level::kWarning, 0, "coordinator", "refused ", whereabouts(node), ": ",
                refusal.what());
      return caf::anon_send(
          seat.heartbeat,
          Error(pb::Failure::NODE, "rank 0 has refused this node: ", refusal.what()).failure());
    }
    if (membership_.missing() > 0) return;
    std::vector<Seat> settled;
    for (const int earlier : membership_.settle()) settled.push_back(seats_[earlier]);
    seats_ = std::move(settled);
    begin_round();
  }

  void lose(const pb::Failure& loss) {
    if (!is_cluster_ || membership_.missing() == 0) return fail(loss);
    const pb::Join node = membership_.nodes().at(loss.rank());
    membership_.leave(loss.rank());
    caf::anon_send(std::exchange(seats_[loss.rank()], {}).heartbeat, loss);
    tell(cat(whereabouts(node), " has left; ", membership_.absence()));
  }

  void tick() {
    if (const auto loss = membership_.tick()) lose(*loss);
    membership_.missing() > 0 ? watch_joining() : watch_barrier();
    if (!fatal_) delayed_anon_send(Coordinator(this), kHeartbeatInterval, caf::tick_atom::value);
  }

  void watch_joining() {
    if (++joining_ticks_ * kHeartbeatInterval > patience_) {
      return fail(Error(pb::Failure::NODE, "not all nodes joined within ", patience_.count(),
                        " s: ", membership_.progress())
                      .failure());
    }
    if (joining_ticks_ % kTicksBetweenReminders == 0) tell(membership_.progress());
  }

  void begin_round() {
    if (!round_) return;
    if (fatal_) return end_round(fatal_);
    if (membership_.missing() > 0) return;
    if (round_->gathers) return gather();
    ++ticket_;
    bundles_.assign(seats_.size(), nullptr);
    // Rank 0 comes last: once its bus has set it to work, the others' commands would have to wait.
    for (auto order = round_->commands.rbegin(); order != round_->commands.rend(); ++order) {
      if (!round_->posts) awaited_.insert(order->rank);
      dispatch(std::move(*order));
    }
    if (awaited_.empty()) end_round(std::nullopt);
  }

  void gather() {
    if (std::ssize(requests_) < membership_.size() - 1) return;
    std::vector<pb::Request> requests(membership_.size());
    for (auto& [rank, request] : std::exchange(requests_, {}))
      requests.at(rank) = std::move(request);
    end_round(std::nullopt, std::move(requests));
  }

  /// Callers that wait for one another do so only for a time.
  void watch_barrier() {
    const bool is_waiting = round_ ? round_->gathers : !requests_.empty();
    barrier_ticks_ = is_waiting ? barrier_ticks_ + 1 : 0;
    if (barrier_ticks_ * kHeartbeatInterval <= patience_) return;
    int late = round_ ? 1 : 0;
    while (requests_.contains(late)) ++late;
    fail(membership_.lost(
        late, cat("has not made its call within ", patience_.count(), " s of the others")));
  }

  void dispatch(RankCommand order) {
    order.command.set_ticket(ticket_);
    const bool is_of_a_run =
        order.command.has_run() || order.command.has_cancel() || order.command.has_finish();
    if (!order.bundle && !is_of_a_run) {
      return send(seats_.at(order.rank).carrier, std::move(order.command));
    }
    pb::Envelope envelope;
    if (order.command.has_run())
      envelope.set_profiling(round_->is_traced ? pb::Envelope::ON : pb::Envelope::OFF);
    *envelope.mutable_command() = std::move(order.command);
    send(bus_, int32_t{order.rank}, std::move(envelope), std::move(order.bundle));
  }

  /// Rank 0 alone decides, since the commit is there. It goes the way that the run went.
  void cancel() {
    if (awaited_.empty()) return;
    RankCommand order;
    order.command.mutable_cancel();
    dispatch(std::move(order));
  }

  void collect(const pb::CommandResult& command_result, BundlePtr bundle) {
    if (command_result.failure().fatal()) return fail(command_result.failure());
    if (command_result.ticket() != ticket_ || awaited_.empty()) return;
    if (command_result.has_failure()) return end_round(command_result.failure());
    if (!command_result.events().empty()) traced_.push_back(command_result);
    bundles_.at(command_result.rank()) = std::move(bundle);
    awaited_.erase(command_result.rank());
    if (awaited_.empty()) end_round(std::nullopt);
  }

  /// Adds what a lost node has said last, whoever has noticed the loss.
  pb::Failure explained(pb::Failure failure) const {
    const int rank = failure.rank();
    if (failure.kind() != pb::Failure::NODE || rank <= 0 || rank >= std::ssize(seats_))
      return failure;
    const News& news = seats_[rank].news;
    if (!news.ending.empty()) {
      failure = membership_.lost(rank, news.ending);
    } else if (news.names_signals && failure.message().find(") is gone") != std::string::npos) {
      failure.mutable_message()->append(
          "; it named no signal, so most likely it was killed by SIGKILL, by someone or for lack "
          "of memory");
    }
    failure.mutable_message()->append(news.account);
    return failure;
  }

  /// The first cause is the one that is kept.
  void fail(const pb::Failure& cause) {
    if (fatal_) return;
    const pb::Failure failure = explained(cause);
    log::line(log::Level::kInfo, 0, "coordinator", failure.message());
    fatal_ = failure;
    on_failure_(failure);
    for (const Seat& seat : seats_) {
      if (seat.heartbeat) caf::anon_send(seat.heartbeat, failure);
    }
    if (round_) end_round(fatal_);
  }

  void end_round(std::optional<pb::Failure> failure, std::vector<pb::Request> requests = {}) {
    barrier_ticks_ = 0;
    awaited_.clear();
    std::exchange(round_, nullptr)
        ->result.set_value({std::move(failure), ticket_, std::move(bundles_),
                            std::exchange(traced_, {}), membership_.nodes(), std::move(requests)});
  }

  Membership membership_;
  std::chrono::duration<double> patience_;
  bool is_cluster_;
  bool restarts_;
  bool saves_on_sigterm_;
  /// By rank.
  std::vector<Seat> seats_;
  std::function<void(const pb::Failure&)> on_failure_;
  int64_t joining_ticks_ = 0;
  std::map<int, pb::Request> requests_;
  int64_t barrier_ticks_ = 0;
  MessageBus bus_;
  RoundPtr round_;
  uint64_t ticket_ = 0;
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
