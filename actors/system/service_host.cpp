#include "actors/system/service_host.h"

#include "actors/system/system.h"

namespace tugline {
namespace {

/// The sender of one request, as the actor sees it. It has no mailbox: the response goes to the
/// router on the responding thread, which saves a thread hop.
template <class Message>
class ReplySink final : public caf::monitorable_actor {
 public:
  ReplySink(caf::actor_config& config, RpcRouter::OnReply on_reply)
      : monitorable_actor(config), on_reply_(std::move(on_reply)) {}

  using monitorable_actor::enqueue;
  void enqueue(caf::mailbox_element_ptr response, caf::execution_unit* /*host*/) override {
    caf::type_erased_tuple& content = response->content();
    if (content.match_elements<Message, BundlePtr>()) {
      return reply(std::move(content.get_mutable_as<Message>(0)),
                   std::move(content.get_mutable_as<BundlePtr>(1)));
    }
    if (!content.match_elements<caf::error>()) return;
    const caf::message& context = content.get_as<caf::error>(0).context();
    if (context.match_elements<pb::Failure>()) reply(pb::Failure(context.get_as<pb::Failure>(0)));
  }

  /// The actor has exited, or has dropped its promise.
  void on_destroy() override {
    if (!on_reply_) return;
    reply(pb::Failure(Error(pb::Failure::INTERNAL, "an actor has dropped a request").failure()));
  }

 private:
  void reply(google::protobuf::Message&& body, BundlePtr tensors = nullptr) {
    pb::RpcReply reply;
    set_body(reply, std::move(body));
    std::exchange(on_reply_, nullptr)(std::move(reply), std::move(tensors));
  }

  RpcRouter::OnReply on_reply_;
};

/// Sends `body` to `actor` if it is the request of this signature.
template <class Request>
bool try_request(caf::typed_mpi<caf::detail::type_list<Request, BundlePtr>,
                                caf::output_tuple<ReplyOf<Request>, BundlePtr>> /*signature*/,
                 const caf::actor& actor, google::protobuf::Message* body, BundlePtr& tensors,
                 const RpcRouter::OnReply& on_reply) {
  auto* request = dynamic_cast<Request*>(body);
  if (request == nullptr) return false;
  caf::actor_system& system = actor.home_system();
  caf::actor_config config;
  auto sink = caf::make_actor<ReplySink<ReplyOf<Request>>, caf::strong_actor_ptr>(
      system.next_actor_id(), system.node(), &system, config, on_reply);
  actor->eq_impl(caf::make_message_id(1), std::move(sink), nullptr, std::move(*request),
                 std::move(tensors));
  return true;
}

/// A signature without a reply is for messages within the process.
template <class Inputs>
bool try_request(caf::typed_mpi<Inputs, caf::output_tuple<void>> /*signature*/,
                 auto&&... /*rest*/) {
  return false;
}

}  // namespace

ServiceHost::ServiceHost(caf::actor_system& system, RpcRouter::Transmit transmit)
    : system_(system), rpc_(std::bind_front(&ServiceHost::dispatch, this), std::move(transmit)) {}

void ServiceHost::open(int rank, CollectiveTransport transport, StateSource state) {
  const std::scoped_lock lock(mutex_);
  rpc_.set_rank(rank);
  transport_ = std::move(transport);
  state_ = std::move(state);
}

void ServiceHost::set_scheduler(std::shared_ptr<Scheduler> scheduler) {
  const std::scoped_lock lock(mutex_);
  scheduler_ = std::move(scheduler);
}

template <class... Signatures>
const ServiceHost::Hosted& ServiceHost::add(pb::ActorAddress::Kind kind, int id,
                                            caf::typed_actor<Signatures...> actor,
                                            std::stop_source interrupt) {
  System::release_this_thread();
  const auto untyped = caf::actor_cast<caf::actor>(std::move(actor));
  auto request = [untyped](auto* body, BundlePtr& tensors, const RpcRouter::OnReply& on_reply) {
    return (try_request(Signatures(), untyped, body, tensors, on_reply) || ...);
  };
  return actors_[{kind, id}] = {untyped, std::move(interrupt), request};
}

const ServiceHost::Hosted& ServiceHost::find_or_spawn(pb::ActorAddress::Kind kind, int id) {
  if (const auto found = actors_.find({kind, id}); found != actors_.end()) return found->second;
  switch (kind) {
    case pb::ActorAddress::TABLE_SHARD:
      return add(kind, id, spawn_table_shard(system_));
    case pb::ActorAddress::DENSE_SHARD:
      return add(kind, id, spawn_dense_shard(system_));
    case pb::ActorAddress::WORKER: {
      const std::stop_source interrupt;
      return add(kind, id,
                 spawn_worker(system_, rpc_, std::exchange(transport_, {}), interrupt.get_token()),
                 interrupt);
    }
    case pb::ActorAddress::PREFETCHER: {
      const caf::actor& worker = find_or_spawn(pb::ActorAddress::WORKER, id).actor;
      return add(kind, id, spawn_prefetcher(system_, caf::actor_cast<WorkerActor>(worker)));
    }
    case pb::ActorAddress::RENDEZVOUS_STORE:
      return add(kind, id, spawn_rendezvous_store(system_));
    case pb::ActorAddress::SNAPSHOT_STORE:
      return add(kind, id, spawn_snapshot_store(system_, state_));
    case pb::ActorAddress::SCHEDULER:
      TUGLINE_CHECK(scheduler_ != nullptr, "a request has reached a rank that has no scheduler");
      return add(kind, id, spawn_scheduler(system_, scheduler_));
    default:
      throw Error(pb::Failure::INTERNAL, "a request is for an unknown kind of actor, ", int{kind});
  }
}

void ServiceHost::dispatch(pb::RpcRequest& request, BundlePtr tensors,
                           const RpcRouter::OnReply& on_reply) {
  const pb::ActorAddress& to = request.to();
  std::unique_lock lock(mutex_);
  // The router has already failed the request.
  if (rpc_.is_closed()) return;
  const Hosted& hosted = find_or_spawn(to.kind(), to.id());
  lock.unlock();
  if (request.has_interrupt()) {
    hosted.interrupt.request_stop();
    pb::RpcReply reply;
    reply.mutable_done();
    return on_reply(std::move(reply), nullptr);
  }
  google::protobuf::Message* body = body_of(request);
  if (hosted.request(body, tensors, on_reply)) return;
  throw Error(pb::Failure::INTERNAL, pb::ActorAddress::Kind_Name(to.kind()), " ", to.id(),
              " of rank ", to.rank(), " does not know the request ",
              body != nullptr ? body->GetDescriptor()->name() : "that it was sent");
}

void ServiceHost::adopt_table_shards(const ServiceHost& inherited) {
  // The other host's lock is not taken, since a thread that the child lacks may hold it.
  const std::scoped_lock lock(mutex_);
  for (const auto& [key, hosted] : inherited.actors_) {
    if (key.first != pb::ActorAddress::TABLE_SHARD) continue;
    add(pb::ActorAddress::TABLE_SHARD, key.second,
        spawn_table_shard(system_, caf::actor_cast<TableShardActor>(hosted.actor)));
  }
}

void ServiceHost::stop() {
  rpc_.close(Error(pb::Failure::NODE, "the job has ended").failure());
  const std::scoped_lock lock(mutex_);
  for (const auto& [key, hosted] : actors_) {
    hosted.interrupt.request_stop();
    caf::anon_send_exit(hosted.actor, caf::exit_reason::user_shutdown);
  }
}

void ServiceHost::join() {
  const caf::scoped_actor self(system_);
  for (const auto& [key, hosted] : actors_) self->wait_for(hosted.actor);
}

}  // namespace tugline
