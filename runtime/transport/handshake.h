#pragma once

#include <boost/asio/io_context.hpp>

#include <chrono>
#include <functional>
#include <memory>
#include <string>

#include "runtime/transport/address.h"
#include "runtime/transport/connection.h"

/// Every connection, over TCP or a Unix socket, first proves the job's secret in both directions.
/// Each side sends a greeting of fixed length with a fresh nonce, then an HMAC-SHA256 of its role
/// and both greetings. The secret itself is never sent. docs/wire.md has the format.
namespace tugline {

inline constexpr std::chrono::seconds kHandshakeTimeout{10};

/// What one side brings to a handshake.
struct Terms {
  std::string secret;
  /// TCP is encrypted if either side asks for that.
  bool tls = false;
  Standing standing = Standing::kOpen;
};

/// `bytes` random bytes, in hexadecimal.
std::string random_token(size_t bytes);

/// Connects and shakes hands, and blocks for that. Throws `Unreachable` if it gets no greeting, and
/// a NODE error that says why if one side refuses the other.
Connection dial(const Endpoint& endpoint, const Terms& terms,
                std::chrono::milliseconds timeout = kHandshakeTimeout);
/// Tries each of the host's addresses.
Connection dial(const Address& address, const Terms& terms,
                std::chrono::milliseconds timeout = kHandshakeTimeout);

/// Hands on each connection that proves the secret. Any other is dropped with one line in the log,
/// and holds up nobody. It runs on `io`: destroy it there, or while `io` does not run.
class Listener {
 public:
  using Handler = std::function<void(Connection)>;

  Listener(boost::asio::io_context& io, const Endpoint& endpoint, Terms terms, int rank,
           Handler on_connection);
  Listener(const Listener&) = delete;
  Listener& operator=(const Listener&) = delete;
  ~Listener();  // NOLINT(bugprone-exception-escape): cancelling a timer cannot fail.

  /// With the port that the system chose.
  Endpoint endpoint() const;

 private:
  struct Shared;
  std::shared_ptr<Shared> shared_;
};

}  // namespace tugline
