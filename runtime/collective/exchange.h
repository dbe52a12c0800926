#pragma once

#include <atomic>
#include <cstdint>
#include <span>
#include <vector>

#include "runtime/transport/channel.h"

namespace tugline {

/// Precedes each message. The receiver knows what to expect, and uses it only to detect a mismatch.
struct CallHeader {
  enum Call : uint32_t { kAllReduce = 1, kAllGather, kAllToAll, kBroadcast, kSend, kReduceScatter };

  bool operator==(const CallHeader&) const = default;

  Call call = {};
  /// The value of the `c10::ScalarType`.
  int32_t dtype = 0;
  uint64_t bytes = 0;
};

/// Moves a message to and from each peer of a group at once, on the caller's thread. All directions
/// advance together, so ranks that all send more than the channels hold cannot block each other.
class Exchange {
 public:
  /// `channels` is indexed by rank in the group. `spins` says that the thread has a core to itself.
  Exchange(Channels channels, bool spins);

  /// These only queue work for `finish`. The memory must stay valid until that returns.
  void send(int peer, const CallHeader& header, std::span<const std::byte> bytes);
  void receive(int peer, const CallHeader& header, std::span<std::byte> space);
  /// These append to the message that is being sent, or to the space for the one being received.
  void send_more(int peer, std::span<const std::byte> bytes);
  void receive_more(int peer, std::span<std::byte> space);

  /// Waits until all receives are complete, and makes progress on sends meanwhile.
  void finish_receiving() { run(/*until_sent=*/false); }
  /// Waits until all receives and sends are complete.
  void finish() { run(/*until_sent=*/true); }

  /// Shuts the channels down, so the peers' waits throw too. Any thread may call it.
  void interrupt();

 private:
  template <class Byte>
  struct Transfer {
    bool is_open() const { return header_left > 0 || !body.empty(); }
    std::span<std::byte> rest_of_header() {
      return std::as_writable_bytes(std::span(&header, 1)).last(header_left);
    }
    void advance(size_t bytes) {
      const size_t of_header = std::min(bytes, header_left);
      header_left -= of_header;
      body = body.subspan(bytes - of_header);
      if (body.empty() && next < later.size()) body = later[next++];
    }
    void append(std::span<Byte> bytes) {
      if (body.empty()) {
        body = bytes;
      } else if (!bytes.empty()) {
        later.push_back(bytes);
      }
    }

    CallHeader header = {};
    size_t header_left = 0;
    std::span<Byte> body = {};
    /// The body goes on with these, from `next` on.
    std::vector<std::span<Byte>> later = {};
    size_t next = 0;
  };

  struct Peer {
    /// Both return whether any bytes have moved.
    bool write_some();
    bool read_some();

    std::shared_ptr<Channel> channel;
    Transfer<const std::byte> out = {};
    Transfer<std::byte> in = {};
    CallHeader expected = {};
  };

  Peer& peer_at(int index);
  void run(bool until_sent);
  void sleep();

  std::vector<Peer> peers_;
  bool spins_;
  std::atomic<bool> is_interrupted_ = false;
};

}  // namespace tugline
