#pragma once

#include <string>

#include "runtime/collective/communicator.h"
#include "runtime/rpc/router.h"

namespace tugline {

/// A rendezvous through rank 0's store actor. `prefix` keeps the keys of different groups apart.
class StoreRendezvous final : public Rendezvous {
 public:
  StoreRendezvous(RpcRouter& rpc, std::string prefix) : rpc_(rpc), prefix_(std::move(prefix)) {}

  void publish(const std::string& key, const std::string& value) override {
    pb::RendezvousSet request;
    request.set_key(prefix_ + key);
    request.set_value(value);
    rpc_.call(store_, std::move(request)).get();
  }

  std::string await(const std::string& key) override {
    pb::RendezvousGet request;
    request.set_key(prefix_ + key);
    return rpc_.call(store_, std::move(request)).get().message.value();
  }

 private:
  RpcRouter& rpc_;
  std::string prefix_;
  pb::ActorAddress store_ = actor_address(pb::ActorAddress::RENDEZVOUS_STORE, 0);
};

}  // namespace tugline
