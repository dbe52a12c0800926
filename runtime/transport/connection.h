#pragma once

#include <chrono>
#include <memory>
#include <string>

#include "runtime/base/file_descriptor.h"
#include "runtime/transport/tls.h"

namespace tugline {

/// What a listener says of its job as it greets.
enum class Standing : char { kOpen, kDone, kFailed };

/// A stream whose peer has proved the job's secret.
struct Connection {
  /// Has the system end it once the peer's host has answered nothing for that long.
  void limit_silence(std::chrono::duration<double> timeout) const;
  /// The same, but only while nothing waits to be sent. It is for a peer that may be slow to read,
  /// which `limit_silence` takes for silence.
  void limit_idle_silence(std::chrono::duration<double> timeout) const;

  /// Whoever takes this must keep `tunnel` alive.
  FileDescriptor socket;
  std::unique_ptr<TlsTunnel> tunnel;
  /// The addresses of its two ends; empty for a Unix socket.
  std::string own_ip;
  std::string peer_ip;
  Standing standing = Standing::kOpen;
};

/// For a new TCP socket.
void send_promptly(int socket);

}  // namespace tugline
