#include "actors/job/bootstrap.h"

#include <fcntl.h>
#include <poll.h>

#include <set>

#include "runtime/base/descriptor_limit.h"
#include "runtime/base/forks.h"
#include "runtime/base/log.h"
#include "runtime/rank/membership.h"
#include "runtime/transport/identity.h"
#include "runtime/transport/secret.h"

namespace tugline {
namespace {

constexpr std::chrono::seconds kExitTimeout{1};

Address listening_address(const JobOptions& options) {
  return options.starts_nodes() ? Address{"127.0.0.1"} : Address::parse(options.address);
}

HandshakeOptions terms_of(const JobOptions& options) {
  if (options.starts_nodes()) return {new_secret()};
  if (options.ranks_are_callers) return {shared_secret(), options.tls};
  HandshakeOptions handshake{"", options.tls};
  for (const TcpEndpoint& endpoint : listening_address(options).resolve()) {
    handshake.secret = secret_for(endpoint.address().to_string());
  }
  return handshake;
}

/// Listens on each of the host name's addresses that belongs to this machine.
std::list<Listener> listen_at(const Address& address, boost::asio::io_context& io,
                              const HandshakeOptions& handshake, const Listener::Handler& handler) {
  std::list<Listener> listeners;
  boost::system::error_code problem;
  const std::vector<TcpEndpoint> found = address.resolve();
  for (const TcpEndpoint& endpoint : std::set(found.begin(), found.end())) {
    try {
      listeners.emplace_back(io, endpoint, handshake, 0, handler);
    } catch (const boost::system::system_error& error) {
      if (problem != boost::asio::error::address_in_use) problem = error.code();
    }
  }
  if (!listeners.empty() && problem != boost::asio::error::address_in_use) return listeners;
  throw Error(pb::Failure::CONFIG, "rank 0 cannot listen at ", address.text(), ": ",
              problem.message());
}

bool has_hung_up(const Connection& connection, std::chrono::milliseconds timeout = {}) {
  pollfd watched{connection.socket.get(), POLLRDHUP, 0};
  return poll(&watched, 1, static_cast<int>(std::max<int64_t>(timeout.count(), 0))) > 0;
}

}  // namespace

void dismiss_nodes(const JobOptions& options, bool has_failed) {
  HandshakeOptions handshake = terms_of(options);
  handshake.job_status = has_failed ? JobStatus::kFailed : JobStatus::kDone;
  boost::asio::io_context io;
  int told = 0;
  const auto listeners =
      listen_at(listening_address(options), io, handshake, [&](Connection) { ++told; });
  const auto deadline = std::chrono::steady_clock::now() + options.join_timeout;
  while (told < options.ranks - 1 && std::chrono::steady_clock::now() < deadline) {
    io.run_one_for(kInterruptInterval);
    if (options.check_interrupt) options.check_interrupt();
  }
}

Bootstrap::Bootstrap(System& system, const JobOptions& options)
    : system_(system), options_(options), handshake_(terms_of(options)) {}

int Bootstrap::descriptors_for(const JobOptions& options) {
  // An address of each family.
  constexpr int kForListeners = 2;
  // A node needs its socket twice, and its flight recorder.
  constexpr int kForANode = 3;
  const int nodes = options.ranks - 1;
  if (nodes == 0) return 0;
  return kForListeners + nodes * (kForANode + (options.tls ? kTunnelDescriptors : 0));
}

void Bootstrap::begin(const RemoteCoordinator& coordinator) {
  if (options_.ranks == 1) return;
  // The control thread starts the nodes, because they die with their parent thread.
  system_.run_on_control_thread([&] {
    listeners_ = listen_at(
        listening_address(options_), system_.io(), handshake_,
        [this, coordinator](Connection connection) { admit(std::move(connection), coordinator); });
    if (options_.starts_nodes()) return start_nodes();
    if (options_.ranks_are_callers) return;
    const bool is_local = as_tcp(listeners_.front().endpoint())->address().is_loopback();
    log::announce(cat("waiting for ", options_.ranks - 1,
                      options_.ranks == 2 ? " node at " : " nodes at ", options_.address,
                      is_local ? ", which only this host can reach" : ""));
  });
}

void Bootstrap::admit(Connection connection, const RemoteCoordinator& coordinator) {
  std::erase_if(connections_, [](const Connection& earlier) { return has_hung_up(earlier); });
  FileDescriptor second(fcntl(connection.socket.get(), F_DUPFD_CLOEXEC, 0));
  close_on_fork(second.get());
  system_.serve(std::exchange(connection.socket, std::move(second)), coordinator);
  connections_.push_back(std::move(connection));
}

void Bootstrap::start_nodes() {
  if (options_.node_program.empty()) {
    throw Error(pb::Failure::CONFIG, "to start other ranks, node_program must name tugline-node");
  }
  const Address address{"127.0.0.1", as_tcp(listeners_.front().endpoint())->port()};
  const std::vector<std::string> command{
      options_.node_program, "--join",  address.text(),        "--parent",
      cat(getpid()),         "--torch", options_.torch_version};
  for (int rank = 1; rank < options_.ranks; ++rank) {
    children_.emplace_back(command, std::vector{cat(kSecretVariable, "=", handshake_.secret)});
  }
}

std::optional<pb::Failure> Bootstrap::startup_failure() {
  try {
    // Other threads may have taken the descriptors that were free at the start.
    if (!children_.empty()) require_descriptors(1, "rank 0, to admit its nodes,");
  } catch (const Error& error) {
    return error.failure();
  }
  int rank = 0;
  for (ChildProcess& child : children_) {
    ++rank;
    auto exit_cause = child.exit_cause();
    // A child that loads libtorch from a slow disk sends no heartbeat yet, but it uses CPU time.
    int& polls = idle_polls_[child.pid()];
    polls = child.has_run() ? 0 : polls + 1;
    const auto missed_beats = static_cast<int>(polls * kInterruptInterval / kHeartbeatInterval);
    if (!exit_cause && is_overdue(missed_beats, options_.timeout))
      exit_cause = cat("has been stopped or stuck for ", options_.timeout.count(), " s");
    if (!exit_cause) continue;
    pb::Join node = this_node(options_.torch_version);
    node.set_pid(child.pid());
    return node_failure(rank, node,
                        cat(*exit_cause, " while the job was starting", child.flight_record()));
  }
  return std::nullopt;
}

void Bootstrap::end() {
  system_.run_on_control_thread([this] { listeners_.clear(); });
}

pb::Failure Bootstrap::explain(const pb::Failure& failure, const std::vector<pb::Join>& nodes) {
  if (failure.kind() != pb::Failure::NODE || failure.rank() >= std::ssize(nodes)) return failure;
  const pb::Join& node = nodes[failure.rank()];
  const auto child = std::ranges::find(children_, node.pid(), &ChildProcess::pid);
  if (child == children_.end()) return failure;
  const auto exit_cause = child->exit_cause(kExitTimeout);
  pb::Failure explained = exit_cause ? node_failure(failure.rank(), node, *exit_cause) : failure;
  explained.mutable_message()->append(child->flight_record());
  return explained;
}

void Bootstrap::await_exits() {
  const auto deadline = std::chrono::steady_clock::now() + kExitTimeout;
  auto time_left = [&] {
    return std::chrono::ceil<std::chrono::milliseconds>(deadline -
                                                        std::chrono::steady_clock::now());
  };
  for (ChildProcess& child : children_) child.exit_cause(time_left());
  for (const Connection& connection : connections_) has_hung_up(connection, time_left());
}

}  // namespace tugline
