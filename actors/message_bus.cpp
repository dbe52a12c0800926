#include "actors/station.h"
#include "runtime/base/error.h"
#include "runtime/transport/identity.h"

namespace tugline {
namespace {

uint64_t ticket_of(const pb::Envelope& envelope) {
  if (envelope.has_task()) return envelope.task().attempt();
  return envelope.has_command() ? envelope.command().ticket() : envelope.outcome().ticket();
}

/// Carries all that lies on a step's path, and all tensors, between this rank and the others.
class MessageBusActor final : public ComputeActor<MessageBus> {
 public:
  MessageBusActor(caf::actor_config& config, Station* station)
      : ComputeActor(config, station->loop), station_(*station) {}

  behavior_type make_behavior() override {
    return {
        [this](int32_t rank, pb::Envelope& envelope, ParcelPtr& parcel) {
          const uint64_t ticket = ticket_of(envelope);
          const bool is_letter = envelope.has_letter();
          envelope.set_sender(station_.rank);
          try {
            if (rank == station_.rank) return deliver(envelope, std::move(parcel));
            if (!is_for_launcher(envelope)) return transmit(rank, envelope, parcel.get());
            station_.launcher()->send({rank, std::move(envelope), std::move(parcel)});
          } catch (const std::exception& error) {
            pb::Failure failure = to_failure(error);
            // No round would end for it, and its sender would wait for ever.
            if (is_letter) failure.set_fatal(true);
            station_.report("bus", ticket, std::move(failure));
          }
        },
        [this](PollAtom) {
          try {
            poll();
          } catch (const std::exception& error) {
            // A frame or a transfer is lost, and we cannot tell whose.
            station_.loop.watch(&station_.links, nullptr, this, false);
            pb::Failure failure = to_failure(error);
            failure.set_fatal(true);
            station_.report("bus", station_.ticket, std::move(failure));
          }
        },
    };
  }

  void on_exit() override {
    station_.loop.watch(nullptr, nullptr, {}, false);
    early_.clear();
  }

 private:
  bool is_for_launcher(const pb::Envelope& envelope) const {
    return station_.launcher() != nullptr && envelope.has_task() &&
           envelope.task().signal() != pb::DATA_IS_USELESS;
  }

  void advance(Launcher& launcher) {
    launcher.advance({
        .transmit = [&](Token& token) { transmit(token.rank, token.envelope, token.parcel.get()); },
        .deliver = [&](Token& token) { hand_to_task(token.envelope, std::move(token.parcel)); },
        .wake = [&](int64_t task) { send(station_.tasks.at(task).interceptor, TurnAtom::value); },
        .halt = [&] { station_.worker->halt(); },
    });
  }

  void transmit(int rank, pb::Envelope& envelope, const Parcel* parcel) {
    const bool is_weights =
        envelope.has_outcome() || envelope.command().has_store() || envelope.attachment().one_off();
    envelope.clear_attachment();
    const bool is_traced = station_.tracer.is_on() && parcel != nullptr && envelope.has_task();
    const int64_t begin = is_traced ? Tracer::now_ns() : 0;
    station_.links.at(rank)->send(envelope, parcel, is_weights);
    if (is_traced) trace(pb::TraceEvent::SEND, envelope, begin);
  }

  void trace(pb::TraceEvent::Kind kind, const pb::Envelope& envelope, int64_t begin_ns) {
    const pb::TaskMessage& message = envelope.task();
    const std::string* own = &station_.tasks.at(message.source()).name;
    const std::string* peer = &station_.tasks.at(message.target()).name;
    if (kind == pb::TraceEvent::RECEIVE) std::swap(own, peer);
    uint64_t bytes = 0;
    for (const pb::Span& span : envelope.attachment().header().spans()) bytes += span.size();
    if (envelope.gpu_attachment().is_direct()) bytes += envelope.gpu_attachment().size();
    station_.tracer.add(kind, *own, *peer, message.scope(), begin_ns, bytes);
  }

  void poll() {
    for (auto& [envelope, parcel] : std::exchange(early_, {})) deliver(envelope, std::move(parcel));
    pb::Envelope envelope;
    ParcelPtr parcel;
    for (int peer = 0; peer < std::ssize(station_.links); ++peer) {
      Link* const link = station_.links[peer].get();
      try {
        while (link != nullptr && link->receive(envelope, parcel))
          deliver(envelope, std::move(parcel));
      } catch (const Link::Lost& loss) {
        station_.report("bus", station_.ticket, blame(peer, loss));
      }
    }
    if (station_.launcher() != nullptr) advance(*station_.launcher());
  }

  pb::Failure blame(int peer, const Link::Lost& loss) const {
    const std::string witness = as_seen_by(station_.rank, station_.nodes.at(station_.rank));
    return node_failure(peer, station_.nodes.at(peer), loss.what() + witness);
  }

  void deliver(pb::Envelope& envelope, ParcelPtr parcel) {
    // It is for a rendezvous that is over, and did without it.
    if (envelope.has_note()) return;
    if (envelope.has_letter()) {
      const auto letter = Letter{envelope.letter()}.as<pb::Letter>();
      return station_.post.deliver(envelope.sender(), letter, std::move(parcel));
    }
    if (envelope.profiling() != pb::Envelope::UNCHANGED)
      station_.tracer.turn(envelope.profiling() == pb::Envelope::ON);
    if (envelope.has_command()) {
      send(station_.carrier, std::move(*envelope.mutable_command()), std::move(parcel));
    } else if (envelope.has_outcome()) {
      send(caf::actor_cast<Coordinator>(station_.coordinator),
           std::move(*envelope.mutable_outcome()), std::move(parcel));
    } else if (envelope.task().attempt() > station_.ticket) {
      early_.emplace_back(std::move(envelope), std::move(parcel));
    } else if (is_for_launcher(envelope)) {
      const int sender = envelope.sender();
      station_.launcher()->arrive({sender, std::move(envelope), std::move(parcel)});
    } else {
      hand_to_task(envelope, std::move(parcel));
    }
  }

  void hand_to_task(pb::Envelope& envelope, ParcelPtr parcel) {
    if (envelope.task().attempt() != station_.worker->attempt()) return;
    if (station_.tracer.is_on() && parcel)
      trace(pb::TraceEvent::RECEIVE, envelope, Tracer::now_ns());
    const Interceptor& target = station_.tasks.at(envelope.task().target()).interceptor;
    send(target, std::move(*envelope.mutable_task()), std::move(parcel));
  }

  Station& station_;
  /// Tokens from ranks that began a run before this one heard of it.
  std::vector<std::pair<pb::Envelope, ParcelPtr>> early_;
};

}  // namespace

MessageBus spawn_message_bus(Station& station) {
  return station.system.actors().spawn<MessageBusActor>(&station);
}

}  // namespace tugline
