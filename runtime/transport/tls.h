#pragma once

#include <memory>
#include <string>

#include "runtime/base/file_descriptor.h"

namespace tugline {

/// A tunnel has a pair of sockets and an event loop.
inline constexpr int kTunnelDescriptors = 5;

/// Carries a stream over TLS 1.3, on a thread of its own, so that whatever reads and writes a plain
/// socket can use it. Both ends hold one key, and so need no certificates.
class TlsTunnel {
 public:
  /// Takes over the connected TCP socket, and replaces it with a socket for the plain text. That
  /// socket is shut down when TLS ends or fails to start.
  TlsTunnel(FileDescriptor& socket, std::string key, bool is_client);
  TlsTunnel(const TlsTunnel&) = delete;
  TlsTunnel& operator=(const TlsTunnel&) = delete;
  ~TlsTunnel();

  int tcp_socket() const;

 private:
  class Pump;
  std::unique_ptr<Pump> pump_;
};

}  // namespace tugline
