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

/// One side's settings for a handshake.
struct HandshakeOptions {
  std::string secret;
  /// TCP is encrypted if either side asks for that.
  bool tls = false;
  JobStatus job_status = JobStatus::kOpen;
};

/// Returns `bytes` random bytes, in hexadecimal.
std::string random_token(size_t bytes);

/// Connects and blocks until the handshake is done. Throws `Unreachable` if it gets no greeting,
/// and a NODE error with the reason if one side refuses the other.
Connection dial(const Endpoint& endpoint, const HandshakeOptions& options,
                std::chrono::milliseconds timeout = kHandshakeTimeout);
/// Tries each of the host's addresses.
Connection dial(const Address& address, const HandshakeOptions& options,
                std::chrono::milliseconds timeout = kHandshakeTimeout);

/// Passes each authenticated connection to a handler. Any other connection is dropped with one log
/// line, and delays no other. It runs on `io`: destroy it there, or while `io` is not running.
class Listener {
 public:
  using Handler = std::function<void(Connection)>;

  Listener(boost::asio::io_context& io, const Endpoint& endpoint, HandshakeOptions options,
           int rank, Handler on_connection);
  Listener(const Listener&) = delete;
  Listener& operator=(const Listener&) = delete;
  ~Listener();  // NOLINT(bugprone-exception-escape): cancelling a timer cannot fail.

  /// Returns the endpoint, with the port that the system chose.
  Endpoint endpoint() const;

 private:
  struct Shared;
  std::shared_ptr<Shared> shared_;
};

}  // namespace tugline
