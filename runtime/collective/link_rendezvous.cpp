#include "runtime/collective/link_rendezvous.h"

#include <chrono>
#include <thread>

namespace tugline {

void LinkRendezvous::publish(const std::string& key, const std::string& value) {
  store_[key] = value;
  for (Link* peer : peers_) {
    pb::Envelope envelope;
    envelope.mutable_rendezvous()->set_key(key);
    envelope.mutable_rendezvous()->set_value(value);
    peer->send(envelope, nullptr, true);
  }
}

std::string LinkRendezvous::await(const std::string& key) {
  pb::Envelope envelope;
  BundlePtr bundle;
  while (true) {
    for (Link* peer : peers_) {
      while (peer->receive(envelope, bundle))
        store_[envelope.rendezvous().key()] = envelope.rendezvous().value();
    }
    if (const auto entry = store_.find(key); entry != store_.end()) return entry->second;
    if (stop_) throw Error(pb::Failure::CANCELLED, "cancelled");
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

}  // namespace tugline
