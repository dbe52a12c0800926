#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <unordered_map>

#include "actors/system/system.h"
#include "runtime/rpc/post.h"
#include "runtime/transport/channel.h"

namespace tugline {

/// A rank's end of the post: it sends letters by the bus, and owns the rank's residents.
class PostOffice final : public Post {
 public:
  explicit PostOffice(System& system) : system_(system) {}

  void open(MessageBus bus, CollectiveTransport transport);
  /// For the bus.
  void deliver(int sender, const pb::Letter& letter, BundlePtr bundle);
  /// From any thread: all that wait, and all that ask from now on, get the first such cause.
  void close(pb::Failure cause);
  /// Closes it, and waits for the residents to end.
  void dismiss_residents();
  /// Takes the residents of a kind from a forked child's copy of its parent's office. They must
  /// hold no reference to that.
  void adopt(pb::Addressee::Kind kind, PostOffice& inherited);

  std::future<Letter> ask(const pb::Addressee& to, Letter request) override;
  void employ(pb::Addressee::Kind kind, ResidentMaker make) override;
  const std::atomic<bool>& stopping() const override { return stopping_; }
  CollectiveTransport take_transport() override;

  /// For a resident's actor.
  void send(int rank, const pb::Letter& letter, BundlePtr bundle);

 private:
  struct Home {
    std::shared_ptr<Resident> resident;
    ResidentActor actor;
  };

  System& system_;
  std::atomic<bool> stopping_ = false;
  std::mutex mutex_;
  MessageBus bus_;
  CollectiveTransport transport_;
  uint64_t last_number_ = 0;
  std::unordered_map<uint64_t, std::promise<Letter>> awaited_;
  std::map<int, ResidentMaker> makers_;
  /// By kind and id.
  std::map<std::pair<int, int>, Home> homes_;
  std::optional<pb::Failure> ending_;
};

}  // namespace tugline
