#include "actors/system/rank_context.h"
#include "runtime/base/error.h"
#include "runtime/rpc/relay.h"
#include "runtime/transport/identity.h"

namespace tugline {
namespace {

uint64_t round_of(const pb::Envelope& envelope) {
  if (envelope.has_task()) return envelope.task().attempt();
  if (envelope.has_relay()) return envelope.relay().round_id();
  return envelope.has_command() ? envelope.command().round_id()
                                : envelope.command_result().round_id();
}

bool is_rpc(const pb::Envelope& envelope) { return envelope.has_request() || envelope.has_reply(); }

/// A dataset comes with the Python that it needs, and only once.
bool brings_dataset(const pb::Relay& relay) {
  return !relay.commands().empty() && relay.commands(0).command().load_feeds().has_extensions();
}

/// Carries every message on a step's critical path, and all tensors, to and from other ranks.
class MessageBusActor final : public ComputeActor<MessageBus> {
 public:
  MessageBusActor(caf::actor_config& config, RankContext* context)
      : ComputeActor(config, context->loop), context_(*context) {}

  behavior_type make_behavior() override {
    return {
        [this](int32_t rank, pb::Envelope& envelope, BundlePtr& bundle) {
          const uint64_t round_id = round_of(envelope);
          const bool has_no_round = is_rpc(envelope);
          envelope.set_sender(context_.rank);
          try {
            if (rank == context_.rank || is_for_merger(envelope))
              return deliver(envelope, std::move(bundle));
            if (!is_for_sequencer(envelope)) return transmit(rank, envelope, bundle.get());
            context_.sequencer()->send({rank, std::move(envelope), std::move(bundle)});
          } catch (const std::exception& error) {
            pb::Failure failure = to_failure(error);
            // Only the end of the job can tell the sender of an RPC that it is lost.
            if (has_no_round) failure.set_fatal(true);
            context_.report("bus", round_id, std::move(failure));
          }
        },
        [this](PollAtom) {
          try {
            poll();
          } catch (const std::exception& error) {
            // A frame or a transfer is lost, and we cannot tell whose.
            context_.loop.watch(&context_.links, nullptr, this, false);
            pb::Failure failure = to_failure(error);
            failure.set_fatal(true);
            context_.report("bus", context_.round_id, std::move(failure));
          }
        },
    };
  }

  void on_exit() override {
    context_.loop.watch(nullptr, nullptr, {}, false);
    early_.clear();
    merger_.reset();
  }

 private:
  bool is_for_sequencer(const pb::Envelope& envelope) const {
    return context_.sequencer() != nullptr && envelope.has_task() &&
           envelope.task().signal() != pb::DATA_IS_USELESS;
  }

  bool is_for_merger(const pb::Envelope& envelope) const {
    return merger_ && envelope.has_command_result() && round_of(envelope) == merger_->round_id();
  }

  /// The children come first: once this rank computes, their commands would have to wait.
  void relay(pb::Envelope& envelope, BundlePtr bundle) {
    const uint64_t round_id = round_of(envelope);
    RelayParts parts =
        split_relay({context_.rank, std::move(*envelope.mutable_relay()), std::move(bundle)});
    merger_.emplace(round_id, parts);
    parent_ = envelope.sender();
    envelope.set_sender(context_.rank);
    for (RelayMessage& child : parts.children) {
      *envelope.mutable_relay() = std::move(child.relay);
      transmit(child.rank, envelope, child.bundle.get());
    }
    send(context_.carrier, std::move(parts.own.command), std::move(parts.own.bundle));
  }

  /// Failures take no part in this: they go straight to the coordinator.
  void take_result(pb::Envelope& envelope, BundlePtr bundle) {
    const bool is_merged = is_for_merger(envelope);
    std::optional<RankResult> done{
        {std::move(*envelope.mutable_command_result()), std::move(bundle)}};
    if (is_merged) done = merger_->add(*std::move(done));
    if (!done) return;
    if (is_merged) merger_.reset();
    if (context_.rank == 0) {
      send(caf::actor_cast<Coordinator>(context_.coordinator), std::move(done->result),
           std::move(done->bundle));
    } else if (is_merged) {
      envelope.set_sender(context_.rank);
      *envelope.mutable_command_result() = std::move(done->result);
      transmit(parent_, envelope, done->bundle.get());
    }
  }

  void advance(GpuSequencer& sequencer) {
    sequencer.advance({
        .transmit =
            [&](EdgeMessage& edge) { transmit(edge.rank, edge.envelope, edge.bundle.get()); },
        .deliver = [&](EdgeMessage& edge) { hand_to_task(edge.envelope, std::move(edge.bundle)); },
        .wake = [&](int64_t task) { send(context_.tasks.at(task).interceptor, TurnAtom::value); },
        .halt = [&] { context_.state->halt(); },
    });
  }

  void transmit(int rank, pb::Envelope& envelope, const TensorBundle* bundle) {
    const bool is_one_off = envelope.has_command_result() || envelope.command().has_store() ||
                            brings_dataset(envelope.relay()) ||
                            (is_rpc(envelope) && envelope.attachment().one_off());
    log::line(log::Level::kTrace, context_.rank, "bus", "sends a message to rank ", rank);
    envelope.clear_attachment();
    const bool is_traced = context_.tracer.is_on() && bundle != nullptr && envelope.has_task();
    const int64_t begin = is_traced ? Tracer::now_ns() : 0;
    context_.links.at(rank)->send(envelope, bundle, is_one_off);
    if (is_traced) trace(pb::TraceEvent::SEND, envelope, begin);
  }

  void trace(pb::TraceEvent::Kind kind, const pb::Envelope& envelope, int64_t begin_ns) {
    const pb::TaskMessage& message = envelope.task();
    const std::string* own = &context_.tasks.at(message.source()).name;
    const std::string* peer = &context_.tasks.at(message.target()).name;
    if (kind == pb::TraceEvent::RECEIVE) std::swap(own, peer);
    uint64_t bytes = 0;
    for (const pb::Span& span : envelope.attachment().header().spans()) bytes += span.size();
    if (envelope.gpu_attachment().is_direct()) bytes += envelope.gpu_attachment().size();
    context_.tracer.add(kind, *own, *peer, message.scope(), begin_ns, bytes);
  }

  void poll() {
    for (auto& [envelope, bundle] : std::exchange(early_, {})) deliver(envelope, std::move(bundle));
    pb::Envelope envelope;
    BundlePtr bundle;
    for (int peer = 0; peer < std::ssize(context_.links); ++peer) {
      Link* const link = context_.links[peer].get();
      try {
        while (link != nullptr && link->receive(envelope, bundle)) {
          log::line(log::Level::kTrace, context_.rank, "bus", "has a message from rank ", peer);
          deliver(envelope, std::move(bundle));
        }
      } catch (const Link::Lost& loss) {
        context_.report("bus", context_.round_id, loss_of(peer, loss));
      }
    }
    if (context_.sequencer() != nullptr) advance(*context_.sequencer());
  }

  pb::Failure loss_of(int peer, const Link::Lost& loss) const {
    const std::string witness = as_seen_by(context_.rank, context_.nodes.at(context_.rank));
    return node_failure(peer, context_.nodes.at(peer), loss.what() + witness);
  }

  void deliver(pb::Envelope& envelope, BundlePtr bundle) {
    // The rendezvous has already finished without this entry.
    if (envelope.has_rendezvous()) return;
    if (is_rpc(envelope))
      return context_.services.rpc().receive(std::move(envelope), std::move(bundle));
    if (envelope.profiling() != pb::Envelope::UNCHANGED)
      context_.tracer.set_enabled(envelope.profiling() == pb::Envelope::ON);
    if (envelope.has_command()) {
      send(context_.carrier, std::move(*envelope.mutable_command()), std::move(bundle));
    } else if (envelope.has_relay()) {
      relay(envelope, std::move(bundle));
    } else if (envelope.has_command_result()) {
      take_result(envelope, std::move(bundle));
    } else if (envelope.task().attempt() > context_.round_id) {
      early_.emplace_back(std::move(envelope), std::move(bundle));
    } else if (is_for_sequencer(envelope)) {
      const int sender = envelope.sender();
      context_.sequencer()->arrive({sender, std::move(envelope), std::move(bundle)});
    } else {
      hand_to_task(envelope, std::move(bundle));
    }
  }

  void hand_to_task(pb::Envelope& envelope, BundlePtr bundle) {
    if (envelope.task().attempt() != context_.state->attempt()) return;
    if (context_.tracer.is_on() && bundle)
      trace(pb::TraceEvent::RECEIVE, envelope, Tracer::now_ns());
    const Interceptor& target = context_.tasks.at(envelope.task().target()).interceptor;
    send(target, std::move(*envelope.mutable_task()), std::move(bundle));
  }

  RankContext& context_;
  /// Edge messages from ranks that began a run before this one heard of it.
  std::vector<std::pair<pb::Envelope, BundlePtr>> early_;
  /// For the latest round that was relayed, until its results have gone to `parent_`.
  std::optional<ResultMerger> merger_;
  int parent_ = 0;
};

}  // namespace

MessageBus spawn_message_bus(RankContext& context) {
  return context.system.actors().spawn<MessageBusActor>(&context);
}

}  // namespace tugline
