#include "runtime/transport/tcp_link.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/socket.h>

#include <boost/asio/posix/stream_descriptor.hpp>
#include <boost/asio/post.hpp>

#include <atomic>
#include <cerrno>
#include <mutex>
#include <span>
#include <system_error>

#include "runtime/transport/wire.h"

namespace tugline {
namespace {

// After this much, the other direction and the other links get their turn.
constexpr size_t kBytesInATurn = 4 * kMaxChunkBytes;

constexpr int kWakeUpBytes = 64 * 1024;

bool would_block() { return errno == EAGAIN || errno == EINTR; }

}  // namespace

NetworkThread::NetworkThread() : thread_([this] { io_.run(); }) {
  pthread_setname_np(thread_.native_handle(), "tugline-network");
}

NetworkThread::~NetworkThread() {
  busy_.reset();
  thread_.join();
}

/// Either thread may read or write, under that direction's lock. Only the network thread waits.
class TcpLink::Stream : public std::enable_shared_from_this<Stream> {
  using Descriptor = boost::asio::posix::stream_descriptor;

 public:
  Stream(Connection connection, boost::asio::io_context& io, const Doorbell& doorbell)
      : tunnel_(std::move(connection.tunnel)),
        socket_(connection.socket.get()),
        descriptor_(io, connection.socket.release()),
        doorbell_(FileDescriptor(fcntl(doorbell.file().get(), F_DUPFD_CLOEXEC, 0))) {}

  void start() { on_network_thread(&Stream::await_bytes); }
  void stop() { on_network_thread(&Stream::close); }

  void send(Outgoing message) {
    std::vector<std::shared_ptr<void>> spent;
    const std::scoped_lock lock(write_mutex_);
    if (is_broken_) return;
    const bool was_idle = writer_.is_idle();
    writer_.push(std::move(message));
    // If there is a backlog, the socket is full and a write would not succeed.
    if (was_idle) write_some();
    if (!writer_.is_idle() && !has_backlog_.exchange(true)) on_network_thread(&Stream::await_room);
    spent = writer_.take_spent();
  }

  bool receive(pb::Envelope& envelope, BundlePtr& bundle) {
    if (!needs_service_) return false;
    free_spent();
    const std::scoped_lock lock(arrivals_mutex_);
    if (arrivals_.empty()) {
      needs_service_ = false;
      if (!loss_.empty()) throw Lost(pb::Failure::NODE, std::exchange(loss_, {}));
      return false;
    }
    envelope = std::move(arrivals_.front().envelope);
    bundle = std::move(arrivals_.front().bundle);
    arrivals_.pop_front();
    return true;
  }

  void on_loss(std::function<void(const std::string&)> listener) {
    const std::scoped_lock lock(arrivals_mutex_);
    loss_listener_ = std::move(listener);
    if (!loss_.empty()) loss_listener_(loss_);
  }

  bool needs_service() const { return needs_service_; }

  void set_caller_state(CallerState state) {
    if ((caller_state_.exchange(state) == CallerState::kAsleep) !=
        (state == CallerState::kAsleep)) {
      // Smaller amounts do not wake the network thread, but the caller can still read them.
      const int bytes = state == CallerState::kAsleep ? 1 : kWakeUpBytes;
      setsockopt(socket_, SOL_SOCKET, SO_RCVLOWAT, &bytes, sizeof bytes);
    }
    if (state == CallerState::kPolling) return;
    if (read_is_deferred_.exchange(false)) on_network_thread(&Stream::await_bytes);
    if (write_is_deferred_.exchange(false)) on_network_thread(&Stream::on_room);
  }

  bool poll_io() {
    if (needs_service_) return false;
    const size_t before = bytes_moved_;
    if (const std::unique_lock lock(read_mutex_, std::try_to_lock); lock) read_some();
    if (has_backlog_ && caller_state_ == CallerState::kPolling) {
      if (const std::unique_lock lock(write_mutex_, std::try_to_lock); lock) write_some();
    }
    return bytes_moved_ != before;
  }

 private:
  void on_network_thread(void (Stream::*step)()) {
    boost::asio::post(descriptor_.get_executor(),
                      [self = shared_from_this(), step] { std::invoke(step, *self); });
  }

  void await(Descriptor::wait_type event, void (Stream::*step)()) {
    if (is_broken_) return;
    descriptor_.async_wait(event, [self = shared_from_this(), step](boost::system::error_code) {
      if (!self->is_broken_) std::invoke(step, *self);
    });
  }

  void await_bytes() { await(Descriptor::wait_read, &Stream::on_bytes); }
  void await_room() { await(Descriptor::wait_write, &Stream::on_room); }

  /// Whether the polling caller handles this direction. `set_caller_state` then hands it back.
  bool defers_to_caller(std::atomic<bool>& is_deferred) const {
    is_deferred = true;
    return caller_state_ == CallerState::kPolling || !is_deferred.exchange(false);
  }

  void on_bytes() {
    if (defers_to_caller(read_is_deferred_)) return;
    const std::scoped_lock lock(read_mutex_);
    read_some();
    await_bytes();
  }

  void on_room() {
    if (is_broken_ || defers_to_caller(write_is_deferred_)) return;
    const std::scoped_lock lock(write_mutex_);
    write_some();
    has_backlog_ = !writer_.is_idle();
    if (has_backlog_) await_room();
  }

  void close() {
    is_broken_ = true;
    boost::system::error_code ignored;
    descriptor_.close(ignored);
  }

  /// Frees sent tensors on the compute thread, so that their memory returns to its pool.
  void free_spent() {
    std::vector<std::shared_ptr<void>> spent;
    const std::unique_lock lock(write_mutex_, std::try_to_lock);
    if (lock) spent = writer_.take_spent();
  }

  void write_some() {
    for (size_t total = 0; total < kBytesInATurn && !writer_.is_idle();) {
      const std::span<iovec> parts = writer_.next();
      msghdr message{};
      message.msg_iov = parts.data();
      message.msg_iovlen = parts.size();
      // Without MSG_MORE, each chunk would end in a tiny packet.
      const int more = writer_.is_mid_message() ? MSG_MORE : 0;
      const ssize_t written = sendmsg(socket_, &message, MSG_DONTWAIT | MSG_NOSIGNAL | more);
      if (written < 0) return would_block() ? void() : fail_with_errno();
      writer_.advance(written);
      total += written;
      bytes_moved_ += written;
    }
  }

  void read_some() {
    try {
      for (size_t total = 0; total < kBytesInATurn && !is_broken_;) {
        const std::span<std::byte> space = reader_.space();
        const ssize_t count = recv(socket_, space.data(), space.size(), MSG_DONTWAIT);
        if (count == 0) return fail("is gone");
        if (count < 0) return would_block() ? void() : fail_with_errno();
        bytes_moved_ += count;
        reader_.commit(count, fresh_);
        if (!fresh_.empty()) publish_arrivals();
        if (std::cmp_less(count, space.size())) return;
        total += count;
      }
    } catch (const std::exception& error) {
      fail("sent " + brief_message(error));
    }
  }

  void publish_arrivals() {
    {
      const std::scoped_lock lock(arrivals_mutex_);
      std::ranges::move(fresh_, std::back_inserter(arrivals_));
      needs_service_ = true;
    }
    fresh_.clear();
    doorbell_.ring();
  }

  void fail_with_errno() {
    const bool has_hung_up = errno == ECONNRESET || errno == EPIPE;
    fail(has_hung_up ? "is gone" : "cannot be reached: " + std::generic_category().message(errno));
  }

  void fail(std::string cause) {
    if (is_broken_.exchange(true)) return;
    {
      const std::scoped_lock lock(arrivals_mutex_);
      loss_ = std::move(cause);
      if (loss_listener_) loss_listener_(loss_);
      needs_service_ = true;
    }
    doorbell_.ring();
  }

  std::unique_ptr<TlsTunnel> tunnel_;
  int socket_;
  Descriptor descriptor_;
  Doorbell doorbell_;
  std::atomic<bool> is_broken_ = false;
  std::atomic<size_t> bytes_moved_ = 0;
  std::atomic<CallerState> caller_state_ = CallerState::kAsleep;
  std::atomic<bool> read_is_deferred_ = false;
  std::atomic<bool> write_is_deferred_ = false;

  std::mutex write_mutex_;
  WireWriter writer_;
  /// The network thread waits for room, or is about to.
  std::atomic<bool> has_backlog_ = false;

  std::mutex read_mutex_;
  WireReader reader_;
  std::deque<Arrival> fresh_;

  std::mutex arrivals_mutex_;
  std::deque<Arrival> arrivals_;
  std::string loss_;
  std::function<void(const std::string&)> loss_listener_;
  std::atomic<bool> needs_service_ = false;
};

TcpLink::TcpLink(Connection connection, std::shared_ptr<NetworkThread> network,
                 const Doorbell& doorbell)
    : network_(std::move(network)),
      stream_(std::make_shared<Stream>(std::move(connection), network_->io(), doorbell)) {
  stream_->start();
}

TcpLink::~TcpLink() { stream_->stop(); }  // NOLINT(bugprone-exception-escape)

void TcpLink::send(pb::Envelope& envelope, const TensorBundle* bundle, bool one_off) {
  stream_->send(Outgoing(envelope, bundle, one_off));
}

bool TcpLink::receive(pb::Envelope& envelope, BundlePtr& bundle) {
  return stream_->receive(envelope, bundle);
}

bool TcpLink::needs_service() const { return stream_->needs_service(); }

void TcpLink::set_caller_state(CallerState state) { stream_->set_caller_state(state); }

bool TcpLink::poll_io() { return stream_->poll_io(); }

void TcpLink::on_loss(std::function<void(const std::string&)> listener) {
  stream_->on_loss(std::move(listener));
}

}  // namespace tugline
