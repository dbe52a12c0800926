#include "runtime/transport/tls.h"

#include <pthread.h>
#include <sys/socket.h>

#include <boost/asio/generic/stream_protocol.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ssl.hpp>
#include <boost/asio/write.hpp>

#include <array>
#include <cstring>
#include <functional>
#include <thread>
#include <vector>

#include "runtime/base/error.h"
#include "runtime/base/forks.h"
#include "runtime/base/log.h"

namespace tugline {
namespace {

namespace asio = boost::asio;
using StreamSocket = asio::generic::stream_protocol::socket;

constexpr size_t kRelayBytes = size_t{64} * 1024;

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

asio::ssl::context keyed_context(bool is_client) {
  asio::ssl::context context(asio::ssl::context::tlsv13);
  SSL_CTX* native = context.native_handle();
  // A key that is given by these callbacks goes with SHA-256.
  SSL_CTX_set_ciphersuites(native, "TLS_AES_128_GCM_SHA256");
  SSL_CTX_set_num_tickets(native, 0);
  if (is_client) {
    SSL_CTX_set_psk_client_callback(native, name_key);
    // No certificate is trusted, so a server that offers one in place of the key is refused.
    context.set_verify_mode(asio::ssl::verify_peer);
  } else {
    SSL_CTX_set_psk_server_callback(native, give_key);
  }
  return context;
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
        context_(keyed_context(is_client)),
        outer_(adopt_socket(io_, std::move(outer)), context_),
        inner_(adopt_socket(io_, std::move(inner))) {
    SSL_set_ex_data(outer_.native_handle(), key_index(), &key_);
    const auto side = is_client ? asio::ssl::stream_base::client : asio::ssl::stream_base::server;
    outer_.async_handshake(side, [this](boost::system::error_code error) {
      if (error) {
        log::line(log::Level::kWarning, log::kNoRank, "tls",
                  "dropped a connection: ", error.message());
        return hang_up();
      }
      relay(outer_, inner_, inbound_);
      relay(inner_, outer_, outbound_);
    });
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

  /// Only a failed read hangs up: after a failed write, that peer's last words may still be unread.
  template <class From, class To>
  void relay(From& from, To& to, std::vector<char>& buffer) {
    const Handler read_again = [&, this](boost::system::error_code error, size_t /*bytes*/) {
      if (!error) relay(from, to, buffer);
    };
    from.async_read_some(
        asio::buffer(buffer),
        Handler([&, this, read_again](boost::system::error_code error, size_t bytes) {
          if (error) return hang_up();
          asio::async_write(to, asio::buffer(buffer, bytes), read_again);
        }));
  }

  void hang_up() {
    ::shutdown(tcp_socket_, SHUT_RDWR);
    ::shutdown(inner_.native_handle(), SHUT_RDWR);
  }

  std::string key_;
  int tcp_socket_;
  std::vector<char> inbound_ = std::vector<char>(kRelayBytes);
  std::vector<char> outbound_ = std::vector<char>(kRelayBytes);
  asio::io_context io_{1};
  asio::ssl::context context_;
  asio::ssl::stream<StreamSocket> outer_;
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
