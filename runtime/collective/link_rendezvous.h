#pragma once

#include <atomic>
#include <map>
#include <string>
#include <vector>

#include "runtime/collective/communicator.h"
#include "runtime/transport/link.h"

namespace tugline {

/// A rendezvous over the job's own authenticated links. It reads the links directly, so it may be
/// used only at start-up, before they carry other traffic.
class LinkRendezvous final : public Rendezvous {
 public:
  using Store = std::map<std::string, std::string>;

  /// `peers` are the links to the group's other ranks. `store` keeps every entry that is received.
  /// Once `stop` is set, a wait throws.
  LinkRendezvous(std::vector<Link*> peers, Store& store, const std::atomic<bool>& stop)
      : peers_(std::move(peers)), stop_(stop), store_(store) {}

  void publish(const std::string& key, const std::string& value) override;
  std::string await(const std::string& key) override;

 private:
  std::vector<Link*> peers_;
  const std::atomic<bool>& stop_;
  Store& store_;
};

}  // namespace tugline
