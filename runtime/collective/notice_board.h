#pragma once

#include <string>

#include "runtime/collective/communicator.h"
#include "runtime/rpc/post.h"

namespace tugline {

/// Through a resident of rank 0. `group` keeps its keys apart from those of others.
class BoardRendezvous final : public Rendezvous {
 public:
  BoardRendezvous(Post& post, std::string group) : post_(post), group_(std::move(group)) {}

  void publish(const std::string& key, const std::string& value) override;
  std::string await(const std::string& key) override;

 private:
  Post& post_;
  std::string group_;
};

}  // namespace tugline
