#pragma once

#include <boost/asio/generic/stream_protocol.hpp>
#include <boost/asio/ip/tcp.hpp>

#include <optional>
#include <string>
#include <vector>

#include "runtime/base/error.h"

namespace tugline {

/// A TCP or Unix socket endpoint.
using Endpoint = boost::asio::generic::stream_protocol::endpoint;
using TcpEndpoint = boost::asio::ip::tcp::endpoint;

/// Thrown when nothing answers at an address, which may be temporary.
class Unreachable : public Error {
 public:
  using Error::Error;
};

/// A name or an IP address, and a port.
struct Address {
  /// Parses "HOST:PORT", with an IPv6 address in brackets. An empty host means loopback. Throws a
  /// CONFIG error if the text is malformed.
  static Address parse(const std::string& text);
  /// The port may be left out, and is then 0.
  static Address parse_host(const std::string& text);

  /// Returns at least one endpoint. Throws `Unreachable` if the name is unknown.
  std::vector<TcpEndpoint> resolve() const;
  std::string text() const;

  std::string host;
  uint16_t port = 0;
};

/// Returns nothing for a Unix socket. An IPv4-mapped IPv6 address is returned as plain IPv4.
std::optional<TcpEndpoint> as_tcp(const Endpoint& endpoint);

/// Whether `host` is a loopback address, or "localhost". It looks no name up.
bool is_loopback(const std::string& host);

/// The name of this host's network interface that has the address `ip`, such as "eth0".
std::string interface_with(const std::string& ip);

}  // namespace tugline
