#pragma once

#include <map>
#include <mutex>

#include "actors/system/service_actor.h"
#include "runtime/transport/channel.h"

namespace tugline {

/// Owns a rank's router and its service actors. It spawns each actor on its first request, turns
/// requests into typed CAF messages, and turns the responses into replies. Any thread may use it.
class ServiceHost {
 public:
  ServiceHost(caf::actor_system& system, RpcRouter::Transmit transmit);

  RpcRouter& rpc() { return rpc_; }

  /// Call it once the rank is connected. The rank's first worker gets `transport`.
  void open(int rank, CollectiveTransport transport, StateSource state);
  void set_scheduler(std::shared_ptr<Scheduler> scheduler);
  /// In a forked child, takes over the table shards from its copy of the parent's host.
  void adopt_table_shards(const ServiceHost& inherited);

  /// Closes the router, interrupts the actors and tells them to exit. Call `join` next.
  void stop();
  void join();

 private:
  struct Hosted {
    caf::actor actor;
    mutable std::stop_source interrupt;
    /// Sends a request, and returns false if the actor's interface lacks its type.
    std::function<bool(google::protobuf::Message*, BundlePtr&, const RpcRouter::OnReply&)> request;
  };

  void dispatch(pb::RpcRequest& request, BundlePtr tensors, const RpcRouter::OnReply& on_reply);
  const Hosted& find_or_spawn(pb::ActorAddress::Kind kind, int id);
  template <class... Signatures>
  const Hosted& add(pb::ActorAddress::Kind kind, int id, caf::typed_actor<Signatures...> actor,
                    std::stop_source interrupt = {});

  caf::actor_system& system_;
  RpcRouter rpc_;
  std::mutex mutex_;
  CollectiveTransport transport_;
  StateSource state_;
  std::shared_ptr<Scheduler> scheduler_;
  /// By kind and id. Entries never change, and none is added once the router is closed.
  std::map<std::pair<int, int>, Hosted> actors_;
};

}  // namespace tugline
