#include "runtime/base/forks.h"

#include <pthread.h>
#include <sys/stat.h>
#include <unistd.h>

#include <map>
#include <optional>
#include <utility>

namespace tugline {
namespace {

using SocketIdentity = std::pair<dev_t, ino_t>;

std::optional<SocketIdentity> identity_of_socket(int descriptor) {
  struct stat status {};
  if (fstat(descriptor, &status) != 0) return std::nullopt;
  return SocketIdentity(status.st_dev, status.st_ino);
}

struct ForkState {
  std::atomic<int> generation = 1;
  std::mutex mutex;
  /// Keyed by descriptor. Asio and CAF close their sockets without telling us, so a number may have
  /// been reused for another file. The identity detects that.
  std::map<int, SocketIdentity> sockets;
};

ForkState& fork_state();

void begin_as_child() {
  ForkState& state = fork_state();
  ++state.generation;
  for (const auto& [descriptor, identity] : state.sockets) {
    if (identity_of_socket(descriptor) == identity) close(descriptor);
  }
  state.mutex.unlock();
}

ForkState& fork_state() {
  // Never destroyed: a process may fork while it exits.
  static auto* const state = [] {
    pthread_atfork([] { fork_state().mutex.lock(); }, [] { fork_state().mutex.unlock(); },
                   begin_as_child);
    return new ForkState;
  }();
  return *state;
}

}  // namespace

int fork_generation() { return fork_state().generation.load(std::memory_order_relaxed); }

void close_on_fork(int socket) {
  ForkState& state = fork_state();
  const std::scoped_lock lock(state.mutex);
  if (const auto identity = identity_of_socket(socket)) state.sockets[socket] = *identity;
}

}  // namespace tugline
