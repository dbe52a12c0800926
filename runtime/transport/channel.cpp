#include "runtime/transport/channel.h"

#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cerrno>
#include <system_error>

#include "runtime/base/error.h"
#include "runtime/transport/shared_memory.h"
#include "runtime/transport/shm_queue.h"

namespace tugline {
namespace {

// A rank's outboxes share this total, within the bounds for each one.
constexpr size_t kBytesOfAllOutboxes = size_t{4} << 20;
constexpr size_t kMinOutboxBytes = size_t{32} << 10;
constexpr size_t kMaxOutboxBytes = size_t{1} << 20;
// Data is copied in chunks of this size, so the peer can read one while the next is written.
constexpr size_t kBytesInACopy = size_t{64} << 10;

class SocketChannel final : public Channel {
 public:
  SocketChannel(int peer, Connection connection) : Channel(peer, std::move(connection)) {}

  size_t write(std::span<const std::byte> head, std::span<const std::byte> body) override {
    Parts parts(head, body);
    return moved(sendmsg(socket(), &parts.message, MSG_DONTWAIT | MSG_NOSIGNAL));
  }

  size_t read(std::span<std::byte> head, std::span<std::byte> body) override {
    Parts parts(head, body);
    const ssize_t count = recvmsg(socket(), &parts.message, MSG_DONTWAIT);
    if (count == 0) throw_ended();
    return moved(count);
  }

  std::optional<pollfd> prepare_to_sleep(bool reads, bool writes) override {
    const int events = POLLRDHUP | (reads ? POLLIN : 0) | (writes ? POLLOUT : 0);
    return pollfd{socket(), static_cast<int16_t>(events), 0};
  }

 private:
  struct Parts {
    Parts(std::span<const std::byte> head, std::span<const std::byte> body)
        : both{{{const_cast<std::byte*>(head.data()), head.size()},
                {const_cast<std::byte*>(body.data()), body.size()}}} {
      message.msg_iov = both.data();
      message.msg_iovlen = both.size();
    }

    std::array<iovec, 2> both;
    msghdr message{};
  };

  size_t moved(ssize_t count) const {
    if (count >= 0) return count;
    if (errno == EAGAIN || errno == EINTR) return unless_ended(0);
    throw_ended("broke: " + std::generic_category().message(errno));
  }
};

/// One direction of a memory channel: a cache line that says if its writer sleeps, then a queue.
class SharedBuffer {
 public:
  explicit SharedBuffer(const FileDescriptor& file)
      : mapping_(file, 0, memory_file_size(file)),
        queue_(mapping_.bytes().subspan(ShmQueue::kCacheLine)) {}

  std::atomic<uint32_t>& writer_sleeps() const { return mapping_.as<std::atomic<uint32_t>>(); }
  const ShmQueue& queue() const { return queue_; }

 private:
  Mapping mapping_;
  ShmQueue queue_;
};

class MemoryChannel final : public Channel {
 public:
  MemoryChannel(int peer, Connection connection, const FileDescriptor& outbox,
                const FileDescriptor& inbox)
      : Channel(peer, std::move(connection)), out_(outbox), in_(inbox) {}

  size_t write(std::span<const std::byte> head, std::span<const std::byte> body) override {
    return copy(head, body, [this](auto bytes) { return out_.queue().write(bytes); });
  }

  size_t read(std::span<std::byte> head, std::span<std::byte> body) override {
    return copy(head, body, [this](auto space) { return in_.queue().read(space); });
  }

  std::optional<pollfd> prepare_to_sleep(bool reads, bool writes) override {
    out_.writer_sleeps().store(1, std::memory_order_relaxed);
    // Pairs with the fence in wake_peer(): we see what the peer has moved, or it sees us asleep.
    std::atomic_thread_fence(std::memory_order_seq_cst);
    if ((reads && in_.queue().has_bytes()) || (writes && out_.queue().has_room())) {
      out_.writer_sleeps().store(0, std::memory_order_relaxed);
      return std::nullopt;
    }
    return pollfd{socket(), POLLIN | POLLRDHUP, 0};
  }

  void wake_up(const pollfd& polled) override {
    Channel::wake_up(polled);
    out_.writer_sleeps().store(0, std::memory_order_relaxed);
    std::array<char, 64> calls{};
    if ((polled.revents & POLLIN) != 0) recv(socket(), calls.data(), calls.size(), MSG_DONTWAIT);
  }

 private:
  template <class Bytes, class Copy>
  size_t copy(Bytes head, Bytes body, const Copy& copy_some) const {
    size_t count = copy_some(head);
    if (count == head.size()) count += copy_some(body.first(std::min(body.size(), kBytesInACopy)));
    if (count > 0) wake_peer();
    return unless_ended(count);
  }

  void wake_peer() const {
    std::atomic_thread_fence(std::memory_order_seq_cst);
    std::atomic<uint32_t>& sleeps = in_.writer_sleeps();
    if (sleeps.load(std::memory_order_relaxed) == 0 || sleeps.exchange(0) == 0) return;
    // If this fails, the peer is gone, or earlier bytes will wake it.
    ::send(socket(), "", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
  }

  SharedBuffer out_;
  SharedBuffer in_;
};

}  // namespace

void Channel::wake_up(const pollfd& polled) {
  has_ended_ |= (polled.revents & (POLLRDHUP | POLLHUP | POLLERR)) != 0;
}

void Channel::shut_down() const {
  ::shutdown(socket(), SHUT_RDWR);
  if (connection_.tunnel) ::shutdown(connection_.tunnel->tcp_socket(), SHUT_RDWR);
}

void Channel::fail(pb::Failure cause) {
  const std::scoped_lock lock(mutex_);
  loss_ = std::move(cause);
  shut_down();
}

size_t Channel::unless_ended(size_t moved) const {
  if (moved == 0 && has_ended_) throw_ended();
  return moved;
}

void Channel::throw_ended(const std::string& cause) const {
  const std::scoped_lock lock(mutex_);
  if (loss_) throw Error(*loss_);
  // Not a NODE failure: the peer may have closed it because of a third rank.
  throw Error(pb::Failure::INTERNAL, "the connection to rank ", peer_, " ", cause);
}

std::unique_ptr<Channel> make_socket_channel(int peer, Connection connection) {
  return std::make_unique<SocketChannel>(peer, std::move(connection));
}

FileDescriptor make_channel_outbox(size_t channels) {
  const size_t capacity =
      std::clamp(std::bit_floor(kBytesOfAllOutboxes / channels), kMinOutboxBytes, kMaxOutboxBytes);
  return make_memory_file(ShmQueue::kCacheLine + ShmQueue::bytes_for(capacity));
}

std::unique_ptr<Channel> make_memory_channel(int peer, Connection connection,
                                             const FileDescriptor& outbox,
                                             const FileDescriptor& inbox) {
  return std::make_unique<MemoryChannel>(peer, std::move(connection), outbox, inbox);
}

}  // namespace tugline
