#pragma once

#include <chrono>
#include <memory>
#include <string>

#include "runtime/base/file_descriptor.h"
#include "runtime/transport/tls.h"

namespace tugline {

/// The state of a listener's job, which it sends in its greeting.
enum class JobStatus : char { kOpen, kDone, kFailed };

/// A stream whose peer has proved that it knows the job's secret.
struct Connection {
  /// Makes the kernel close the connection once the peer's host has not answered for `timeout`.
  void set_timeout(std::chrono::duration<double> timeout) const;
  /// Like `set_timeout`, but only while no data waits to be sent. It suits a peer that may be slow
  /// to read, which `set_timeout` would treat as unreachable.
  void set_idle_timeout(std::chrono::duration<double> timeout) const;

  /// Whoever takes this must keep `tunnel` alive.
  FileDescriptor socket;
  std::unique_ptr<TlsTunnel> tunnel;
  /// The addresses of its two ends; empty for a Unix socket.
  std::string own_ip;
  std::string peer_ip;
  JobStatus job_status = JobStatus::kOpen;
};

/// Sets the options for low latency on a new TCP socket.
void set_low_latency(int socket);

}  // namespace tugline
