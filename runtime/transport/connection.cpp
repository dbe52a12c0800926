#include "runtime/transport/connection.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <algorithm>

namespace tugline {
namespace {

// A credit cannot overtake data in the kernel's send buffer, so that buffer is kept small.
constexpr int kMaxUnsentBytes = 512 * 1024;
constexpr double kMaxTimeoutSeconds = 1e6;
constexpr double kMaxProbeSeconds = 60;
constexpr double kMinProbes = 10;
// The most that Linux takes.
constexpr double kMaxProbes = 127;

// These options do not affect correctness, so it is not an error if the system lacks one.
void try_option(int socket, int level, int name, int value) {
  setsockopt(socket, level, name, &value, sizeof value);
}

int tcp_socket_of(const Connection& connection) {
  return connection.tunnel ? connection.tunnel->tcp_socket() : connection.socket.get();
}

double bounded_seconds(std::chrono::duration<double> timeout) {
  return std::clamp(timeout.count(), 1.0, kMaxTimeoutSeconds);
}

}  // namespace

void set_low_latency(int socket) {
  try_option(socket, IPPROTO_TCP, TCP_NODELAY, 1);
  try_option(socket, IPPROTO_TCP, TCP_NOTSENT_LOWAT, kMaxUnsentBytes);
}

void Connection::set_timeout(std::chrono::duration<double> timeout) const {
  set_idle_timeout(timeout);
  try_option(tcp_socket_of(*this), IPPROTO_TCP, TCP_USER_TIMEOUT,
             static_cast<int>(bounded_seconds(timeout) * 1000));
}

void Connection::set_idle_timeout(std::chrono::duration<double> timeout) const {
  const int tcp = tcp_socket_of(*this);
  const double seconds = bounded_seconds(timeout);
  const auto probe_seconds = static_cast<int>(std::clamp(seconds / 10, 1.0, kMaxProbeSeconds));
  try_option(tcp, SOL_SOCKET, SO_KEEPALIVE, 1);
  try_option(tcp, IPPROTO_TCP, TCP_KEEPIDLE, probe_seconds);
  try_option(tcp, IPPROTO_TCP, TCP_KEEPINTVL, probe_seconds);
  try_option(tcp, IPPROTO_TCP, TCP_KEEPCNT,
             static_cast<int>(std::clamp(seconds / probe_seconds, kMinProbes, kMaxProbes)));
}

}  // namespace tugline
