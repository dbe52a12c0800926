#include "runtime/transport/tls.h"

#include <openssl/err.h>
#include <openssl/ssl.h>
#include <pthread.h>
#include <sys/socket.h>

#include <boost/asio/generic/stream_protocol.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/write.hpp>

#include <algorithm>
#include <array>
#include <cstring>
#include <functional>
#include <optional>
#include <thread>
#include <utility>

#include "runtime/base/error.h"
#include "runtime/base/forks.h"
#include "runtime/base/log.h"

namespace tugline {
namespace {

namespace asio = boost::asio;
using StreamSocket = asio::generic::stream_protocol::socket;

constexpr size_t kRelayBytes = size_t{128} * 1024;
// A read of this size still fits the buffer once TLS has added its record headers.
constexpr size_t kReadBytes = kRelayBytes - SSL3_RT_MAX_PLAIN_LENGTH;

int key_index() {
  static const int index = SSL_get_ex_new_index(0, nullptr, nullptr, nullptr, nullptr);
  return index;
}

unsigned give_key(SSL* session, const char* /*identity*/, unsigned char* out, unsigned room) {
  const auto& key = *static_cast<const std::string*>(SSL_get_ex_data(session, key_index()));
  if (key.size() > room) return 0;
  std::ranges::copy(key, out);
  return static_cast<unsigned>(key.size());
}

unsigned name_key(SSL* session, const char* hint, char* identity, unsigned identity_room,
                  unsigned char* out, unsigned room) {
  std::strncpy(identity, "tugline", identity_room);
  return give_key(session, hint, out, room);
}

using TlsSession = std::unique_ptr<SSL, decltype(&SSL_free)>;

/// The session uses memory BIOs, so that many records share one system call.
TlsSession keyed_session(std::string& key, bool is_client) {
  const std::unique_ptr<SSL_CTX, decltype(&SSL_CTX_free)> context(SSL_CTX_new(TLS_method()),
                                                                  &SSL_CTX_free);
  TlsSession session(context ? SSL_new(context.get()) : nullptr, &SSL_free);
  SSL* const native = session.get();
  // A key that is given by the callbacks below goes with SHA-256.
  if (!session || SSL_set_min_proto_version(native, TLS1_3_VERSION) != 1 ||
      SSL_set_ciphersuites(native, "TLS_AES_128_GCM_SHA256") != 1) {
    throw Error(pb::Failure::INTERNAL, "OpenSSL cannot begin TLS 1.3");
  }
  SSL_set_num_tickets(native, 0);
  SSL_set_ex_data(native, key_index(), &key);
  SSL_set_bio(native, BIO_new(BIO_s_mem()), BIO_new(BIO_s_mem()));
  if (is_client) {
    SSL_set_psk_client_callback(native, name_key);
    // No certificate is trusted, so a server that offers one in place of the key is refused.
    SSL_set_verify(native, SSL_VERIFY_PEER, nullptr);
    SSL_set_connect_state(native);
  } else {
    SSL_set_psk_server_callback(native, give_key);
    SSL_set_accept_state(native);
  }
  return session;
}

std::string last_tls_error() {
  const char* const reason = ERR_reason_error_string(ERR_get_error());
  return reason != nullptr ? reason : "TLS has ended";
}

StreamSocket adopt_socket(asio::io_context& io, FileDescriptor socket) {
  // Asio needs the family only to open a socket.
  return {io, asio::generic::stream_protocol(AF_UNSPEC, 0), socket.release()};
}

}  // namespace

class TlsTunnel::Pump {
 public:
  Pump(FileDescriptor outer, FileDescriptor inner, std::string key, bool is_client)
      : key_(std::move(key)),
        tcp_socket_(outer.get()),
        session_(keyed_session(key_, is_client)),
        outer_(adopt_socket(io_, std::move(outer))),
        inner_(adopt_socket(io_, std::move(inner))) {
    asio::post(io_, [this] { decrypt(); });
    thread_ = std::thread([this] { io_.run(); });
    pthread_setname_np(thread_.native_handle(), "tugline-tls");
  }
  Pump(const Pump&) = delete;
  Pump& operator=(const Pump&) = delete;

  ~Pump() {
    io_.stop();
    thread_.join();
  }

  int tcp_socket() const { return tcp_socket_; }

 private:
  using Handler = std::function<void(boost::system::error_code, size_t)>;
  using Buffer = std::array<char, kRelayBytes>;

  /// Only a failed read hangs up: after a failed write, that peer's last bytes may be unread.
  void read(StreamSocket& from, Buffer& buffer, std::function<void(int)> then) {
    from.async_read_some(asio::buffer(buffer, kReadBytes),
                         Handler([this, then = std::move(then)](auto error, size_t bytes) {
                           error ? hang_up(error.message()) : then(static_cast<int>(bytes));
                         }));
  }

  static void write(StreamSocket& to, const Buffer& buffer, size_t bytes,
                    std::function<void()> then) {
    asio::async_write(to, asio::buffer(buffer, bytes),
                      Handler([then = std::move(then)](auto error, size_t /*bytes*/) {
                        if (!error) then();
                      }));
  }

  /// The inbound loop, which also drives the handshake.
  void decrypt() {
    size_t filled = 0;
    for (size_t count = 0; filled < kRelayBytes && !fault_; filled += count) {
      if (SSL_read_ex(session_.get(), &(*inbound_)[filled], kRelayBytes - filled, &count) == 1)
        continue;
      if (SSL_get_error(session_.get(), 0) != SSL_ERROR_WANT_READ) fault_ = last_tls_error();
      break;
    }
    if (SSL_is_init_finished(session_.get()) == 1 && !std::exchange(has_begun_, true))
      awaits_flush_ = true;
    flush();
    if (filled > 0) return write(inner_, *inbound_, filled, [this] { decrypt(); });
    if (fault_) return hang_up(*fault_);
    read(outer_, *inbound_, [this](int bytes) {
      if (BIO_write(SSL_get_rbio(session_.get()), inbound_->data(), bytes) != bytes)
        fault_ = last_tls_error();
      decrypt();
    });
  }

  /// The outbound loop. It reads more only when everything that it has encrypted has been sent.
  void encrypt() {
    read(inner_, *plain_, [this](int bytes) {
      if (SSL_write(session_.get(), plain_->data(), bytes) != bytes)
        return hang_up(last_tls_error());
      awaits_flush_ = true;
      flush();
    });
  }

  void flush() {
    if (is_flushing_) return;
    const int bytes = BIO_read(SSL_get_wbio(session_.get()), outbound_->data(), kRelayBytes);
    if (bytes <= 0) return std::exchange(awaits_flush_, false) ? encrypt() : void();
    is_flushing_ = true;
    write(outer_, *outbound_, bytes, [this] {
      is_flushing_ = false;
      flush();
    });
  }

  void hang_up(const std::string& cause) {
    if (!has_begun_)
      log::line(log::Level::kWarning, log::kNoRank, "tls", "dropped a connection: ", cause);
    ::shutdown(tcp_socket_, SHUT_RDWR);
    ::shutdown(inner_.native_handle(), SHUT_RDWR);
  }

  std::string key_;
  int tcp_socket_;
  TlsSession session_;
  // A connection that carries little touches little of these.
  std::unique_ptr<Buffer> inbound_ = std::make_unique_for_overwrite<Buffer>();
  std::unique_ptr<Buffer> plain_ = std::make_unique_for_overwrite<Buffer>();
  std::unique_ptr<Buffer> outbound_ = std::make_unique_for_overwrite<Buffer>();
  bool has_begun_ = false;
  bool is_flushing_ = false;
  bool awaits_flush_ = false;
  std::optional<std::string> fault_;
  asio::io_context io_{1};
  StreamSocket outer_;
  StreamSocket inner_;
  std::thread thread_;
};

TlsTunnel::TlsTunnel(FileDescriptor& socket, std::string key, bool is_client) {
  std::array<int, 2> ends{};
  check_system_call(
      socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, ends.data()) == 0,
      "open a tunnel for TLS");
  for (const int end : ends) close_on_fork(end);
  FileDescriptor outer(socket.release());
  socket = FileDescriptor(ends[0]);
  pump_ =
      std::make_unique<Pump>(std::move(outer), FileDescriptor(ends[1]), std::move(key), is_client);
}

TlsTunnel::~TlsTunnel() = default;

int TlsTunnel::tcp_socket() const { return pump_->tcp_socket(); }

}  // namespace tugline
