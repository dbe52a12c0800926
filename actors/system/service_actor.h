#pragma once

#include <pthread.h>

#include <memory>
#include <stop_token>

#include "actors/protocol.h"
#include "runtime/rpc/router.h"

namespace tugline {

class Scheduler;
struct CollectiveTransport;

template <class Request>
using ResultOf = caf::result<ReplyOf<Request>, BundlePtr>;
template <class Request>
using PromiseOf = caf::typed_response_promise<ReplyOf<Request>, BundlePtr>;

/// The base of an actor that translates requests into calls of a plain class, which only it uses.
template <class Handle, class Service>
class ServiceActor : public Handle::base {
 public:
  ServiceActor(caf::actor_config& config, const char* thread_name, std::unique_ptr<Service> owned)
      : Handle::base(config), service(std::move(owned)), thread_name_(thread_name) {}

  void initialize() override {
    if (this->getf(caf::abstract_actor::is_detached_flag))
      pthread_setname_np(pthread_self(), thread_name_);
    Handle::base::initialize();
  }

  void on_exit() override { service.reset(); }

  /// Makes the handler that replies with what `method` returns or throws.
  template <class Returned, class Request, class... Tensors>
  auto serve(Returned (Service::*method)(const Request&, const Tensors&...)) {
    return [this, method](const Request& request, BundlePtr& tensors) -> ResultOf<Request> {
      // Shared memory goes back to the sender before the reply does.
      const BundlePtr given = std::move(tensors);
      try {
        Reply<ReplyOf<Request>> reply{
            ((*service).*method)(request, static_cast<const Tensors&>(given)...)};
        return {std::move(reply.message), std::move(reply.tensors)};
      } catch (const std::exception& error) {
        return to_caf_error(error);
      }
    };
  }

  std::unique_ptr<Service> service;

 private:
  const char* thread_name_;
};

/// Gives the actor a thread of its own, unless the system's scheduler is stepped by a test.
template <class Actor, class... Arguments>
auto spawn_detached(caf::actor_system& system, Arguments&&... arguments) {
  return system.scheduler().detaches_utility_actors()
             ? system.spawn<Actor, caf::detached>(std::forward<Arguments>(arguments)...)
             : system.spawn<Actor>(std::forward<Arguments>(arguments)...);
}

/// In a forked child, the shard takes over the rows of `inherited`, a shard of the parent's.
TableShardActor spawn_table_shard(caf::actor_system& system, const TableShardActor& inherited = {});
DenseShardActor spawn_dense_shard(caf::actor_system& system);
/// `rpc` must outlive the worker.
WorkerActor spawn_worker(caf::actor_system& system, RpcRouter& rpc, CollectiveTransport transport,
                         std::stop_token interrupt);
PrefetcherActor spawn_prefetcher(caf::actor_system& system, WorkerActor worker);
RendezvousStoreActor spawn_rendezvous_store(caf::actor_system& system);
SnapshotStoreActor spawn_snapshot_store(caf::actor_system& system, StateSource source);
SchedulerActor spawn_scheduler(caf::actor_system& system, std::shared_ptr<Scheduler> scheduler);

}  // namespace tugline
