#pragma once

#include <atomic>
#include <map>
#include <string>
#include <vector>

#include "runtime/collective/communicator.h"
#include "runtime/transport/link.h"

namespace tugline {

/// Over the job's own links, whose ends have proved the secret. It reads them itself, so it is for
/// the time when they are open and carry nothing else yet.
class LinkRendezvous final : public Rendezvous {
 public:
  using Notes = std::map<std::string, std::string>;

  /// `peers` lead to the group's other ranks. `notes` keeps all that is heard. Once `stop` is set,
  /// a wait throws.
  LinkRendezvous(std::vector<Link*> peers, Notes& notes, const std::atomic<bool>& stop)
      : peers_(std::move(peers)), stop_(stop), notes_(notes) {}

  void publish(const std::string& key, const std::string& value) override;
  std::string await(const std::string& key) override;

 private:
  std::vector<Link*> peers_;
  const std::atomic<bool>& stop_;
  Notes& notes_;
};

}  // namespace tugline
