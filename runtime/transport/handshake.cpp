#include "runtime/transport/handshake.h"

#include <fcntl.h>
#include <openssl/crypto.h>
#include <openssl/hmac.h>
#include <openssl/rand.h>

#include <boost/algorithm/hex.hpp>
#include <boost/asio/basic_socket_acceptor.hpp>
#include <boost/asio/read.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/write.hpp>

#include <list>
#include <string_view>

#include "runtime/base/descriptor_limit.h"
#include "runtime/base/error.h"
#include "runtime/base/forks.h"
#include "runtime/base/log.h"

namespace tugline {
namespace {

namespace asio = boost::asio;
using Protocol = asio::generic::stream_protocol;
using ErrorCode = boost::system::error_code;

// The greeting is the magic, a byte each for the protocol's version, the TLS request and the job's
// status, and the nonce. Every version has 40 bytes, so that each can name the other.
constexpr std::string_view kMagic = "tugline";
constexpr char kProtocolVersion = 5;
constexpr size_t kTlsAt = kMagic.size() + 1;
constexpr size_t kJobStatusAt = kMagic.size() + 2;
constexpr size_t kNonceBytes = 30;
constexpr size_t kProofBytes = 32;
constexpr char kTlsKeyUse = 'K';
// Unauthenticated peers must not use up the process's descriptors.
constexpr size_t kMaxOpenHandshakes = 256;

enum class Side : char { kDialer = 'D', kListener = 'L' };

std::string random_bytes(size_t count) {
  std::string bytes(count, '\0');
  const int status =
      RAND_bytes(reinterpret_cast<unsigned char*>(bytes.data()), static_cast<int>(count));
  if (status != 1) throw Error(pb::Failure::INTERNAL, "OpenSSL has no source of random numbers");
  return bytes;
}

void keep_from_children(int socket) {
  fcntl(socket, F_SETFD, FD_CLOEXEC);
  close_on_fork(socket);
}

std::string ip_of(const Endpoint& endpoint) {
  const auto tcp = as_tcp(endpoint);
  return tcp ? tcp->address().to_string() : "";
}

/// One side of one handshake. It keeps itself alive, and calls `done` once: with the socket, or
/// with the reason for the refusal.
class Handshake : public std::enable_shared_from_this<Handshake> {
  struct Continuation {
    std::shared_ptr<Handshake> self;
    void (Handshake::*step)();

    void operator()(ErrorCode error, size_t /*bytes*/ = 0) const {
      if (!self->done_) return;
      if (error == asio::error::eof) {
        return self->finish(self->was_greeted_ ? "it hung up; do both have the same secret?"
                                               : "it hung up");
      }
      if (error) return self->finish(error.message());
      std::invoke(step, *self);
    }
  };

  Continuation then(void (Handshake::*step)()) { return {shared_from_this(), step}; }

 public:
  using Done = std::function<void(Connection, const std::string& refusal)>;

  Handshake(Protocol::socket socket, Side side, HandshakeOptions options, Done done)
      : socket_(std::move(socket)),
        timer_(socket_.get_executor()),
        side_(side),
        options_(std::move(options)),
        done_(std::move(done)) {}

  void limit_to(std::chrono::milliseconds timeout) {
    timer_.expires_after(timeout);
    timer_.async_wait([self = shared_from_this()](ErrorCode cancelled) {
      if (!cancelled) self->finish("it did not answer in time");
    });
  }

  void connect(const Endpoint& endpoint) {
    socket_.async_connect(endpoint, then(&Handshake::greet));
  }

  bool was_greeted() const { return was_greeted_; }

  void greet() {
    keep_from_children(socket_.native_handle());
    greeting_ = cat(kMagic, kProtocolVersion, static_cast<char>(options_.tls),
                    static_cast<char>(options_.job_status), random_bytes(kNonceBytes));
    peer_greeting_.resize(greeting_.size());
    asio::async_write(socket_, asio::buffer(greeting_), then(&Handshake::read_greeting));
  }

  /// Ends the handshake. An empty `refusal` means success.
  void finish(std::string refusal) {
    if (!done_) return;
    const Done done = done_;
    Connection connection;
    try {
      if (refusal.empty()) connection = take_connection();
    } catch (const std::exception& error) {
      refusal = error.what();
    }
    abandon();
    done(std::move(connection), refusal);
  }

  /// Ends the handshake without calling `done`.
  void abandon() {
    done_ = nullptr;
    ErrorCode ignored;
    socket_.close(ignored);
    timer_.cancel();
  }

 private:
  void read_greeting() {
    asio::async_read(socket_, asio::buffer(peer_greeting_), then(&Handshake::check_greeting));
  }

  void check_greeting() {
    was_greeted_ = true;
    if (!peer_greeting_.starts_with(kMagic)) return finish("it does not speak tugline's protocol");
    if (const char version = peer_greeting_[kMagic.size()]; version != kProtocolVersion) {
      return finish(cat("its tugline has protocol version ", int{version}, ", and this one has ",
                        int{kProtocolVersion}));
    }
    // The dialer proves first, so that a stranger gets nothing to test guesses against.
    side_ == Side::kDialer ? send_proof() : read_proof();
  }

  void send_proof() {
    proof_ = proof_of(side_);
    asio::async_write(socket_, asio::buffer(proof_),
                      then(side_ == Side::kDialer ? &Handshake::read_proof : &Handshake::succeed));
  }

  void read_proof() {
    proof_.resize(kProofBytes);
    asio::async_read(socket_, asio::buffer(proof_), then(&Handshake::check_proof));
  }

  void check_proof() {
    const std::string expected = proof_of(side_ == Side::kDialer ? Side::kListener : Side::kDialer);
    if (CRYPTO_memcmp(expected.data(), proof_.data(), kProofBytes) != 0) {
      return finish("it does not know the job's secret");
    }
    side_ == Side::kDialer ? succeed() : send_proof();
  }

  /// Returns the HMAC of `use`, which is a role or another purpose, and both greetings.
  std::string digest_for(char use) const {
    const std::string text =
        use + (side_ == Side::kDialer ? greeting_ + peer_greeting_ : peer_greeting_ + greeting_);
    std::string digest(kProofBytes, '\0');
    if (HMAC(EVP_sha256(), options_.secret.data(), static_cast<int>(options_.secret.size()),
             reinterpret_cast<const unsigned char*>(text.data()), text.size(),
             reinterpret_cast<unsigned char*>(digest.data()), nullptr) == nullptr) {
      throw Error(pb::Failure::INTERNAL, "OpenSSL lacks HMAC-SHA256");
    }
    return digest;
  }

  std::string proof_of(Side prover) const { return digest_for(static_cast<char>(prover)); }

  void succeed() { finish(""); }

  Connection take_connection() {
    Connection connection;
    connection.own_ip = ip_of(socket_.local_endpoint());
    connection.peer_ip = ip_of(socket_.remote_endpoint());
    connection.job_status = static_cast<JobStatus>(peer_greeting_[kJobStatusAt]);
    connection.socket = FileDescriptor(socket_.release());
    if (connection.peer_ip.empty()) return connection;
    set_low_latency(connection.socket.get());
    const bool is_open =
        connection.job_status == JobStatus::kOpen && options_.job_status == JobStatus::kOpen;
    if (is_open && (options_.tls || peer_greeting_[kTlsAt] != 0)) {
      connection.tunnel = std::make_unique<TlsTunnel>(connection.socket, digest_for(kTlsKeyUse),
                                                      side_ == Side::kDialer);
    }
    return connection;
  }

  Protocol::socket socket_;
  asio::steady_timer timer_;
  Side side_;
  HandshakeOptions options_;
  Done done_;
  bool was_greeted_ = false;
  std::string greeting_;
  std::string peer_greeting_;
  std::string proof_;
};

}  // namespace

std::string random_token(size_t bytes) { return boost::algorithm::hex_lower(random_bytes(bytes)); }

Connection dial(const Endpoint& endpoint, const HandshakeOptions& options,
                std::chrono::milliseconds timeout) {
  asio::io_context io;
  Connection connection;
  std::string refusal;
  const auto handshake = std::make_shared<Handshake>(Protocol::socket(io), Side::kDialer, options,
                                                     [&](Connection made, const auto& why) {
                                                       connection = std::move(made);
                                                       refusal = why;
                                                     });
  handshake->limit_to(timeout);
  handshake->connect(endpoint);
  io.run();
  if (const auto explained = with_descriptor_limit(refusal))
    throw Error(pb::Failure::CONFIG, *explained);
  if (!handshake->was_greeted()) throw Unreachable(pb::Failure::NODE, refusal);
  if (!refusal.empty()) throw Error(pb::Failure::NODE, refusal);
  return connection;
}

Connection dial(const Address& address, const HandshakeOptions& options,
                std::chrono::milliseconds timeout) {
  const std::vector<TcpEndpoint> endpoints = address.resolve();
  for (size_t i = 0;; ++i) {
    try {
      return dial(endpoints[i], options, timeout);
    } catch (const Unreachable&) {
      if (i + 1 == endpoints.size()) throw;
    }
  }
}

struct Listener::Shared : std::enable_shared_from_this<Shared> {
  Shared(asio::io_context& io, const Endpoint& endpoint) : acceptor(io, endpoint), pause(io) {}

  void accept() {
    acceptor.async_accept([self = shared_from_this()](ErrorCode error, Protocol::socket socket) {
      if (!self->acceptor.is_open()) return;
      if (error) return self->accept_later(error);
      self->start_handshake(std::move(socket));
      self->accept();
    });
  }

  /// The likely cause is a lack of descriptors, so retrying at once would only spin.
  void accept_later(ErrorCode error) {
    log::line(log::Level::kWarning, rank, "listener",
              "cannot accept: ", with_descriptor_limit(error.message()).value_or(error.message()));
    pause.expires_after(std::chrono::seconds(1));
    pause.async_wait([self = shared_from_this()](ErrorCode cancelled) {
      if (!cancelled) self->accept();
    });
  }

  void start_handshake(Protocol::socket socket) {
    ErrorCode hung_up;
    const std::string peer = ip_of(socket.remote_endpoint(hung_up));
    auto done = [this, peer](Connection connection, const std::string& refusal) {
      if (refusal.empty()) return on_connection(std::move(connection));
      log::line(log::Level::kWarning, rank, "listener", "dropped a connection",
                peer.empty() ? "" : " from ", peer, ": ", refusal);
    };
    const auto handshake =
        std::make_shared<Handshake>(std::move(socket), Side::kListener, options, done);
    handshakes.remove_if([](const auto& earlier) { return earlier.expired(); });
    if (handshakes.size() >= kMaxOpenHandshakes) {
      handshakes.front().lock()->finish("too many connections wait, and it was the first");
      handshakes.pop_front();
    }
    handshakes.push_back(handshake);
    handshake->limit_to(kHandshakeTimeout);
    handshake->greet();
  }

  void close() {
    ErrorCode ignored;
    acceptor.close(ignored);
    pause.cancel();
    for (const auto& pending : handshakes) {
      if (const auto handshake = pending.lock()) handshake->abandon();
    }
    on_connection = nullptr;
  }

  asio::basic_socket_acceptor<Protocol> acceptor;
  asio::steady_timer pause;
  HandshakeOptions options;
  int rank = 0;
  Handler on_connection;
  std::list<std::weak_ptr<Handshake>> handshakes;
};

Listener::Listener(asio::io_context& io, const Endpoint& endpoint, HandshakeOptions options,
                   int rank, Handler on_connection)
    : shared_(std::make_shared<Shared>(io, endpoint)) {
  keep_from_children(shared_->acceptor.native_handle());
  shared_->options = std::move(options);
  shared_->rank = rank;
  shared_->on_connection = std::move(on_connection);
  shared_->accept();
}

Listener::~Listener() { shared_->close(); }  // NOLINT(bugprone-exception-escape)

Endpoint Listener::endpoint() const { return shared_->acceptor.local_endpoint(); }

}  // namespace tugline
