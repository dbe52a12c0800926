#pragma once

#include <poll.h>

#include <cstddef>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "messages/cluster.pb.h"
#include "runtime/transport/connection.h"

namespace tugline {

/// A byte stream to and from one other rank, for collectives. It is separate from their `Link`,
/// which the compute thread serves only between tasks. One thread uses it at a time, and it never
/// blocks: that thread waits for all its channels in one `poll`.
class Channel {
 public:
  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;
  virtual ~Channel() = default;

  /// The other end's rank in the job.
  int peer() const { return peer_; }

  /// These move as much as they can of `head` and then of `body`, and return how much that was.
  /// They throw if the connection has ended and nothing more can move.
  virtual size_t write(std::span<const std::byte> head, std::span<const std::byte> body) = 0;
  virtual size_t read(std::span<std::byte> head, std::span<std::byte> body) = 0;

  /// Returns what to poll for until it can read or write, or nothing if it already can.
  virtual std::optional<pollfd> prepare_to_sleep(bool reads, bool writes) = 0;
  /// Call this with the result of that `poll`.
  virtual void wake_up(const pollfd& polled);

  /// Shuts the connection down, which wakes both ends. Any thread may call it.
  void shut_down() const;
  /// Shuts the connection down because the peer is lost. This end then throws `cause`.
  void fail(pb::Failure cause);

 protected:
  Channel(int peer, Connection connection) : peer_(peer), connection_(std::move(connection)) {}

  int socket() const { return connection_.socket.get(); }
  /// Returns `moved`, or throws if that is 0 and the connection has ended.
  size_t unless_ended(size_t moved) const;
  [[noreturn]] void throw_ended(const std::string& cause = "was closed") const;

 private:
  int peer_;
  Connection connection_;
  bool has_ended_ = false;
  mutable std::mutex mutex_;
  std::optional<pb::Failure> loss_;
};

/// Indexed by peer rank. An entry is null unless the two ranks are in a group.
using Channels = std::vector<std::shared_ptr<Channel>>;

/// What a rank needs in order to form its groups.
struct CollectiveTransport {
  pb::Connect plan;
  Channels channels;
  /// The local address of the rank's connections to other hosts. Empty if all are over loopback.
  std::string outward_ip;
};

/// Creates a channel to a rank on another host.
std::unique_ptr<Channel> make_socket_channel(int peer, Connection connection);

/// Creates the memory file for one direction of a memory channel. The rank has `channels` in all.
FileDescriptor make_channel_outbox(size_t channels);
/// Creates a channel to a process on this host. The data goes through the memory files. The Unix
/// socket only wakes a sleeping peer, and detects its exit.
std::unique_ptr<Channel> make_memory_channel(int peer, Connection connection,
                                             const FileDescriptor& outbox,
                                             const FileDescriptor& inbox);

}  // namespace tugline
